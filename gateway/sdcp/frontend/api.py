"""The front end's web application: who is admitted, its health, and the list of routes."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from sdcp import metrics
from sdcp.frontend.access import CALLER, Keys
from sdcp.frontend.api_errors import ApiError, excerpt
from sdcp.frontend.completion_routes import CompletionRoutes
from sdcp.frontend.cors import Cors
from sdcp.frontend.dashboard.routes import OVERVIEW, Dashboard
from sdcp.frontend.json_body import MAX_BODY_BYTES
from sdcp.frontend.request_record import RECORD, RequestRecord
from sdcp.frontend.responses.routes import ResponseRoutes
from sdcp.frontend.service import AnswerService
from sdcp.frontend.tokenizer_routes import TokenizerRoutes
from sdcp.protocol.problems import Problem
from sdcp.roles.node import Node


class Api:
    def __init__(
        self,
        node: Node,
        service: AnswerService,
        keys: Keys,
        cors_origins: Collection[str] = (),
        access_log: bool = True,
    ) -> None:
        self._node = node
        self._service = service
        self._keys = keys
        self._dashboard = Dashboard(node, service, keys.required)
        self._in_flight = 0
        self._started_at = int(time.time())
        self._cors = Cors(cors_origins)
        self._access_log = access_log

    def application(self) -> web.Application:
        middlewares = [self._record, _errors, self._cors.preflight, self._admit]
        application = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
        application.add_routes(
            [
                *CompletionRoutes(self._service).routes(),
                *ResponseRoutes(self._service).routes(),
                *TokenizerRoutes(self._service).routes(),
                web.get("/v1/models", self._list_models),
                web.get("/v1/models/{model:.+}", self._show_model),
                web.get("/health", self._health),
                *self._dashboard.routes(),
            ]
        )
        application.on_response_prepare.append(_note_response)
        application.on_response_prepare.append(self._cors.add_headers)
        application.on_shutdown.append(self._close)
        self._node.every(self._node.timing.check_s, self._refresh_target)
        return application

    def fit(self) -> bool:
        return self._service.target.ready and not self._service.closing

    def set_gauges(self) -> None:
        metrics.requests_in_progress.set(self._in_flight)

    async def _refresh_target(self) -> None:
        await self._service.refresh_target()

    async def _close(self, _: web.Application) -> None:
        self._service.closing = True

    @web.middleware
    async def _record(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        record = request[RECORD] = RequestRecord(self._service.planner.model)
        try:
            response = await handler(request)
            record.status = response.status
            return response
        except Exception:
            record.status = 500
            raise
        finally:
            # Probes and the live page ask every second, and would drown the rest.
            if request.path != "/health" and not request.path.startswith("/dashboard"):
                record.end(request, self._access_log, self._service.closing)

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health" or request.path in self._dashboard.open_paths:
            return await handler(request)
        authorization = request.headers.get("Authorization", "")
        request[CALLER], request[RECORD].allowance = self._keys.caller(authorization)
        # The live page's overview is cheap, and matters most when the front end is full.
        if request.path == OVERVIEW:
            return await handler(request)
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        # A cancellation makes room, so no limit applies to it.
        cancels = request.path.endswith("/cancel")
        if request.method == "POST" and not cancels:
            self._require_model(request)
        if self._in_flight >= self._node.limits.requests and not cancels:
            raise ApiError(429, f"{self._in_flight} requests are in progress, which is the limit.")
        self._in_flight += 1
        try:
            return await handler(request)
        finally:
            self._in_flight -= 1

    async def _health(self, _: web.Request) -> web.Response:
        self._service.target.require()
        if not self._service.target.has_verifier:
            raise ApiError(503, "No verifier of this model is up.")
        return web.json_response({"status": "ok", "requests": self._in_flight})

    # Models

    def _may_use_model(self, http: web.Request) -> bool:
        return http[RECORD].allowance.tenant.may_use(self._service.planner.model)

    def _require_model(self, http: web.Request) -> None:
        if not self._may_use_model(http):
            message = "This key may not use the model that is served here."
            raise ApiError(403, message, "model", "model_not_allowed")

    async def _list_models(self, http: web.Request) -> web.Response:
        models = [await self._model()] if self._may_use_model(http) else []
        return web.json_response({"object": "list", "data": models})

    async def _show_model(self, http: web.Request) -> web.Response:
        self._require_model(http)
        self._service.planner.check_model(http.match_info["model"])
        return web.json_response(await self._model())

    async def _model(self) -> dict[str, Any]:
        """The context is looked up afresh, since the verifiers may have restarted with another."""
        model = {"id": self._service.planner.model, "object": "model", "created": self._started_at}
        model["owned_by"] = "sdcp"
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(self._node.timing.call_timeout_s):
                if target := await self._service.refresh_target():
                    model["max_model_len"] = max(target.contexts)
                    model["sdcp"] = {"drafters": self._service.target.draft_models}
        return model


async def _note_response(http: web.Request, response: web.StreamResponse) -> None:
    if record := http.get(RECORD):  # aiohttp refuses some requests before any middleware runs.
        record.status = response.status
        response.headers.update(record.allowance.headers())
    if http.path.startswith("/v1/"):
        metrics.responses.labels(response.status).inc()


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as refusal:
        message = f"There is no route {excerpt(f'{request.method} {request.path}')}."
        if not request.path.startswith("/v1/"):
            message += " A client's base URL must end in /v1."
        error = ApiError(refusal.status, message, code="unknown_url")
    except web.HTTPError as refusal:
        error = ApiError(refusal.status, refusal.text or refusal.reason)
    except (ApiError, Problem) as failure:
        error = ApiError.of(failure)
    return web.json_response(error.body(), status=error.status, headers=error.headers())
