"""The replies and routes that chat and completions share: lists of choices, whole or in chunks."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import ClassVar, Literal

from aiohttp import web

from sdcp.frontend.answer.answer import Usage
from sdcp.frontend.answer.position import Position
from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.dialects.dialect import Writer
from sdcp.frontend.dialects.openai.fields import ChoiceFields, SamplingChange
from sdcp.frontend.dialects.openai.routes import OpenAiDialect, error_body
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import RECORD, PerToken, send_json, to_json
from sdcp.frontend.model_formats.pieces import text_of
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.frontend.service.planning import Plan
from sdcp.frontend.service.request_record import RequestRecord
from sdcp.protocol.wire.messages import Logprobs
from sdcp.protocol.wire.problems import Problem

Form = Literal["whole", "opening", "chunk"]
"""The kind of reply that holds a choice: a whole one, a stream's first chunk, or a later chunk."""


class ChoicesWriter(Writer):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def content(self, delta: Delta, form: Form) -> Json:
        """Return the member of a choice that holds its text."""

    @abstractmethod
    def logprobs(self, places: Sequence[tuple[int, Logprobs]]) -> Json:
        """Return a choice's `logprobs`, given each token's offset in the text and its values."""

    async def whole(self, follow: bool) -> Json:
        choices = (self._choice(delta, "whole") for delta in await self.answer.so_far(follow))
        return self._body(self.whole_object, choices, True) | {"status": self.answer.status}

    async def events(self, after: Position | None) -> AsyncGenerator[bytes]:
        """Yield the stream's chunks. Each has data, as the openai package fails without any."""
        answer, position = self.answer, after or Position.start_of(self.answer)
        try:
            async with aclosing(answer.deltas([max(0, n - 1) for n in position.steps])) as deltas:
                async for delta in deltas:
                    # The openai package's stream helper needs every choice opened, in order, first.
                    for index in [index for index, sent in enumerate(position.steps) if not sent]:
                        position.steps[index] = 1
                        yield _event(self._chunk(Delta(index, 0), "opening"), position)
                    position.steps[delta.index] = 1 + delta.end
                    yield _event(self._chunk(delta, "chunk"), position)
            if "include_usage" in answer.metadata.notes and not position.usage:
                position.usage = True
                yield _event(self._body(self.chunk_object, [], True), position)
        except (ApiError, Problem) as error:
            yield _event(error_body(ApiError.of(error)))
        yield b"data: [DONE]\n\n"

    def entries(self, logprobs: Logprobs) -> list[Json]:
        """Return the committed token's entry, and then those of the most likely tokens.

        The first token of an echoed prompt has no entries.
        """
        pieces = map(self.answer.vocabulary.bytes_of, logprobs.ids)
        return [
            {"token": raw.decode(errors="backslashreplace"), "logprob": value, "bytes": list(raw)}
            for raw, value in zip(pieces, logprobs.values, strict=False)
        ]

    def _chunk(self, delta: Delta, form: Form) -> Json:
        has_usage = "continuous_usage" in self.answer.metadata.notes
        return self._body(self.chunk_object, [self._choice(delta, form)], has_usage)

    def _body(self, kind: str, choices: Iterable[Json], has_usage: bool) -> Json:
        metadata = self.answer.metadata
        body = {
            "id": metadata.id,
            "object": kind,
            "created": metadata.created,
            "model": metadata.model,
            "choices": choices,
        }
        if has_usage or "include_usage" in metadata.notes:
            body["usage"] = _usage(Usage(self.answer)) if has_usage else None
        return body

    def _choice(self, delta: Delta, form: Form) -> Json:
        notes, logprobs = self.answer.metadata.notes, None
        if self.answer.options.logprobs is not None:
            logprobs = self.logprobs([place for step in delta.steps for place in step.logprobs])
        choice = {"index": delta.index} | self.content(delta, form)
        choice |= {"logprobs": logprobs, "finish_reason": delta.finish_reason}
        if "token_ids" in notes:
            choice["token_ids"] = PerToken(s.token for s in delta.steps if s.origin is not None)
        if "origins" in notes:
            choice["origins"] = PerToken(
                {
                    "text": text_of(step.pieces, "reasoning") + step.text,
                    "origin": step.origin.name.lower(),
                }
                for step in delta.steps
                if step.origin is not None
            )
        return choice


def _event(data: Json, position: Position | None = None) -> bytes:
    return ((f"id: {position}\n" if position else "") + f"data: {to_json(data)}\n\n").encode()


def _usage(usage: Usage) -> Json:
    details = {
        "accepted_prediction_tokens": usage.used_prediction,
        "rejected_prediction_tokens": usage.unused_prediction,
    }
    if usage.may_reason:
        details["reasoning_tokens"] = usage.reasoning
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": details,
        "sdcp": usage.speculation,
    }


class ChoicesDialect(OpenAiDialect):
    request: ClassVar[type[ChoiceFields]]
    writer: ClassVar[type[ChoicesWriter]]

    def routes(self) -> list[web.RouteDef]:
        return [*super().routes(), web.post(self.path + "/{id}/sampling", self._change_sampling)]

    async def plan(self, record: RequestRecord, body: bytes) -> tuple[Plan, type[Writer]]:
        def translate(body: bytes) -> GenerationRequest:
            return self.request.parse(body).translate()

        return await self.service.plan(record, self.id_prefix, translate, body), self.writer

    async def find(self, http: web.Request, answer_id: str, body: bytes | None = None) -> Writer:
        return self.writer(await self.service.find(answer_id, self.id_prefix, http[RECORD].caller))

    async def _change_sampling(self, http: web.Request) -> web.StreamResponse:
        body = await self.read_body(http)
        policy = await self.service.workers.run(http[RECORD].caller, SamplingChange.parse, body)
        writer = await self.find(http, http.match_info["id"])
        await writer.answer.change_sampling(policy)
        return await send_json(http, await writer.whole(follow=False), writer.answer.metadata.id)
