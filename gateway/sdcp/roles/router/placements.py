"""Reads and changes sessions' placements in etcd, and keeps this router's copy of them.

Every change is a compare-and-swap, so of two routers that act at once, one wins.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sdcp.protocol.extensions.resources import Location
from sdcp.protocol.stored.records import Opening
from sdcp.protocol.stored.routing import Placement
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identifiers import parse_session_id, to_base64url
from sdcp.protocol.wire.problems import NotFound, Unavailable
from sdcp.roles.commit_log import CommitLogs
from sdcp.runtime import metrics
from sdcp.runtime.node import now
from sdcp.runtime.ports import Delete, Entry, Holds, Put

_DELETED_AT_ONCE = 16  # A session takes four of the 128 operations that etcd allows.


class Outdated(Unavailable):
    """The session has changed since this router read it, so the caller must read it again."""


@dataclass(eq=False)
class Tracked:
    """A session's placement, and this router's notes on it. Losing the notes does no harm."""

    session: bytes
    placement: Placement
    entry: Entry
    opening: Opening | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    worker: asyncio.Task[None] | None = None
    run_requested: bool = False
    changed_at: float = field(default_factory=now)
    checked_at: float = field(default_factory=now)
    reached_at: float = field(default_factory=now)
    progress_at: float = field(default_factory=now)
    round: int = 0
    kv: str | None = None
    """The last KV page that the verifier has published, from which a successor can load."""
    log_revision: int | None = None
    is_packed: bool = False  # The session's log has been seen to hold packed records.
    needs_drafter: bool = False
    """Whether the session's assigned drafter has stopped working on it, even if it is alive."""
    wants_standby: bool = False
    """Whether the next reconcile must assign a standby drafter while the verifier decodes alone."""
    does_not_pay: bool = False
    """Whether the drafter handed the session back because the target is faster alone."""
    drafter_failures: int = 0
    """The number of drafters that have failed the session since its last round."""
    stalls: int = 0
    found_to_be_stored: bool | None = None

    @property
    def is_being_repaired(self) -> bool:
        """Whether the session awaits a new drafter or a cancellation, which no verifier shows."""
        return self.needs_drafter or self.wants_standby or self.placement.cancelled

    def note_drafter_failure(self) -> None:
        """Mark the drafter for replacement, as it stalled, refused or handed the session back."""
        if not self.needs_drafter:
            self.needs_drafter = True
            self.drafter_failures += 1
            metrics.drafter_setbacks.inc()

    def note_progress(self, round: int, busy: bool | None) -> None:
        if round > self.round and not self.needs_drafter:
            self.drafter_failures = 0
        if round > self.round or busy:
            self.round, self.progress_at = round, now()

    def location(self) -> Location:
        placement = self.placement
        return Location(
            session=self.session,
            epoch=placement.epoch,
            verifier=placement.verifier,
            drafter=placement.drafter,
            finish=placement.finish,
            at_rest=placement.is_at_rest or None,
            counted=placement.counted,
        )


