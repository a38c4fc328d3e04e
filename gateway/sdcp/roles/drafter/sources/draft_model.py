"""The draft model as a source of drafts, together with the text that a grammar forces.

One model call drafts a whole round. The grammar's matcher lives in the engine, so only that call
can know which tokens are forced, and a source of their own would need a second round trip. The
engine puts them into the draft without a pass of their own, and says where they are. They become
candidates that cost nothing, with the confidence that the engine finds under the grammar's mask,
which is 1. The call's time is charged to the tokens that the model chose, and only those count
towards the model's acceptance.

The model's runners-up at each place are the draft's branches. They cost nothing either.
"""

from dataclasses import replace
from functools import partial

from sdcp.protocol.wire.messages import Assignment, Cost, Rule, Verdict
from sdcp.roles.drafter.measurements import Measurements
from sdcp.roles.drafter.sources.source import Candidate, Draft, Offer, Plan, Source
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.model_gateway.session_kv import SessionKv, sampling_params
from sdcp.runtime import metrics
from sdcp.runtime.node import now
from sdcp_models.interface.features import GRAMMAR, PROCESSORS
from sdcp_models.interface.messages import RUNNERS_UP, DraftReply, DraftRequest

_UNREACHABLE = 2.0  # No probability reaches this floor.


class DraftModel(SessionKv, Source):
    def __init__(
        self,
        drafter: Instance,
        measurements: Measurements,
        assignment: Assignment,
        prompt: list[int],
    ) -> None:
        session, contract, options = assignment.session, assignment.contract, assignment.options
        processors = options.processors if options else None
        needed = GRAMMAR if processors and processors.grammar else PROCESSORS
        # Drafts that ignore the processors are rejected more often, and do no other harm.
        processors = processors if needed in drafter.scheduler.info.features else None
        super().__init__(drafter, session, contract, prompt, processors, options=options)
        self._follows_grammar = bool(processors and processors.grammar)
        self._measurements = measurements
        self._acceptance = measurements.initial_acceptance()
        if assignment.alpha_milli is not None:
            self._acceptance.alpha = assignment.alpha_milli / 1000
        self.acceptance_with_forced = replace(self._acceptance)
        """The acceptance rate with grammar-forced tokens included, which can make drafts pay."""

    @property
    def room(self) -> int:
        """The number of tokens that still fit in the model's context."""
        return self._scheduler.info.context - len(self)

    def offer(self, cost: Cost | None) -> Offer:
        return Offer([], self._acceptance.alpha, self._measurements.draft_s(cost))

    async def draft(self, plan: Plan) -> Draft:
        started = now()
        reply: DraftReply = await self._run(self._request(plan))
        seconds = now() - started
        metrics.stage.labels("draft").observe(seconds)
        token_s = seconds / max(1, len(reply.tokens) - len(reply.forced))
        self._measurements.record_drafting(plan.cost, token_s)
        return draft_from(reply, token_s, plan.estimate.alpha)

    def _request(self, plan: Plan) -> partial[DraftRequest]:
        contract, (m, floors) = self._contract, self._length_and_floors(plan)
        request = partial(
            DraftRequest,
            m=m,
            sampling=None if contract.rule == Rule.GREEDY else sampling_params(plan.sampling),
            stop=contract.stop,
            confidence_floors=floors,
            hint=plan.expected,
        )
        if contract.rule == Rule.SAMPLING:
            return partial(request, draws=[self._instance.node.rng.random() for _ in range(m)])
        if contract.rule == Rule.SHARED_NOISE:
            return partial(request, noise_keys=self._noise_keys(m))
        return request

    def _length_and_floors(self, plan: Plan) -> tuple[int, list[float]]:
        if self._follows_grammar:
            # Forced tokens are free, so a floor that nothing reaches ends the draft, and not m.
            return plan.limit, [*plan.estimate.confidence_floors(plan.limit), _UNREACHABLE]
        if self._scheduler.info.runs_ahead:
            # Such a model queues all m passes at once, so stopping early would save nothing.
            return plan.estimate.best_m(plan.limit), []
        floors = plan.estimate.confidence_floors(plan.limit)
        return len(floors) + 1, floors

    def record(self, draft: Draft, verdict: Verdict) -> None:
        # Draft lengths are planned by the model's first choices, so a branch's win does not count.
        accepted = verdict.accepted
        accepted -= bool(draft.branches) and verdict.emitted[:accepted] != draft.tokens[:accepted]
        self.acceptance_with_forced.record(accepted, len(draft.chain))
        is_chosen = [not candidate.is_forced for candidate in draft.chain]
        if chosen := sum(is_chosen):
            right = sum(is_chosen[:accepted])
            self._acceptance.record(right, chosen)
            self._measurements.record_acceptance(right, chosen)

    def close(self) -> None:
        self._instance.node.spawn(self.release())


def draft_from(reply: DraftReply, token_s: float, usual_confidence: float) -> Draft:
    """Turn the model's reply into candidates. Each token that the model chose took `token_s`."""
    chain = []
    for place, token in enumerate(reply.tokens):
        is_forced = place in reply.forced
        # Prompt lookup and a model of another family report no confidences.
        confidence = reply.confidences[place] if reply.confidences else usual_confidence
        chain.append(Candidate(place, token, confidence, 0 if is_forced else token_s, is_forced))
    runners_up = enumerate(zip(reply.runners_up, reply.runner_up_confidences, strict=True))
    branches = [Candidate(i // RUNNERS_UP, token, chance) for i, (token, chance) in runners_up]
    return Draft(chain, branches, reply.q)
