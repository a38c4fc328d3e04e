"""Periodic health checks, which find the sessions that need a repair when no message says so.

Once in each `check_s`, a router asks each verifier of its share for a summary of all its sessions.
One that is where its placement says and is advancing needs nothing more. The other verifiers are
asked far more rarely, in case the router that has them in its share cannot reach them.

Every router acts at once on an instance that has gone, so a failover never waits for a share to
change hands.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from sdcp.protocol.extensions.summary import Progress
from sdcp.protocol.rules.features import SUMMARY
from sdcp.protocol.wire.messages import StatusRole
from sdcp.protocol.wire.problems import Problem
from sdcp.roles.router.instances.registry import Registry
from sdcp.roles.router.placements import Placements, Tracked
from sdcp.roles.router.running.reconciler import Reconciler
from sdcp.roles.router.work_sharing import WorkSharing
from sdcp.rpc.peers import VerifierClient
from sdcp.runtime.node import Node, now

OTHER_SHARES_EVERY = 30
"""A router checks the other routers' verifiers once in this many checks."""


@dataclass
class Checks:
    _node: Node
    _registry: Registry
    _sharing: WorkSharing
    _placements: Placements
    _reconciler: Reconciler
    _count: int = 0
    _asking: set[str] = field(default_factory=set)

    async def notice_lost_instances(self) -> None:
        placements, may_be_alive = self._placements, self._registry.may_be_alive
        lost = {process for process in placements.instances if not may_be_alive(*process)}
        if not lost:
            return
        for tracked in placements.running.values():
            if lost.intersection(tracked.placement.instances) and not tracked.lock.locked():
                self._reconciler.reconcile_soon(tracked)

    async def check_sessions(self) -> None:
        self._count += 1
        verifiers = (s.instance for s in self._registry.alive() if s.role == StatusRole.VERIFIER)
        others = self._sharing.verifiers_of_others(verifiers)
        skipped = others if self._count % OTHER_SHARES_EVERY else set()
        by_verifier = {
            uri: list(sessions.values())
            for uri, sessions in self._placements.at_verifier.items()
            if uri not in skipped
        }
        worked_on = self._reconciler.worked_on
        for session, tracked in list(worked_on.items()):
            if self._placements.running.get(session) is not tracked:
                del worked_on[session]
            elif tracked.is_being_repaired:
                self._reconcile_if_due(tracked)
            elif not (tracked.drafter_failures or tracked.lock.locked()):
                del worked_on[session]
            # Only a check that sees progress clears the count of failures.
            elif tracked.drafter_failures and tracked.placement.verifier in skipped:
                by_verifier.setdefault(tracked.placement.verifier, []).append(tracked)
        for uri, sessions in by_verifier.items():
            if uri not in self._asking:
                self._asking.add(uri)
                self._node.spawn(self._check_verifier(uri, sessions, is_own=uri not in others))

    async def _check_verifier(self, uri: str, sessions: list[Tracked], is_own: bool) -> None:
        verifier = VerifierClient.of(self._node, uri)
        found: dict[bytes, Progress] = {}
        try:
            if self._registry.offers(uri, SUMMARY):
                with suppress(Problem):
                    found = (await self._registry.call(uri, verifier.summary)).by_session()
        finally:
            self._asking.discard(uri)
        for tracked in sessions:
            progress = found.get(tracked.session)
            # A successor is told where the KV is, and only the session's own state has that.
            lacks_kv = progress and is_own and progress.has_kv and tracked.kv is None
            if progress and _is_well(tracked, progress) and not lacks_kv:
                tracked.reached_at = now()
                tracked.note_progress(progress.round, progress.busy)
            else:
                self._reconcile_if_due(tracked)

    def _reconcile_if_due(self, tracked: Tracked) -> None:
        """Reconcile a session in the background, unless it was just created or reconciled."""
        is_due = now() - tracked.checked_at >= self._node.timing.check_s / 2
        if is_due and not tracked.lock.locked():
            self._reconciler.reconcile_soon(tracked)


def _is_well(tracked: Tracked, progress: Progress) -> bool:
    placement = tracked.placement
    return (
        progress.epoch == placement.epoch
        and not tracked.is_being_repaired
        and progress.has_drafter == (placement.drafter is not None)
        and (progress.busy or progress.round > tracked.round)
    )
