"""The addresses in settings, and whether this machine can listen on them."""

import socket


def listen_on(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def bind_briefly(host: str, port: int) -> str:
    """The host's IP address, or OSError if we cannot listen there."""
    with listen_on(host, port) as server:
        return str(server.getsockname()[0])
