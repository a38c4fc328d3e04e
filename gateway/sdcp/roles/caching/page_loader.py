"""Fetches a prefix's pages, for as long as that is quicker than computing them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile

from sdcp.roles.caching.stored_pages import StoredPages
from sdcp.roles.node import Node, now
from sdcp.roles.scheduling.scheduler import Scheduler

# A rate that stops all fetching is never corrected, so it is forgotten.
_MEMORY_S = 60
_NEWEST_WEIGHT = 0.3
_MOST_AT_ONCE = 8
_GROUP_BYTES = 8 << 20  # small enough for the allocators on the way to reuse their buffers


class PageLoader:
    def __init__(self, node: Node, scheduler: Scheduler, stored: StoredPages) -> None:
        self._node = node
        self._scheduler = scheduler
        self._stored = stored
        self._page_s: dict[int, tuple[float, float]] = {}  # by level: a page's time, and when
        self._loading: dict[bytes, asyncio.Event] = {}  # by the first page

    async def load(
        self, names: Sequence[bytes], adopt: Callable[[list[bytes]], Awaitable[bool]]
    ) -> bool:
        """Hands `adopt` a few pages at a time, in order, while it returns true.

        If another session is loading them already, waits for that instead, and returns false.
        """
        if done := self._loading.get(names[0]):
            await done.wait()
            return False
        self._loading[names[0]] = asyncio.Event()
        try:
            if self._stored.usable:
                await self._load(names, adopt)
        finally:
            self._loading.pop(names[0]).set()
        return True

    async def _load(
        self, names: Sequence[bytes], adopt: Callable[[list[bytes]], Awaitable[bool]]
    ) -> None:
        levels = list(takewhile(bool, await self._stored.levels(names, reading=True)))
        size = max(1, min(_MOST_AT_ONCE, _GROUP_BYTES // self._scheduler.info.page_bytes))

        async def fetch(start: int) -> list[bytes | None]:
            group = names[start : min(start + size, len(levels))]
            pays = group and self._pays(max(levels[start : start + size]))
            return await asyncio.gather(*map(self._stored.get, group if pays else ()))

        ahead = asyncio.create_task(fetch(0))
        try:
            for start in range(0, len(levels), size):
                started, group = now(), await ahead
                ahead = asyncio.create_task(fetch(start + size))  # while the model takes these in
                pages = [page for page in takewhile(bool, group) if page]
                if not (pages and await adopt(pages)) or len(pages) < len(group):
                    return
                self._record(max(levels[start : start + size]), (now() - started) / len(pages))
        finally:
            ahead.cancel()

    def _pays(self, level: int) -> bool:
        computing_s = self._scheduler.times.row_s * self._scheduler.info.page_tokens
        unknown = not computing_s or self._node.limits.kv_cache == "always"
        return unknown or self._usual_s(level) < computing_s

    def _usual_s(self, level: int) -> float:
        seconds, at = self._page_s.get(level, (0, 0))
        return seconds if now() - at < _MEMORY_S else 0

    def _record(self, level: int, seconds: float) -> None:
        # From zero, so that one slow group, such as one that waited for a pass, decides nothing.
        usual_s = self._usual_s(level)
        self._page_s[level] = usual_s + _NEWEST_WEIGHT * (seconds - usual_s), now()
