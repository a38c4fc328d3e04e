"""The routes under /v1/responses."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from aiohttp import web

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.choice import Status
from sdcp.frontend.dialects.dialect import Writer
from sdcp.frontend.dialects.openai.routes import OpenAiDialect
from sdcp.frontend.dialects.responses.output import ResponseWriter
from sdcp.frontend.dialects.responses.request import ResponseRequest, StoredRequest
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import RECORD
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.frontend.service.planning import Plan
from sdcp.frontend.service.request_record import RequestRecord


class Responses(OpenAiDialect):
    path = "/v1/responses"
    id_prefix = "resp_"
    deleted_object = "response"
    field_names = {
        "messages": "input",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    async def plan(
        self, record: RequestRecord, body: bytes
    ) -> tuple[Plan, Callable[[Answer], Writer]]:
        # The body is parsed twice, so that it is not held in its expanded form between the two.
        previous = await self.service.workers.run(
            record.caller, lambda b: ResponseRequest.parse(b).previous_response_id, body
        )
        attachment, output = await self._previous(previous, record) if previous else (b"", [])
        settings: Json = {}

        def translate(body: bytes) -> GenerationRequest:
            fields = ResponseRequest.parse(body)
            settings.update(self._settings(fields, record))
            earlier = StoredRequest.decode(attachment, output).input if attachment else []
            stored = StoredRequest.model_construct(settings=settings, input=earlier + fields.input)
            encode = stored.encode if fields.store else None
            return replace(fields.translate(earlier), attachment=encode)

        plan = await self.service.plan(record, self.id_prefix, translate, body, len(attachment))
        return plan, partial(ResponseWriter, settings=settings)

    async def find(self, http: web.Request, answer_id: str, body: bytes | None = None) -> Writer:
        after = http.query.get("starting_after", "-1") if http.method == "GET" else "-1"
        if not re.fullmatch(r"-1|[0-9]{1,9}", after):
            raise ApiError(400, "starting_after must be a sequence number.", "starting_after")
        record = http[RECORD]
        answer = await self.service.find(answer_id, self.id_prefix, record.caller)

        def settings_in(data: bytes) -> Json:
            if body is None:
                return StoredRequest.decode(data).settings
            # The response may not be stored, so its settings come from the repeated body.
            return self._settings(ResponseRequest.parse(data), record)

        data = await self.service.attachment(answer) if body is None else body
        settings = await self.service.workers.run(record.caller, settings_in, data)
        return ResponseWriter(answer, settings, int(after))

    def _settings(self, fields: ResponseRequest, record: RequestRecord) -> Json:
        return fields.settings(self.service.model_for(fields.model, record).defaults)

    async def _previous(self, name: str, record: RequestRecord) -> tuple[bytes, list[Json]]:
        """Return the stored request of a response that has ended, and its output items."""
        field = "previous_response_id"
        try:
            answer = await self.service.find(name, self.id_prefix, record.caller)
            attachment = await self.service.attachment(answer)
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(400, str(error), field, "previous_response_not_found") from error
        response = await ResponseWriter(answer, {}).whole(follow=False)
        if answer.status == Status.IN_PROGRESS:
            raise ApiError(400, "The previous response has not ended.", field)
        return attachment, response["output"]
