"""The HTTP routes of the front end."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from sdcp.frontend.answers import Answer
from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.completion import Completion
from sdcp.frontend.contracts import default_contract
from sdcp.frontend.requests import ChatRequest, CompletionRequest, Generation
from sdcp.frontend.text import TextStream
from sdcp.frontend.vocabulary import Vocabulary
from sdcp.protocol.extensions import SessionRequest
from sdcp.protocol.identity import SESSION_ID_BYTES
from sdcp.protocol.messages import StatusRole
from sdcp.protocol.problems import Problem
from sdcp.roles.common.node import Node
from sdcp.roles.common.peers import Routers

MAX_BODY_BYTES = 4 << 20
BODY_TIMEOUT_S = 30


class Api:
    def __init__(self, node: Node, model: str, vocabulary: Vocabulary, tokenizer: bytes) -> None:
        self._node = node
        self._model = model
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._routers = Routers(node.transport, node.routers, node.timing.call_timeout_s)
        self._target: tuple[bytes, int] | None = None  # the model's digest and context
        self._in_flight = 0
        self._started_at = int(time.time())

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_errors], client_max_size=MAX_BODY_BYTES)
        application.add_routes(
            [
                web.post("/v1/chat/completions", self._chat),
                web.post("/v1/completions", self._complete),
                web.get("/v1/models", self._models),
                web.get("/health", self._health),
            ]
        )
        self._node.every(self._node.timing.check_s, self._find_target)
        return application

    async def _find_target(self) -> None:
        verifiers = [
            (status.model, status.context)
            for status in await self._routers.instances()
            if status.role == StatusRole.VERIFIER and status.tokenizer == self._tokenizer
            if status.model and status.context
        ]
        # The model in use stays while any verifier has it, and through a gap with none at all.
        current = [found for found in verifiers if self._target and found[0] == self._target[0]]
        self._target = max(current or verifiers, default=self._target)

    def _known_target(self) -> tuple[bytes, int]:
        if self._target is None:
            raise ApiError(503, "No verifier with this model's tokenizer has come up yet.")
        return self._target

    async def _health(self, _: web.Request) -> web.Response:
        self._known_target()
        return web.json_response({"status": "ok", "requests": self._in_flight})

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self._model, "object": "model", "created": self._started_at}
        context = {"max_model_len": self._target[1]} if self._target else {}
        return web.json_response(
            {"object": "list", "data": [model | context | {"owned_by": "sdcp"}]}
        )

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        return await self._admit(http, ChatRequest)

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        return await self._admit(http, CompletionRequest)

    async def _admit(
        self, http: web.Request, kind: type[ChatRequest | CompletionRequest]
    ) -> web.StreamResponse:
        if self._in_flight >= self._node.limits.requests:
            raise ApiError(429, f"{self._in_flight} requests are in progress, which is the limit.")
        self._in_flight += 1
        try:
            return await self._generate(http, kind.parse(await _read_body(http)))
        finally:
            self._in_flight -= 1

    async def _generate(
        self, http: web.Request, request: ChatRequest | CompletionRequest
    ) -> web.StreamResponse:
        if request.model not in (None, self._model):
            message = f"This server has one model, {self._model}."
            raise ApiError(404, message, "model", "model_not_found")
        session = self._session(request, await asyncio.to_thread(self._prompt, request))
        text = TextStream(self._vocabulary.backend, request.stop)
        completion = Completion(self._model, request, session, text)
        async with Answer(self._node, self._routers, session) as answer:
            if request.stream:
                return await _send_events(http, completion.chunks(answer))
            return web.json_response(await completion.whole(answer))

    def _prompt(self, request: ChatRequest | CompletionRequest) -> list[int]:
        vocabulary = self._vocabulary
        if isinstance(request, ChatRequest):
            return vocabulary.encode_chat([message.for_template() for message in request.messages])
        prompt = request.prompt
        if not prompt:
            raise ApiError(400, "The prompt is empty.", "prompt")
        if isinstance(prompt, str):
            return vocabulary.encode(prompt)
        if min(prompt) < 0 or max(prompt) >= vocabulary.size:
            raise ApiError(400, f"Token ids run from 0 to {vocabulary.size - 1}.", "prompt")
        return prompt

    def _session(self, request: Generation, prompt: list[int]) -> SessionRequest:
        target, context = self._known_target()
        if (room := context - len(prompt)) < 1:
            message = f"The prompt has {len(prompt)} tokens, and the context holds {context}."
            raise ApiError(400, message, code="context_length_exceeded")
        contract = default_contract(
            target,
            self._tokenizer,
            max_new=min(request.token_limit() or room, room),
            stop=[] if request.ignore_eos else self._vocabulary.stop_tokens,
            sampling=request.sampling(),
            speculate=request.sdcp.speculate,
        )
        return SessionRequest(
            session=self._node.rng.randbytes(SESSION_ID_BYTES),
            contract=contract,
            prompt=prompt,
            speculate=request.sdcp.speculate,
        )


async def _read_body(http: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            return await http.read()
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_TIMEOUT_S} seconds.") from None
    except ConnectionResetError:
        raise ApiError(400, "The client hung up before the end of its body.") from None


async def _send_events(
    http: web.Request, chunks: AsyncGenerator[dict[str, Any]]
) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )

    async def send(data: str) -> None:
        await response.write(f"data: {data}\n\n".encode())

    with suppress(ConnectionResetError):  # the client hung up
        await response.prepare(http)
        try:
            async for chunk in chunks:
                await send(json.dumps(chunk))
        except (ApiError, Problem) as error:
            await send(json.dumps(_as_api_error(error).body()))
        await send("[DONE]")
    return response


def _as_api_error(error: ApiError | Problem | web.HTTPError) -> ApiError:
    if isinstance(error, web.HTTPError):
        return ApiError(error.status, error.text or error.reason)
    return ApiError.of_problem(error) if isinstance(error, Problem) else error


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (ApiError, Problem, web.HTTPError) as failure:
        error = _as_api_error(failure)
        headers = {"Retry-After": "1"} if error.status in (429, 503) else None
        return web.json_response(error.body(), status=error.status, headers=headers)
