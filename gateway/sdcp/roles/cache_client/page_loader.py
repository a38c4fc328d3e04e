"""The loader that fetches a prefix's KV pages for as long as that is quicker than prefill."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile

from cachetools import TTLCache

from sdcp.roles.cache_client.stored_pages import StoredPages
from sdcp.runtime.node import Node, now

# A measurement so slow that it stops all fetching could never be corrected, so it expires.
_MEMORY_S = 60
_NEWEST_WEIGHT = 0.3
_MOST_AT_ONCE = 8
_GROUP_BYTES = 8 << 20  # A group is small enough for allocators on its way to reuse their buffers.

_Adopt = Callable[[list[bytes]], Awaitable[bool]]


class PageLoader:
    def __init__(self, node: Node, stored: StoredPages) -> None:
        self._node = node
        self._scheduler = stored.scheduler
        self._stored = stored
        self._page_s: TTLCache[int, float] = TTLCache(math.inf, _MEMORY_S, timer=now)
        """The usual time to fetch a page, keyed by the level of the cache that has it."""
        self._loading: dict[bytes, asyncio.Event] = {}  # The key is a load's first page.

    async def load(self, hashes: Sequence[bytes], adopt: _Adopt) -> bool:
        """Fetch the pages a few at a time, and hand them to `adopt` until it returns false.

        If another session is loading them already, this waits for that instead, and returns false.
        """
        if done := self._loading.get(hashes[0]):
            await done.wait()
            return False
        self._loading[hashes[0]] = asyncio.Event()
        try:
            if self._stored.usable:
                await self._load(hashes, adopt)
        finally:
            self._loading.pop(hashes[0]).set()
        return True

    async def _load(self, hashes: Sequence[bytes], adopt: _Adopt) -> None:
        levels = list(takewhile(bool, await self._stored.levels(hashes, reading=True)))
        size = max(1, min(_MOST_AT_ONCE, _GROUP_BYTES // self._scheduler.info.page_bytes))

        async def fetch(start: int) -> list[bytes | None]:
            group = hashes[start : min(start + size, len(levels))]
            worthwhile = group and self._is_quicker_than_prefill(max(levels[start : start + size]))
            return await asyncio.gather(*map(self._stored.get, group if worthwhile else ()))

        ahead = asyncio.create_task(fetch(0))
        try:
            for start in range(0, len(levels), size):
                started, group = now(), await ahead
                # The next group is fetched while the model takes this one in.
                ahead = asyncio.create_task(fetch(start + size))
                pages = [page for page in takewhile(bool, group) if page]
                if not (pages and await adopt(pages)) or len(pages) < len(group):
                    return
                self._record(max(levels[start : start + size]), (now() - started) / len(pages))
        finally:
            ahead.cancel()

    def _is_quicker_than_prefill(self, level: int) -> bool:
        computing_s = self._scheduler.times.row_s * self._scheduler.info.page_tokens
        unknown = not computing_s or self._node.limits.kv_cache == "always"
        return unknown or self._page_s.get(level, 0) < computing_s

    def _record(self, level: int, seconds: float) -> None:
        # The average starts from zero, so that one group that waited for a pass decides nothing.
        usual_s = self._page_s.get(level, 0)
        self._page_s[level] = usual_s + _NEWEST_WEIGHT * (seconds - usual_s)
