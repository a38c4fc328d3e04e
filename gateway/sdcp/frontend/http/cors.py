"""Decides which web pages may call the API from a browser.

A key keeps other sites' pages out, since they do not have it. Without keys, any page that the
operator opens could send requests, or read replies by pointing its own name at this server's
address (DNS rebinding). The first shows in the header `Origin`, and the second in `Host`.
"""

import socket
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from sdcp.frontend.errors import ApiError
from sdcp.frontend.tenants.allowance import RATE_LIMIT_HEADERS

_EXPOSED = ", ".join(["X-Request-Id", "Retry-After", "x-should-retry", *RATE_LIMIT_HEADERS])
_PRIVATE_DOMAINS = (".localhost", ".internal", ".svc", ".cluster.local")  # These are not for sale.


class Cors:
    def __init__(self, origins: Collection[str], hosts: Collection[str], has_keys: bool) -> None:
        self._origins = origins
        self._hosts = {host.lower() for host in (*hosts, socket.gethostname())}
        self._has_keys = has_keys

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check `Host` and `Origin`. This precedes the key check, as preflights carry no key."""
        is_preflight = (
            request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        )
        if not (self._has_keys or self._knows_host(request)):
            message = (
                "This server has no API keys, and the request's Host is not in api.allowed_hosts."
            )
            raise ApiError(403, message, code="host_not_allowed")
        needs_listing = is_preflight or (not self._has_keys and _is_from_elsewhere(request))
        if needs_listing and not self._allows(request):
            message = "This origin is not in api.cors_origins."
            raise ApiError(403, message, code="origin_not_allowed")
        if not is_preflight:
            return await handler(request)
        # A wildcard would not cover Authorization, so the headers that were asked for are repeated.
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers.add("Vary", "Origin")
        if self._allows(request):
            origin = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and (origin in self._origins or "*" in self._origins)

    def _knows_host(self, request: web.Request) -> bool:
        # Over TLS a browser checks the name itself, and a load balancer's probe may send any.
        if request.secure or request.path == "/health" or "*" in self._hosts:
            return True
        try:
            host = urlsplit("//" + request.headers.get("Host", "")).hostname or ""
        except ValueError:
            return False
        with suppress(ValueError):
            ip_address(host)
            return True
        # A name without a dot, such as a compose service's, is not in the public DNS.
        name = host.removesuffix(".")
        return "." not in host or name in self._hosts or f".{name}".endswith(_PRIVATE_DOMAINS)


def _is_from_elsewhere(request: web.Request) -> bool:
    """Return whether a request is cross-origin, ignoring the scheme, as a proxy may end TLS."""
    host = request.headers.get("Host", "").lower()
    return request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}")
