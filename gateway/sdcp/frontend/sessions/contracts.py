"""The contract under which the front end opens a session."""

from collections.abc import Sequence

from sdcp.protocol.wire.messages import M_LIMIT, Action, Contract, ContractSampling, Rule

M_MAX = 16  # the most tokens in a draft, unless it can come from a prediction
LOW_ROUNDS = 6  # how many rounds of low acceptance trigger the next fallback action
# An agent may start to copy at any token, which a long period of self-decoding would miss. So it is
# mostly left to the drafter to back off, for a few tokens at a time.
LOW_ROUNDS_OF_AN_AGENT = 64
SELF_MAX = 64  # the most tokens in one period of self-decoding


def default_contract(
    target: bytes,
    tokenizer: bytes,
    max_new: int,
    stop: Sequence[int],
    sampling: ContractSampling,
    speculate: bool,
    scope: bytes | None = None,
    has_prediction: bool = False,
    drafter: bytes | None = None,
    has_tools: bool = False,
) -> Contract:
    """Return a contract under which poor drafts never fail the request.

    When acceptance stays low, the verifier takes the next action in `fallback`: shorter drafts,
    another drafter, and then a period in which the target decodes alone. We list more such periods
    than the answer can use up, and permit them at any load. Each is short, so that speculation is
    soon tried again.
    """
    rule = Rule.GREEDY if sampling.temperature_milli == 0 else Rule.SAMPLING
    rule = rule if sampling.seed is None else Rule.SHARED_NOISE
    periods = max_new // SELF_MAX + 1 if speculate else 1
    return Contract(
        target=target,
        tokenizer=tokenizer,
        drafters=[drafter] if drafter else None,
        rule=rule,
        sampling=None if rule == Rule.GREEDY else sampling,
        m_max=M_LIMIT if has_prediction else M_MAX,
        max_new=max_new,
        stop=list(stop),
        low_rounds=LOW_ROUNDS_OF_AN_AGENT if has_tools else LOW_ROUNDS,
        fallback=[Action.REDUCE, Action.SWITCH, *[Action.SELF_DECODE] * periods],
        scope=scope,
        self_load=100,
        self_max=SELF_MAX if speculate else None,
    )
