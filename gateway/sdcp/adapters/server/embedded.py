"""An SDCP server in the caller's own process and event loop, slower and simpler than Envoy."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import anycorn

from sdcp.adapters.server.asgi import Endpoint, Scope, holder
from sdcp.adapters.tls import pem
from sdcp.adapters.tls.files import TlsFiles
from sdcp.protocol.wire.identifiers import Peer
from sdcp.protocol.wire.limits import MAX_MESSAGE_BYTES
from sdcp.protocol.wire.problems import Forbidden
from sdcp.runtime.ports import Handler
from sdcp.runtime.tuning import Timing


class _Settings(anycorn.Config):
    def create_ssl_context(self) -> ssl.SSLContext | None:
        if context := super().create_ssl_context():
            context.minimum_version = ssl.TLSVersion.TLSv1_3
        return context


def holder_of(chain: bytes) -> Peer:
    certificate = pem.certificates(chain)[0]
    return holder(pem.uris(certificate), pem.roles(certificate))


def _identify(scope: Scope) -> Peer:
    if scope["http_version"] != "2":
        raise Forbidden("SDCP needs HTTP/2")
    return holder_of(scope["extensions"]["tls"]["client_cert_chain"][0].encode())


@asynccontextmanager
async def serving(
    handle: Handler, tls: TlsFiles, uri: str, listen: str = ""
) -> AsyncIterator[None]:
    base = urlsplit(uri)
    endpoint = Endpoint(handle, _identify, base.path, MAX_MESSAGE_BYTES, Timing().receive_s)

    async def application(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
        else:
            await endpoint(scope, receive, send)

    settings = _Settings.from_mapping(
        bind=listen or (base.netloc if base.port else f"{base.netloc}:443"),
        certfile=str(tls.cert),
        keyfile=str(tls.key),
        ca_certs=str(tls.ca),
        verify_mode=ssl.CERT_REQUIRED,
        alpn_protocols=["h2"],
        errorlog=logging.getLogger("anycorn"),
        graceful_timeout=0.1,
        keep_alive_timeout=3600,
        keep_alive_max_requests=2**30,
    )
    stop, started = asyncio.Event(), asyncio.Event()

    async def until_stopped() -> None:
        started.set()  # anycorn calls this once it listens.
        await stop.wait()

    server = asyncio.create_task(
        anycorn.serve(application, settings, shutdown_trigger=until_stopped)
    )
    server.add_done_callback(lambda _: started.set())
    try:
        await started.wait()
        if not server.done():
            yield
    finally:
        stop.set()
        try:
            await server
        except* OSError as failures:
            raise OSError(f"cannot listen on {settings.bind[0]}") from failures
