"""The publisher, which copies KV pages from the model to the cache without slowing any session.

Pages wait in a backlog. While any session runs, the worker pauses after each page for long enough
that publishing takes only `limits.publish_share` of the time. Nothing waits for a page to be
published, and one that never is will be computed again if it is wanted.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from cachetools import FIFOCache
from opentelemetry import context

from sdcp.protocol.wire.problems import Problem
from sdcp.roles.cache_client.stored_pages import StoredPages
from sdcp.runtime.node import Node, now
from sdcp_models.interface.messages import SaveReply, SaveRequest

_MOST_HASHES = 8192
_HASHES_A_LOOKUP = 512
_MOST_BYTES_AT_ONCE = 128 << 20
# Getting a page out of Triton costs about as much as putting it in the cache.
_COST_PER_PUT = 2
_IDLE_CHECK_S = 0.1


class PagePublisher:
    def __init__(self, node: Node, stored: StoredPages, sessions: Callable[[], int]) -> None:
        self._node = node
        self._stored = stored
        self._sessions = sessions
        self._backlog: dict[bytes, None] = {}
        self.published: FIFOCache[bytes, None] = FIFOCache(_MOST_HASHES)
        self._publishing_now: set[asyncio.Task[None]] = set()
        self._worker: asyncio.Task[None] | None = None
        self._next_turn_at = 0.0

    def __len__(self) -> int:
        return len(self._backlog) + len(self._publishing_now)

    def offer(self, hashes: Sequence[bytes]) -> None:
        """Queue pages that the model holds. A page that the cache has already is skipped."""
        if not self._stored.usable:
            return
        self._backlog |= dict.fromkeys(hashes[: _MOST_HASHES - len(self._backlog)])
        if self._backlog and (self._worker is None or self._worker.done()):
            self._worker = self._node.spawn(self._work())

    def publish_now(self, hashes: Sequence[bytes]) -> None:
        """Publish the new pages of a long prompt at once, since a failover would miss them most.
        If another session is running, which that could slow, they join the backlog instead.
        """
        count = 0
        if self._stored.usable and self._sessions() <= 1:
            most = _MOST_BYTES_AT_ONCE // self._stored.scheduler.info.page_bytes
            count = max(0, most - len(self._publishing_now))
        for page in hashes[:count]:
            task = self._node.spawn(self._publish(page))
            self._publishing_now.add(task)
            task.add_done_callback(self._publishing_now.remove)
        self.offer(hashes[count:])

    async def _work(self) -> None:
        # The worker serves every session, so it leaves the trace of the one that started it.
        context.attach(context.Context())
        while hashes := list(islice(self._backlog, _HASHES_A_LOOKUP)):
            await self._wait_for_turn()
            levels = await self._stored.levels(hashes, reading=False)
            for page, level in zip(hashes, levels, strict=True):
                if level:
                    self.published[page] = None
                elif self._stored.usable:
                    await self._wait_for_turn()
                    await self._publish(page)
                del self._backlog[page]
            if not all(levels):
                # The first pages are now the next to be evicted, and without them the rest are of
                # no use. Looking the prefix up again makes them the most recently used.
                await self._stored.levels(hashes, reading=False)

    async def _wait_for_turn(self) -> None:
        while self._sessions() and (left_s := self._next_turn_at - now()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(left_s, _IDLE_CHECK_S))

    async def _publish(self, page: bytes) -> None:
        with suppress(Problem):
            reply = await self._stored.scheduler.transfers.submit(SaveRequest(page.hex()))
            if isinstance(reply, SaveReply) and reply.kv:
                started = now()
                await self._stored.put(page, reply.kv)
                self.published[page] = None
                cost_s = _COST_PER_PUT * (now() - started)
                self._next_turn_at = now() + cost_s / self._node.limits.publish_share
