"""The description of how a family of models writes reasoning, tool calls and their arguments.

A description is data: ours are in families.toml, and an operator can supply another. It consists
of the markup as the model writes it, with placeholders such as `$name`. The parser, the grammar,
the thinking switch and the past calls that we write into a prompt all come from it.
"""

import json
import re
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import INVALID_JSON
from sdcp.frontend.request.schemas import type_of
from sdcp.protocol.wire.messages import Message

PLACEHOLDER = re.compile(r"\$(name|arguments|id|index|key|type|is_string|any)\b")
MARKER = re.compile(r"<[^<>$]+>|\[/?[A-Z_]+\]")
"""The usual shapes of one piece of markup, such as `<tool_call>` or `[TOOL_CALLS]`."""

Spellings = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(min_length=1, max_length=8),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]
"""The ways to write one piece of markup. All are read, and a grammar enforces the first."""


class _Part(Message):
    model_config = ConfigDict(extra="forbid")


class Region(_Part):
    """The markup around a stretch of free text."""

    open: Spellings
    close: Spellings

    @model_validator(mode="after")
    def _has_markers(self) -> Self:
        for spelling in (*self.open, *self.close):
            if not literal_start(spelling):
                raise ValueError("open and close must start with a marker")
        return self


class Reasoning(Region):
    switch: Spellings = Field(default=["enable_thinking"])
    """The chat template's boolean variables that turn reasoning on and off."""
    effort: str = "reasoning_effort"
    """The chat template's variable for how much to reason."""


class Arguments(_Part):
    """Arguments that are written as keys and values, and not as one JSON object."""

    key: str
    """The markup before a value, with `$key`, and with `$type` or `$is_string` if it tells that."""
    after: str = ""
    """The markup after a value that is bare text. Without it, values are literals, as in Python."""
    between: str = ""
    quote: str | None = None
    """The marker around a literal string that has no escapes. Objects then have bare keys."""

    @model_validator(mode="after")
    def _has_a_key(self) -> Self:
        if self.key.count("$key") != 1 or not self.key.partition("$key")[2].strip():
            raise ValueError("key must have $key once, and a marker after it")
        if not (self.after.strip() or self.between.strip()):
            raise ValueError("give after or between, which ends a value")
        return self

    def before(self, key: str, kind: str) -> str:
        """Return the markup before a value of the JSON type `kind`."""
        kind = "number" if kind == "integer" else kind
        return fill(self.key, key=key, type=kind, is_string=json.dumps(kind == "string"))

    def write(self, arguments: Json) -> str:
        return self.between.join(
            self.before(key, type_of(value)) + self._value(value) + self.after
            for key, value in arguments.items()
        )

    def _value(self, value: Any) -> str:
        if isinstance(value, str) and (self.after or self.quote):
            return f"{self.quote or ''}{value}{self.quote or ''}"
        if self.quote and isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        if self.quote and isinstance(value, list):
            return f"[{self.between.join(map(self._value, value))}]"
        return json.dumps(value, ensure_ascii=False)


class Calls(_Part):
    """Tool calls are written as `open`, each `call` with `between` them, and `close`."""

    open: Spellings = Field(default=[""])
    call: Spellings
    between: Spellings | None = None
    """The markup between two calls, or None if the model writes one call in a reply."""
    close: Spellings = Field(default=[""])
    arguments: Arguments | None = None
    """How the arguments are written, or None for a JSON object."""
    whole_reply: bool = False
    """Whether no marker sets calls apart from text, so that only a reply's start can be one."""
    past_id: str | None = None
    """The form in which the chat template needs the ids of past calls."""
    after_none: str | None = None
    """For a model that may write an empty list of calls and stop, what leads it on to an answer."""

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        for call in self.call:
            head, *tails = call.split("$arguments")
            if "$name" not in head or len(tails) != 1:
                raise ValueError("call must have $name, and after it $arguments once")
            if self.arguments and not literal_start(tails[0]):
                raise ValueError("call must have a marker after $arguments")
            if not all(literal_start(opening + head) for opening in self.open):
                raise ValueError("open or call must start with a marker")
        return self

    @property
    def heads(self) -> list[str]:
        return list(dict.fromkeys(call.partition("$arguments")[0] for call in self.call))

    @property
    def tails(self) -> list[str]:
        return list(dict.fromkeys(call.partition("$arguments")[2] for call in self.call))

    @property
    def trigger(self) -> str:
        """The marker with which the first call starts."""
        return first_marker(self.open[0] + self.call[0])

    @property
    def value_breaks(self) -> list[str]:
        """The starts of the lines that end a bare value whose closing line the model left out."""
        if not (self.arguments and self.arguments.after.startswith("\n")):
            return []
        return [f"\n{literal_start(own)}" for own in (self.arguments.key, self.tails[0])]

    @property
    def none(self) -> str:
        """An empty list of calls."""
        return self.open[0] + self.close[0]

    def write(self, functions: Sequence[Json]) -> str:
        """Write calls, each of which has a `name` and an object of `arguments`."""
        calls = []
        for index, function in enumerate(functions):
            given, keyed = function["arguments"], self.arguments
            arguments = keyed.write(given) if keyed else json.dumps(given, ensure_ascii=False)
            if not keyed and given.keys() == {INVALID_JSON}:
                arguments = str(given[INVALID_JSON])  # A model would imitate the wrapper.
            values = {"name": function["name"], "index": str(index), "id": f"call{index:05}"}
            calls.append(fill(self.call[0], arguments=arguments, **values))
        return self.open[0] + (self.between or [""])[0].join(calls) + self.close[0]


class ModelFormat(_Part):
    version: Literal[1] = 1
    reasoning: Reasoning | None = None
    text: Region | None = None
    """The markup around the answer, in a format where every part of a reply has a channel."""
    calls: Calls | None = None

    @classmethod
    def parse(cls, toml: str) -> Self:
        """Read a description, or raise ValueError with its first fault."""
        try:
            description = cls.model_validate(tomllib.loads(toml))
        except ValidationError as error:
            fault = error.errors()[0]
            reason = fault["msg"].removeprefix("Value error, ")
            raise ValueError(f"{'.'.join(map(str, fault['loc']))}: {reason}") from error
        if not (description.reasoning or description.calls):
            raise ValueError("it has neither [reasoning] nor [calls]")
        return description

    def markup(self) -> str:
        """Return all the markup as one text, in which to look for a tokenizer's special tokens."""
        spellings = [s for r in (self.reasoning, self.text) if r for s in (*r.open, *r.close)]
        if calls := self.calls:
            spellings += [*calls.open, *calls.call, *(calls.between or ()), *calls.close]
            if keyed := calls.arguments:
                spellings += [keyed.key, keyed.after, keyed.between, keyed.quote or ""]
        return "\0".join(spellings)


@cache
def families() -> dict[str, ModelFormat]:
    tables = tomllib.loads((files(__package__) / "families.toml").read_text("utf-8"))
    return {name: ModelFormat.model_validate(table) for name, table in tables.items()}


def fill(spelling: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), spelling)


def literal_start(spelling: str) -> str:
    """Return a spelling up to its first placeholder, without the whitespace around it."""
    return PLACEHOLDER.split(spelling)[0].strip()


def first_marker(spelling: str) -> str:
    start = literal_start(spelling)
    return found[0] if (found := MARKER.match(start)) else start
