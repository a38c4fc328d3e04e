"""The application that starts a role in Envoy, names its callers, and drains it on SIGTERM."""

import asyncio
import logging
import os
import re
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache

from sdcp.adapters.server.asgi import Endpoint, Receive, Scope, Send, holder
from sdcp.protocol.wire.identifiers import Peer
from sdcp.runtime import tracing
from sdcp.runtime.ports import Gateway

log = logging.getLogger(__name__)

# Envoy's x-forwarded-client-cert header: key=value pairs, a value quoted if it needs to be.
_CERTIFICATE_FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|[^;]*)')
# An RFC 2253 name: attribute=value pairs, with special characters escaped.
_NAME_PART = re.compile(r"([\w.]+)=((?:[^,+\\]|\\.)*)")


def _identify(scope: Scope) -> Peer:
    return _holder_in(dict(scope["headers"]).get(b"x-forwarded-client-cert", b""))


@lru_cache(maxsize=1024)
def _holder_in(header: bytes) -> Peer:
    """Identify a caller from Envoy's header about the certificate that it has verified."""
    fields = _CERTIFICATE_FIELD.findall(header.decode("latin-1"))
    uris = [value.strip('"') for key, value in fields if key == "URI" and value]
    subject = dict(fields).get("Subject", "").strip('"')
    return holder(uris, [value for key, value in _NAME_PART.findall(subject) if key == "OU"])


@dataclass
class Application:
    start: Callable[[], Awaitable[Gateway]]
    base_path: str
    max_body_bytes: int
    receive_s: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        else:
            await self._endpoint(scope, receive, send)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            # The role is built here, because a gRPC channel belongs to the loop that made it.
            gateway = await self.start()
        except Exception:
            log.exception("the gateway could not start")
            os._exit(1)
        limits = self.max_body_bytes, self.receive_s
        self._endpoint: Endpoint = Endpoint(gateway.handle, _identify, self.base_path, *limits)
        self._terminator = asyncio.create_task(self._drain_on_sigterm(gateway))
        await send({"type": "lifespan.startup.complete"})
        await receive()
        os._exit(0)

    async def _drain_on_sigterm(self, gateway: Gateway) -> None:
        await asyncio.to_thread(signal.sigwait, {signal.SIGTERM})
        log.info("draining")
        await gateway.drain()
        await asyncio.to_thread(tracing.flush)
        os._exit(0)  # All that must survive is in etcd.
