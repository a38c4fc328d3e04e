"""One session at its verifier: rounds, self-decoding, and the order of commit and release."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from sdcp import metrics
from sdcp.ports import NoAnswer
from sdcp.protocol.activity import Alone, Rounds
from sdcp.protocol.messages import (
    Action,
    Output,
    Policy,
    Proposal,
    Rule,
    Sampling,
    SessionState,
    Verdict,
)
from sdcp.protocol.problems import Overloaded, Problem, SessionClosed, StaleEpoch
from sdcp.protocol.q_rows import QRows
from sdcp.protocol.records import Record, Round
from sdcp.protocol.session import AWAITING_DRAFTER, SELF_DECODING, Score, Session
from sdcp.roles.commit_log import LogWriter
from sdcp.roles.draft_length import pass_s
from sdcp.roles.instance import Instance
from sdcp.roles.node import Signal, about, now
from sdcp.roles.scheduling.scheduler import ModelRefused
from sdcp.roles.verifier.counting import count_round
from sdcp.roles.verifier.journal import Journal
from sdcp.roles.verifier.target_sequence import TargetSequence

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)

MAX_WAITING_PROPOSALS = 16


class LiveSession:
    """Two locks, taken in this order. A round holds `_model_turn` from its checks to its
    verdict. `_log_turn` covers making a record, appending it and applying it, so a cancellation
    or a policy never waits for the model.
    """

    def __init__(
        self,
        verifier: Instance,
        session: Session,
        writer: LogWriter,
        referred: bool,
        journal: Journal,
        on_end: Callable[[], object],
    ) -> None:
        self.session = session
        self.writer = writer
        self.fenced = False
        self.changed_at = self.read_at = now()
        self._journal = journal
        self._on_end = on_end
        self._verifier = verifier
        self._node = verifier.node
        self._kv = TargetSequence(verifier, session, referred)
        self._model_turn = asyncio.Lock()
        self._log_turn = asyncio.Lock()
        self._changed = Signal()
        self._proposals = 0
        self._fetching_q = False
        self._decoder: asyncio.Task[None] | None = None

    @property
    def running(self) -> bool:
        return not (self.fenced or self.session.closed)

    def state(self) -> SessionState:
        # A drafter could keep us fetching for ever, and its router would take that for progress.
        busy = self._model_turn.locked() and not self._fetching_q
        return self.session.state(busy, self._verifier.cost(), self._kv.reference())

    def rounds_from(self, start: int) -> Rounds:
        session = self.session
        return Rounds(
            epoch=session.epoch,
            state=session.phase,
            round=session.round,
            rounds=self._journal.rounds_from(start),
            reason=session.failure_reason,
        )

    def start(self) -> None:
        self._node.spawn(self._prefill())
        self._ensure_decoder()

    def check_not_fenced(self) -> None:
        if self.fenced:
            raise StaleEpoch("another verifier has taken this session over")

    def mark_fenced(self) -> None:
        if self.running:
            log.info("fenced", extra=about(self.session.id, epoch=self.session.epoch))
            metrics.sessions_fenced.inc()
            self._end()
        self.fenced, self.changed_at = True, now()
        self._changed.notify()

    def _end(self) -> None:
        self._on_end()
        self._node.spawn(self._kv.release())

    async def output(self, start: int) -> Output:
        await self._changed.wait_for(
            lambda: not self.running or len(self.session.output) >= max(start, 1),
            self._node.timing.output_wait_s,
        )
        self.check_not_fenced()
        return self.session.output_from(start)

    # A caller that hangs up must not interrupt an append, so these run in tasks of their own.

    async def verify(self, proposal: Proposal, sender: str) -> Verdict:
        if replay := self._admit(proposal, sender):
            return replay
        if self._proposals >= MAX_WAITING_PROPOSALS:
            raise Overloaded("too many proposals are waiting for this session")
        self._proposals += 1
        return await asyncio.shield(self._node.spawn(self._round(proposal, sender)))

    async def change_policy(self, policy: Policy) -> None:
        change = self._commit(lambda: self.session.change_policy(policy))
        await asyncio.shield(self._node.spawn(change))

    async def fail(self, reason: str) -> None:
        await asyncio.shield(self._node.spawn(self._commit(lambda: self.session.fail(reason))))

    def begin_self_decoding(self, tokens: int | None, reason: Alone) -> None:
        if self.session.phase != SELF_DECODING:
            self._journal.alone = reason
        self.session.begin_self_decoding(self._verifier.load(), tokens)
        self._ensure_decoder()

    # Rounds

    def _admit(self, proposal: Proposal, sender: str) -> Verdict | None:
        self.check_not_fenced()
        return self.session.admit(proposal, sender, self._verifier.scheduler.info.vocab)

    async def _prefill(self) -> None:
        async with self._model_turn:
            await self._kv.prefill()

    async def _round(self, proposal: Proposal, sender: str) -> Verdict:
        try:
            async with self._model_turn:
                # Again: a twin of this request may have held the turn before it.
                if replay := self._admit(proposal, sender):
                    return replay
                q = await self._obtain_q(proposal)
                while not (record := await self._try_round(proposal, q)):
                    pass
                self._kv.extend(record.verdict.emitted)
                return record.verdict
        finally:
            self._proposals -= 1

    async def _obtain_q(self, proposal: Proposal) -> QRows | None:
        """Before any draw: giving up on a round after seeing its outcome would bias the output."""
        if self.session.contract.rule != Rule.SAMPLING or proposal.q_rows is None:
            return None
        vocab = self._verifier.scheduler.info.vocab
        self._fetching_q = True
        try:
            with metrics.stage.labels("fetch_q").time():
                q = await self._verifier.objects.fetch_q(proposal.q_rows, vocab)
        finally:
            self._fetching_q = False
        q.check(proposal.tokens, vocab)
        return q

    async def _try_round(self, proposal: Proposal, q: QRows | None) -> Round | None:
        """Returns None if the policy changed while the model worked."""
        sampling = self.session.sampling(proposal.round)
        draft = proposal.tokens[: self.session.remaining]  # so no pass runs past the context
        with metrics.stage.labels("score").time():
            score = await self._score(proposal.round, sampling, draft, q and q.head(len(draft)))

        def judge() -> Round | None:
            if not self._still_due(proposal.round, sampling):
                return None
            load, cost = self._verifier.load(), self._verifier.cost()
            return self.session.judge(proposal, score, load, cost)

        with metrics.stage.labels("commit").time():
            return await self._commit(judge)

    def _still_due(self, round_: int, sampling: Sampling) -> bool:
        self.session.check_open()
        return self.session.sampling(round_) == sampling

    async def _score(
        self, round_: int, sampling: Sampling, draft: Sequence[int] = (), q: QRows | None = None
    ) -> Score:
        try:
            return await self._kv.score(round_, sampling, draft, q)
        except ModelRefused as refusal:
            await self.fail(f"the target model failed: {refusal}")
            raise SessionClosed(str(refusal)) from refusal
        except SessionClosed:
            self.check_not_fenced()
            raise
        except Exception as error:
            if not isinstance(error, Problem):  # a bug: nothing would ever try this pass again
                await self.fail("the verifier failed, and its log says why")
            raise

    # Self-decoding

    def _ensure_decoder(self) -> None:
        if self.session.phase == SELF_DECODING and (not self._decoder or self._decoder.done()):
            self._decoder = self._node.spawn(self._self_decode())

    async def _self_decode(self) -> None:
        """Each token's append overlaps the pass for the next. Only the append releases it."""
        session = self.session
        ahead: tuple[Sampling, asyncio.Task[Score]] | None = None

        def begin(round_: int) -> tuple[Sampling, asyncio.Task[Score]]:
            sampling = session.sampling(round_)
            return sampling, self._node.spawn(self._score(round_, sampling))

        def decide() -> Round | None:
            nonlocal ahead
            if not self._still_due(session.round + 1, sampling):
                return None
            record = session.self_decoded(score, self._verifier.load())
            # Safe ahead of the append: it either commits this record or ends our ownership.
            self._kv.extend(record.verdict.emitted)
            if record.verdict.action == Action.SELF_DECODE:
                ahead = begin(session.round + 2)
            return record

        async with self._model_turn:
            while session.phase == SELF_DECODING and not self.fenced:
                (sampling, scoring), ahead = ahead or begin(session.round + 1), None
                try:
                    score = await scoring
                except NoAnswer:
                    await asyncio.sleep(self._node.timing.check_s / 4)
                else:
                    await self._commit(decide)

    # The commit

    async def _commit(self, make_record: Callable[[], R | None]) -> R | None:
        async with self._log_turn:
            self.check_not_fenced()
            if (record := make_record()) is None:
                return None
            try:
                await self.writer.append(record)
            except StaleEpoch:
                self.mark_fenced()
                raise
            self.check_not_fenced()
            self._release(record)
            return record

    def _release(self, record: Record) -> None:
        session, before = self.session, self.session.phase
        session.apply(record)
        self.changed_at = now()
        self._changed.notify()
        if isinstance(record, Round):
            count_round(record)
            cost, times = self._verifier.measured_cost(), self._verifier.scheduler.times
            self._journal.add(record, pass_s(cost, 0), not times.has_timed(max(1, cost.sessions)))
        if session.closed:
            facts = {"epoch": session.epoch, "tokens": len(session.output)}
            facts |= session.tally().model_dump()
            log.info(session.failure_reason or "finished", extra=about(session.id, **facts))
            self._end()
        if session.phase != before and (session.closed or session.phase == AWAITING_DRAFTER):
            self._verifier.announce(session.event())
        self._ensure_decoder()
