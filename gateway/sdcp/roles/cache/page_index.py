"""The order in which both levels of the cache give up their KV pages."""

from collections import OrderedDict
from itertools import takewhile
from typing import Generic, TypeVar

T = TypeVar("T")


class PageIndex(Generic[T]):
    """A value for each page, in LRU order for eviction and in order of age for expiry."""

    def __init__(self) -> None:
        self.by_use: OrderedDict[str, T] = OrderedDict()
        self._added_at: OrderedDict[str, float] = OrderedDict()

    def add(self, name: str, value: T, at: float) -> None:
        """Add a page that is not in the index, and is no older than any that is."""
        self.by_use[name], self._added_at[name] = value, at

    def touch(self, name: str) -> None:
        if name in self.by_use:
            self.by_use.move_to_end(name)

    def pop(self, name: str) -> T:
        del self._added_at[name]
        return self.by_use.pop(name)

    def added_before(self, moment: float) -> list[str]:
        return list(takewhile(lambda name: self._added_at[name] < moment, self._added_at))
