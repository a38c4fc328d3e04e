"""The client for other gateways: HTTP/2 with a certificate, no redirects, and bounded replies."""

import asyncio

import pyqwest

from sdcp.adapters.tls.files import Credentials, TlsFiles
from sdcp.adapters.tls.rotation import Renewed, follow
from sdcp.protocol.wire.limits import MAX_OBJECT_BYTES
from sdcp.protocol.wire.problems import TooLarge
from sdcp.runtime import tracing
from sdcp.runtime.ports import NoAnswer, Request, Response

_FAILURES = (OSError, pyqwest.ReadError, pyqwest.WriteError, pyqwest.RemoteProtocolError)


def _connect(credentials: Credentials) -> pyqwest.HTTPTransport:
    return pyqwest.HTTPTransport(
        tls_ca_cert=credentials.ca,
        tls_cert=credentials.cert,
        tls_key=credentials.key,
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


class Http2Transport:
    def __init__(self, tls: TlsFiles) -> None:
        # An old transport is closed outright, or a stored traceback could keep its connections
        # open. Calls that are under way still finish.
        self._transport = Renewed(follow(tls), _connect, pyqwest.HTTPTransport.aclose, grace_s=1)

    async def send(self, base_uri: str, request: Request, timeout_s: float) -> Response:
        headers = {"content-type": request.content_type, "accept": request.accept}
        headers |= tracing.outgoing_headers()
        outgoing = pyqwest.Request(
            request.method,
            f"{base_uri.rstrip('/')}/{request.path}",
            pyqwest.Headers([(name, value) for name, value in headers.items() if value]),
            request.body or None,
            params=list(request.query.items()) or None,
        )
        transport = self._transport.get()
        try:
            async with asyncio.timeout(timeout_s), await transport.execute(outgoing) as reply:
                chunks, size = [], 0
                async for chunk in reply.content:
                    chunks.append(chunk)
                    if (size := size + len(chunk)) > MAX_OBJECT_BYTES:
                        raise TooLarge(f"{base_uri} sent over {MAX_OBJECT_BYTES} bytes")
                content_type = reply.headers.get("content-type") or ""
                return Response(reply.status, b"".join(chunks), content_type)
        except _FAILURES as error:
            raise NoAnswer(f"{base_uri} did not answer: {str(error) or 'timed out'}") from error
