"""The leased objects that messages refer to: q rows and tokens."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from hashlib import sha256
from typing import TypeVar

from sdcp.protocol.wire.digests import pack_tokens, unpack_tokens
from sdcp.protocol.wire.problems import BadContract, NotFound, Problem, QUnavailable, Unavailable
from sdcp.protocol.wire.q_rows import DENSE_MEDIA_TYPE, SPARSE_MEDIA_TYPE, QRows
from sdcp.roles.cache_client.caches import Caches
from sdcp.runtime.node import Node
from sdcp.runtime.ports import NoAnswer, Request, Response

T = TypeVar("T")

_OBJECT_PATH = re.compile(r"objects/[\w-][\w.-]*", re.ASCII)
# Our names hold the body's digest, and a random part so that each lease has one holder.
_OUR_NAME = re.compile(r"/objects/sha256-([0-9a-f]{64})-\w+$")
_CHUNKS_BY_VALUE = 4


class Objects:
    def __init__(self, node: Node, caches: Caches) -> None:
        self.most_by_value = _CHUNKS_BY_VALUE * node.limits.cpu_chunk
        self._node = node
        self._caches = caches

    @asynccontextmanager
    async def leased(self, body: bytes, content_type: str) -> AsyncIterator[str]:
        """Put the body in a cache and yield its URI. The lease ends even after a cancellation."""
        publishing = self._node.spawn(self._publish(body, content_type))

        async def release() -> None:
            await self._follow("DELETE", await publishing)

        try:
            yield await asyncio.shield(publishing)
        finally:
            self._node.spawn(release())

    @asynccontextmanager
    async def leased_tokens(self, tokens: list[int]) -> AsyncIterator[str | None]:
        """Put the tokens in a cache and yield their URI, or yield None if no cache takes them."""
        async with AsyncExitStack() as stack:
            reference = None
            with suppress(Problem):
                lease = self.leased(pack_tokens(tokens), DENSE_MEDIA_TYPE)
                reference = await stack.enter_async_context(lease)
            yield reference

    async def send_prompt(
        self, prompt: list[int], send: Callable[[list[int] | str], Awaitable[T]]
    ) -> T:
        """Send a long prompt by reference and, if that fails for any reason, by value."""
        if len(prompt) > self.most_by_value:
            async with self.leased_tokens(prompt) as reference:
                try:
                    return await send(reference or prompt)
                except (BadContract, Unavailable) as problem:
                    if reference is None or isinstance(problem, NoAnswer):
                        raise
        return await send(prompt)

    async def fetch_q(self, reference: str, vocab: int) -> QRows:
        try:
            response = await self._fetch(reference, f"{SPARSE_MEDIA_TYPE}, */*")
        except Problem as problem:
            raise QUnavailable(f"q_rows could not be fetched: {problem}") from problem
        if response.content_type == SPARSE_MEDIA_TYPE:
            return QRows.from_sparse(response.body)
        return QRows.from_dense(response.body, vocab)

    async def tokens(self, tokens: list[int] | str) -> list[int]:
        """Return a message's tokens, fetching them from a cache if the message has only a URI."""
        if isinstance(tokens, list):
            return tokens
        try:
            return unpack_tokens((await self._fetch(tokens, DENSE_MEDIA_TYPE)).body)
        except Problem as problem:
            kind = Unavailable if problem.transient else BadContract
            raise kind(f"the tokens could not be fetched: {problem}") from problem

    async def _publish(self, body: bytes, content_type: str) -> str:
        """Store the body at the first cache that takes it, and return its URI."""
        name = f"sha256-{sha256(body).hexdigest()}-{self._node.rng.randbytes(8).hex()}"
        lease = {"lease_ms": str(round(1000 * self._node.timing.lease_s))}
        request = Request("PUT", f"objects/{name}", lease, body, content_type)
        failure: Problem = Unavailable("no cache is up")
        for cache in self._caches.ranked(name):
            try:
                await self._caches.send(cache, request)
                return f"{cache}/{request.path}"
            except Problem as problem:
                failure = problem
        raise failure

    async def _fetch(self, reference: str, accept: str) -> Response:
        try:
            response = await self._follow("GET", reference, accept)
            named = _OUR_NAME.search(reference)
            if named and named[1] != sha256(response.body).hexdigest():
                raise NotFound("the object does not match its digest")
        except NotFound as problem:
            self._caches.note_fault(f"{reference!r}: {problem}")
            raise
        return response

    async def _follow(self, method: str, reference: str, accept: str = "") -> Response:
        for cache in self._caches.uris:
            path = reference.removeprefix(f"{cache}/")
            if path != reference and _OBJECT_PATH.fullmatch(path):
                return await self._caches.send(cache, Request(method, path, accept=accept))
        raise NotFound("the reference is not an object of a configured cache")
