"""The sessions in the object store, which a router reaches through the caches.

A session is written through one cache. The caches may each have a store of their own, and the one
that ranks first for a session may have been down at the time, so a reader tries them all. A session
is missing only if every cache says so.

A deletion first leaves a mark in etcd, which hides the session at once. That covers a cache that is
down, and a write of the session that another router still has under way. The janitor deletes the
object again, and removes the mark once every cache has confirmed and no such write can still land.
"""

import asyncio
import logging
from contextlib import suppress

from sdcp.protocol.stored.ended_session import StoredSession
from sdcp.protocol.stored.records import Stored
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identifiers import NO_SESSION, parse_session_id, to_base64url
from sdcp.protocol.wire.problems import Malformed, NotFound, Problem, TooLarge, Unavailable
from sdcp.protocol.wire.q_rows import DENSE_MEDIA_TYPE
from sdcp.roles.cache_client.caches import Caches
from sdcp.roles.commit_log import CommitLogs
from sdcp.roles.router.work_sharing import WorkSharing
from sdcp.runtime.node import Node, about, now
from sdcp.runtime.ports import Delete, Put, Request

log = logging.getLogger(__name__)


class StoredSessions:
    def __init__(self, node: Node, logs: CommitLogs, caches: Caches, sharing: WorkSharing) -> None:
        self._timing = node.timing
        self._etcd = logs.store
        self._marks = f"{logs.root}deleted/"
        self._caches = caches
        self._sharing = sharing
        self._marked_at: dict[str, float] = {}
        """The time at which this router first saw each deletion mark, keyed by its etcd key."""

    async def write(self, stored: StoredSession) -> None:
        path = _path(stored.session)
        request = Request("PUT", path, {}, stored.to_bytes(), DENSE_MEDIA_TYPE)
        failure: Problem = Unavailable("no cache is up")
        for cache in self._caches.ranked(path):
            try:
                await self._caches.send(cache, request, self._timing.model_timeout_s)
                return
            except TooLarge:
                raise
            except Problem as problem:
                failure = problem
        raise failure

    async def read(self, session: bytes) -> StoredSession:
        failure: Problem = NotFound("no such session")
        if session == NO_SESSION or await self._etcd.get(self._mark(session)):
            raise failure
        up = self._caches.ranked(path := _path(session))
        if len(up) < len(self._caches.uris):
            failure = Unavailable("a cache that may hold the stored answer is down")
        for cache in up:
            try:
                response = await self._caches.send(cache, Request("GET", path))
                return StoredSession.from_bytes(session, response.body)
            except NotFound:
                continue
            except Malformed as damage:
                # A crash may have torn a write that was then made again through another cache.
                log.warning("its stored copy is damaged: %s", damage, extra=about(session))
                failure = Problem("the stored answer is damaged")
            except Problem:
                failure = Unavailable("the stored answers cannot be read at the moment")
        raise failure

    async def delete(self, session: bytes) -> None:
        await self._etcd.transact([], [Put(self._mark(session), codec.encode(Stored()))])
        await self._delete_everywhere(session)

    async def finish_deletions(self) -> None:
        marks, _ = await self._etcd.scan(self._marks)
        self._marked_at = {mark.key: self._marked_at.get(mark.key, now()) for mark in marks}
        # A cache tries a write twice, and each try may take `model_timeout_s`.
        before = now() - self._timing.retention_s - 2 * self._timing.model_timeout_s
        is_own = self._sharing.own_sessions()
        for key, marked_at in self._marked_at.items():
            session = parse_session_id(key.removeprefix(self._marks))
            if marked_at < before and is_own(session) and await self._delete_everywhere(session):
                await self._etcd.transact([], [Delete(key)])

    async def _delete_everywhere(self, session: bytes) -> bool:
        """Delete a session's object at every cache, and return whether all have confirmed."""

        async def delete_at(cache: str) -> bool:
            with suppress(Problem):
                await self._caches.send(cache, Request("DELETE", _path(session)))
                return True
            return False

        return all(await asyncio.gather(*map(delete_at, self._caches.uris)))

    def _mark(self, session: bytes) -> str:
        return self._marks + to_base64url(session)


def _path(session: bytes) -> str:
    return f"answers/{session.hex()}"
