"""Copies KV pages from the model to the cache, in time that no answer needs."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from sdcp.protocol.problems import Problem
from sdcp.roles.caching.stored_pages import StoredPages
from sdcp.roles.node import Node, now
from sdcp.roles.scheduling.scheduler import Scheduler
from sdcp_models.interface.messages import SaveReply, SaveRequest

_MOST_NAMES = 8192
_NAMES_A_LOOKUP = 512
_MOST_BYTES_AT_ONCE = 128 << 20
# Getting a page out of Triton costs about as much as putting it in the cache.
_COST_PER_PUT = 2
_IDLE_CHECK_S = 0.1


class PagePublisher:
    """Nothing waits for it, and whatever it fails to publish is computed again if wanted."""

    def __init__(
        self, node: Node, scheduler: Scheduler, stored: StoredPages, sessions: Callable[[], int]
    ) -> None:
        self._node = node
        self._scheduler = scheduler
        self._stored = stored
        self._sessions = sessions
        self._backlog: dict[bytes, None] = {}
        self._published: OrderedDict[bytes, None] = OrderedDict()
        self._publishing_now = 0
        self._worker: asyncio.Task[None] | None = None
        self._next_turn_at = 0.0

    def __len__(self) -> int:
        return len(self._backlog) + self._publishing_now

    def has_published(self, name: bytes) -> bool:
        return name in self._published

    def offer(self, names: Sequence[bytes]) -> None:
        """Pages that the model holds, and the cache may hold already."""
        if not self._stored.usable:
            return
        self._backlog |= dict.fromkeys(names[: _MOST_NAMES - len(self._backlog)])
        if self._backlog and (self._worker is None or self._worker.done()):
            self._worker = self._node.spawn(self._work())

    def publish_now(self, names: Sequence[bytes]) -> None:
        """The fresh pages of a long prompt, which a failover would miss most. They go at once,
        unless that could slow another session.
        """
        count = 0
        if self._stored.usable and self._sessions() <= 1:
            count = max(
                0, _MOST_BYTES_AT_ONCE // self._scheduler.info.page_bytes - self._publishing_now
            )
        for name in names[:count]:
            self._publishing_now += 1
            self._node.spawn(self._publish(name)).add_done_callback(self._on_published_now)
        self.offer(names[count:])

    def _on_published_now(self, _: object) -> None:
        self._publishing_now -= 1

    async def _work(self) -> None:
        while names := list(islice(self._backlog, _NAMES_A_LOOKUP)):
            await self._wait_for_turn()
            levels = await self._stored.levels(names, reading=False)
            for name, level in zip(names, levels, strict=True):
                if level:
                    self._note_published(name)
                elif self._stored.usable:
                    await self._wait_for_turn()
                    await self._publish(name)
                del self._backlog[name]
            if not all(levels):
                # The first pages are now the oldest, and without them the rest are of no use.
                await self._stored.levels(names, reading=False)

    async def _wait_for_turn(self) -> None:
        while self._sessions() and (left_s := self._next_turn_at - now()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(left_s, _IDLE_CHECK_S))

    async def _publish(self, name: bytes) -> None:
        with suppress(Problem):
            reply = await self._scheduler.transfers.submit(SaveRequest(name.hex()))
            if isinstance(reply, SaveReply) and reply.kv:
                started = now()
                await self._stored.put(name, reply.kv)
                self._note_published(name)
                cost_s = _COST_PER_PUT * (now() - started)
                self._next_turn_at = now() + cost_s / self._node.limits.publish_share

    def _note_published(self, name: bytes) -> None:
        self._published[name] = None
        if len(self._published) > _MOST_NAMES:
            self._published.popitem(last=False)