class Placements:
    def __init__(self, logs: CommitLogs) -> None:
        self.prefix = f"{logs.routing}sessions/"
        self.all: dict[bytes, Tracked] = {}
        self.running: dict[bytes, Tracked] = {}
        self.at_verifier: dict[str, dict[bytes, Tracked]] = {}
        """The running sessions, keyed by their verifier's URI and then by their id."""
        # The suspended and the ended sessions are each kept in the order of `changed_at`.
        self.suspended: dict[bytes, Tracked] = {}
        self.ended: dict[bytes, Tracked] = {}
        self.instances: Counter[tuple[str, bytes | None]] = Counter()
        """The number of running sessions at each instance, keyed by its URI and its boot id."""
        self.logs = logs
        self._store = logs.store
        self._creating: dict[bytes, Placement] = {}

    def key(self, session: bytes) -> str:
        return self.prefix + to_base64url(session)

    def counts(self, without: Tracked | None = None) -> Counter[str]:
        """Count the running sessions at each instance, with those that are being created."""
        counts = Counter(p.verifier for key, p in self._creating.items() if key not in self.all)
        for (uri, _), sessions in self.instances.items():
            counts[uri] += sessions
        if without and self.running.get(without.session) is without:
            counts.subtract(uri for uri, _ in without.placement.instances)
        return counts

    # Following the store

    def observe(self, entry: Entry) -> None:
        session = parse_session_id(entry.key.removeprefix(self.prefix))
        tracked = self.all.get(session)
        if tracked and tracked.entry.revision >= entry.revision:
            return
        if entry.value is None:
            self._forget(session)
            return
        placement = codec.decode(Placement, entry.value)
        self._unindex(session)
        if tracked and tracked.placement.suspended:
            tracked.reached_at = now()  # No verifier had to answer during the suspension.
        tracked = self.all[session] = tracked or Tracked(session, placement, entry)
        tracked.placement, tracked.entry = placement, entry
        tracked.changed_at = tracked.progress_at = now()
        if placement.is_at_rest:
            (self.suspended if placement.finish is None else self.ended)[session] = tracked
            tracked.opening = None
        else:
            self.running[session] = tracked
            self.at_verifier.setdefault(placement.verifier, {})[session] = tracked
            self.instances.update(placement.instances)

    def forget_missing(self, snapshot: Sequence[Entry], revision: int) -> None:
        present = {entry.key for entry in snapshot}
        for key in [t.entry.key for t in self.all.values() if t.entry.key not in present]:
            self.observe(Entry(key, None, revision))

    def _forget(self, session: bytes) -> None:
        self._unindex(session)
        self.all.pop(session, None)

    def _unindex(self, session: bytes) -> None:
        self.suspended.pop(session, None)
        self.ended.pop(session, None)
        if tracked := self.running.pop(session, None):
            del (own := self.at_verifier[tracked.placement.verifier])[session]
            if not own:
                del self.at_verifier[tracked.placement.verifier]
            for process in tracked.placement.instances:
                self.instances[process] -= 1
                if not self.instances[process]:
                    del self.instances[process]

    # Reading

    async def find(self, session: bytes) -> Tracked:
        return self.all.get(session) or await self.refresh(session)

    async def refresh(self, session: bytes) -> Tracked:
        known = self.all.get(session)
        if entry := await self._store.get(self.key(session)):
            self.observe(entry)
        elif known:
            self._forget(session)
        if session not in self.all:
            raise NotFound("no such session")
        return self.all[session]

    async def opening(self, tracked: Tracked) -> Opening:
        opening = tracked.opening or await self.logs.opening(tracked.session)
        if opening is None:
            raise NotFound("the session's commit log is gone")
        if tracked.session in self.running:
            tracked.opening = opening
        return opening

    async def is_stored(self, tracked: Tracked) -> bool:
        if tracked.placement.stored is not None:
            return tracked.placement.stored
        if tracked.found_to_be_stored is None:
            attachment = await self.logs.attachment(tracked.session)
            opening = await self.logs.opening(tracked.session)
            tracked.found_to_be_stored = bool(
                opening and (attachment or opening.options.background)
            )
        return tracked.found_to_be_stored

    # Writing

    async def create(
        self, session: bytes, placement: Placement, opening: Opening, attachment: bytes | None
    ) -> bool:
        """Store the contract and prompt before the open. Return False if the session exists."""
        put = Put(self.key(session), codec.encode(placement))
        writes = [put, *self.logs.creation(session, placement.fence, opening)]
        if attachment:
            writes.append(Put(self.logs.attachment_key(session), attachment))
        self._creating[session] = placement
        try:
            outcome = await self._store.transact([self.logs.absent(session)], writes)
        finally:
            self._creating.pop(session, None)
        if outcome.succeeded:
            self.observe(Entry(put.key, put.value, outcome.revision))
            self.all[session].opening = opening
        return outcome.succeeded

    async def change(
        self, tracked: Tracked, changes_to: Callable[[Placement], dict[str, Any]]
    ) -> Placement:
        """Update a placement, retrying if another router wins the race. Return the old one."""
        while True:
            seen = tracked.placement
            if seen.model_copy(update=(changes := changes_to(seen))) == seen:
                return seen
            try:
                await self.update(tracked, seen, **changes)
                return seen
            except Outdated:
                tracked = await self.find(tracked.session)

    async def update(
        self,
        tracked: Tracked,
        seen: Placement,
        more_guards: Sequence[Holds] = (),
        more_writes: Sequence[Put] = (),
        **changes: Any,
    ) -> Placement:
        """Replace `seen`, or raise Outdated. A new epoch's fence is in the same transaction."""
        session, new = tracked.session, seen.model_copy(update=changes)
        if seen != tracked.placement:
            raise Outdated("another router changed the session")
        put = Put(tracked.entry.key, codec.encode(new))
        guards, writes = [Holds(put.key, tracked.entry.value), *more_guards], [put, *more_writes]
        if new.epoch != seen.epoch:
            guards.append(self.logs.held_by(session, seen.fence))
            writes.append(self.logs.fencing(session, new.fence))
        outcome = await self._store.transact(guards, writes)
        if not outcome.succeeded:
            self.observe(outcome.found.get(put.key) or Entry(put.key, None, outcome.revision))
            raise Outdated("another router changed the session")
        self.observe(Entry(put.key, put.value, outcome.revision))
        return new

    async def delete(self, *sessions: Tracked) -> None:
        """Delete sessions and their logs, in batches that other routers hear of in one message."""
        for first in range(0, len(sessions), _DELETED_AT_ONCE):
            batch = sessions[first : first + _DELETED_AT_ONCE]
            deletions = [Delete(tracked.entry.key) for tracked in batch]
            deletions += [own for tracked in batch for own in self.logs.deletion(tracked.session)]
            outcome = await self._store.transact([], deletions)
            for tracked in batch:
                self.observe(Entry(tracked.entry.key, None, outcome.revision))
