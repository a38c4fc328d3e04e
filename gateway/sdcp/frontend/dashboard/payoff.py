"""Judges whether speculation pays, from what the verifiers did in a stretch of time."""

from collections import Counter
from typing import Any

from sdcp.protocol.extensions.activity import Alone

_LOW_ACCEPTANCE = 0.5
# The target's time alone is an estimate, so a speed-up this close to 1 shows no gain and no loss.
_EVEN_WITHIN = 0.05


def judge(totals: Counter[str], alone: Counter[str]) -> dict[str, Any]:
    """Return a judgement whose `state` is pays, may_pay, even, loses, off or idle.

    Loses and off have a `reason`. `alone` counts the tokens that the target decoded without a
    draft, by the reason for that.
    """
    drafted = totals["tokens"] - alone.total()
    # Neither a first token nor a request for no speculation is a sign that it does not pay.
    forced = Counter({**alone, Alone.FIRST_TOKEN: 0, Alone.NOT_REQUESTED: 0})
    if forced.total() > drafted:
        return {"state": "off", "reason": forced.most_common(1)[0][0]}
    if not (totals["timed_us"] and totals["plain_us"]):
        if alone[Alone.NOT_REQUESTED]:
            return {"state": "off", "reason": Alone.NOT_REQUESTED}
        return {"state": "idle"}
    speedup = totals["plain_us"] / totals["timed_us"]
    figures = {
        "speedup": speedup,
        "round_tokens": totals["timed_tokens"] / totals["timed_rounds"],
        "round_ms": totals["timed_us"] / totals["timed_rounds"] / 1000,
        "plain_ms": totals["plain_us"] / totals["timed_tokens"] / 1000,
    }
    if abs(speedup - 1) < _EVEN_WITHIN:
        return {"state": "even"} | figures
    if speedup > 1:
        guessed = 2 * totals["guessed_rounds"] > totals["timed_rounds"]
        return {"state": "may_pay" if guessed else "pays"} | figures
    # Acceptance is to blame only if the same rounds would have paid with every draft accepted.
    at_best = speedup * (drafted + totals["proposed"] - totals["accepted"]) / drafted
    poor = at_best > 1 and totals["accepted"] < _LOW_ACCEPTANCE * totals["proposed"]
    return {"state": "loses", "reason": "low_acceptance" if poor else "slow_rounds"} | figures
