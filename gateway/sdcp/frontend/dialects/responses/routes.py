"""The routes under /v1/responses."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from aiohttp import web

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.answer.choice import Status
from sdcp.frontend.dialects.dialect import Writer
from sdcp.frontend.dialects.openai.routes import OpenAiDialect
from sdcp.frontend.dialects.responses.output import ResponseWriter, response_of
from sdcp.frontend.dialects.responses.request import ResponseRequest, StoredRequest
from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.http.sending import RECORD, to_json
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.frontend.request.json_body import MAX_BODY_BYTES
from sdcp.frontend.service.planning import Plan
from sdcp.frontend.service.request_record import RequestRecord

MAX_REFERRED_RESPONSES = 1024

_LOOKUPS_AT_ONCE = 8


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
        def named_in(body: bytes) -> tuple[str | None, list[str]]:
            fields = ResponseRequest.parse(body)
            return fields.previous_response_id, fields.references()

        # The body is parsed twice, so that it is not held in its expanded form between the two.
        previous, references = await self.service.workers.run(record.caller, named_in, body)
        attachment, output = await self._previous(previous, record) if previous else (b"", [])
        referred_to, size = await self._referred_to(references, record)
        settings: Json = {}

        def translate(body: bytes) -> GenerationRequest:
            fields = ResponseRequest.parse(body)
            settings.update(self._settings(fields, record))
            items = StoredRequest.decode(attachment, output).input if attachment else []
            items += fields.items(referred_to)
            stored = StoredRequest.model_construct(settings=settings, input=items)
            encode = stored.encode if fields.store else None
            return replace(fields.translate(items), attachment=encode)

        more_bytes = len(attachment) + size
        plan = await self.service.plan(record, self.id_prefix, translate, body, more_bytes)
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
        with _as_bad_request("previous_response_id", "previous_response_not_found"):
            answer, output = await self._ended(name, record, "previous_response_id")
            return await self.service.attachment(answer), output

    async def _referred_to(
        self, ids: list[str], record: RequestRecord
    ) -> tuple[dict[str, Json], int]:
        """Return the output items with these ids, and the bytes that they add to the input."""
        uses = Counter(ids)
        names = list(dict.fromkeys(filter(None, map(response_of, uses))))
        if len(names) > MAX_REFERRED_RESPONSES:
            message = f"input may refer to the items of {MAX_REFERRED_RESPONSES} responses."
            raise ApiError(400, message, "input")
        items: dict[str, Json] = {}
        size = 0
        for first in range(0, len(names), _LOOKUPS_AT_ONCE):
            some = (self._ended(own, record, "input") for own in names[first:][:_LOOKUPS_AT_ONCE])
            with _as_bad_request("input", "item_not_found", "An item_reference was not found. "):
                outputs = [output for _, output in await asyncio.gather(*some)]
            for item in (item for output in outputs for item in output if item["id"] in uses):
                items[item["id"]] = item
                size += uses[item["id"]] * len(to_json(item))
            if size > MAX_BODY_BYTES:
                message = f"The items that input refers to take over {MAX_BODY_BYTES} bytes."
                raise ApiError(400, message, "input")
        if missing := uses.keys() - items.keys():
            message = f"The item_reference {excerpt(min(missing))} is no item of a stored response."
            raise ApiError(400, message, "input", "item_not_found")
        return items, size

    async def _ended(
        self, name: str, record: RequestRecord, field: str
    ) -> tuple[Answer, list[Json]]:
        """Return a stored response of the caller that has ended, and its output items."""
        answer = await self.service.find(name, self.id_prefix, record.caller)
        self.service.require_fetchable(answer)
        response = await ResponseWriter(answer, {}).whole(follow=False)
        if answer.status == Status.IN_PROGRESS:
            raise ApiError(400, f"The response {name} has not ended.", field)
        return answer, response["output"]


@contextmanager
def _as_bad_request(field: str, code: str, lead: str = "") -> Iterator[None]:
    """Turn the 404 of a response that a field names into a 400, since the route itself exists."""
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise
        raise ApiError(400, f"{lead}{error}", field, code) from error
