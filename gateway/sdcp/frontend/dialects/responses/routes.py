"""The routes under /v1/responses."""

import re

from aiohttp import web

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.choice import Status
from sdcp.frontend.answer.metadata import Kind
from sdcp.frontend.answer.position import Position
from sdcp.frontend.dialects.responses import stored
from sdcp.frontend.dialects.responses.output import ResponseBuilder, events
from sdcp.frontend.dialects.responses.request import ResponseRequest
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import send_events, send_json, wants_a_stream
from sdcp.frontend.request.body import Json
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.frontend.service.planning import Plan
from sdcp.frontend.service.request_record import RECORD
from sdcp.frontend.tenants.access import CALLER, Caller
from sdcp.runtime.node import now

_NAMES_OF_CHAT_FIELDS = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


class ResponseRoutes:
    def __init__(self, service: AnswerService) -> None:
        self._service = service

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/responses", self._create),
            web.get("/v1/responses/{id}", self._fetch, allow_head=False),
            web.delete("/v1/responses/{id}", self._delete),
            web.post("/v1/responses/{id}/cancel", self._cancel),
        ]

    async def _create(self, http: web.Request) -> web.StreamResponse:
        service = self._service
        body, asked_at = await service.read_body(http), now()
        if event_id := http.headers.get("Last-Event-ID"):
            return await self._resume(http, body, event_id)
        await http[RECORD].admit()
        try:
            plan, settings = await self._plan(body, http)
            answer = await service.start(plan, http, asked_at)
        except ApiError as error:
            error.param = _NAMES_OF_CHAT_FIELDS.get(error.param or "", error.param)
            raise
        if plan.stream:
            return await send_events(http, events(answer, settings, -1), answer.metadata.id)
        builder = ResponseBuilder(answer, settings)
        if not settings["background"]:
            await builder.read(follow=True)
            answer.check_completed()
        return await send_json(http, builder.response(), answer.metadata.id)

    async def _resume(self, http: web.Request, body: bytes, event_id: str) -> web.StreamResponse:
        """The settings come from the repeated body, because the response may not be stored."""
        service = self._service

        def settings_in(body: bytes) -> Json:
            request = ResponseRequest.parse(body)
            return service.model_for(request.model, http).defaults.fill(request).settings()

        answer = await service.find(Position.parse(event_id).answer, Kind.RESPONSE, http[CALLER])
        (after,) = Position.within(answer, event_id).steps
        settings = await service.workers.run(http[CALLER], settings_in, body)
        await service.open.follow(http[RECORD], answer)
        return await send_events(http, events(answer, settings, after), answer.metadata.id)

    async def _plan(self, body: bytes, http: web.Request) -> tuple[Plan, Json]:
        # The body is parsed twice, so that it is not held in its expanded form between the two.
        workers, caller = self._service.workers, http[CALLER]
        previous = await workers.run(
            caller, lambda b: ResponseRequest.parse(b).previous_response_id, body
        )
        attachment, output = await self._previous(previous, caller) if previous else (b"", [])

        def plan_for(body: bytes) -> tuple[Plan, Json]:
            request = ResponseRequest.parse(body)
            model = self._service.model_for(request.model, http)
            request = model.defaults.fill(request)
            earlier = stored.decode(attachment, output).input if attachment else []
            chat, settings = request.as_chat(earlier), request.settings()
            plan = self._service.planner(model).plan(chat, caller, response=True)
            if request.store:
                plan = plan.with_attachment(stored.encode(settings, earlier + request.input))
            return plan, settings

        return await workers.run(caller, plan_for, body, len(attachment))

    async def _previous(self, name: str, caller: Caller) -> tuple[bytes, list[Json]]:
        """The stored request of a response that has ended, and its output."""
        field = "previous_response_id"
        try:
            answer = await self._service.find(name, Kind.RESPONSE, caller)
            attachment = await self._service.attachment(answer)
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(400, str(error), field, "previous_response_not_found") from error
        builder = ResponseBuilder(answer, {})
        await builder.read(follow=False)
        if answer.status == Status.IN_PROGRESS:
            raise ApiError(400, "The previous response has not ended.", field)
        return attachment, builder.items

    async def _fetch(self, http: web.Request) -> web.StreamResponse:
        stream, after = wants_a_stream(http), http.query.get("starting_after", "-1")
        if not re.fullmatch(r"-1|[0-9]{1,9}", after):
            raise ApiError(400, "starting_after must be a sequence number.", "starting_after")
        answer, settings = await self._find(http)
        if event_id := http.headers.get("Last-Event-ID"):
            stream, after = True, str(Position.within(answer, event_id).steps[0])
        if stream:
            await self._service.open.follow(http[RECORD], answer)
            return await send_events(http, events(answer, settings, int(after)), answer.metadata.id)
        self._service.open.add(http[RECORD], answer)
        return await self._reply(http, answer, settings, follow=False)

    async def _cancel(self, http: web.Request) -> web.StreamResponse:
        answer, settings = await self._find(http)
        await answer.choices[0].reader.cancel()
        return await self._reply(http, answer, settings, follow=True)

    async def _delete(self, http: web.Request) -> web.StreamResponse:
        await self._service.delete(name := http.match_info["id"], Kind.RESPONSE, http[CALLER])
        return await send_json(http, {"id": name, "object": "response", "deleted": True})

    async def _find(self, http: web.Request) -> tuple[Answer, Json]:
        answer = await self._service.find(http.match_info["id"], Kind.RESPONSE, http[CALLER])
        attachment = await self._service.attachment(answer)
        return answer, await self._service.workers.run(http[CALLER], stored.settings_in, attachment)

    async def _reply(
        self, http: web.Request, answer: Answer, settings: Json, follow: bool
    ) -> web.StreamResponse:
        builder = ResponseBuilder(answer, settings)
        await builder.read(follow)
        return await send_json(http, builder.response(), answer.metadata.id)
