"""Lets pages from the origins that the operator lists call the API from a browser."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from sdcp.frontend.allowance import RATE_LIMIT_HEADERS
from sdcp.frontend.api_errors import ApiError

_EXPOSED = ", ".join(["X-Request-Id", "Retry-After", "x-should-retry", *RATE_LIMIT_HEADERS])


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._origins = origins

    @web.middleware
    async def preflight(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A browser sends no key with a preflight, so this must run before keys are checked."""
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return await handler(request)
        if not self._allows(request):
            raise ApiError(
                403, "This origin is not in api.cors_origins.", code="origin_not_allowed"
            )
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
