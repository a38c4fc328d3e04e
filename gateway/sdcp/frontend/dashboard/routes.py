"""The live page's routes.

Its files hold no data and need no key. Its scripts send the key as any client does, in a header:
there is no cookie that another site's request could ride on.
"""

import re
from functools import partial
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from sdcp.frontend.dashboard.overview import Overview
from sdcp.frontend.dashboard.timelines import Timelines
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import RECORD
from sdcp.frontend.service.answer_service import AnswerService

PAGE = "/dashboard"
OVERVIEW = f"{PAGE}/data/cluster"

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With the next rule, no text can become markup.
    "trusted-types 'none'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Dashboard:
    def __init__(self, service: AnswerService, needs_key: bool) -> None:
        self._service = service
        self._overviews: dict[str, Overview] = {}
        self._timelines = Timelines(service)
        self._files = {
            f"{PAGE}/{file.name}": (file.read_bytes(), _TYPES[suffix])
            for file in (files(__package__) / "static").iterdir()
            if (suffix := PurePath(file.name).suffix) in _TYPES
        }
        page, kind = self._files.pop(f"{PAGE}/index.html")
        if needs_key:
            page = page.replace(b"<body>", b"<body data-needs-key>")
        self._files[PAGE] = page, kind
        self.open_paths = {*self._files, f"{PAGE}/"}

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(path, self._file) for path in self._files),
            web.get(f"{PAGE}/", _to_the_page),
            web.get(OVERVIEW, self._cluster),
            web.get(PAGE + "/data/answers/{name}/rounds", self._rounds),
        ]

    async def _file(self, http: web.Request) -> web.Response:
        body, kind = self._files[http.path]
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    async def _cluster(self, http: web.Request) -> web.Response:
        """Serve the live page's data for the query's model, or else the key's first model."""
        service, tenant = self._service, http[RECORD].allowance.tenant
        served = service.models.by_name
        if not (names := list(filter(tenant.may_use, served))):
            raise ApiError(404, "There is no model for this key.", code="model_not_found")
        name = asked if (asked := http.query.get("model", "")) in names else names[0]
        body = {
            "model": name,
            "models": names,
            "chat": served[name].vocabulary.chat_template is not None,
            "answers": service.recent.listing(http[RECORD].caller),
            "available": served[name].target.is_available,
            "operator": tenant.is_operator,
        }
        if tenant.is_operator:  # The totals show others' traffic, and the instances have addresses.
            body |= await self._overview(name).current()
        return web.json_response(body, headers=_HEADERS)

    def _overview(self, name: str) -> Overview:
        service, served = self._service, self._service.models.by_name
        self._overviews = {own: view for own, view in self._overviews.items() if own in served}
        if name not in self._overviews:
            is_shown = partial(service.models.works_for, name)
            self._overviews[name] = Overview(service.node, service.shards.router_uris, is_shown)
        return self._overviews[name]

    async def _rounds(self, http: web.Request) -> web.Response:
        choice, start = _number(http, "choice"), _number(http, "from")
        body = await self._timelines.read(
            http[RECORD].caller, http.match_info["name"], choice, start
        )
        return web.json_response(body, headers=_HEADERS)


async def _to_the_page(_: web.Request) -> web.Response:
    # All of the page's addresses are relative, so that a proxy may add a prefix.
    return web.Response(status=308, headers={"Location": f"..{PAGE}"})


def _number(http: web.Request, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text := http.query.get(name, "0")):
        raise ApiError(400, f"{name} must be a whole number of at most 9 digits.", name)
    return int(text)
