"""The fields in which OpenAI's and vLLM's clients ask for structured output."""

from typing import Literal, Self

from pydantic import Field, model_validator

from sdcp.frontend.errors import ApiError
from sdcp.frontend.request.body import Body, Json
from sdcp.frontend.request.constraints import (
    Choices,
    Schema,
    SchemaOrItsText,
    Source,
    StructuredOutputs,
)


class NamedSchema(Body):
    """The schema is enforced whatever `strict` says, and the model sees none of these fields."""

    name: str = "response"
    description: str | None = None
    strict: bool = True
    json_schema: Schema = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_a_schema_if_it_says_so(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema and the type "json_schema" go together')
        return self


class StructuredFields(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrItsText | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None
    guided_whitespace_pattern: Source | None = None

    def constraints(self) -> dict[str, StructuredOutputs]:
        """Return the request's constraints in their neutral form, keyed by their fields."""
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
