"""The router frees space in etcd: it archives or deletes ended sessions, and compacts history."""

import logging
from collections.abc import Iterable
from itertools import takewhile

from sdcp.roles.commit_log import ALL_CLUSTERS
from sdcp.roles.router.placements import Placements, Tracked
from sdcp.roles.router.resting.archiver import Archiver
from sdcp.roles.router.work_sharing import WorkSharing
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import STORE_FULL, STORE_SHARED, Holds, NoAnswer

log = logging.getLogger(__name__)


class Janitor:
    def __init__(
        self, node: Node, placements: Placements, sharing: WorkSharing, archiver: Archiver
    ) -> None:
        self._sharing = sharing
        self._archiver = archiver
        self._timing = node.timing
        self._placements = placements
        self._logs = placements.logs
        self._compact_to = 0
        self._compaction_fault: str | None = None
        self._was_full = False
        self._quiet: dict[bytes, tuple[int, float]] = {}
        """The last revision of each log that has no placement, and when that was first seen."""

    async def store_ended(self) -> None:
        """Archive sessions that ended `linger_s` ago, when no verifier still repacks the log."""
        ended = self._ended_for(
            min(self._timing.linger_s, self._timing.retention_s),
            among=(t for t in self._placements.ended.values() if t.placement.stored is not False),
        )
        await self._archiver.move([t for t in ended if await self._placements.is_stored(t)])

    async def delete_ended(self) -> None:
        """Delete expired sessions. One that awaits the object store stays for all of `stored_s`."""
        placements, expired_before = self._placements, now() - self._timing.stored_s
        due = [
            tracked
            for tracked in self._ended_for(self._timing.retention_s, placements.ended.values())
            if tracked.changed_at < expired_before or not await placements.is_stored(tracked)
        ]
        await placements.delete(*due)

    def _ended_for(self, seconds: float, among: Iterable[Tracked]) -> list[Tracked]:
        """Return this router's share of the sessions whose whole group ended `seconds` ago."""
        ended_before, is_own = now() - seconds, self._sharing.own_sessions()

        def has_expired(tracked: Tracked) -> bool:
            return tracked.placement.finish is not None and tracked.changed_at < ended_before

        if due := [t for t in takewhile(has_expired, among) if is_own(_group(t))]:
            retained = {_group(t) for t in self._placements.all.values() if not has_expired(t)}
            due = [tracked for tracked in due if _group(tracked) not in retained]
        return due

    async def delete_orphans(self) -> None:
        """Delete the logs that a router other than ours has opened, once they stop growing."""
        logs, quiet = self._logs, {}
        silent_before = now() - self._timing.abandon_s - self._timing.retention_s
        for session in await logs.sessions():
            if session in self._placements.all:
                continue
            revision = await logs.last_revision(session)
            known, since = self._quiet.get(session, (None, now()))
            quiet[session] = revision, since if known == revision else now()
            if quiet[session][1] < silent_before:
                unplaced = Holds(self._placements.key(session), None)
                await logs.store.transact([unplaced], logs.deletion(session))
        self._quiet = quiet

    async def compact(self) -> None:
        """Drop etcd's history from before the last call, which leaves watchers time to catch up.

        etcd can compact only all of its keys, and another program may need the history of its own.
        """
        store = self._logs.store
        revision, self._compact_to = self._compact_to, await store.revision()
        if not revision:
            return
        fault = None
        try:
            if await store.may_hold_keys_outside(ALL_CLUSTERS):
                fault = STORE_SHARED
            else:
                await store.compact(revision)
        except NoAnswer as error:
            fault = (
                f"cannot compact etcd ({error}). If it has authentication on, give this router's "
                "user the root role, or start etcd with --auto-compaction-retention"
            )
        if fault and fault != self._compaction_fault:
            log.warning("%s", fault)
        self._compaction_fault = fault

    async def report_space(self) -> None:
        is_full = self._logs.store.is_full
        if is_full and not self._was_full:
            log.warning("%s", STORE_FULL)
        elif self._was_full and not is_full:
            log.info("etcd takes writes again")
        self._was_full = is_full


def _group(tracked: Tracked) -> bytes:
    return tracked.placement.group or tracked.session
