"""The checks of section 5.1 that apply to every role: who gets as far as an HTTP exchange."""

import asyncio
import ssl
from contextlib import nullcontext
from dataclasses import dataclass
from urllib.parse import urlsplit

from sdcp.adapters.tls.files import TlsFiles
from sdcp.conformance.suite import Suite, require

_HTTP_2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS_FRAME = b"\4"


@dataclass(frozen=True, slots=True)
class Door:
    """The server under test, with one certificate that it trusts and one that it does not."""

    url: str
    trusted: TlsFiles
    stranger: TlsFiles
    timeout_s: float

    def context(self, files: TlsFiles | None, protocol: str = "h2") -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.trusted.ca)
        context.set_alpn_protocols([protocol])
        if files:
            context.load_cert_chain(files.cert, files.key)
        return context

    async def knock(self, context: ssl.SSLContext, request: bytes) -> bytes | Exception:
        """Send raw bytes, and return the start of the server's answer or else the error."""
        address = urlsplit(self.url)
        try:
            async with asyncio.timeout(self.timeout_s):
                reader, writer = await asyncio.open_connection(
                    address.hostname, address.port or 443, ssl=context
                )
                try:
                    writer.write(request)
                    return await reader.readexactly(9 if request == _HTTP_2_PREFACE else 12)
                finally:
                    writer.transport.abort()
        except (OSError, EOFError) as error:
            return error

    async def speaks_http_2(self, context: ssl.SSLContext) -> bool:
        answer = await self.knock(context, _HTTP_2_PREFACE)
        return isinstance(answer, bytes) and answer[3:4] == _SETTINGS_FRAME

    async def why_closed(self) -> str | None:
        """Say why even a trusted client gets no answer, or return None if it gets one."""
        answer = await self.knock(self.context(self.trusted), _HTTP_2_PREFACE)
        return (str(answer) or repr(answer)) if isinstance(answer, Exception) else None


suite = Suite[Door, Door](nullcontext)


@suite.check("5.1", "It speaks HTTP/2 over TLS 1.3, and no older TLS")
async def tls_1_3(door: Door) -> None:
    context = door.context(door.trusted)
    require(await door.speaks_http_2(context), "it did not answer in HTTP/2")
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    require(not await door.speaks_http_2(context), "it accepted TLS 1.2")


@suite.check("5.1", "It requires a client certificate from a CA that it trusts")
async def mutual_tls(door: Door) -> None:
    require(not await door.speaks_http_2(door.context(None)), "it needed no certificate")
    require(not await door.speaks_http_2(door.context(door.stranger)), "it took a stranger's")


@suite.check("5.1", "It serves nothing over HTTP/1.1")
async def no_http_1(door: Door) -> None:
    base = urlsplit(door.url)
    request = f"GET {base.path}/proposals HTTP/1.1\r\nHost: {base.netloc}\r\n\r\n"
    answer = await door.knock(door.context(door.trusted, "http/1.1"), request.encode())
    if isinstance(answer, bytes) and answer.startswith(b"HTTP/1."):
        require(answer[9:] in (b"400", b"403", b"426", b"505"), f"it answered {answer!r}")
