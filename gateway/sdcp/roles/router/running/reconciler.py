"""The router brings a session from whatever state it is in to a running one (sections 6.1, 6.9).

A router has one procedure for a session, `reconcile`, and it asks two questions. Is the session
open at a living verifier? If not, `failover` opens it or moves it. Is someone producing its
tokens? If not, `assigner` gives it a drafter or has the verifier decode it alone.

Both answers come from the session's placement in the store and from the verifier's session-state,
and not from the message that prompted the question. A new session, an event, an expired status, a
front end that lost its stream and a periodic check all run the same procedure, so a lost message
only delays a repair until the next check.

A suspended session needs neither, and `reconcile` only makes sure that its instances let go of it.

Any router can do this for any session, with no leader. A router changes a placement only by
compare-and-swap. One that loses the race reads the placement again and starts over, and then
usually finds nothing left to do.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field

from sdcp.protocol.rules.session import ACTIVE
from sdcp.protocol.wire.messages import CLOSED, Action, SessionState
from sdcp.protocol.wire.problems import NotFound, Problem, SessionClosed, StaleEpoch, Unavailable
from sdcp.roles.router.placements import Outdated, Placements, Tracked
from sdcp.roles.router.running.assigner import Assigner
from sdcp.roles.router.running.failover import Failover
from sdcp.rpc.peers import VerifierClient
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, about, now

log = logging.getLogger(__name__)

_ATTEMPTS = 4
_MAX_STALL_DOUBLINGS = 3


@dataclass
class Reconciler:
    _node: Node
    _placements: Placements
    _failover: Failover
    _assigner: Assigner
    worked_on: dict[bytes, Tracked] = field(default_factory=dict)
    """The sessions reconciled lately. The periodic checks follow them up, in any router's share."""

    def reconcile_soon(self, tracked: Tracked) -> None:
        """Reconcile a session in the background. Requests during one run share the next run."""
        tracked.run_requested = True
        if tracked.worker is None:
            tracked.worker = self._node.spawn(self._work(tracked))

    async def reconcile(self, tracked: Tracked, new: bool = False) -> SessionState | None:
        """Return the session's state at its verifier, or None if it is suspended."""
        async with tracked.lock:
            self.worked_on[tracked.session] = tracked
            for attempt in range(_ATTEMPTS):
                tracked.checked_at = now()
                try:
                    return await self._try(tracked, new and attempt == 0)
                except (Outdated, StaleEpoch, SessionClosed, NotFound):
                    await self._placements.refresh(tracked.session)
            raise Unavailable("the session is being moved")

    async def _try(self, tracked: Tracked, new: bool) -> SessionState | None:
        if tracked.placement.suspended:
            await self._let_go(tracked)
            return None
        epoch_before = tracked.placement.epoch
        placement, state = await self._failover.ensure_open(tracked, new)
        verifier = VerifierClient.of(self._node, placement.verifier)
        tracked.reached_at, tracked.kv = now(), state.kv or tracked.kv
        if placement.cancelled and state.state not in CLOSED:
            state = await verifier.cancel(tracked.session)
        if state.state in CLOSED:
            if placement.finish is None:
                await self._placements.update(tracked, placement, finish=state.state)
                if state.state == Action.FAIL:
                    self._assigner.withdraw(tracked, placement)
            return state
        if state.unread:
            await self._placements.update(tracked, placement, suspended=True)
            await self._let_go(tracked)
            return None
        self._watch_progress(tracked, state)
        moved = placement.epoch != epoch_before
        await self._assigner.ensure_progress(tracked, placement, verifier, state, moved)
        if tracked.wants_standby:
            # This is left to another run, because our caller may be a front end that is waiting
            # to read the first token, which must not wait for a drafter. That run clears the flag.
            self.reconcile_soon(tracked)
        return state

    async def _let_go(self, tracked: Tracked) -> None:
        """Tell a session's drafter and verifier to drop it, ignoring a verifier's failure."""
        placement = tracked.placement
        self._assigner.withdraw(tracked, placement)
        with suppress(Problem):
            await VerifierClient.of(self._node, placement.verifier).suspend(tracked.session)

    def _watch_progress(self, tracked: Tracked, state: SessionState) -> None:
        """Count a failure of the drafter if the verifier waits too long for a proposal."""
        tracked.note_progress(state.round, state.busy)
        # The limit doubles after each stall, in case drafters are only slow to prefill this prompt.
        limit_s = self._node.timing.stall_s * 2 ** min(tracked.stalls, _MAX_STALL_DOUBLINGS)
        if state.state == ACTIVE and now() - tracked.progress_at > limit_s:
            tracked.stalls += 1
            tracked.progress_at = now()
            tracked.note_drafter_failure()

    async def _work(self, tracked: Tracked) -> None:
        try:
            while tracked.run_requested and tracked.placement.finish is None:
                tracked.run_requested = False
                await self.reconcile(tracked)
        except Problem as problem:
            if self._placements.logs.store.is_full:
                tracked.reached_at = now()  # The session waits for space, and not for a verifier.
            elif now() - tracked.reached_at > self._node.timing.outage_s:
                await self._give_up_if_silent(tracked, problem)
        finally:
            tracked.worker = None

    async def _give_up_if_silent(self, tracked: Tracked, problem: Problem) -> None:
        """Fail a session that no verifier has answered for, unless its log is still growing.

        A growing log means that the session is well and that this router is cut off from it.
        """
        placement = tracked.placement  # If another router changes it meanwhile, the update fails.
        revision = await self._placements.logs.last_revision(tracked.session)
        if revision != tracked.log_revision:
            tracked.log_revision, tracked.reached_at = revision, now()
            return
        log.warning("no verifier took it: %r", problem, extra=about(tracked.session))
        metrics.sessions_lost.inc()
        await self._placements.update(tracked, placement, cancelled=True, finish=Action.FAIL)
