"""The front end's web application: its routes, the admission of requests, and its health."""

from collections.abc import Collection, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from sdcp.frontend.dashboard.routes import OVERVIEW, Dashboard
from sdcp.frontend.dialects.chat.routes import Chat
from sdcp.frontend.dialects.completions.routes import Completions
from sdcp.frontend.dialects.dialect import Dialect
from sdcp.frontend.dialects.messages.routes import Messages
from sdcp.frontend.dialects.openai.routes import error_body
from sdcp.frontend.dialects.responses.routes import Responses
from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.http.cors import Cors
from sdcp.frontend.http.request_limit import RequestLimit
from sdcp.frontend.http.sending import RECORD
from sdcp.frontend.request.json_body import MAX_BODY_BYTES
from sdcp.frontend.server.model_routes import model_routes
from sdcp.frontend.server.tokenizer_routes import tokenizer_routes
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.frontend.service.request_record import RequestRecord
from sdcp.frontend.tenants.access import ANYONE, Keys
from sdcp.frontend.tenants.allowance import Allowances
from sdcp.protocol.wire.problems import Problem
from sdcp.runtime import metrics, tracing
from sdcp.runtime.node import Node, now
from sdcp.tenancy.tenants import Tenant

DIALECTS: Sequence[type[Dialect]] = (Chat, Completions, Responses, Messages)


class Api:
    def __init__(
        self,
        node: Node,
        service: AnswerService,
        keys: Keys,
        cors_origins: Collection[str] = (),
        access_log: bool = True,
        allowed_hosts: Collection[str] = (),
        dialects: Sequence[type[Dialect]] = DIALECTS,
    ) -> None:
        self._node = node
        self._service = service
        self._models = service.models
        self._dialects = [dialect(service) for dialect in dialects]
        self._keys = keys
        self._allowances = Allowances(node)
        self._dashboard = Dashboard(service, keys.required)
        self._limit = RequestLimit(node.limits.requests, node.timing.receive_s)
        self._cors = Cors(cors_origins, allowed_hosts, keys.required)
        self._access_log = access_log

    def application(self) -> web.Application:
        middlewares = [self._record, self._errors, self._cors.guard, self._admit]
        application = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
        application.add_routes(
            [
                *(route for dialect in self._dialects for route in dialect.routes()),
                *tokenizer_routes(self._service),
                *model_routes(self._service),
                web.get("/health", self._health),
                *self._dashboard.routes(),
            ]
        )
        application.on_response_prepare.append(_note_response)
        application.on_response_prepare.append(self._cors.add_headers)
        application.on_shutdown.append(self._close)
        self._models.start()
        self._node.every(self._node.timing.check_s, self._stop_revoked_keys)
        return application

    def fit(self) -> bool:
        is_ready = any(model.target.ready for model in self._models.by_name.values())
        return is_ready and not self._service.closing

    def set_gauges(self) -> None:
        metrics.requests_in_progress.set(self._limit.in_progress)
        metrics.queued.set(self._service.queued())
        metrics.model_available.clear()
        for name in self._models.names_for(Tenant()):
            model = self._models.by_name.get(name)
            metrics.model_available.labels(name).set(bool(model and model.target.is_available))

    async def _stop_revoked_keys(self) -> None:
        self._service.open.interrupt_revoked(self._keys.is_revoked)

    async def _close(self, _: web.Application) -> None:
        """Give requests time to finish at shutdown, and then interrupt those that have not."""
        service, timing = self._service, self._node.timing
        service.closing, deadline = True, now() + timing.finish_s
        await self._limit.wait_for_none(timing.finish_s)
        await service.open.wait_for_background(deadline - now())
        service.open.interrupt()
        await self._limit.wait_for_none(timing.output_wait_s + timing.call_timeout_s)
        await service.open.wait_for_routers()

    @web.middleware
    async def _record(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        names = list(self._models.by_name)
        model = names[0] if len(names) == 1 else ""
        record = request[RECORD] = RequestRecord(model, self._allowances.of(ANYONE))
        # Probes and the live page ask every second, and would drown the rest.
        if request.path == "/health" or request.path.startswith("/dashboard"):
            return await handler(request)
        # The route is logged in place of the path, which holds whatever the client typed.
        route = resource.canonical if (resource := request.match_info.route.resource) else None
        with tracing.serving(f"{request.method} {route}" if route else "unknown", request.headers):
            try:
                response = await handler(request)
                record.status = response.status
                return response
            except Exception:
                record.status = 500
                raise
            finally:
                has_hung_up = request.transport is None or request.transport.is_closing()
                was_left = has_hung_up or self._service.closing
                record.end(request.method, route, self._access_log, was_left)

    @web.middleware
    async def _errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as refusal:
            message = f"There is no route {excerpt(f'{request.method} {request.path}')}."
            if request.path.startswith("/v1/v1/"):
                message += " This client adds /v1 itself, so leave that out of its base URL."
            elif not request.path.startswith("/v1/"):
                message += " A client's base URL must end in /v1."
            error = ApiError(refusal.status, message, code="unknown_url")
        except web.HTTPError as refusal:
            error = ApiError(refusal.status, refusal.text or refusal.reason)
        except (ApiError, Problem) as failure:
            error = ApiError.of(failure)
        dialect = self._dialect_of(request)
        body = dialect.error_body(error) if dialect else error_body(error)
        return web.json_response(body, status=error.status, headers=error.headers())

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health" or request.path in self._dashboard.open_paths:
            return await handler(request)
        authorization, dialect = request.headers.get("Authorization", ""), self._dialect_of(request)
        # The clients of every dialect also list the models.
        for own in self._dialects if request.path.startswith("/v1/models") else [dialect]:
            if own and own.key_header and (key := request.headers.get(own.key_header)):
                authorization = f"Bearer {key}"
        caller = request[RECORD].caller = self._keys.caller(authorization)
        request[RECORD].allowance = self._allowances.of(caller)
        # The live page's overview is cheap, and matters most when the front end is full.
        if request.path == OVERVIEW:
            return await handler(request)
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        # A cancellation or a deletion makes room, so no limit applies to it.
        if not (request.path.endswith("/cancel") or request.method == "DELETE"):
            self._limit.require_room(caller.tenant_id)
        async with self._limit.counting(caller.tenant_id, request):
            try:
                return await handler(request)
            finally:
                self._service.open.end(request[RECORD])

    def _dialect_of(self, request: web.Request) -> Dialect | None:
        return next((own for own in self._dialects if request.path.startswith(own.path)), None)

    async def _health(self, _: web.Request) -> web.Response:
        catalogue = {"catalogue": progress} if (progress := self._models.progress()) else {}
        try:
            self._require_a_model()
        except ApiError as error:
            body = error_body(error) | catalogue
            return web.json_response(body, status=503, headers=error.headers())
        return web.json_response({"status": "ok", "requests": self._limit.in_progress} | catalogue)

    def _require_a_model(self) -> None:
        """Raise unless some model is available. One that is down must not block the others."""
        targets = [model.target for model in self._models.by_name.values()]
        if not any(target.is_available for target in targets):
            for target in targets:
                target.require()
            raise ApiError(503, "No verifier of any model is up.")


async def _note_response(http: web.Request, response: web.StreamResponse) -> None:
    if record := http.get(RECORD):  # aiohttp refuses some requests before any middleware runs.
        record.status = response.status
        record.has_sent_id = "X-Request-Id" in response.headers
        response.headers.update(record.allowance.headers())
    if http.path.startswith("/v1/"):
        metrics.responses.labels(response.status).inc()
