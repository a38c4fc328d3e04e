"""How many tokens a target's own draft head should propose, and how fast the target then is.

One estimate serves all of a verifier's sessions. The head drafts for the whole batch at once, and
vLLM has its quickest CUDA graphs for batches whose drafts all have one length.
"""

import math
from typing import NamedTuple

from sdcp.protocol.wire.messages import Cost
from sdcp.speculation.draft_length import MEMORY_S, Acceptance, RoundModel, pass_s

_DECAY = 0.99
# A head is measured only while it drafts. So it is assumed to be very good, or a drafter that is
# worse might keep it from ever being tried.
_ASSUMED_ALPHA = 0.9


class HeadPlan(NamedTuple):
    m: int = 0
    token_s: float = 0


class HeadGain:
    def __init__(self) -> None:
        self._acceptance = Acceptance(_DECAY, _ASSUMED_ALPHA)
        self._measured_at = -math.inf

    def record(self, accepted: int, m: int, now: float) -> None:
        self._acceptance, self._measured_at = self._recent(now), now
        self._acceptance.record(accepted, m)

    def plan(self, cost: Cost, limit: int, draft_s: float, now: float) -> HeadPlan:
        """Choose a draft of up to `limit` tokens, or none if plain steps would be as fast."""
        plain_s = pass_s(cost, 0)
        model = RoundModel(self._recent(now).alpha, draft_s, lambda m: pass_s(cost, m))
        if not (limit and plain_s and model.beats(plain_s, limit)):
            return HeadPlan()
        m = model.best_m(limit)
        return HeadPlan(m, 1 / model.rate(m))

    def _recent(self, now: float) -> Acceptance:
        is_recent = now - self._measured_at <= MEMORY_S
        return self._acceptance if is_recent else Acceptance(_DECAY, _ASSUMED_ALPHA)
