"""The constraint on an answer's form, and the limits on schemas, regexes and grammars."""

import json
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sdcp.frontend.request.body import Body, Json
from sdcp.frontend.request.json_body import parse_object

MAX_SCHEMA_CHARACTERS = 64 << 10  # also of a regex, of a grammar, and of all choices together
MAX_SCHEMA_DEPTH = 64


def within_depth(value: Json) -> Json:
    level: list[Any] = [value]
    for _ in range(MAX_SCHEMA_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for some in members for member in some if isinstance(member, dict | list)]
    if level:
        raise ValueError(f"objects and arrays may be nested {MAX_SCHEMA_DEPTH} deep")
    return value


def _within_limits(schema: Json) -> Json:
    _check_length(json.dumps(within_depth(schema), allow_nan=False, ensure_ascii=False))
    return schema


def _check_length(text: str) -> str:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_SCHEMA_CHARACTERS}")
    return text


def _choices_within_limits(choices: list[str]) -> list[str]:
    _check_length(" ".join(choices))
    return choices


def _from_text(schema: Any) -> Any:
    if isinstance(schema, str):
        return parse_object(_check_length(schema).encode(), "it")
    return schema


Schema = Annotated[Json, AfterValidator(_within_limits)]
SchemaOrItsText = Annotated[Schema, BeforeValidator(_from_text)]
Source = Annotated[str, AfterValidator(_check_length)]
Choices = Annotated[
    list[str], Field(min_length=1, fail_fast=True), AfterValidator(_choices_within_limits)
]


class StructuredOutputs(Body):
    """One constraint on an answer, in the shape of vLLM's field `structured_outputs`."""

    no_op_values = {"json_object": (False,), "disable_additional_properties": (False,)}
    ignored = ("disable_fallback",)

    json_schema: SchemaOrItsText | None = Field(None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Choices | None = None
    grammar: Source | None = None
    whitespace_pattern: Source | None = None
    disable_any_whitespace: bool = False  # Without a pattern, JSON has no free whitespace anyway.

    @model_validator(mode="after")
    def _asks_for_one_thing(self) -> Self:
        if len(self.model_fields_set - {"whitespace_pattern", "disable_any_whitespace"}) != 1:
            raise ValueError("give one of json, json_object, regex, choice and grammar")
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise ValueError("give only one of disable_any_whitespace and whitespace_pattern")
        return self
