"""The loop that a drafter runs for one assignment (section 6.2).

Each round drafts up to M tokens in one model call, proposes them to the verifier, and waits for the
verdict. The drafter's text is then extended by the tokens that the verdict says were committed, and
the KV of rejected tokens is dropped. The verifier is the only authority on the text. Whenever the
drafter finds itself behind, it reads the missing tokens from the verifier and checks the digest.

Before each round the loop estimates whether drafting still beats the target alone. If it does not,
the verifier self-decodes for a period. With a `standby` assignment the drafter asks the verifier
for that itself, keeps its KV, and waits for its turn to come again. Such an assignment can come
during a period, so the drafter prefills while the target computes the first token. With a plain
assignment it hands the session back to the router, as it does with either kind if it cannot go on.

While the text follows the request's prediction, the prediction's next tokens are the draft, and the
draft model rests. Elsewhere they are only a hint to it. An edit is usually short, so during one the
drafter backs off for only a few tokens at a time, and looks again. Where the text repeats an
earlier session's, the suffix index gives such a free draft too.

If the assignment allows trees, rows that the target's pass has to spare go to the draft model's
runners-up, as branches of the draft. Where rows are dear, the draft stays a chain.

A proposal that must be sent again always has the same tokens. Sampling anew, or dropping a token
for its value, would bias the output under rule 2.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

from sdcp.protocol.extensions.activity import Alone
from sdcp.protocol.rules.session import SELF_DECODING
from sdcp.protocol.wire.digests import extend_digest
from sdcp.protocol.wire.messages import (
    CLOSED,
    Action,
    Assignment,
    Event,
    Proposal,
    Sampling,
    SessionState,
    Verdict,
)
from sdcp.protocol.wire.problems import (
    Conflict,
    Limit,
    NotAssigned,
    Problem,
    QUnavailable,
    SessionClosed,
    StaleBase,
    StaleEpoch,
)
from sdcp.protocol.wire.q_rows import SPARSE_MEDIA_TYPE
from sdcp.roles.drafter.measurements import Measurements
from sdcp.roles.drafter.progress import FreeDraft, Progress
from sdcp.roles.drafter.sources.draft_model import Draft
from sdcp.roles.instance import Instance
from sdcp.rpc.peers import VerifierClient
from sdcp.runtime import metrics
from sdcp.runtime.node import about, backoff, now
from sdcp.runtime.ports import NoAnswer
from sdcp.speculation.draft_length import RoundModel, is_saturated, pass_s

log = logging.getLogger(__name__)
T = TypeVar("T")

# Only routers and front ends use these, so the verifier is spared decoding them each round.
_LEFT_OUT_OF_PROPOSALS = dict.fromkeys(["features", "vocabulary", "name"])

_REPUBLISH_TRIES = 3
_UNREACHABLE = 2.0  # as a probability
# A token of a free draft is charged this share of a round, so that a source that keeps failing gets
# short drafts even where the verifier's rows seem to cost nothing.
_FREE_TOKEN_SHARE = 0.002
_SHORTEST_PERIOD = 4  # in tokens, during an edit
_LONGEST_EDIT = 64  # After this many tokens, the answer may never return to the prediction.
_GOES_ON = (Action.CONTINUE, Action.REDUCE)


class DraftLoop:
    def __init__(
        self,
        drafter: Instance,
        measurements: Measurements,
        assignment: Assignment,
        progress: Progress,
    ) -> None:
        self.assignment = assignment
        self.progress = progress
        self._drafter = drafter
        self._node = node = drafter.node
        self._measurements = measurements
        self._verifier = VerifierClient(
            node.transport, assignment.verifier, node.timing.call_timeout_s
        )
        self._contract = contract = assignment.contract
        self._round = assignment.round
        self._m_cap = assignment.m_init
        self._low_rounds = 0
        self._cost = assignment.cost
        self._may_back_off = assignment.cost is not None and contract.self_load is not None
        self._sampling = assignment.sampling or contract.sampling or Sampling()

    async def run(self, committed: list[int]) -> None:
        """Draft until the session ends or moves on. On any other failure, hand it back."""
        assignment, new = self.assignment, committed[self.progress.committed :]
        try:
            if new and extend_digest(self.progress.digest, new) == assignment.digest:
                self._adopt(new)
            await self._catch_up(assignment.committed, assignment.digest)
            if assignment.standby:
                await self._draft_with_standby()
            else:
                await self._draft_while_it_pays()
        except (NotAssigned, StaleEpoch, SessionClosed):
            pass
        except Problem as problem:
            log.info("handed back: %r", problem, extra=about(assignment.session))
            self._hand_back(Action.SWITCH)

    async def _draft_while_it_pays(self) -> None:
        while not self._reason_to_back_off():
            if await self._play_round() not in _GOES_ON:
                return
        self._hand_back(Action.SELF_DECODE)

    async def _draft_with_standby(self) -> None:
        if not self._reason_to_back_off() and self._room() > 0:
            await self.progress.kv.prefill()
        await self._wait_for_turn()
        while True:
            if reason := self._reason_to_back_off():
                await self._back_off(reason)
            else:
                try:
                    action = await self._play_round()
                except NotAssigned:
                    # A delayed copy of our own request to back off may have started a period.
                    # If the assignment has really ended, the wait below is refused too.
                    action = Action.SELF_DECODE
                if action in _GOES_ON:
                    continue
                if action != Action.SELF_DECODE:
                    return
            await self._wait_for_turn()

    async def _back_off(self, reason: Alone) -> None:
        session, tokens = self.assignment.session, None
        if reason != Alone.SATURATED and (edit := self._edit_length()) is not None:
            tokens = max(_SHORTEST_PERIOD, edit // 2)
        try:
            await self._until_answered(
                lambda _: self._verifier.self_decode(session, tokens, reason)
            )
        except Conflict:  # The verifier's load is over the contract's `self_load`.
            self._may_back_off = False

    async def _wait_for_turn(self) -> None:
        """Wait while the verifier decodes alone, and then catch up with it."""
        session, wait_s = self.assignment.session, self._node.timing.output_wait_s
        while True:
            state = await self._until_answered(lambda _: self._verifier.turn(session, wait_s))
            if state.state in CLOSED or state.epoch != self.assignment.epoch:
                raise SessionClosed("the session has ended or moved")
            if state.state != SELF_DECODING:
                break
        self._cost = state.cost
        await self._resynchronise(state)

    async def _resynchronise(self, state: SessionState) -> None:
        await self._catch_up(state.committed, state.digest)
        self._round, self._m_cap = state.round, state.m_cap or self._m_cap
        self._sampling = state.sampling or self._sampling

    def _hand_back(self, kind: Action) -> None:
        self._drafter.announce(
            Event(
                session=self.assignment.session,
                epoch=self.assignment.epoch,
                kind=kind,
                committed=self.progress.committed,
                digest=self.progress.digest,
            )
        )

    def _reason_to_back_off(self) -> Alone | None:
        """Say why the target would be faster alone, if it would and the contract lets it be."""
        if not (self._may_back_off and (cost := self._cost) and cost.pass_us):
            return None
        if is_saturated(cost):
            return Alone.SATURATED
        # One more low round would move down the fallback list, whose periods are long enough to
        # miss the answer's return to the prediction.
        if self._edit_length() and self._low_rounds >= max(1, self._contract.low_rounds - 1):
            return Alone.DOES_NOT_PAY
        # Sessions that share a target pass do best if they all draft or none does. So a session
        # with a run of poor drafts goes by the drafter's average, and the fallback list handles it.
        own, average = self.progress.acceptance_with_forced, self._measurements.initial_acceptance()
        model = self._measurements.round_model(max(own.alpha, average.alpha), cost)
        if free := self.progress.free_draft():
            model = _plan_if_better(free, model, self._contract.m_max) or model
        return None if model.beats(pass_s(cost, 0), self._contract.m_max) else Alone.DOES_NOT_PAY

    def _edit_length(self) -> int | None:
        """The tokens since the text left the prediction, if it is likely to return there."""
        strayed = self.progress.prediction.strayed if self.progress.prediction else None
        return strayed if strayed is not None and strayed < _LONGEST_EDIT else None

    def _room(self) -> int:
        return self._drafter.scheduler.info.context - len(self.progress.kv)

    async def _play_round(self) -> Action:
        if self._round >= self._contract.max_new:  # Every round commits at least one token.
            raise Conflict("the session has had more rounds than its contract has room for")
        draft = await self._draft()
        try:
            verdict = await self._propose(draft)
        except StaleBase as stale:
            if (state := stale.state) is None:
                raise
            await self._resynchronise(state)
            return Action.CONTINUE
        # The verdict may be a replay that answers an earlier draft for this round, so `accepted`
        # need not count the tokens just sent. Only `emitted` says what was committed.
        self._adopt(verdict.emitted)
        await self._catch_up(verdict.committed, verdict.digest)
        self._round, self._m_cap, self._cost = verdict.round, verdict.m_cap, verdict.cost
        self._sampling, self._low_rounds = verdict.sampling or self._sampling, verdict.low
        return Action(verdict.action)

    def _adopt(self, tokens: list[int]) -> None:
        if max(tokens, default=0) >= self._drafter.scheduler.info.vocab:
            raise Conflict("the verifier committed a token outside the vocabulary")
        self.progress.extend(tokens)

    async def _catch_up(self, committed: int, digest: bytes) -> None:
        progress, wait_s = self.progress, self._node.timing.output_wait_s
        while (missing := committed - progress.committed) > 0:
            start = progress.committed + 1
            output = await self._verifier.output(self.assignment.session, start, wait_s)
            if not output.tokens:
                break
            self._adopt(output.tokens[:missing])
        if progress.digest != digest:
            raise Conflict("the output does not match the verifier's digest")

    async def _draft(self) -> Draft:
        progress, contract, measurements = self.progress, self._contract, self._measurements
        if (room := self._room()) < 1:
            raise Conflict("the session has outgrown the draft model's context")
        # The verifier adds a token of its own, so the last one needs no draft.
        wanted = contract.max_new - progress.committed - 1
        limit = max(1, min(contract.m_max, self._m_cap, room, wanted))
        model = measurements.round_model(progress.acceptance.alpha, self._cost)
        free = progress.free_draft()
        if free and (plan := _plan_if_better(free, model, limit)):
            return progress.kv.without_model(free.tokens[: plan.best_m(limit)])
        expected = progress.prediction.ahead(limit) if progress.prediction else []
        hint = free.tokens[:limit] if free else expected or progress.lookup.guess()
        if progress.kv.follows_grammar:
            # Forced tokens are free, so a floor that nothing reaches ends the draft, and not m.
            m, floors = limit, [*model.confidence_floors(limit), _UNREACHABLE]
        elif self._drafter.scheduler.info.runs_ahead:
            # Such a model queues all m passes at once, so stopping early would save nothing.
            m, floors = model.best_m(limit), list[float]()
        else:
            floors = model.confidence_floors(limit)
            m = len(floors) + 1

        def branch_floors(length: int) -> list[float]:
            most = self._node.limits.branches if self.assignment.trees else 0
            return model.branch_floors(length, min(most, self._m_cap - length), limit)

        started = now()
        draft = await progress.kv.draft(m, self._sampling, floors, hint, branch_floors)
        metrics.stage.labels("draft").observe(now() - started)
        measurements.record_drafting(
            self._cost, now() - started, draft.chosen(len(draft.tokens)) or 1
        )
        return draft

    async def _propose(self, draft: Draft) -> Verdict:
        """Propose the draft, again if its q rows went missing, and cut short if over m_cap."""
        tries_left = _REPUBLISH_TRIES
        while True:
            try:
                return await self._publish_and_send(draft)
            except QUnavailable:
                if not (tries_left := tries_left - 1):
                    raise
            except Limit:
                if len(draft.tokens) + len(draft.branches) == 1:
                    raise
                q = draft.q and draft.q.head(1)
                draft = replace(draft, tokens=draft.tokens[:1], q=q, branches=())

    async def _publish_and_send(self, draft: Draft) -> Verdict:
        started = now()
        objects, q = self._drafter.objects, draft.q
        async with (
            objects.leased(q.to_sparse(), SPARSE_MEDIA_TYPE) if q else nullcontext() as q_rows
        ):
            proposal = Proposal(
                session=self.assignment.session,
                epoch=self.assignment.epoch,
                round=self._round + 1,
                drafter=self._node.uri,
                base=self.progress.committed,
                base_digest=self.progress.digest,
                tokens=draft.tokens,
                branches=list(draft.branches) or None,
                q_rows=q_rows,
                draft_kv=self.progress.kv.reference(),
                status=self._drafter.status().model_copy(update=_LEFT_OUT_OF_PROPOSALS),
            )
            verdict = await self._until_answered(partial(self._verifier.propose, proposal))
        seconds, m = now() - started, len(draft.tokens)
        metrics.stage.labels("propose").observe(seconds)
        self._measurements.record_round_trip(verdict.cost, seconds, m + len(draft.branches))
        if draft.is_free:
            return verdict
        # Draft lengths are planned by the model's first choices, so a branch's win does not count.
        accepted = verdict.accepted
        accepted -= bool(draft.branches) and verdict.emitted[:accepted] != draft.tokens[:accepted]
        self.progress.acceptance_with_forced.record(accepted, m)
        if chosen := draft.chosen(m):
            self.progress.acceptance.record(draft.chosen(accepted), chosen)
            self._measurements.record_acceptance(draft.chosen(accepted), chosen)
        return verdict

    async def _until_answered(self, send: Callable[[float], Awaitable[T]]) -> T:
        """Repeat a call to the verifier. `send` is given the seconds to add to its time-out."""
        timing = self._node.timing
        deadline = now() + timing.abandon_s
        pauses = backoff()
        # The verifier holds each retry of a proposal until its round ends. Each retry waits longer
        # than the last, so that few of them pile up behind a slow pass.
        waits = backoff(timing.call_timeout_s, timing.model_timeout_s)
        wait_s = 0.0
        while True:
            try:
                return await send(wait_s)
            except Problem as problem:
                if not problem.transient or now() > deadline:
                    raise
                if isinstance(problem, NoAnswer):
                    wait_s = next(waits)
            await asyncio.sleep(next(pauses))


def _plan_if_better(free: FreeDraft, model: RoundModel, limit: int) -> RoundModel | None:
    """The plan for a round with this draft, if that beats the draft model's."""
    plan = replace(model, alpha=free.alpha, draft_s=_FREE_TOKEN_SHARE * model.verify_s(1))
    return plan if plan.best_rate(limit) > model.best_rate(limit) else None
