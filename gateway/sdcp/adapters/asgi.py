"""Presents a role to Envoy as an ASGI application."""

import asyncio
import logging
import os
import re
import signal
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl

from sdcp import metrics
from sdcp.ports import Gateway, Request, Response
from sdcp.protocol import problems
from sdcp.protocol.identity import Peer, Role

log = logging.getLogger(__name__)

MAX_REQUESTS_IN_FLIGHT = 4096

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]

# Envoy's x-forwarded-client-cert header: key=value pairs, a value quoted if it needs to be.
_CERTIFICATE_FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|[^;]*)')
# An RFC 2253 name: attribute=value pairs, with special characters escaped.
_NAME_PART = re.compile(r"([\w.]+)=((?:[^,+\\]|\\.)*)")


def identify(certificate_header: str) -> Peer:
    """The holder of a certificate is its one URI SAN, and its role is its one OU."""
    fields = _CERTIFICATE_FIELD.findall(certificate_header)
    uris = [value.strip('"') for key, value in fields if key == "URI" and value]
    subject = dict(fields).get("Subject", "").strip('"')
    units = [value for key, value in _NAME_PART.findall(subject) if key == "OU"]
    if len(uris) != 1 or len(units) != 1 or units[0] not in tuple(Role):
        raise problems.Forbidden("the certificate must have one URI SAN, and a role as its OU")
    return Peer(uris[0], Role(units[0]))


class Application:
    def __init__(
        self, start: Callable[[], Awaitable[Gateway]], base_path: str, max_body_bytes: int
    ) -> None:
        self._start = start
        self._base_path = base_path.rstrip("/") + "/"
        self._max_body_bytes = max_body_bytes
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
            return
        self._in_flight += 1
        try:
            response = await self._respond(scope, receive)
        except problems.Problem as problem:
            response = Response.of_problem(problem)
        except Exception:
            log.exception("%s %r failed", scope["method"], scope["path"])
            response = Response.of_problem(problems.Problem("internal error"))
        finally:
            self._in_flight -= 1
        metrics.responses.labels(response.status).inc()
        headers = [(b"content-type", response.content_type.encode())] if response.body else []
        if response.status in (429, 503):
            headers.append((b"retry-after", b"1"))
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body})

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self._gateway = await self._start()  # here, because gRPC channels belong to their loop
        except Exception:
            log.exception("the gateway could not start")
            os._exit(1)
        self._terminator = asyncio.create_task(self._drain_on_sigterm())
        await send({"type": "lifespan.startup.complete"})
        await receive()
        os._exit(0)

    async def _drain_on_sigterm(self) -> None:
        await asyncio.to_thread(signal.sigwait, {signal.SIGTERM})
        log.info("draining")
        await self._gateway.drain()
        os._exit(0)  # all that must survive is in etcd

    async def _respond(self, scope: Scope, receive: Receive) -> Response:
        if self._in_flight > MAX_REQUESTS_IN_FLIGHT:
            raise problems.Unavailable("too many requests are in flight")
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        peer = identify(headers.get(b"x-forwarded-client-cert", ""))
        if not scope["path"].startswith(self._base_path):
            raise problems.NotFound("no such resource")
        request = Request(
            method=scope["method"],
            path=scope["path"].removeprefix(self._base_path),
            query=dict(parse_qsl(scope["query_string"].decode("latin-1"))),
            body=await self._read_body(receive),
            content_type=headers.get(b"content-type", "").partition(";")[0].strip().lower(),
            accept=headers.get(b"accept", ""),
        )
        return await self._gateway.handle(peer, request)

    async def _read_body(self, receive: Receive) -> bytes:
        body = bytearray()
        while True:
            event = await receive()
            if event["type"] != "http.request":
                raise problems.Malformed("the client hung up")
            body += event.get("body", b"")
            if len(body) > self._max_body_bytes:
                raise problems.TooLarge(f"the body is over {self._max_body_bytes} bytes")
            if not event.get("more_body"):
                return bytes(body)
