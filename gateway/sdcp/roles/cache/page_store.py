"""Level 3 of the cache: KV pages in an object store, under a byte budget and a time limit."""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from sdcp.roles.cache.page_index import PageIndex
from sdcp.runtime import metrics
from sdcp.runtime.node import now
from sdcp.runtime.ports import NoAnswer, ObjectStore

log = logging.getLogger(__name__)

PAGE_NAME = re.compile(r"[0-9a-f]{64}")
_MOST_WRITES = 32


class PageStore:
    """The KV pages in an object store, indexed in memory from a listing. After a failed write the
    store's size is in doubt, so nothing more is written until it has been listed again.
    """

    def __init__(self, store: ObjectStore, budget_bytes: int, lifetime_s: float) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self.faults = 0
        self.readable = self.writable = False
        self._store = store
        self._sizes = PageIndex[int]()
        self._lifetime_s = lifetime_s
        self._writing: set[str] = set()
        self._making_room = asyncio.Lock()

    def holds(self, name: str) -> bool:
        return self.readable and name in self._sizes.by_use

    def touch(self, name: str) -> None:
        self._sizes.touch(name)

    async def refresh_index(self) -> None:
        if (self.readable and self.writable) or self._writing:
            return
        self.writable = False
        try:
            # An object that is not named like a page is not ours to count or delete.
            pages = [page async for page in self._store.listing() if PAGE_NAME.fullmatch(page.name)]
            known, self._sizes = self._sizes.by_use, PageIndex()
            for page in sorted(pages, key=lambda page: -page.age_s):
                self._sizes.add(page.name, page.size, now() - page.age_s)
            for name in known:
                self.touch(name)
            self.used_bytes, self.readable = sum(self._sizes.by_use.values()), True
            await self._make_room(0)
            self.writable = True
        except NoAnswer as error:
            self._note_fault("list", error)

    async def expire(self) -> None:
        """Delete old pages, however lately used. A page that is still wanted is published again."""
        for name in self._sizes.added_before(now() - self._lifetime_s):
            if self.writable:
                await self.discard(name)

    async def read(self, name: str) -> bytes | None:
        if not self.holds(name):
            return None
        try:
            body = await self._store.get(name)
        except NoAnswer as error:
            self.readable = False
            self._note_fault("read", error)
            return None
        if body is None and name in self._sizes.by_use:
            self.used_bytes -= self._sizes.pop(name)
            self._note_fault("read", f"{name} has gone")
        return body

    async def write(self, name: str, body: bytes) -> None:
        busy = name in self._writing or len(self._writing) >= _MOST_WRITES
        if not self.writable or busy or name in self._sizes.by_use:
            return
        with self._changing(name, "write"):
            if await self._make_room(len(body)):
                await self._store.put(name, body)
                self._sizes.add(name, len(body), now())

    async def discard(self, name: str) -> None:
        if name in self._sizes.by_use:
            with self._changing(name, "delete"):
                await self._delete(name)

    @contextmanager
    def _changing(self, name: str, action: str) -> Iterator[None]:
        self._writing.add(name)
        try:
            yield
        except NoAnswer as error:
            self.writable = False
            self._note_fault(action, error)
        finally:
            self._writing.discard(name)

    async def _make_room(self, size: int) -> bool:
        """Evict pages until `size` bytes fit, and reserve them. Return whether they fit."""
        async with self._making_room:
            while self._sizes.by_use and size <= self.budget_bytes < self.used_bytes + size:
                await self._delete(next(iter(self._sizes.by_use)))
            fits = self.used_bytes + size <= self.budget_bytes
            self.used_bytes += size * fits
            return fits

    async def _delete(self, name: str) -> None:
        size = self._sizes.pop(name)
        await self._store.delete(name)
        self.used_bytes -= size

    def _note_fault(self, action: str, error: object) -> None:
        self.faults += 1
        metrics.store_faults.inc()
        log.warning("store fault %d: cannot %s: %s", self.faults, action, error)
