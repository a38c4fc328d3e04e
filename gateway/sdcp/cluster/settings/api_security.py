"""The API's security: its keys, its certificate, and where it may listen."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

from sdcp.adapters.tls import pem
from sdcp.adapters.tls.rotation import Contents, Followed
from sdcp.cluster.settings.config import Api, ApiTls
from sdcp.cluster.settings.key_file import MOST_FAULTS_NAMED, read_key_list
from sdcp.errors import UserError
from sdcp.tenancy.tenants import Tenant


def check_exposure(api: Api, host: str, skip_bad_lines: bool = False) -> None:
    """Raise if the API's certificate or keys are unusable, or if `host` is public without keys."""
    if api.tls:
        with _explained(api.tls):
            _context(pem.read(api.tls.cert), pem.read(api.tls.key))
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host!r}: {error}") from error
    if read_keys(api, skip_bad_lines) or api.allow_unauthenticated:
        return
    if not all(ip_address(address[0]).is_loopback for *_, address in found):
        raise UserError(
            f"On {host}, anyone who can reach this machine could use the API. "
            "Pass --api-keys FILE, or --allow-unauthenticated if that is what you want."
        )


def read_keys(api: Api, skip_bad_lines: bool = True) -> dict[str, Tenant]:
    if (file := api.keys_file) is None:
        return {}
    try:
        found = read_key_list(file)
    except OSError as error:
        raise UserError(f"Cannot read the API keys in {file}: {error}") from error
    if found.faults and not (skip_bad_lines and found.tenants):
        faults = list(found.faults.items())[:MOST_FAULTS_NAMED]
        raise UserError("\n".join(f"{file}, line {line}: {fault}." for line, fault in faults))
    if not found.tenants:
        raise UserError(f"{file} holds no API key.")
    return found.tenants


def server_context(api: Api) -> ssl.SSLContext | None:
    if api.tls is None:
        return None
    with _explained(api.tls):
        return _Certificate(api.tls).listening


@contextmanager
def _explained(tls: ApiTls) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot load {tls.cert} and {tls.key} as a PEM certificate and its "
            f"unencrypted key: {error}"
        ) from error


class _Certificate:
    """The API's certificate. Each handshake gets the last valid pair that its files have held."""

    def __init__(self, tls: ApiTls) -> None:
        self._files = Followed([tls.cert, tls.key], self._accept)
        self.listening = self._latest = _context(*self._files.contents)
        self.listening.sni_callback = self._choose  # OpenSSL calls this even without SNI.

    def _accept(self, _: Contents, found: Contents) -> None:
        pem.check_pair(*found)
        self._latest = _context(*found)

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        self._files.catch_up()  # Our own commands pin what is in the file at this moment.
        connection.context = self._latest


def _context(chain: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with pem.in_memory(chain) as chain_file, pem.in_memory(key) as key_file:
        # Given a password, OpenSSL never prompts for one.
        context.load_cert_chain(f"/dev/fd/{chain_file}", f"/dev/fd/{key_file}", password="")
    return context
