"""KV pages on their way into and out of a model.

The scheduler sends them before forward passes because they are quick, and in a call of their own so
that they do not distort the measured time of a pass.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from sdcp.roles.scheduling.health import ModelHealth
from sdcp.roles.scheduling.sequence import TokenSequence, settle
from sdcp.runtime.ports import NoAnswer
from sdcp_models.interface.messages import AdoptRequest, Reply, SaveRequest

# Triton passes a call through shared memory, of which a container has 64 MB by default.
MAX_TRANSFER_BYTES = 24 << 20


class PrefixCache(Protocol):
    """KV pages kept outside the model, by the cache gateways. It is like vLLM's KV connector."""

    def worth_fetching(self, sequence: TokenSequence) -> bool: ...

    async def fetch(self, sequence: TokenSequence) -> None:
        """Load as much of the sequence's prefix into the model as the caches have."""

    def on_computed(self, sequence: TokenSequence, keep: int, reused: int, end: int) -> None:
        """Note that a request filled positions `keep` to `end`, `reused` of them from cache."""


class _Transfer(NamedTuple):
    request: AdoptRequest | SaveRequest
    size_bytes: int
    reply: asyncio.Future[Reply]


class Transfers:
    def __init__(self, health: ModelHealth, wake_scheduler: Callable[[], None]) -> None:
        self._health = health
        self._wake_scheduler = wake_scheduler
        self._queue: deque[_Transfer] = deque()

    def __len__(self) -> int:
        return len(self._queue)

    def submit(self, request: AdoptRequest | SaveRequest) -> asyncio.Future[Reply]:
        self._health.require()
        page_bytes = self._health.info.page_bytes
        size = len(request.kv) if isinstance(request, AdoptRequest) else page_bytes
        self._queue.append(_Transfer(request, size, asyncio.get_running_loop().create_future()))
        self._wake_scheduler()
        return self._queue[-1].reply

    async def run(self) -> None:
        """Send as many of the waiting transfers as fit in one call."""
        batch: list[_Transfer] = []
        room = MAX_TRANSFER_BYTES
        while self._queue and (not batch or self._queue[0].size_bytes <= room):
            if not (transfer := self._queue.popleft()).reply.cancelled():
                batch.append(transfer)
                room -= transfer.size_bytes
        replies: Sequence[Reply | NoAnswer]
        try:
            replies = await self._health.run([t.request for t in batch]) if batch else []
        except NoAnswer as error:
            replies = [NoAnswer(str(error)) for _ in batch]
        for transfer, reply in zip(batch, replies, strict=True):
            settle(transfer.reply, reply)
