"""Drafting for one assignment (section 6.2)."""

import asyncio
import logging
from contextlib import nullcontext

from sdcp import metrics
from sdcp.ports import NoAnswer
from sdcp.protocol.digests import extend_digest, prompt_digest
from sdcp.protocol.messages import Action, Assignment, Event, Proposal, Sampling, Verdict
from sdcp.protocol.problems import (
    Conflict,
    Limit,
    NotAssigned,
    Problem,
    QUnavailable,
    SessionClosed,
    StaleBase,
    StaleEpoch,
)
from sdcp.protocol.q_rows import SPARSE_MEDIA_TYPE
from sdcp.roles.draft_length import is_saturated, pass_s
from sdcp.roles.drafter.draft_sequence import Draft, DraftSequence
from sdcp.roles.drafter.experience import Experience
from sdcp.roles.drafter.lookup import LookupIndex
from sdcp.roles.instance import Instance
from sdcp.roles.node import about, backoff, now
from sdcp.roles.rpc.peers import VerifierClient

log = logging.getLogger(__name__)

_REPUBLISH_TRIES = 3


class Progress:
    """What a drafter knows of a session. It carries over to the session's next assignment."""

    def __init__(
        self, drafter: Instance, experience: Experience, assignment: Assignment, prompt: list[int]
    ) -> None:
        self.kv = DraftSequence(drafter, assignment, prompt)
        self.lookup = LookupIndex(prompt)
        self.committed = 0
        self.digest = prompt_digest(assignment.contract, prompt)
        self.acceptance = experience.expectation()

    def extend(self, tokens: list[int]) -> None:
        self.kv.extend(tokens)
        self.lookup.extend(tokens)
        self.committed += len(tokens)
        self.digest = extend_digest(self.digest, tokens)


class Job:
    def __init__(
        self, drafter: Instance, experience: Experience, assignment: Assignment, progress: Progress
    ) -> None:
        self.assignment = assignment
        self.progress = progress
        self._drafter = drafter
        self._node = node = drafter.node
        self._experience = experience
        self._verifier = VerifierClient(
            node.transport, assignment.verifier, node.timing.call_timeout_s
        )
        self._contract = contract = assignment.contract
        self._round = assignment.round
        self._m_cap = assignment.m_init
        self._cost = assignment.cost
        self._sampling = assignment.sampling or contract.sampling or Sampling()

    async def run(self, committed: list[int]) -> None:
        """Draft until the session ends or moves on. On any other failure, hand it back."""
        assignment, new = self.assignment, committed[self.progress.committed :]
        try:
            if new and extend_digest(self.progress.digest, new) == assignment.digest:
                self._adopt(new)
            await self._catch_up(assignment.committed, assignment.digest)
            while self._pays():
                if not await self._play_round():
                    return
            self._hand_back(Action.SELF_DECODE)
        except (NotAssigned, StaleEpoch, SessionClosed):
            pass
        except Problem as problem:
            log.info("handed back: %r", problem, extra=about(assignment.session))
            self._hand_back(Action.SWITCH)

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

    def _pays(self) -> bool:
        """Whether drafting beats the target alone, as far as the router lets us choose."""
        cost, contract = self._cost, self._contract
        if not (cost and cost.pass_us and self.assignment.cost) or contract.self_load is None:
            return True
        # One session's bad run is left to the ladder: sessions that share a pass do best to agree.
        alpha = max(self.progress.acceptance.alpha, self._experience.expectation().alpha)
        model = self._experience.round_model(alpha, cost)
        return not is_saturated(cost) and model.beats(pass_s(cost, 0), contract.m_max)

    async def _play_round(self) -> bool:
        if self._round >= self._contract.max_new:  # every round commits a token
            raise Conflict("the session has had more rounds than its contract has room for")
        draft = await self._draft()
        try:
            verdict = await self._propose(draft)
        except StaleBase as stale:
            if (state := stale.state) is None:
                raise
            await self._catch_up(state.committed, state.digest)
            self._round, self._m_cap = state.round, state.m_cap or self._m_cap
            self._sampling = state.sampling or self._sampling
            return True
        # By `emitted`, never by `accepted`: a replayed verdict may answer other tokens.
        self._adopt(verdict.emitted)
        await self._catch_up(verdict.committed, verdict.digest)
        self._round, self._m_cap, self._cost = verdict.round, verdict.m_cap, verdict.cost
        self._sampling = verdict.sampling or self._sampling
        return verdict.action in (Action.CONTINUE, Action.REDUCE)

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
        progress, contract, experience = self.progress, self._contract, self._experience
        room = self._drafter.scheduler.info.context - len(progress.kv)
        if room < 1:
            raise Conflict("the session has outgrown the draft model's context")
        # The verifier adds a token of its own, so the last one needs no draft.
        wanted = contract.max_new - progress.committed - 1
        limit = max(1, min(contract.m_max, self._m_cap, room, wanted))
        model = experience.round_model(progress.acceptance.alpha, self._cost)
        if self._drafter.scheduler.info.runs_ahead:
            # Such a model queues all m passes at once, so stopping early would save nothing.
            m, floors = model.best_m(limit), list[float]()
        else:
            floors = model.confidence_floors(limit)
            m = len(floors) + 1
        started = now()
        draft = await progress.kv.draft(m, self._sampling, floors, progress.lookup.guess())
        metrics.stage.labels("draft").observe(now() - started)
        experience.record_drafting(self._cost, now() - started, len(draft.tokens))
        return draft

    async def _propose(self, draft: Draft) -> Verdict:
        """Every retry sends the tokens that were sampled: sampling anew could bias the output."""
        tries_left = _REPUBLISH_TRIES
        while True:
            try:
                return await self._publish_and_send(draft)
            except QUnavailable:
                if not (tries_left := tries_left - 1):
                    raise
            except Limit:
                if len(draft.tokens) == 1:
                    raise
                draft = Draft(draft.tokens[:1], draft.q and draft.q.head(1))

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
                q_rows=q_rows,
                draft_kv=self.progress.kv.reference(),
                status=self._drafter.status(),
            )
            verdict = await self._send_until_answered(proposal)
        self.progress.acceptance.record(verdict.accepted, len(draft.tokens))
        seconds = now() - started
        metrics.stage.labels("propose").observe(seconds)
        self._experience.record_round(verdict.cost, seconds, verdict.accepted, len(draft.tokens))
        return verdict

    async def _send_until_answered(self, proposal: Proposal) -> Verdict:
        timing = self._node.timing
        deadline = now() + timing.abandon_s
        pauses = backoff()
        # A retry joins the round in progress, so each waits longer to keep their number small.
        waits = backoff(timing.call_timeout_s, timing.model_timeout_s)
        wait_s = 0.0
        while True:
            try:
                return await self._verifier.propose(proposal, wait_s)
            except Problem as problem:
                if not problem.transient or now() > deadline:
                    raise
                if isinstance(problem, NoAnswer):
                    wait_s = next(waits)
            await asyncio.sleep(next(pauses))
