"""The HTTP routes of the front end."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from sdcp import metrics
from sdcp.frontend.access import CALLER, Keys
from sdcp.frontend.answer import Answer
from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.choice import Delta, Status
from sdcp.frontend.dashboard.routes import OVERVIEW, Dashboard
from sdcp.frontend.events import Position, events
from sdcp.frontend.json_body import MAX_BODY_BYTES
from sdcp.frontend.requests import ChatRequest, CompletionRequest, SamplingFields
from sdcp.frontend.responses import ResponseBuilder, json_fragments
from sdcp.frontend.service import AnswerService
from sdcp.protocol.problems import Problem
from sdcp.roles.node import Node

_WRITE_BYTES = 32 << 10
_JSON = "application/json; charset=utf-8"
_COMPLETIONS = "/v1/{chat:(?:chat/)?}completions"


class Api:
    def __init__(self, node: Node, service: AnswerService, keys: Keys) -> None:
        self._node = node
        self._service = service
        self._keys = keys
        self._dashboard = Dashboard(node, service, keys.required)
        self._in_flight = 0
        self._started_at = int(time.time())
        self._closing = False
        self._unattended: dict[str, asyncio.Task[Any]] = {}

    def application(self) -> web.Application:
        application = web.Application(
            middlewares=[_errors, self._admit], client_max_size=MAX_BODY_BYTES
        )
        application.add_routes(
            [
                web.post(_COMPLETIONS, self._generate),
                web.get(_COMPLETIONS + "/{id}", self._fetch, allow_head=False),
                web.post(_COMPLETIONS + "/{id}/cancel", self._cancel),
                web.post(_COMPLETIONS + "/{id}/sampling", self._change_sampling),
                web.get("/v1/models", self._list_models),
                web.get("/v1/models/{model:.+}", self._show_model),
                web.get("/health", self._health),
                *self._dashboard.routes(),
            ]
        )
        application.on_response_prepare.append(_count)
        application.on_shutdown.append(self._close)
        self._node.every(self._node.timing.check_s, self._refresh_target)
        return application

    def fit(self) -> bool:
        return self._service.target.ready and not self._closing

    def set_gauges(self) -> None:
        metrics.requests_in_progress.set(self._in_flight)

    async def _refresh_target(self) -> None:
        await self._service.refresh_target()

    async def _close(self, _: web.Application) -> None:
        self._closing = True

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health" or request.path in self._dashboard.open_paths:
            return await handler(request)
        request[CALLER] = self._keys.caller(request.headers.get("Authorization", ""))
        # The live page's overview is cheap, and matters most when the front end is full.
        if request.path == OVERVIEW:
            return await handler(request)
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        # A cancellation makes room, so the limit does not apply to it.
        if self._in_flight >= self._node.limits.requests and not request.path.endswith("/cancel"):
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

    async def _list_models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [await self._model()]})

    async def _show_model(self, http: web.Request) -> web.Response:
        self._service.check_model(http.match_info["model"])
        return web.json_response(await self._model())

    async def _model(self) -> dict[str, Any]:
        """The context is looked up afresh, since the verifiers may have restarted with another."""
        model = {"id": self._service.model, "object": "model", "created": self._started_at}
        model["owned_by"] = "sdcp"
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(self._node.timing.call_timeout_s):
                if target := await self._service.refresh_target():
                    model["max_model_len"] = max(target.contexts)
        return model

    # Answers

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        body = await self._read_body(http)
        if event_id := http.headers.get("Last-Event-ID"):
            answer, stream = await self._find(http, Position.parse(event_id).answer), True
        else:
            kind = ChatRequest if http.match_info["chat"] else CompletionRequest
            answer, stream = await self._service.start(kind, body, http[CALLER])
        position = Position.within(answer, event_id)
        try:
            if stream:
                return await self._stream(http, answer, position)
            return await self._reply(http, answer, await answer.whole())
        finally:
            self._leave(answer)

    def _leave(self, answer: Answer) -> None:
        """Decide what becomes of an answer when the request that started it ends."""
        if self._closing:
            return  # We are shutting down, and the client may resume at another front end.
        name, running = answer.metadata.id, answer.status == Status.IN_PROGRESS
        if not answer.options.background:
            answer.abandon()
        elif running and answer.metadata.stop and name not in self._unattended:
            # Verifiers know no stop strings, so we must read on to end the session at one.
            self._unattended[name] = self._node.spawn(answer.so_far(until_ended=True))
            self._unattended[name].add_done_callback(lambda _: self._unattended.pop(name))

    async def _fetch(self, http: web.Request) -> web.StreamResponse:
        if (stream := http.query.get("stream", "false")) not in ("true", "false"):
            raise ApiError(400, "stream must be true or false.", "stream")
        answer = await self._find(http, http.match_info["id"])
        if (event_id := http.headers.get("Last-Event-ID")) or stream == "true":
            return await self._stream(http, answer, Position.within(answer, event_id))
        return await self._reply(http, answer, await answer.so_far())

    async def _cancel(self, http: web.Request) -> web.StreamResponse:
        answer = await self._find(http, http.match_info["id"])
        return await self._reply(http, answer, await answer.cancel())

    async def _change_sampling(self, http: web.Request) -> web.StreamResponse:
        fields = await self._service.workers.run(SamplingFields.parse, await self._read_body(http))
        answer = await self._find(http, http.match_info["id"])
        await answer.change_sampling(self._service.routers, fields)
        return await self._reply(http, answer, await answer.so_far())

    async def _read_body(self, http: web.Request) -> bytes:
        try:
            async with asyncio.timeout(wait_s := self._node.timing.receive_s):
                return await http.read()
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {wait_s:g} seconds.") from None
        except (ConnectionResetError, web.RequestPayloadError):
            raise ApiError(400, "The body was cut short, or its encoding is broken.") from None

    async def _find(self, http: web.Request, answer_id: str) -> Answer:
        return await self._service.find(answer_id, bool(http.match_info["chat"]), http[CALLER])

    def _responses(self, answer: Answer) -> ResponseBuilder:
        return ResponseBuilder(answer, self._service.vocabulary)

    async def _reply(
        self, http: web.Request, answer: Answer, deltas: Sequence[Delta]
    ) -> web.StreamResponse:
        """Send a whole answer. A long one is serialized as it is sent, between other work."""
        headers = {"Content-Type": _JSON, "X-Request-Id": answer.metadata.id}
        fragments = json_fragments(self._responses(answer).whole(deltas))
        if len(block := _next_block(fragments)) < _WRITE_BYTES:
            return web.Response(body=block, headers=headers)
        response = web.StreamResponse(headers=headers)
        with suppress(ConnectionError):  # the client hung up
            await response.prepare(http)
            while block:
                await response.write(block)
                await asyncio.sleep(0)  # A write yields only when the socket's buffer is full.
                block = _next_block(fragments)
        return response

    async def _stream(
        self, http: web.Request, answer: Answer, position: Position
    ) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",  # or nginx holds the events back
                "X-Request-Id": answer.metadata.id,
            }
        )
        with suppress(ConnectionError):  # the client hung up
            await response.prepare(http)
            async with aclosing(events(answer, self._responses(answer), position)) as stream:
                async for event in stream:
                    await response.write(event)
        return response


async def _count(http: web.Request, response: web.StreamResponse) -> None:
    if http.path.startswith("/v1/"):
        metrics.responses.labels(response.status).inc()


def _next_block(fragments: Iterator[str]) -> bytes:
    """At least `_WRITE_BYTES`, unless the fragments run out."""
    block = bytearray()
    for fragment in fragments:
        block += fragment.encode()
        if len(block) >= _WRITE_BYTES:
            break
    return bytes(block)


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as refusal:
        error = ApiError(refusal.status, refusal.text or refusal.reason)
    except (ApiError, Problem) as failure:
        error = ApiError.of(failure)
    return web.json_response(error.body(), status=error.status, headers=error.headers())
