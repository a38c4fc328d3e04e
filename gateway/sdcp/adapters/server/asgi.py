"""The ASGI application that hands requests to a role, and limits what each caller may send."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from types import CoroutineType
from typing import Any
from urllib.parse import parse_qsl

from sdcp.protocol.wire import problems
from sdcp.protocol.wire.identifiers import Peer, Role
from sdcp.runtime import metrics, tracing
from sdcp.runtime.ports import Handler, Request, Response

log = logging.getLogger(__name__)

MAX_REQUESTS_A_CALLER = 4096
MAX_ARRIVING_BYTES_A_CALLER = 256 << 20

_IDS = re.compile(r"[^/]{22,}")  # No fixed part of a path is this long.

Scope = dict[str, Any]
Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]


def holder(uris: Sequence[str], units: Sequence[object]) -> Peer:
    """Identify a certificate's holder by its one URI SAN, and its role by its one OU."""
    if len(uris) != 1 or len(units) != 1 or units[0] not in tuple(Role):
        raise problems.Forbidden("the certificate must have one URI SAN, and a role as its OU")
    return Peer(uris[0], Role(str(units[0])))


@dataclass(slots=True)
class _Share:
    """One caller's requests and bytes in progress, limited so that it cannot starve others."""

    requests: int = 0
    arriving_bytes: int = 0


@dataclass
class Endpoint:
    handle: Handler
    identify: Callable[[Scope], Peer]
    base_path: str
    max_body_bytes: int
    receive_s: float

    def __post_init__(self) -> None:
        self.base_path = self.base_path.rstrip("/") + "/"
        self._shares: dict[Peer, _Share] = {}  # Only callers with requests in progress are here.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Status reports and checks belong to no request, so they come without a parent.
        if tracing.is_on() and (parent := dict(scope["headers"]).get(b"traceparent")):
            name = f"{scope['method']} {_IDS.sub('{id}', scope['path'])}"[:100]
            with tracing.serving(name, {"traceparent": parent.decode("latin-1")}) as span:
                response = await self._respond_or_refuse(scope, receive)
                tracing.describe(span, response.status, {})
        else:
            response = await self._respond_or_refuse(scope, receive)
        metrics.responses.labels(response.status).inc()
        headers = [(b"content-type", response.content_type.encode())] if response.body else []
        if response.status in (429, 503):
            headers.append((b"retry-after", b"1"))
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body})

    async def _respond_or_refuse(self, scope: Scope, receive: Receive) -> Response:
        try:
            return await self._respond(scope, receive)
        except problems.Problem as problem:
            return Response.of_problem(problem)
        except Exception:
            log.exception("%s %r failed", scope["method"], scope["path"])
            return Response.of_problem(problems.Problem("internal error"))

    async def _respond(self, scope: Scope, receive: Receive) -> Response:
        peer = self.identify(scope)
        if not scope["path"].startswith(self.base_path):
            raise problems.NotFound("no such resource")
        if (share := self._shares.get(peer)) is None:
            share = self._shares[peer] = _Share()
        if share.requests >= MAX_REQUESTS_A_CALLER:
            raise problems.Overloaded(f"this caller has {share.requests} requests in progress")
        share.requests += 1
        try:
            headers = dict(scope["headers"])
            content_type = headers.get(b"content-type", b"").decode("latin-1")
            request = Request(
                method=scope["method"],
                path=scope["path"].removeprefix(self.base_path),
                query=_parse_query(scope["query_string"]),
                body=await self._read_body(receive, share),
                content_type=content_type.partition(";")[0].strip().lower(),
                accept=headers.get(b"accept", b"").decode("latin-1"),
            )
            return await self.handle(peer, request)
        finally:
            share.requests -= 1
            if not share.requests:
                del self._shares[peer]

    async def _read_body(self, receive: Receive, share: _Share) -> bytes:
        loop = asyncio.get_running_loop()
        body, deadline = bytearray(), loop.time() + self.receive_s
        try:
            while (event := await _before(deadline, receive(), loop))["type"] == "http.request":
                body += (chunk := event.get("body", b""))
                share.arriving_bytes += len(chunk)
                if len(body) > self.max_body_bytes:
                    raise problems.TooLarge(f"the body is over {self.max_body_bytes} bytes")
                if share.arriving_bytes > MAX_ARRIVING_BYTES_A_CALLER:
                    raise problems.Overloaded("this caller is sending too many bodies at once")
                if not event.get("more_body"):
                    return bytes(body)
        except TimeoutError:
            raise problems.TooSlow(f"the body took over {self.receive_s:g} seconds") from None
        finally:
            share.arriving_bytes -= len(body)
        raise problems.Malformed("the client hung up")


def _parse_query(text: bytes) -> dict[str, str]:
    if not text:
        return {}
    name, _, value = text.partition(b"=")
    if name.isalpha() and value.isdigit():  # A query such as `from=12` needs no unescaping.
        return {name.decode(): value.decode()}
    return dict(parse_qsl(text.decode("latin-1")))


async def _before(
    deadline: float, event: Awaitable[Event], loop: asyncio.AbstractEventLoop
) -> Event:
    """Wait for the server's next event, or raise TimeoutError.

    The event is never cancelled, because pyvoy logs a traceback when a future that it has yet to
    complete was. `asyncio.timeout` around `asyncio.shield` would do the same at twice the cost.
    """
    if not (asyncio.isfuture(event) or isinstance(event, CoroutineType)):
        return await event  # pyvoy has the event ready if the request ended with its headers.
    arriving, waiter = asyncio.ensure_future(event, loop=loop), loop.create_future()

    def wake(_: object = None) -> None:
        if not waiter.done():
            waiter.set_result(None)

    arriving.add_done_callback(wake)
    timer = loop.call_at(deadline, wake)
    try:
        await waiter
    finally:
        timer.cancel()
    if not arriving.done() or loop.time() > deadline:
        raise TimeoutError
    result: Event = arriving.result()
    return result
