"""Network addresses: how they are parsed and written, and whether this machine can listen there."""

import random
import socket
from collections.abc import Container
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import HttpUrl

from sdcp.errors import UserError

# These are below the ephemeral range, so no outgoing connection takes one before its server.
_PORTS = range(20000, 32000)


class Address(NamedTuple):
    host: str
    """A name or an IP address. An IPv6 address has no brackets here."""
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse HOST:PORT or a URI. The default port is that of HTTPS."""
        parts = urlsplit(text if "://" in text else f"//{text}")
        return cls(parts.hostname or "", parts.port or 443)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::", "")

    @property
    def is_loopback(self) -> bool:
        """Whether the host is a loopback one. No name is resolved, since its answer can change."""
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.create_server(self, family=family)

    def is_unused(self) -> bool:
        # SO_REUSEADDR is off, or we could take the port of another cluster's restarting child.
        with suppress(OSError), socket.socket() as trial:
            trial.bind(self)
            return True
        return False

    def check_free(self, advice: str) -> "Address":
        """Listen for a moment, and return the IP address and the port that the socket got."""
        try:
            with self.listen() as server:
                return Address(*server.getsockname()[:2])
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise UserError(
                f"Cannot listen on {self}: {reason}. Free the port, or {advice}."
            ) from error


def free_loopback_address(taken: Container[int] = ()) -> Address:
    for port in random.sample(_PORTS, 100):
        if port not in taken and (address := Address("127.0.0.1", port)).is_unused():
            return address
    raise UserError(f"No port from {_PORTS.start} to {_PORTS.stop} is free on 127.0.0.1.")


def base_uri(text: str) -> str:
    if not text.startswith("https://") or not text.isascii():
        raise ValueError("a base URI looks like https://host:port")
    HttpUrl(text)
    return text.rstrip("/")


def host_and_port(text: str) -> str:
    address = urlsplit(f"//{text}")
    if address.netloc != text or not (address.hostname and address.port):
        raise ValueError("an address looks like host:port")
    return text
