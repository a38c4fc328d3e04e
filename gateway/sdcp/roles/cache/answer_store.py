"""Stored answers, which routers keep in the object store through the caches.

Unlike a page, an answer cannot be computed again. So it counts against no budget, a write is
confirmed only once the store has it, and a failure of the store is never reported as a miss.
"""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from sdcp.protocol.wire.problems import NotFound, Unavailable
from sdcp.protocol.wire.q_rows import DENSE_MEDIA_TYPE
from sdcp.rpc.resources import Call
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import NoAnswer, ObjectStore, Response

log = logging.getLogger(__name__)

# A session's id is in hexadecimal here, since some file systems ignore the case of a name.
_NAME = re.compile(r"[0-9a-f]{32}")
_SWEEPS_PER_LIFETIME = 720  # By default, that is one sweep an hour.
_DELETED_AT_ONCE = 16


class AnswerStore:
    def __init__(self, node: Node, store: ObjectStore) -> None:
        self.faults = 0
        self._timing = node.timing
        self._store = store
        self._sweep_at = 0.0

    async def put(self, call: Call) -> None:
        with self._trying("write"):
            await self._store.put(_name(call), call.request.body)

    async def get(self, call: Call) -> Response:
        with self._trying("read"):
            # A longer wait would make a slow store look like a dead cache.
            async with asyncio.timeout(self._timing.call_timeout_s * 2 / 3):
                body = await self._store.get(_name(call))
        if body is None:
            raise NotFound("no such answer")
        return Response(200, body, DENSE_MEDIA_TYPE)

    async def delete(self, call: Call) -> None:
        with self._trying("delete"):
            await self._store.delete(_name(call))

    async def expire(self) -> None:
        """Delete expired answers if a sweep is due. Sweeps list the whole store, so are rare."""
        if now() < self._sweep_at:
            return
        with self._trying("expire"):
            expired = [
                listed.name
                async for listed in self._store.listing()
                if listed.age_s > self._timing.stored_s and _NAME.fullmatch(listed.name)
            ]
            for first in range(0, len(expired), _DELETED_AT_ONCE):
                some = expired[first : first + _DELETED_AT_ONCE]
                await asyncio.gather(*map(self._store.delete, some))
        self._sweep_at = now() + self._timing.stored_s / _SWEEPS_PER_LIFETIME

    @contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except (NoAnswer, TimeoutError) as error:
            self.faults += 1
            metrics.store_faults.inc()
            log.warning("cannot %s stored answers: %r", action, error)
            raise Unavailable("the object store does not answer") from error


def _name(call: Call) -> str:
    if not _NAME.fullmatch(call.name):
        raise NotFound("an answer's name is 32 hexadecimal digits")
    return call.name
