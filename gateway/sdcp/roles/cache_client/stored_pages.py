"""One model's KV pages at levels 2 and 3 of the cache."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from sdcp.protocol.extensions.resources import Found, Lookup
from sdcp.protocol.stored.pages import Seal
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.limits import MAX_LOOKUP_NAMES
from sdcp.protocol.wire.problems import Malformed, NotFound, Problem, Unavailable
from sdcp.protocol.wire.q_rows import DENSE_MEDIA_TYPE
from sdcp.roles.cache_client.caches import Caches
from sdcp.roles.scheduling.scheduler import Scheduler
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import Request

_NEWEST_WEIGHT = 0.2


class StoredPages:
    def __init__(self, node: Node, caches: Caches, scheduler: Scheduler) -> None:
        self.secret: bytes | None = None
        self.mbps: int | None = None
        """The mean rate of a single transfer, in megabits a second."""
        self._bytes_per_s = 0.0
        self._node = node
        self._caches = caches
        self.scheduler = scheduler

    @property
    def usable(self) -> bool:
        wanted = self._node.limits.kv_cache != "off" and self.scheduler.info.page_bytes
        return bool(wanted and self.secret is not None and self._caches.ranked(""))

    def reference(self, page: bytes) -> str:
        return "/".join(self._place(page))

    async def levels(self, pages: Sequence[bytes], reading: bool) -> list[int]:
        """Return each page's level in the cache, or 0 for a miss. A look-up marks the pages as
        used, in such an order that a prefix is evicted from its end.
        """
        seal, asked = self._seal(), defaultdict(list)
        names = [seal.object_name(page) for page in pages]
        for name in names:
            for cache in self._caches.ranked(name)[:1]:
                asked[cache].append(name)
        found: dict[str, int] = {}

        async def ask(cache: str) -> None:
            with suppress(Problem):
                for start in reversed(range(0, len(asked[cache]), MAX_LOOKUP_NAMES)):
                    some = asked[cache][start : start + MAX_LOOKUP_NAMES]
                    body = codec.encode(Lookup(names=some, reading=reading))
                    request = Request("POST", "lookups", {}, body, codec.MEDIA_TYPE)
                    reply = (await self._caches.send(cache, request)).body
                    found.update(zip(some, codec.decode_small(Found, reply).levels, strict=False))

        await asyncio.gather(*map(ask, asked))
        return [found.get(name, 0) for name in names]

    async def get(self, page: bytes) -> bytes | None:
        started = now()
        with suppress(Problem):
            cache, path = self._place(page)
            try:
                body = (await self._caches.send(cache, Request("GET", path))).body
                self._note_transfer(len(body), started)
                return self._seal().open(page, body)
            except (NotFound, Malformed) as problem:
                self._caches.note_fault(f"{cache}/{path}: {problem}")
                # A damaged page is deleted so that the next publisher replaces it.
                await self._caches.send(cache, Request("DELETE", path))
        return None

    async def put(self, page: bytes, content: bytes | memoryview) -> None:
        started, (cache, path) = now(), self._place(page)
        body = self._seal().close(page, content)
        await self._caches.send(cache, Request("PUT", path, {}, body, DENSE_MEDIA_TYPE))
        self._note_transfer(len(body), started)

    def _seal(self) -> Seal:
        assert self.secret is not None
        return Seal(self.secret, self.scheduler.info.model, self.scheduler.info.kv_format)

    def _place(self, page: bytes) -> tuple[str, str]:
        name = self._seal().object_name(page)
        for cache in self._caches.ranked(name):
            return cache, f"pages/{name}"
        raise Unavailable("no cache is up")

    def _note_transfer(self, size: int, started: float) -> None:
        rate = size / max(now() - started, 1e-6)
        self._bytes_per_s = rate + (1 - _NEWEST_WEIGHT) * ((self._bytes_per_s or rate) - rate)
        self.mbps = round(8 * self._bytes_per_s / 1e6)
