"""The fields that ask for structured output, and the llguidance grammar that each stands for."""

import json
import re
from typing import Annotated, Any, Literal, Self

from llguidance import grammar_from
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sdcp.frontend.errors import ApiError
from sdcp.frontend.request.body import Body, Json
from sdcp.frontend.request.json_body import parse_object

MAX_SCHEMA_CHARACTERS = 64 << 10  # also of a regex, of a grammar, and of all choices together
MAX_SCHEMA_DEPTH = 64
MAX_GBNF_RULES = 1024  # Converting GBNF to Lark takes time that grows with the square of this.

# Without free whitespace, a model cannot pad its answer for ever, and the text between two values
# is forced, which makes it free to draft.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# Pydantic and Zod write these.
_CONSTRAIN_NOTHING = (
    ("format", "password"),
    ("format", "binary"),
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
)
# Look-around, word boundaries and back-references.
_UNSUPPORTED_IN_A_REGEX = re.compile(r"\(\?<?[=!]|\\[bB1-9]")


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


def json_grammar(schema: Json, whitespace: str | None = None, lenient: bool = False) -> Json:
    """With `lenient`, a keyword that llguidance cannot enforce is skipped, and not refused."""
    layout = _ONE_LINE if whitespace is None else {"whitespace_pattern": whitespace}
    return {"json_schema": _pruned(schema, lenient) | {"x-guidance": layout | {"lenient": lenient}}}


def _pruned(schema: Any, lenient: bool) -> Any:
    """A copy without the keywords that llguidance would refuse needlessly."""
    if isinstance(schema, list):
        return [_pruned(each, lenient) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for keyword, value in schema.items():
        if (keyword, value) in _CONSTRAIN_NOTHING:
            continue
        if lenient and keyword == "pattern" and _UNSUPPORTED_IN_A_REGEX.search(str(value)):
            continue
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _pruned(each, lenient) for name, each in value.items()}
        else:
            kept[keyword] = value if keyword in ("const", "enum") else _pruned(value, lenient)
    return kept


class StructuredOutputs(Body):
    """vLLM's field."""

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

    def as_grammar(self) -> Json:
        """One entry of llguidance's list of grammars. Raises ValueError for bad GBNF."""
        if self.regex is not None:
            regex: Json = json.loads(grammar_from("regex", self.regex))["grammars"][0]
            return regex
        if self.choice is not None:
            return {"lark_grammar": grammar_from("choice", json.dumps(self.choice))}
        if self.grammar is not None:
            if self.grammar.count("::=") > MAX_GBNF_RULES:
                raise ValueError(f"a grammar in GBNF may have {MAX_GBNF_RULES} rules.")
            return {"lark_grammar": grammar_from("grammar", self.grammar)}
        schema = {"type": "object"} if self.json_schema is None else self.json_schema
        return json_grammar(schema, self.whitespace_pattern)


class NamedSchema(Body):
    """A schema is always enforced, and nothing here is shown to the model."""

    name: str = "response"
    description: str | None = None
    strict: bool = True
    json_schema: Schema = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    """OpenAI's field."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_a_schema_if_it_says_so(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema and the type "json_schema" go together')
        return self


class StructuredFields(Body):
    """Every way for a request to constrain its answer."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrItsText | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None
    guided_whitespace_pattern: Source | None = None

    def constraints(self) -> dict[str, StructuredOutputs]:
        """Those that the request has, by the name of their field, each in vLLM's current form."""
        asked: dict[str, Json] = {
            f"guided_{kind}": {kind: value}
            for kind in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.response_format and self.response_format.type != "text":
            named = self.response_format.json_schema or NamedSchema.model_validate({})
            asked["response_format"] = {"json": named.json_schema}
        if self.structured_outputs:
            given = self.structured_outputs.model_dump(by_alias=True, exclude_unset=True)
            asked["structured_outputs"] = given
            if (
                self.structured_outputs.disable_any_whitespace
                and self.guided_whitespace_pattern is not None
            ):
                message = "Give only one of disable_any_whitespace and guided_whitespace_pattern."
                raise ApiError(400, message, "guided_whitespace_pattern")
        whitespace = {"whitespace_pattern": self.guided_whitespace_pattern}
        return {
            field: StructuredOutputs.model_validate(whitespace | members)
            for field, members in asked.items()
        }
