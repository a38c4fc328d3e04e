"""Low rounds, the fallback ladder and the speculation limit (section 6.5)."""

from typing import NamedTuple

from sdcp.protocol.wire.messages import Action, Contract


class Counters(NamedTuple):
    c: int = 0  # This many consecutive rounds were low.
    g: int = 0  # This many consecutive rounds were not low.
    j: int = 0  # The next escalation starts at this entry of the fallback list.


def is_low(contract: Contract, accepted: int, m: int) -> bool:
    if contract.low_ratio:
        return 100 * accepted < contract.low_ratio * m
    return accepted == 0


def may_self_decode(contract: Contract, load: int) -> bool:
    return contract.self_load is not None and load <= contract.self_load


def escalate(
    contract: Contract, counters: Counters, low: bool, load: int
) -> tuple[Action, Counters]:
    c, g, j = counters
    if not low:
        return Action.CONTINUE, Counters(0, g + 1, 0 if g + 1 >= contract.low_rounds else j)
    if c + 1 < contract.low_rounds:
        return Action.CONTINUE, Counters(c + 1, 0, j)
    for position in range(j, len(contract.fallback)):
        action = Action(contract.fallback[position])
        if action != Action.SELF_DECODE or may_self_decode(contract, load):
            return action, Counters(0, 0, position + 1)
    return Action.FAIL, Counters(0, 0, len(contract.fallback))


def next_m_cap(contract: Contract, m_cap: int, action: Action, low: bool, load: int) -> int:
    if action == Action.REDUCE:
        m_cap //= 2
    elif not low:
        m_cap += 1
    # Above half load the limit falls in step with the capacity that is left.
    affordable = contract.m_max * min(100, 2 * (100 - load)) // 100
    return max(1, min(m_cap, affordable))
