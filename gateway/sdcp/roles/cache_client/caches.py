"""The cluster's caches, as one gateway sees them: which are up, and which keeps a name."""

import asyncio
import logging
from contextlib import suppress
from hashlib import sha256

from sdcp.protocol.wire.problems import Unavailable
from sdcp.rpc.peers import exchange
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, backoff
from sdcp.runtime.ports import NoAnswer, Request, Response

log = logging.getLogger(__name__)

_PROBE = Request("GET", "objects/probe")  # Any answer, even a 404, shows that a cache is up.


class Caches:
    """The cache gateways. A failed one is skipped until it answers a probe, so hangs cost once."""

    def __init__(self, node: Node) -> None:
        self.uris = node.caches
        self.faults = 0
        self._node = node
        self._down: dict[str, None] = {}

    def ranked(self, name: str) -> list[str]:
        """Return the caches that are up, led by the one that should keep this name. The order is by
        rendezvous hashing, so every gateway agrees, and losing a cache moves only its own names.
        """
        # A cache is scored by its place in the list, so it keeps its pages if its address changes.
        scored = ((sha256(f"{i} {name}".encode()).digest(), c) for i, c in enumerate(self.uris))
        return [cache for _, cache in sorted(scored) if cache not in self._down]

    def note_fault(self, what: str) -> None:
        self.faults += 1
        metrics.cache_faults.inc()
        log.warning("cache fault %d: %s", self.faults, what)

    async def send(self, cache: str, request: Request, extra_s: float = 0) -> Response:
        if cache in self._down:
            raise Unavailable(f"{cache} is down")
        timeout_s = self._node.timing.call_timeout_s + extra_s
        try:
            return await exchange(self._node.transport, cache, request, timeout_s)
        except NoAnswer as error:
            if cache not in self._down:
                self._down[cache] = None
                self.note_fault(str(error))
                self._node.spawn(self._await_return(cache))
            # This must not be NoAnswer, which a caller would take for silence from its own peer.
            raise Unavailable(str(error)) from error

    async def _await_return(self, cache: str) -> None:
        pauses = backoff(most_s=self._node.timing.check_s)
        while cache in self._down:
            await asyncio.sleep(next(pauses))
            with suppress(NoAnswer):
                await self._node.transport.send(cache, _PROBE, self._node.timing.call_timeout_s)
                del self._down[cache]
