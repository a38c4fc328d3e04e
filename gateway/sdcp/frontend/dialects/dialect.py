"""The routes of chat and completions, and those of their answers."""

from collections.abc import Sequence

from aiohttp import web

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.metadata import Kind
from sdcp.frontend.answer.position import Position, events
from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.dialects.openai.choices import CompletionBuilder
from sdcp.frontend.dialects.openai.fields import ChatRequest, CompletionRequest, SamplingFields
from sdcp.frontend.http.sending import send_events, send_json, wants_a_stream
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.frontend.service.planning import Plan
from sdcp.frontend.service.request_record import RECORD
from sdcp.frontend.tenants.access import CALLER
from sdcp.runtime.node import now

_ROUTE = "/v1/{chat:(?:chat/)?}completions"


class CompletionRoutes:
    def __init__(self, service: AnswerService) -> None:
        self._service = service

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(_ROUTE, self._generate),
            web.get(_ROUTE + "/{id}", self._fetch, allow_head=False),
            web.delete(_ROUTE + "/{id}", self._delete),
            web.post(_ROUTE + "/{id}/cancel", self._cancel),
            web.post(_ROUTE + "/{id}/sampling", self._change_sampling),
        ]

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        body = await self._service.read_body(http)
        if event_id := http.headers.get("Last-Event-ID"):
            answer, stream = await self._find(http, Position.parse(event_id).answer), True
            await self._service.open.follow(http[RECORD], answer)
        else:
            answer, stream = await self._start(http, body)
        if stream:
            return await self._stream(http, answer, Position.within(answer, event_id))
        return await self._reply(http, answer, await answer.whole())

    async def _start(self, http: web.Request, body: bytes) -> tuple[Answer, bool]:
        service, asked_at = self._service, now()
        await http[RECORD].admit()

        def plan_for(body: bytes) -> Plan:
            kind = ChatRequest if http.match_info["chat"] else CompletionRequest
            request = kind.parse(body)
            planner = service.planner(service.model_for(request.model, http))
            return planner.plan(request, http[CALLER])

        plan = await service.workers.run(http[CALLER], plan_for, body)
        return await service.start(plan, http, asked_at), plan.stream

    async def _fetch(self, http: web.Request) -> web.StreamResponse:
        stream = wants_a_stream(http)
        answer = await self._find(http, http.match_info["id"])
        if not (event_id := http.headers.get("Last-Event-ID")):
            self._service.require_fetchable(answer)
        if event_id or stream:
            await self._service.open.follow(http[RECORD], answer)
            return await self._stream(http, answer, Position.within(answer, event_id))
        self._service.open.add(http[RECORD], answer)
        return await self._reply(http, answer, await answer.so_far())

    async def _cancel(self, http: web.Request) -> web.StreamResponse:
        answer = await self._find(http, http.match_info["id"])
        deltas = await answer.cancel()
        self._service.open.add(http[RECORD], answer)  # One that is not stored is then deleted.
        return await self._reply(http, answer, deltas)

    async def _delete(self, http: web.Request) -> web.StreamResponse:
        await self._service.delete(name := http.match_info["id"], kind := _kind(http), http[CALLER])
        deleted = "chat.completion.deleted" if kind == Kind.CHAT else "text_completion.deleted"
        return await send_json(http, {"id": name, "object": deleted, "deleted": True})

    async def _change_sampling(self, http: web.Request) -> web.StreamResponse:
        body = await self._service.read_body(http)
        fields = await self._service.workers.run(http[CALLER], SamplingFields.parse, body)
        answer = await self._find(http, http.match_info["id"])
        await answer.change_sampling(fields)
        return await self._reply(http, answer, await answer.so_far())

    async def _find(self, http: web.Request, answer_id: str) -> Answer:
        return await self._service.find(answer_id, _kind(http), http[CALLER])

    async def _reply(
        self, http: web.Request, answer: Answer, deltas: Sequence[Delta]
    ) -> web.StreamResponse:
        builder = CompletionBuilder(answer)
        return await send_json(http, builder.whole(deltas), answer.metadata.id)

    async def _stream(
        self, http: web.Request, answer: Answer, position: Position
    ) -> web.StreamResponse:
        builder = CompletionBuilder(answer)
        return await send_events(http, events(answer, builder, position), answer.metadata.id)


def _kind(http: web.Request) -> Kind:
    return Kind.CHAT if http.match_info["chat"] else Kind.COMPLETION
