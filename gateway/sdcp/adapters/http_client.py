"""Calls to other gateways: HTTP/2 with a client certificate, no redirects, bounded in size."""

import asyncio

import pyqwest

from sdcp.adapters.tls import TlsFiles
from sdcp.ports import NoAnswer, Request, Response
from sdcp.protocol.problems import TooLarge

MAX_RESPONSE_BYTES = 64 << 20

_FAILURES = (OSError, pyqwest.ReadError, pyqwest.WriteError, pyqwest.RemoteProtocolError)


class Http2Transport:
    def __init__(self, tls: TlsFiles) -> None:
        self._transport = pyqwest.HTTPTransport(
            tls_ca_cert=tls.ca.read_bytes(),
            tls_cert=tls.cert.read_bytes(),
            tls_key=tls.key.read_bytes(),
            http_version=pyqwest.HTTPVersion.HTTP2,
            # A rule that never matches https is the only way to switch HTTPS_PROXY off.
            proxy=pyqwest.Proxy("http://proxy.invalid", scheme="http"),
            follow_redirects=False,
            enable_gzip=False,
            enable_brotli=False,
            enable_zstd=False,
            enable_otel=False,
            use_system_dns=True,
        )

    async def send(self, base_uri: str, request: Request, timeout_s: float) -> Response:
        headers = {"content-type": request.content_type, "accept": request.accept}
        outgoing = pyqwest.Request(
            request.method,
            f"{base_uri.rstrip('/')}/{request.path}",
            pyqwest.Headers([(name, value) for name, value in headers.items() if value]),
            request.body or None,
            params=list(request.query.items()) or None,
        )
        try:
            async with asyncio.timeout(timeout_s), await self._transport.execute(outgoing) as reply:
                chunks, size = [], 0
                async for chunk in reply.content:
                    chunks.append(chunk)
                    if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
                        raise TooLarge(f"{base_uri} sent over {MAX_RESPONSE_BYTES} bytes")
                content_type = reply.headers.get("content-type") or ""
                return Response(reply.status, b"".join(chunks), content_type)
        except _FAILURES as error:
            raise NoAnswer(f"{base_uri} did not answer: {str(error) or 'timed out'}") from error
