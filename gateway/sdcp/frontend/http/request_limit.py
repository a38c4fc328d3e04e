"""Bounds the requests in progress at a front end, those that wait in the queue included."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web

from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import read_body
from sdcp.frontend.request.json_body import MAX_BODY_BYTES
from sdcp.runtime.node import Signal

# A waiting request holds its body in memory, so a large one counts as several.
_BYTES_PER_REQUEST = 256 << 10
# A key under this share of the limit is never refused, so one key cannot shut the others out.
_SURE_SHARE = 1 / 64


class RequestLimit:
    def __init__(self, limit: int, receive_s: float) -> None:
        self.in_progress = 0
        self._limit = limit
        self._receive_s = receive_s
        self._weight = 0
        self._weight_of: Counter[bytes] = Counter()
        self._ended = Signal()

    def require_room(self, tenant_id: bytes) -> None:
        is_sure = self._weight_of[tenant_id] < int(_SURE_SHARE * self._limit)
        if self._weight >= self._limit and not is_sure:
            message = f"The queue is full: its limit is {self._limit} requests in progress."
            raise ApiError(429, message, code="queue_full")

    @asynccontextmanager
    async def counting(self, tenant_id: bytes, http: web.Request) -> AsyncIterator[None]:
        """Count a request in progress. A body of unknown size counts as the largest until read."""
        size = http.content_length or 0
        if http.body_exists and (not size or "Content-Encoding" in http.headers):
            with self._holding(tenant_id, MAX_BODY_BYTES):
                size = len(await read_body(http, self._receive_s))
        with self._holding(tenant_id, size):
            yield

    @contextmanager
    def _holding(self, tenant_id: bytes, size: int) -> Iterator[None]:
        weight = 1 + size // _BYTES_PER_REQUEST
        self.in_progress += 1
        self._weight_of[tenant_id] += weight
        self._weight += weight
        try:
            yield
        finally:
            self.in_progress -= 1
            self._weight_of[tenant_id] -= weight
            self._weight -= weight
            self._ended.notify()

    async def wait_for_none(self, timeout_s: float) -> None:
        await self._ended.wait_for(lambda: not self.in_progress, timeout_s)
