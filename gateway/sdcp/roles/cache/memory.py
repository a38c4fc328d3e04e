"""Level 2 of the cache: leased objects and KV pages in memory, under one byte budget."""

from collections import deque
from dataclasses import dataclass

from sdcp.protocol.wire.problems import Overloaded, TooLarge
from sdcp.roles.cache.page_index import PageIndex
from sdcp.runtime.node import now

_OVERHEAD_BYTES = 512  # Each object is charged this, so the budget also bounds their number.
_REMEMBERED_READS = 4096


@dataclass(frozen=True, slots=True)
class Leased:
    body: bytes
    sparse: bool
    owner: str
    expires_at: float


class Memory:
    """A cache's memory, where leased objects stay until they expire and KV pages fill the rest."""

    def __init__(self, budget_bytes: int, page_lifetime_s: float) -> None:
        self.budget_bytes = budget_bytes
        self._page_lifetime_s = page_lifetime_s
        self.leased: dict[str, Leased] = {}
        self.leased_bytes = 0
        self._pages = PageIndex[bytes]()
        self._page_bytes = 0
        self._wanted_once: deque[str] = deque(maxlen=_REMEMBERED_READS)

    @property
    def used_bytes(self) -> int:
        return self.leased_bytes + self._page_bytes

    def find(self, name: str) -> Leased | None:
        found = self.leased.get(name)
        return found if found and now() < found.expires_at else None

    def lease(self, name: str, new: Leased) -> None:
        size, previous = _size(name, new.body), self.leased.get(name)
        if size > self.budget_bytes:
            raise TooLarge(f"the cache holds {self.budget_bytes} bytes in all")
        freed = _size(name, previous.body) if previous else 0
        if self.leased_bytes + size - freed > self.budget_bytes:
            raise Overloaded("the cache is full of leased objects")
        self.leased[name] = new
        self.leased_bytes += size - freed
        self._evict()

    def release(self, name: str) -> None:
        if removed := self.leased.pop(name, None):
            self.leased_bytes -= _size(name, removed.body)

    async def expire(self) -> None:
        for name in [name for name in self.leased if not self.find(name)]:
            self.release(name)
        for name in self._pages.added_before(now() - self._page_lifetime_s):
            self.drop(name)

    def page(self, name: str) -> bytes | None:
        return self._pages.by_use.get(name)

    def touch(self, name: str) -> None:
        self._pages.touch(name)

    def keep(self, name: str, body: bytes) -> None:
        self.drop(name)
        self._pages.add(name, body, now())
        self._page_bytes += _size(name, body)
        self._evict()

    def keep_if_wanted_again(self, name: str, body: bytes) -> None:
        """Keep a page from the store only on its second read, since most are read only once."""
        if name in self._wanted_once:
            self.keep(name, body)
        else:
            self._wanted_once.append(name)

    def drop(self, name: str) -> None:
        if name in self._pages.by_use:
            self._page_bytes -= _size(name, self._pages.pop(name))

    def _evict(self) -> None:
        while self.used_bytes > self.budget_bytes:
            self.drop(next(iter(self._pages.by_use)))


def _size(name: str, body: bytes) -> int:
    return len(name) + len(body) + _OVERHEAD_BYTES
