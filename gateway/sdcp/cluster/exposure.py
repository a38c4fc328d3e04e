"""How the API is guarded: its keys, its certificate, and where it may listen."""

import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path

from sdcp.adapters import pem
from sdcp.adapters.rotation import Contents, Followed
from sdcp.cluster.config import Api, ApiTls
from sdcp.errors import UserError
from sdcp.tenants import Tenant, parse_keys


def check_exposure(api: Api, host: str) -> None:
    """Everything about the API's guards that would stop a front end on `host`."""
    if api.tls:
        with _explained(api.tls):
            _context(pem.read(api.tls.cert), pem.read(api.tls.key))
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host!r}: {error}") from error
    if read_keys(api) or api.allow_unauthenticated:
        return
    if not all(ip_address(address[0]).is_loopback for *_, address in found):
        raise UserError(
            f"On {host}, anyone who can reach this machine could use the API. "
            "Pass --api-keys FILE, or --allow-unauthenticated if that is what you want."
        )


def read_keys(api: Api) -> dict[str, Tenant]:
    if (file := api.keys_file) is None:
        return {}
    try:
        tenants = _keys_in(pem.read(file))
    except OSError as error:
        raise UserError(f"Cannot read the API keys in {file}: {error}") from error
    except ValueError as error:
        raise UserError(f"{file}, {error}.") from error
    if not tenants:
        raise UserError(f"{file} holds no API key.")
    return tenants


def follow_keys(file: Path, use: Callable[[dict[str, Tenant]], None]) -> Followed:
    """Call `use` with the keys in the file now, and then from a thread at each good change."""

    def accept(_: Contents, found: Contents) -> None:
        # A file that is being written is blank at first. One with only a comment is meant.
        if not found[0].strip():
            raise ValueError("it is blank. To revoke every key, leave a comment in it")
        use(_keys_in(found[0]))

    followed = Followed([file], accept)
    accept((), followed.contents)
    return followed


def _keys_in(content: bytes) -> dict[str, Tenant]:
    try:
        return parse_keys(content.decode())
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: the file must be UTF-8") from None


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
    """Gives each handshake the last good pair that the files have held."""

    def __init__(self, tls: ApiTls) -> None:
        self._files = Followed([tls.cert, tls.key], self._accept)
        self.listening = self._latest = _context(*self._files.contents)
        self.listening.sni_callback = self._choose  # called even if the client names no server

    def _accept(self, _: Contents, found: Contents) -> None:
        pem.check_pair(*found)
        self._latest = _context(*found)

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        self._files.catch_up()  # our own commands expect what is in the file at this moment
        connection.context = self._latest


def _context(chain: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with pem.in_memory(chain) as chain_file, pem.in_memory(key) as key_file:
        # With a password, it never prompts for one.
        context.load_cert_chain(f"/dev/fd/{chain_file}", f"/dev/fd/{key_file}", password="")
    return context
