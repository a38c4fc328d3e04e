"""Plans a drafter's next round: whether to draft at all, from which source, and how many tokens.

Drafting stops when the target would be faster alone, with its own head if it has one, and the
verifier then self-decodes for a period. An answer's edit of its prediction is usually short, so
during one the period is only a few tokens, after which the drafter looks again. It is short for an
agent too, which may start to copy at any token.

The sources are asked in their order of precedence. The first offer that is more than a hint
competes with the draft model's, and the one that yields more tokens a second wins. If the draft
model wins, it gets the loser's tokens as its hint, or else the first hint that was offered.

If the assignment allows trees, rows that the target's pass has to spare go to branches. Where rows
are dear, the draft stays a chain.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul

from sdcp.protocol.extensions.activity import Alone
from sdcp.protocol.wire.messages import Assignment, Sampling, SessionState, Verdict
from sdcp.protocol.wire.problems import Conflict
from sdcp.roles.drafter.progress import Progress
from sdcp.roles.drafter.sources.source import Candidate, Draft, Offer, Plan, Source
from sdcp.speculation.draft_length import RoundModel, alone_s, is_saturated

_SHORTEST_PERIOD = 4  # The fewest tokens for which the drafter backs off during an edit.
_PERIOD_OF_AN_AGENT = 8
# A token that takes no model step is still charged this share of a round, so that a source that
# keeps failing gets short drafts even where the verifier's rows seem to cost nothing.
_KNOWN_TOKEN_SHARE = 0.002


class Planner:
    def __init__(self, assignment: Assignment, progress: Progress, branches: int) -> None:
        self._measurements = progress.measurements
        self._progress = progress
        self._contract = contract = assignment.contract
        self._most_branches = branches if assignment.trees else 0
        self.may_back_off = assignment.cost is not None and contract.self_load is not None
        # The fields below hold what the verifier said last.
        self.cost = assignment.cost
        self._sampling = assignment.sampling or contract.sampling or Sampling()
        self._m_cap = assignment.m_init
        self._low_rounds = 0

    def follow(self, news: Verdict | SessionState) -> None:
        self._sampling = news.sampling or self._sampling
        if news.m_cap is not None:
            self._m_cap = news.m_cap
        if isinstance(news, Verdict):
            self.cost, self._low_rounds = news.cost, news.low

    def reason_to_back_off(self) -> Alone | None:
        """Return why the target would be faster without drafts, or None to go on drafting."""
        if not (self.may_back_off and (cost := self.cost) and cost.pass_us):
            return None
        if is_saturated(cost):
            return Alone.SATURATED
        # One more low round would move down the fallback list, whose periods are long enough to
        # miss the answer's return to the prediction.
        if self._edit_length() and self._low_rounds >= max(1, self._contract.low_rounds - 1):
            return Alone.DOES_NOT_PAY
        # Sessions that share a target pass do best if they all draft or none does. So a session
        # with a run of poor drafts goes by the drafter's average, and the fallback list handles it.
        model, average = self._progress.model, self._measurements.initial_acceptance()
        alpha = max(model.acceptance_with_forced.alpha, average.alpha)
        plan = self._choose(model.offer(cost)._replace(confidence=alpha), self._contract.m_max)
        return None if plan.estimate.beats(alone_s(cost), plan.limit) else Alone.DOES_NOT_PAY

    def period(self, reason: Alone) -> int | None:
        """Return how many tokens the target should decode alone, or None to let it decide."""
        if reason == Alone.SATURATED:
            return None
        if (edit := self._edit_length()) is not None:
            return max(_SHORTEST_PERIOD, edit // 2)
        return _PERIOD_OF_AN_AGENT if self._progress.may_quote else None

    def plan(self) -> Plan:
        model, contract = self._progress.model, self._contract
        if model.room < 1:
            raise Conflict("the session has outgrown the draft model's context")
        # The verifier adds a token of its own, so the last one needs no draft.
        wanted = contract.max_new - self._progress.committed - 1
        limit = max(1, min(contract.m_max, self._m_cap, model.room, wanted))
        return self._choose(model.offer(self.cost), limit)

    def prune(self, plan: Plan, draft: Draft) -> Draft:
        """Drop the branches that would not repay their rows of the target's pass."""
        if not draft.branches:
            return draft
        m = len(draft.chain)
        most = min(self._most_branches, self._m_cap - m)
        floors = plan.estimate.branch_floors(m, most, plan.limit)
        return draft._replace(branches=choose_branches(draft, floors))

    def _choose(self, of_model: Offer, limit: int) -> Plan:
        verify_s = self._measurements.verify_s(self.cost)
        estimate = RoundModel(of_model.confidence, of_model.cost_s, verify_s)
        with_model = Plan(self._progress.model, estimate, limit, [], self.cost, self._sampling)
        return choose_source(with_model, self._progress.other_sources)

    def _edit_length(self) -> int | None:
        return self._progress.prediction.edit_length if self._progress.prediction else None


def choose_source(with_model: Plan, others: Iterable[Source]) -> Plan:
    """Return another source's plan if it is faster, or else the draft model's plan with a hint."""
    estimate, limit, hint = with_model.estimate, with_model.limit, list[int]()
    for source in others:
        if not (offer := source.offer(with_model.cost)):
            continue
        if offer.is_hint:
            hint = hint or offer.tokens
            continue
        token_s = offer.cost_s or _KNOWN_TOKEN_SHARE * estimate.verify_s(1)
        rival = replace(estimate, alpha=offer.confidence, draft_s=token_s)
        if rival.best_rate(limit) > estimate.best_rate(limit):
            return with_model._replace(source=source, estimate=rival, expected=offer.tokens)
        hint = offer.tokens or hint
        break
    return with_model._replace(expected=hint[:limit])


def choose_branches(draft: Draft, floors: Sequence[float]) -> list[Candidate]:
    """Keep the likeliest branches whose chance of winning reaches their rank's threshold.

    A branch wins if the chain is accepted up to its place, and the target then picks its token.
    """
    reach = list(accumulate((link.confidence for link in draft.chain), mul, initial=1.0))
    ranked = sorted(((reach[b.place] * b.confidence, b) for b in draft.branches), reverse=True)
    pairs = zip(ranked, floors, strict=False)
    return [branch for (chance, branch), floor in pairs if chance >= floor]
