"""The body of a request for a response, and the part of it that is stored."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from sdcp.frontend.catalogue.defaults import Defaults
from sdcp.frontend.dialects.openai.conversation import CalledFunction, HistoryBody, PromptFields
from sdcp.frontend.dialects.openai.fields import CommonFields, ResponseFormat
from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.request.body import Body, Json, Positive, Text, at_most
from sdcp.frontend.request.conversation import MAX_MESSAGES, Call, Turn
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.protocol.extensions.resources import MAX_ATTACHMENT_BYTES


class MessageItem(HistoryBody):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text = ""


class CallItem(CalledFunction):
    type: Literal["function_call"]
    call_id: str


class ResultItem(HistoryBody):
    type: Literal["function_call_output"]
    call_id: str
    output: Text


class ReasoningItem(HistoryBody):
    type: Literal["reasoning"]
    content: Text = ""


def _typed(item: Any) -> Any:
    """Check an input item's `type`, and fill in "message" where it is left out."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or "message"
    if kind not in ("message", "function_call", "function_call_output", "reasoning"):
        raise ValueError(f"an item of type {excerpt(str(kind))} is not supported")
    return item | {"type": kind}


Item = Annotated[
    Annotated[MessageItem | CallItem | ResultItem | ReasoningItem, Field(discriminator="type")],
    BeforeValidator(_typed),
]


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
    no_op_values = {"summary": ("auto",)}

    effort: str | None = None


class ResponseRequest(CommonFields, PromptFields):
    # `max_tool_calls` limits only hosted tools.
    ignored = (*CommonFields.ignored, "max_tool_calls")
    no_op_values = {
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        # Reasoning is returned in the clear, and can be sent back like that.
        "include": ([], ["reasoning.encrypted_content"]),
    }

    input: Annotated[list[Item], Field(fail_fast=True), at_most(MAX_MESSAGES)] = Field(default=[])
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

    @field_validator("tools", mode="before")
    @classmethod
    def _nested_as_in_chat(cls, tools: Any) -> Any:
        def nested(tool: Any) -> Any:
            match tool:
                case {"type": "function", **function} if "function" not in function:
                    return {"function": function}
            return tool

        return list(map(nested, tools)) if isinstance(tools, list) else tools

    def translate(self, earlier: Sequence[Item]) -> GenerationRequest:
        """Translate the request. `earlier` is the conversation through the previous response."""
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
        conversation = self.conversation_of(turns + _turns([*earlier, *self.input]))
        effort = self.reasoning.effort or self.reasoning_effort
        fields = self
        if self.text.format.type != "text":
            fields = self.model_copy(update={"response_format": self.text.format})
        return replace(
            fields.request_for(replace(conversation, reasoning_effort=effort)),
            max_tokens=self.max_output_tokens,
            background=self.background or self.sdcp.background,
        )

    def settings(self, defaults: Defaults) -> Json:
        """Return the fields that a response repeats of its request, with the model's defaults."""
        choice, text = self.tool_choice, self.text.format
        tool_choice: str | Json = choice.mode
        if choice.names is not None:
            named = [{"type": "function", "name": name} for name in choice.names]
            tool_choice = {"type": "allowed_tools", "mode": choice.mode, "tools": named}
            tool_choice = named[0] if choice.is_one_function else tool_choice
        schema = text.json_schema.model_dump(by_alias=True) if text.json_schema else {}
        repeated = {"instructions", "previous_response_id", "max_output_tokens", "background"}
        repeated |= {"store", "metadata", "parallel_tool_calls", "reasoning"}
        return defaults.fill(self).model_dump(include=repeated | {"temperature", "top_p"}) | {
            "tools": [{"type": "function"} | tool.function.model_dump() for tool in self.tools],
            "tool_choice": tool_choice,
            "text": {"format": {"type": text.type} | schema},
            "truncation": "disabled",
        }


def _turns(items: Sequence[Item]) -> list[Turn]:
    """Convert input items to turns, joining an assistant's reasoning, text and calls in one."""
    turns: list[Turn] = []
    names: dict[str, str] = {}
    for item in items:
        if isinstance(item, ResultItem):
            turns.append(Turn("tool", item.output, names.get(item.call_id), call_id=item.call_id))
            continue
        if isinstance(item, MessageItem) and item.role != "assistant":
            turns.append(Turn("user" if item.role == "user" else "system", item.content))
            continue
        if not (turns and _belongs_to(turns[-1], item)):
            turns.append(Turn("assistant"))
        if isinstance(item, CallItem):
            names[item.call_id] = item.name
            turns[-1].calls.append(Call(item.call_id, item.name, item.arguments))
        elif isinstance(item, MessageItem):
            turns[-1].content = (turns[-1].content or "") + item.content
        else:
            turns[-1].reasoning = item.content
    return turns


def _belongs_to(turn: Turn, item: Item) -> bool:
    if turn.role != "assistant" or isinstance(item, ReasoningItem):
        return False
    # Text after a call stays in its turn, since a result must come right after that turn.
    return isinstance(item, CallItem) or turn.content is None or bool(turn.calls)


class StoredRequest(BaseModel):
    """The attachment of a response's session, which holds the whole conversation before it.

    A later request thus needs only the response that it names: earlier ones may have expired.
    """

    v: Literal[1] = 1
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
