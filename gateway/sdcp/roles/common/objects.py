"""Objects in the cache, as the other roles reach them."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sdcp.ports import Request, Response
from sdcp.protocol.digests import unpack_tokens
from sdcp.protocol.problems import BadContract, NotFound, Problem, QUnavailable, Unavailable
from sdcp.protocol.q_rows import DENSE_MEDIA_TYPE, SPARSE_MEDIA_TYPE, QRows
from sdcp.roles.common.node import Node
from sdcp.roles.common.peers import exchange

_OBJECT_PATH = re.compile(r"objects/[\w-][\w.-]*", re.ASCII)


class Objects:
    def __init__(self, node: Node) -> None:
        self._node = node

    @asynccontextmanager
    async def leased(self, rows: QRows) -> AsyncIterator[str]:
        """A reference to the rows, which are released afterwards, even after a cancellation."""
        publishing = self._node.spawn(self._publish(rows))

        async def release() -> None:
            await self._follow("DELETE", await publishing)

        try:
            yield await asyncio.shield(publishing)
        finally:
            self._node.spawn(release())

    async def _publish(self, rows: QRows) -> str:
        """At the first cache that takes them."""
        name = f"q-{self._node.rng.randbytes(16).hex()}"
        lease = {"lease_ms": str(round(1000 * self._node.timing.lease_s))}
        request = Request("PUT", f"objects/{name}", lease, rows.to_sparse(), SPARSE_MEDIA_TYPE)
        failure: Problem = Unavailable("no cache is configured")
        for cache in self._node.caches:
            try:
                await self._send(cache, request)
            except Problem as problem:
                failure = problem
            else:
                return f"{cache}/{request.path}"
        raise failure

    async def fetch_q(self, reference: str, vocab: int) -> QRows:
        try:
            response = await self._follow("GET", reference, f"{SPARSE_MEDIA_TYPE}, */*")
        except Problem as problem:
            raise QUnavailable(f"q_rows could not be fetched: {problem}") from problem
        if response.content_type == SPARSE_MEDIA_TYPE:
            return QRows.from_sparse(response.body)
        return QRows.from_dense(response.body, vocab)

    async def tokens(self, prompt: list[int] | str) -> list[int]:
        """A prompt, whether it came by value or by reference."""
        if isinstance(prompt, list):
            return prompt
        try:
            return unpack_tokens((await self._follow("GET", prompt, DENSE_MEDIA_TYPE)).body)
        except Problem as problem:
            kind = Unavailable if problem.transient else BadContract
            raise kind(f"the prompt could not be fetched: {problem}") from problem

    async def _follow(self, method: str, reference: str, accept: str = "") -> Response:
        for cache in self._node.caches:
            path = reference.removeprefix(f"{cache}/")
            if path != reference and _OBJECT_PATH.fullmatch(path):
                return await self._send(cache, Request(method, path, accept=accept))
        raise NotFound("the reference is not an object of a configured cache")

    async def _send(self, cache: str, request: Request) -> Response:
        node = self._node
        return await exchange(node.transport, cache, request, node.timing.call_timeout_s)
