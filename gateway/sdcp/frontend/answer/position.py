"""The ids of a stream's events, from which any front end can resume the stream."""

import re
from dataclasses import dataclass
from typing import Self

from sdcp.frontend.answer.answer import Answer
from sdcp.frontend.errors import ApiError

LAST_EVENT_ID = "Last-Event-ID"

_EVENT_ID = re.compile(r"([\w-]+):(\d{1,9}(?:\.\d{1,9})*)(:usage)?", re.ASCII)
_NOT_OURS = "Last-Event-ID must be the id of an event of this answer."


@dataclass(slots=True)
class Position:
    """A client's place in an answer's stream. As a string, it is the id of an event."""

    answer: str
    steps: list[int]
    """The number of events sent for each choice, counted in a way that the dialect decides."""
    usage: bool = False

    @classmethod
    def parse(cls, event_id: str) -> Self:
        if not (match := _EVENT_ID.fullmatch(event_id)):
            raise ApiError(400, _NOT_OURS, LAST_EVENT_ID)
        return cls(match[1], list(map(int, match[2].split("."))), bool(match[3]))

    @classmethod
    def start_of(cls, answer: Answer) -> Self:
        return cls(answer.metadata.id, [0] * len(answer.choices))

    @classmethod
    def within(cls, answer: Answer, event_id: str) -> Self:
        position = cls.parse(event_id)
        if (position.answer, len(position.steps)) != (answer.metadata.id, len(answer.choices)):
            raise ApiError(400, _NOT_OURS, LAST_EVENT_ID)
        return position

    def __str__(self) -> str:
        return f"{self.answer}:{'.'.join(map(str, self.steps))}{':usage' * self.usage}"
