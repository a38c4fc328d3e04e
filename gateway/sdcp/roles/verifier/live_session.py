"""One session at its verifier: its parts, and what follows a released record or a fence.

`Session` holds the state and decides every transition. The parts here add the waiting.
`SpeculativeRounds` and `SelfDecoder` make records from the target's passes, `Committer` commits and
releases them, and `Readers` hands out what has been released.

Two locks are always taken in the same order. `TargetSequence.lock` gives the session's KV to one
round or one self-decoding period at a time, and `Committer.lock` covers one append. A cancellation
or a policy change takes only the second, and so waits at most `timing.batch_s` for the model. A
round checks for both after its pass.
"""

import asyncio
import logging
from collections.abc import Callable

from sdcp.protocol.extensions.activity import Alone
from sdcp.protocol.extensions.summary import Progress
from sdcp.protocol.rules.session import ACTIVE, AWAITING_DRAFTER, SELF_DECODING, Session
from sdcp.protocol.stored.records import Record, Round
from sdcp.protocol.wire.messages import Action, SessionState
from sdcp.roles.commit_log import LogWriter
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.verifier.commit import Committer
from sdcp.roles.verifier.journal import Journal
from sdcp.roles.verifier.readers import Readers
from sdcp.roles.verifier.self_decoding import SelfDecoder
from sdcp.roles.verifier.speculative_rounds import SpeculativeRounds
from sdcp.roles.verifier.target_sequence import TargetSequence
from sdcp.runtime import metrics
from sdcp.runtime.node import about, now
from sdcp.speculation.draft_length import pass_s

log = logging.getLogger(__name__)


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
        self.journal = journal
        self.committer = Committer(verifier.node, session, writer, self._on_released, self.fence)
        self._target = TargetSequence(verifier, self.committer, known_cached)
        self.rounds = SpeculativeRounds(verifier, self.committer, self._target)
        self.decoder = SelfDecoder(verifier, self.committer, self._target)
        self.readers = Readers(verifier, self.committer)
        # `HeldSessions` uses these to drop the session, look for a fence and fold the log.
        self.changed_at = self.fence_read_at = now()
        self.folded = False
        self._verifier = verifier
        self._on_end = on_end

    def start(self) -> None:
        self._verifier.node.spawn(self._prefill())
        if self.session.phase == SELF_DECODING:
            self.decoder.run_period(Alone.UNKNOWN)

    async def _prefill(self) -> None:
        async with self._target.lock:
            if self.session.opening.options.prompt_logprobs and not self.session.round:
                # Scoring leaves the prompt's pages in the prefix cache for the prefill to find.
                await asyncio.wait([self.readers.score_prompt().task])
            # The last chunk goes with the first round, which saves a pass.
            await self._target.prefill(leave=self._verifier.scheduler.batcher.chunk_tokens)

    def is_busy(self) -> bool:
        # A router takes `busy` for progress. Fetching q rows does not count, or a drafter could
        # keep a session for ever by naming rows that never come.
        return self._target.lock.locked() and not self.rounds.is_fetching_q

    def state(self) -> SessionState:
        state = self.session.state(self.is_busy(), self._verifier.cost(), self._target.reference())
        return state.model_copy(update={"unread": True}) if self.readers.have_gone() else state

    def progress(self) -> Progress | None:
        """Return the session's entry in the summary, or None if a router must act on it."""
        session = self.session
        if session.phase not in (ACTIVE, SELF_DECODING) or self.readers.have_gone():
            return None
        has_drafter = session.phase == ACTIVE or session.standby
        position = session.id, session.epoch, session.round
        return Progress(*position, self.is_busy(), has_drafter, bool(self._target.reference()))

    def fence(self) -> None:
        """Let go of the session, because a later epoch has begun."""
        if self.committer.running:
            log.info("fenced", extra=about(self.session.id, epoch=self.session.epoch))
            metrics.sessions_fenced.inc()
        self.let_go()

    def let_go(self) -> None:
        """Stop serving the session. An append that is under way may land, but is not released."""
        if self.committer.running:
            self._end()
        self.committer.fenced, self.changed_at = True, now()
        self.readers.stop_scoring()
        self.readers.output_changed.notify()
        self.readers.phase_changed.notify()

    def drop(self) -> None:
        """Break a stopped session's reference cycles, so that it is freed at once."""
        self.readers.stop_scoring()
        self.committer.detach()

    def _end(self) -> None:
        self._on_end()
        self._verifier.node.spawn(self._target.release())
        # After a finish, readers may still be waiting for the prompt's logprobs.
        if self.session.phase == Action.FAIL:
            self.readers.stop_scoring()

    def _on_released(self, record: Record, phase_before: Action) -> None:
        session = self.session
        self.changed_at = now()
        self.readers.output_changed.notify()
        if isinstance(record, Round):
            # The live page compares the round with an estimate of a step without drafts.
            cost, times = self._verifier.measured_cost(), self._verifier.scheduler.times
            is_guess = not times.has_timed(max(1, cost.sessions))
            self.journal.add(record, self.decoder.reason, pass_s(cost, m=0), is_guess)
        if session.closed:
            facts = {"epoch": session.epoch, "tokens": len(session.output)}
            facts |= session.tally().model_dump()
            log.info(session.failure_reason or "finished", extra=about(session.id, **facts))
            self._end()
        if session.phase == phase_before:
            return
        if session.phase == SELF_DECODING:  # The fallback list has called for a period.
            self.decoder.run_period(Alone.REJECTED)
        elif session.phase == AWAITING_DRAFTER and session.standby:
            self.decoder.end_standby_period()
        else:
            self._verifier.announce(session.event())
        self.readers.phase_changed.notify()
