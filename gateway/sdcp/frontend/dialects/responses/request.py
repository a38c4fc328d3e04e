"""The body of a request for a response, and the part of it that is stored."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter, field_validator

from sdcp.frontend.catalogue.defaults import Defaults
from sdcp.frontend.dialects.openai.conversation import PromptFields
from sdcp.frontend.dialects.openai.fields import CommonFields, ResponseFormat
from sdcp.frontend.dialects.responses.items import Item, ItemOrReference, Reference, turns_of
from sdcp.frontend.dialects.responses.tools import Called, Tools, functions_of, notes_on, tools_in
from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.request.body import Body, Json, Positive, at_most
from sdcp.frontend.request.conversation import MAX_MESSAGES, Thinking, Turn
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.protocol.extensions.resources import MAX_ATTACHMENT_BYTES

SUMMARY, ENCRYPTED = "summary", "encrypted"
"""The notes that a reasoning item has its text in `summary` and in `encrypted_content` too."""

_ENCRYPTED_CONTENT = "reasoning.encrypted_content"
# These ask for members of items that no response of ours has.
_OF_HOSTED_TOOLS = ("file_search_call.", "web_search_call.", "code_interpreter_call.")
_OF_IMAGES = ("message.input_image.", "computer_call_output.")
_ITEM = TypeAdapter[Item](Item)


class TextOptions(Body):
    no_op_values = {"verbosity": ("medium",)}

    format: ResponseFormat = ResponseFormat(type="text")

    @field_validator("format", mode="before")
    @classmethod
    def _nested_as_in_chat(cls, given: Any) -> Any:
        match given:
            case {"type": "json_schema", **rest}:
                return {"type": "json_schema", "json_schema": rest}
        return given


class ReasoningOptions(Body):
    no_op_values = {"context": ("auto",), "mode": ("standard",), "summary": ("none",)}

    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # its older name


class ResponseRequest(CommonFields, PromptFields):
    # `max_tool_calls` limits only hosted tools.
    ignored = (*CommonFields.ignored, "max_tool_calls", "client_metadata", "storage_routing")
    no_op_values = {"truncation": ("disabled",), "top_logprobs": (0,), "context_management": ([],)}

    input: Annotated[list[ItemOrReference], Field(fail_fast=True), at_most(MAX_MESSAGES)] = Field(
        default=[]
    )
    tools: Tools = Field(default=[])
    include: Annotated[list[str], Field(fail_fast=True), at_most(16)] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Positive | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    background: bool = False
    store: bool = True

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_a_message(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("include")
    @classmethod
    def _can_be_included(cls, names: list[str]) -> list[str]:
        for name in names:
            if not name.startswith((_ENCRYPTED_CONTENT, *_OF_HOSTED_TOOLS, *_OF_IMAGES)):
                raise ValueError(f"{excerpt(name)} is not supported")
        return names

    def references(self) -> list[str]:
        return [item.id for item in self.input if isinstance(item, Reference)]

    def items(self, referred_to: Mapping[str, Json]) -> list[Item]:
        """Return the input, with the items that were found for its `references`."""
        found = {name: _ITEM.validate_python(item) for name, item in referred_to.items()}
        return [found[item.id] if isinstance(item, Reference) else item for item in self.input]

    def translate(self, items: Sequence[Item]) -> GenerationRequest:
        """Translate the request. `items` is the whole conversation, previous responses included."""
        if self.background and not self.store:
            raise ApiError(400, "A background response must be stored.", "store")
        for name in ("token_ids", "origins"):
            if getattr(self.sdcp, name):
                message = f"sdcp.{name} is not supported for a response."
                raise ApiError(400, message, f"sdcp.{name}", "unsupported_parameter")
        if self.text.format.type != "text" and self.response_format:
            raise ApiError(400, "Give only one of text.format and response_format.", "text.format")
        if self.reasoning.effort and self.reasoning_effort:
            message = "Give only one of reasoning.effort and reasoning_effort."
            raise ApiError(400, message, "reasoning.effort")
        turns = [Turn("system", self.instructions)] if self.instructions else []
        conversation = self.conversation_of(turns + turns_of(items), functions_of(self.tools))
        thinking = Thinking.of_effort(self.reasoning.effort or self.reasoning_effort)
        fields = self
        if self.text.format.type != "text":
            fields = self.model_copy(update={"response_format": self.text.format})
        asked = {
            SUMMARY: self.reasoning.summary or self.reasoning.generate_summary,
            ENCRYPTED: _ENCRYPTED_CONTENT in self.include,
        }
        return replace(
            fields.request_for(replace(conversation, thinking=thinking)),
            notes=notes_on(self.tools) | {name: True for name, is_set in asked.items() if is_set},
            max_tokens=self.max_output_tokens,
            background=self.background or self.sdcp.background,
        )

    def settings(self, defaults: Defaults) -> Json:
        """Return the fields that a response repeats of its request, with the model's defaults."""
        choice, text = self.tool_choice, self.text.format
        tool_choice: str | Json = choice.mode
        if choice.names is not None:
            special = tools_in(notes_on(self.tools))
            named = [
                {"type": "custom" if tool.is_custom else "function"} | tool.members()
                for tool in (special.get(name, Called(name)) for name in choice.names)
            ]
            tool_choice = {"type": "allowed_tools", "mode": choice.mode, "tools": named}
            tool_choice = named[0] if choice.is_one_function else tool_choice
        schema = text.json_schema.model_dump(by_alias=True) if text.json_schema else {}
        repeated = {"instructions", "previous_response_id", "max_output_tokens", "background"}
        repeated |= {"store", "metadata", "parallel_tool_calls", "reasoning"}
        return defaults.fill(self).model_dump(include=repeated | {"temperature", "top_p"}) | {
            "tools": [tool.model_dump() for tool in self.tools],
            "tool_choice": tool_choice,
            "text": {"format": {"type": text.type} | schema},
            "truncation": "disabled",
        }


class StoredRequest(BaseModel):
    """The attachment of a response's session, which holds the whole conversation before it.

    A later request thus needs only the response that it names: earlier ones may have expired.
    """

    v: Literal[1, 2] = 2
    """The format version. Version 2 adds the items of custom tools, and a call's `namespace`."""
    settings: Json
    input: list[Item]

    def encode(self) -> bytes:
        if len(data := self.model_dump_json().encode()) > MAX_ATTACHMENT_BYTES:
            message = (
                f"The conversation takes {len(data)} bytes, and at most {MAX_ATTACHMENT_BYTES} "
                "can be stored. Set store to false, and send all of it as input."
            )
            raise ApiError(400, message, "store")
        return data

    @classmethod
    def decode(cls, attachment: bytes, output: Sequence[Json] = ()) -> Self:
        """Decode a stored request, and append the response's `output` items to its `input`."""
        members = json.loads(attachment)
        return cls.model_validate(members | {"input": [*members["input"], *output]})
