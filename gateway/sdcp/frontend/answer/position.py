"""An answer as server-sent events, each with an id from which any front end can resume."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.dialects.openai.choices import CompletionBuilder
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import to_json
from sdcp.protocol.wire.problems import Problem

_EVENT_ID = re.compile(r"([\w-]+):(\d{1,9}(?:\.\d{1,9})*)(:usage)?", re.ASCII)
_NOT_OURS = "Last-Event-ID must be the id of an event of this answer."


@dataclass(slots=True)
class Position:
    """How much of an answer a client has been sent. As a string, it is an event's id."""

    answer: str
    steps: list[int]
    """For each choice, how many of its steps were sent, plus one for its opening chunk."""
    usage: bool = False

    @classmethod
    def parse(cls, event_id: str) -> Self:
        if not (match := _EVENT_ID.fullmatch(event_id)):
            raise ApiError(400, _NOT_OURS, "Last-Event-ID")
        return cls(match[1], list(map(int, match[2].split("."))), bool(match[3]))

    @classmethod
    def within(cls, answer: Answer, event_id: str | None) -> Self:
        start = cls(answer.metadata.id, [0] * len(answer.choices))
        position = cls.parse(event_id) if event_id else start
        if (position.answer, len(position.steps)) != (start.answer, len(start.steps)):
            raise ApiError(400, _NOT_OURS, "Last-Event-ID")
        return position

    def __str__(self) -> str:
        return f"{self.answer}:{'.'.join(map(str, self.steps))}{':usage' * self.usage}"


async def events(
    answer: Answer, builder: CompletionBuilder, position: Position
) -> AsyncGenerator[bytes]:
    """The events after `position`. Each has data, or the openai package would fail on it."""
    try:
        async with aclosing(answer.deltas([max(0, n - 1) for n in position.steps])) as deltas:
            async for delta in deltas:
                # The openai package's stream helper needs every choice opened, in order, first.
                for index in [index for index, sent in enumerate(position.steps) if not sent]:
                    position.steps[index] = 1
                    yield _event(to_json(builder.opening(index)), position)
                position.steps[delta.index] = 1 + delta.end
                yield _event(to_json(builder.chunk(delta)), position)
        if answer.metadata.include_usage and not position.usage:
            position.usage = True
            yield _event(to_json(builder.usage_chunk()), position)
    except (ApiError, Problem) as error:
        yield _event(to_json(ApiError.of(error).body()))
    yield _event("[DONE]")


def _event(data: str, position: Position | None = None) -> bytes:
    return ((f"id: {position}\n" if position else "") + f"data: {data}\n\n").encode()
