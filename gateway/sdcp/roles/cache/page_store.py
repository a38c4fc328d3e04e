"""Level 3: pages in an object store, under a byte budget."""

import asyncio
import logging
import re
from collections import OrderedDict

from sdcp import metrics
from sdcp.ports import NoAnswer, ObjectStore

log = logging.getLogger(__name__)

PAGE_NAME = re.compile(r"[0-9a-f]{64}")
_MOST_WRITES = 32


class PageStore:
    """The index of pages is kept in memory, and is rebuilt by listing the store. After a failed
    write the store's size is in doubt, so nothing more is written until it has been listed again.
    """

    def __init__(self, store: ObjectStore, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self.faults = 0
        self.readable = self.writable = False
        self._store = store
        self._sizes: OrderedDict[str, int] = OrderedDict()  # The oldest use comes first.
        self._writing: dict[str, None] = {}
        self._making_room = asyncio.Lock()

    def holds(self, name: str) -> bool:
        return self.readable and name in self._sizes

    def touch(self, name: str) -> None:
        if name in self._sizes:
            self._sizes.move_to_end(name)

    async def refresh_index(self) -> None:
        if (self.readable and self.writable) or self._writing:
            return
        self.writable = False
        try:
            # An object that is not named like a page is not ours to count or delete.
            listed = {n: size for n, size in await self._store.sizes() if PAGE_NAME.fullmatch(n)}
            known, self._sizes = list(self._sizes), OrderedDict(listed)
            for name in known:
                self.touch(name)
            self.used_bytes, self.readable = sum(listed.values()), True
            await self._make_room(0)
        except NoAnswer as error:
            self._note_fault("list", error)
        else:
            self.writable = True

    async def read(self, name: str) -> bytes | None:
        if not self.holds(name):
            return None
        try:
            body = await self._store.get(name)
        except NoAnswer as error:
            self.readable = False
            self._note_fault("read", error)
            return None
        if body is None and name in self._sizes:
            self.used_bytes -= self._sizes.pop(name)
            self._note_fault("read", f"{name} has gone")
        return body

    async def write(self, name: str, body: bytes) -> None:
        busy = name in self._writing or len(self._writing) >= _MOST_WRITES
        if not self.writable or busy or name in self._sizes:
            return
        self._writing[name] = None
        try:
            if await self._make_room(len(body)):
                await self._store.put(name, body)
                self._sizes[name] = len(body)
        except NoAnswer as error:
            self.writable = False
            self._note_fault("write", error)
        finally:
            self._writing.pop(name, None)

    async def discard(self, name: str) -> None:
        if name in self._sizes:
            self._writing[name] = None
            try:
                await self._delete(name)
            except NoAnswer as error:
                self.writable = False
                self._note_fault("delete", error)
            finally:
                self._writing.pop(name, None)

    async def _make_room(self, size: int) -> bool:
        """Evict pages until `size` bytes fit, and reserve them. Return whether they fit."""
        async with self._making_room:
            while self._sizes and size <= self.budget_bytes < self.used_bytes + size:
                await self._delete(next(iter(self._sizes)))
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
