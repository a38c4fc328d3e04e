"""Certificate pinning, by which our own commands trust the API's HTTPS port."""

import asyncio
from contextlib import suppress
from pathlib import Path

import aiohttp
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from sdcp.adapters.tls import pem
from sdcp.cluster.settings.config import Api
from sdcp.errors import UserError


def own_trust(api: Api) -> aiohttp.Fingerprint | bool:
    """Return aiohttp's `ssl` option that trusts the API's own certificate, whatever it names."""
    if api.tls is None:
        return True
    try:
        return _Pin(api.tls.cert)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the certificate {api.tls.cert}: {error}") from error


class _Pin(aiohttp.Fingerprint):
    """A pinned certificate that is read again on a mismatch, since a chat can outlast one."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._read()

    def _read(self) -> None:
        certificate = x509.load_pem_x509_certificate(pem.read(self._file))
        super().__init__(certificate.fingerprint(hashes.SHA256()))

    def check(self, transport: asyncio.Transport) -> None:
        try:
            super().check(transport)
        except aiohttp.ServerFingerprintMismatch:
            with suppress(OSError, ValueError):
                self._read()
            super().check(transport)
