"""One session at its verifier: its rounds, its self-decoding, and the order of commit and release.

A round starts with a drafter's proposal (section 6.3). The verifier checks that it comes from the
assigned drafter and extends the committed tokens, and fetches the q rows if the rule needs them.
One target pass then scores the draft, which gives the number of accepted tokens and one token of
the target's own. These become a record, with the verdict in it, that is appended to the commit log.
Only when the append has succeeded is the record applied to the session, which is what lets the
drafter see the verdict and the front end see the tokens. So whatever anyone has seen, a successor
can rebuild from the log. If the append finds the log fenced, another verifier owns the session: the
round is dropped unseen, and this verifier serves the session no more. A drafter that missed a
verdict sends its proposal again, and gets the logged verdict without a second pass.

When the session self-decodes, the target works without a draft, and each token is a round.
Those that come within `timing.batch_s` share an append. Self-decoding lasts for a period of a
bounded number of tokens. A period is started by a router, by the drafter, or by the contract's
fallback list, which says what to do after several rounds of rejected drafts. `Alone` names the
reason. With `standby`, the drafter stays assigned and takes over when the period ends. Without it,
the session then waits for a router to assign one.

`Session` holds the state and decides every transition. This module adds the waiting, with two locks
that are always taken in the same order. `_model_lock` gives the session's KV to one round or one
self-decoding period at a time. `_log_lock` is held from making a record until it is applied, so
each record is made from the state that the last one left. A cancellation or a policy change takes
only `_log_lock`, and so waits at most `batch_s` for the model. A round checks for both after its
pass.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from sdcp.protocol.extensions.activity import Alone, Rounds
from sdcp.protocol.extensions.summary import Progress
from sdcp.protocol.rules.session import ACTIVE, AWAITING_DRAFTER, SELF_DECODING, Score, Session
from sdcp.protocol.stored.records import Record, Round
from sdcp.protocol.wire.messages import (
    Action,
    Branch,
    Output,
    Policy,
    Proposal,
    Rule,
    Sampling,
    SessionState,
    Verdict,
)
from sdcp.protocol.wire.problems import (
    Conflict,
    NotFound,
    Overloaded,
    Problem,
    SessionClosed,
    StaleEpoch,
    Unavailable,
)
from sdcp.protocol.wire.q_rows import QRows
from sdcp.roles.commit_log import LogWriter
from sdcp.roles.instance import Instance
from sdcp.roles.scheduling.failures import ModelRefused
from sdcp.roles.verifier.counting import count_round
from sdcp.roles.verifier.journal import Journal
from sdcp.roles.verifier.prompt_scorer import PromptScorer
from sdcp.roles.verifier.target_sequence import TargetSequence
from sdcp.runtime import metrics
from sdcp.runtime.node import Signal, about, now
from sdcp.runtime.ports import NoAnswer
from sdcp.speculation.draft_length import is_saturated, pass_s

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)

MAX_WAITING_PROPOSALS = 16
MAX_BATCH = 32  # self-decoded rounds in one append


class _Pass(NamedTuple):
    sampling: Sampling
    scoring: asyncio.Task[Score]


class LiveSession:
    def __init__(
        self,
        verifier: Instance,
        session: Session,
        writer: LogWriter,
        known_cached: bool,
        journal: Journal,
        on_end: Callable[[], object],
    ) -> None:
        self.session = session
        self.writer = writer
        self.folded = False
        self.fenced = False
        # The verifier goes by these to drop ended sessions, and to end those that nobody reads.
        self.changed_at = self.read_at = now()
        self.fence_read_at = now()
        self._journal = journal
        self._on_end = on_end
        self._verifier = verifier
        self._node = verifier.node
        self._kv = TargetSequence(verifier, session, known_cached)
        self._scorer: PromptScorer | None = None
        self._model_lock = asyncio.Lock()
        self._log_lock = asyncio.Lock()
        self._changed = Signal()
        self._phase_changed = Signal()
        self._proposals = 0
        self._fetching_q = False
        self._decoder: asyncio.Task[None] | None = None

    @property
    def running(self) -> bool:
        return not (self.fenced or self.session.closed)

    def state(self) -> SessionState:
        state = self.session.state(self.is_busy(), self._verifier.cost(), self._kv.reference())
        return state.model_copy(update={"unread": True}) if self.is_unread() else state

    def is_unread(self) -> bool:
        """Whether the front end that read the session seems to have gone without a word."""
        timing, options = self._node.timing, self.session.opening.options
        allowed_s = timing.output_wait_s + 2 * timing.stall_s
        return now() - self.read_at > allowed_s and not options.background

    def progress(self) -> Progress | None:
        """None if the session waits for a router."""
        session = self.session
        if session.phase not in (ACTIVE, SELF_DECODING) or self.is_unread():
            return None
        has_drafter, has_kv = session.phase == ACTIVE or session.standby, bool(self._kv.reference())
        position = session.id, session.epoch, session.round
        return Progress(*position, self.is_busy(), has_drafter, has_kv)

    def is_busy(self) -> bool:
        # A router takes `busy` for progress. Fetching q rows does not count, or a drafter could
        # keep a session for ever by naming rows that never come.
        return self._model_lock.locked() and not self._fetching_q

    def rounds_from(self, start: int) -> Rounds:
        return self.session.rounds(self._journal.rounds_from(start))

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
        self.let_go()

    def let_go(self) -> None:
        """Stop serving the session. An append that is under way may land, but is not released."""
        if self.running:
            self._end()
        self.fenced, self.changed_at = True, now()
        self.stop_scoring()
        self._changed.notify()
        self._phase_changed.notify()

    def _end(self) -> None:
        self._on_end()
        self._node.spawn(self._kv.release())
        if self.session.phase == Action.FAIL:
            self.stop_scoring()

    def stop_scoring(self) -> None:
        """A finish does not stop it, because the prompt's logprobs may still be on their way."""
        if self._scorer:
            self._scorer.stop()

    async def output(self, start: int) -> Output:
        await self._changed.wait_for(
            lambda: not self.running or len(self.session.output) >= max(start, 1),
            self._node.timing.output_wait_s,
        )
        self.check_not_fenced()
        return self.session.output_from(start)

    async def prompt_logprobs(self, start: int) -> Output:
        if not self.running:
            self.changed_at = now()  # An ended session is held for as long as these are being read.
        output = await self._score_prompt().output(start)
        self.check_not_fenced()
        return output

    def _score_prompt(self) -> PromptScorer:
        if self.session.contract.target != self._verifier.scheduler.info.model:
            raise Unavailable("this verifier has another model, and can only give the output")
        if not self.session.opening.options.prompt_logprobs:
            raise NotFound("the session did not ask for its prompt's logprobs")
        if self._scorer is None:
            self._scorer = PromptScorer(self._verifier, self.session)
            if self.fenced or self.session.phase == Action.FAIL:
                self.stop_scoring()
        return self._scorer

    async def wait_for_turn(self) -> None:
        """Hold a standby drafter's request while the session self-decodes, for a limited time."""
        await self._phase_changed.wait_for(
            lambda: self.fenced or self.session.phase != SELF_DECODING,
            self._node.timing.output_wait_s,
        )

    # A caller that hangs up must not interrupt an append, so these three run in their own tasks.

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

    async def fail(self, reason: str, code: str | None = None) -> None:
        failing = self._commit(lambda: self.session.fail(reason, code))
        await asyncio.shield(self._node.spawn(failing))

    def begin_self_decoding(self, tokens: int | None, reason: Alone, standby: bool) -> None:
        """Start a period, unless one is running. With `standby`, the drafter stays assigned."""
        session = self.session
        if session.phase == SELF_DECODING:
            return
        session.begin_self_decoding(self._verifier.load(), tokens)
        session.standby, self._journal.alone = standby, reason
        self._ensure_decoder()
        if standby:
            self._verifier.announce(session.event(reason.value))

    # Rounds

    def _admit(self, proposal: Proposal, sender: str) -> Verdict | None:
        self.check_not_fenced()
        return self.session.admit(proposal, sender, self._verifier.scheduler.info.vocab)

    async def _prefill(self) -> None:
        async with self._model_lock:
            if self.session.opening.options.prompt_logprobs and not self.session.round:
                # Scoring leaves the prompt's pages in the prefix cache for the prefill to find.
                await asyncio.wait([self._score_prompt().task])
            await self._kv.prefill()

    async def _round(self, proposal: Proposal, sender: str) -> Verdict:
        try:
            async with self._model_lock:
                # A retry of the same proposal may have been judged while this one waited.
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
        """Fetch the q rows before any draw: dropping a round after one could bias the output."""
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
        """Score the draft and commit. Return None if a policy changed during the pass."""
        sampling = self.session.sampling(proposal.round)
        # Tokens past `max_new` are cut off, so that the pass stays within the context.
        draft = proposal.tokens[: self.session.remaining]
        q = q and q.head(len(draft))
        with metrics.stage.labels("score").time():
            score = await self._score(proposal.round, sampling, draft, q, proposal.branches or ())

        def judge() -> Round | None:
            if not self._is_current(proposal.round, sampling):
                return None
            load, cost = self._verifier.load(), self._verifier.cost()
            return self.session.judge(proposal, score, load, cost)

        with metrics.stage.labels("commit").time():
            record = await self._commit(judge)
        if record and score.branch_token is not None and record.verdict.accepted == score.accepted:
            metrics.branch_tokens.inc()
        return record

    def _is_current(self, round_: int, sampling: Sampling) -> bool:
        """Whether a pass with this profile can still be used. Raise if the session has ended."""
        self.session.check_open()
        current = self.session.sampling(round_)
        return current is sampling or current == sampling

    async def _score(
        self,
        round_: int,
        sampling: Sampling,
        draft: Sequence[int] = (),
        q: QRows | None = None,
        branches: Sequence[Branch] = (),
    ) -> Score:
        try:
            return await self._kv.score(round_, sampling, draft, q, branches)
        except ModelRefused as refusal:
            reason = str(refusal) if refusal.code else f"the target model failed: {refusal}"
            await self.fail(reason, refusal.code)
            raise SessionClosed(str(refusal)) from refusal
        except SessionClosed:
            self.check_not_fenced()
            raise
        except Exception as error:
            # Anything else is a bug. Nobody would retry the pass, so the session would hang.
            if not isinstance(error, Problem):
                await self.fail("the verifier failed, and its log says why")
            raise

    # Self-decoding

    def _ensure_decoder(self) -> None:
        if self.session.phase == SELF_DECODING and (not self._decoder or self._decoder.done()):
            self._decoder = self._node.spawn(self._self_decode())

    async def _self_decode(self) -> None:
        """Decode a token a round. The pass for each token overlaps the last token's append."""
        session, upcoming = self.session, None
        async with self._model_lock:
            while session.phase == SELF_DECODING and not self.fenced:
                current, upcoming = upcoming or self._begin_pass(session.round + 1), None
                try:
                    score = await current.scoring
                except NoAnswer:
                    await asyncio.sleep(self._node.timing.check_s / 4)
                    continue
                async with self._log_lock:
                    self.check_not_fenced()
                    if self._is_current(session.round + 1, current.sampling):
                        records, upcoming = await self._decode_batch(score)
                        await self._append(*records)

    def _begin_pass(self, round_: int) -> _Pass:
        sampling = self.session.sampling(round_)
        return _Pass(sampling, self._node.spawn(self._score(round_, sampling)))

    async def _decode_batch(self, score: Score) -> tuple[list[Round], _Pass | None]:
        """Return this score's round and those that come in time to share its append, and the pass
        that has begun after them. An answer's first token waits for no other.
        """
        session, records = self.session, list[Round]()
        deadline = now() + (self._node.timing.batch_s if session.round else 0)
        while True:
            records.append(session.self_decoded(score, self._verifier.load(), records))
            verdict = records[-1].verdict
            # The model may build on this token before it is durable, because the append either
            # commits it or ends this verifier's ownership of the session.
            self._kv.extend(verdict.emitted)
            if verdict.action != Action.SELF_DECODE:
                return records, None
            upcoming, left_s = self._begin_pass(verdict.round + 1), deadline - now()
            if len(records) == MAX_BATCH or left_s <= pass_s(self._verifier.measured_cost(), 0):
                return records, upcoming
            scored, _ = await asyncio.wait([upcoming.scoring], timeout=left_s)
            if not scored or upcoming.scoring.exception():
                return records, upcoming
            score = upcoming.scoring.result()

    def _end_period(self) -> None:
        """Go on without a router: with the standby drafter, or alone while drafts cannot pay."""
        if (cost := self._verifier.cost()) and is_saturated(cost):
            with suppress(Conflict):  # The load may be over the contract's `self_load`.
                self.begin_self_decoding(None, Alone.SATURATED, standby=True)
                return
        # A router may have withdrawn the drafter meanwhile. If so, this makes it assign another.
        self._verifier.announce(self.session.event())
        self.session.resume_drafting()

    # The commit

    async def _commit(self, make_record: Callable[[], R | None]) -> R | None:
        """Make a record from the current state, append it, and only then release it."""
        async with self._log_lock:
            self.check_not_fenced()
            if record := make_record():
                await self._append(record)
            return record

    async def _append(self, *records: Record) -> None:
        """The caller must hold `_log_lock`."""
        try:
            await self.writer.append(*records)
        except StaleEpoch:
            self.mark_fenced()
            raise
        self.check_not_fenced()
        for record in records:
            self._release(record)

    def _release(self, record: Record) -> None:
        """Release a durable record's tokens: apply it, and wake those who are waiting for it."""
        session, before = self.session, self.session.phase
        session.apply(record)
        self.changed_at = now()
        self._changed.notify()
        if isinstance(record, Round):
            count_round(record)
            # The live page compares the round with an estimate of a step without drafts.
            cost, times = self._verifier.measured_cost(), self._verifier.scheduler.times
            is_guess = not times.has_timed(max(1, cost.sessions))
            self._journal.add(record, plain_step_s=pass_s(cost, m=0), guessed=is_guess)
        if session.closed:
            facts = {"epoch": session.epoch, "tokens": len(session.output)}
            facts |= session.tally().model_dump()
            log.info(session.failure_reason or "finished", extra=about(session.id, **facts))
            self._end()
        if session.phase != before:
            self._enter_phase()

    def _enter_phase(self) -> None:
        session = self.session
        if session.phase == SELF_DECODING:  # The fallback list has called for a period.
            self._ensure_decoder()
            if session.standby:
                self._verifier.announce(session.event(Alone.REJECTED.value))
        elif session.phase == AWAITING_DRAFTER and session.standby:
            self._end_period()
        else:
            self._verifier.announce(session.event())
        self._phase_changed.notify()
