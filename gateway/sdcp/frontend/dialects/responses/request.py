"""The body of a request for a response, and the chat that it stands for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from sdcp.frontend.dialects.openai.fields import ChatRequest, Decoding, Positive, TemplateFields
from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.request.body import Body, Json, Text, at_most
from sdcp.frontend.request.constraints import ResponseFormat
from sdcp.frontend.request.conversation import (
    MAX_MESSAGES,
    CalledFunction,
    ChatMessage,
    HistoryBody,
    PastCall,
)
from sdcp.frontend.request.tools import ToolFields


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
    """A message may leave its type out."""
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


class ResponseRequest(Decoding, ToolFields, TemplateFields):
    # `max_tool_calls` limits only hosted tools.
    ignored = (*Decoding.ignored, "max_tool_calls")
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

    def as_chat(self, earlier: Sequence[Item]) -> ChatRequest:
        """`earlier` is the conversation up to the end of the previous response."""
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
        messages = _messages([*earlier, *self.input])
        if self.instructions:
            messages.insert(0, ChatMessage(role="system", content=self.instructions))
        shared = set(ResponseRequest.model_fields) & set(ChatRequest.model_fields)
        fields: Json = {name: getattr(self, name) for name in shared}
        fields |= {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort or self.reasoning_effort,
            "sdcp": self.sdcp.model_copy(update={"background": True} if self.background else {}),
        }
        if self.text.format.type != "text":
            fields["response_format"] = self.text.format
        return ChatRequest.model_construct(**fields)

    def settings(self) -> Json:
        """What a response repeats of its request."""
        choice, text = self.tool_choice, self.text.format
        tool_choice: str | Json = choice.mode
        if choice.names is not None:
            named = [{"type": "function", "name": name} for name in choice.names]
            tool_choice = {"type": "allowed_tools", "mode": choice.mode, "tools": named}
            tool_choice = named[0] if choice.is_one_function else tool_choice
        schema = text.json_schema.model_dump(by_alias=True) if text.json_schema else {}
        repeated = {"instructions", "previous_response_id", "max_output_tokens", "background"}
        repeated |= {
            "store",
            "metadata",
            "parallel_tool_calls",
            "temperature",
            "top_p",
            "reasoning",
        }
        return self.model_dump(include=repeated) | {
            "tools": [{"type": "function"} | tool.function.model_dump() for tool in self.tools],
            "tool_choice": tool_choice,
            "text": {"format": {"type": text.type} | schema},
            "truncation": "disabled",
        }


def _messages(items: Sequence[Item]) -> list[ChatMessage]:
    """An assistant's reasoning, text and calls are separate items, and one message in a chat."""
    messages: list[ChatMessage] = []
    names: dict[str, str] = {}
    for item in items:
        if isinstance(item, ResultItem):
            answers: Json = {"tool_call_id": item.call_id, "name": names.get(item.call_id)}
            messages.append(ChatMessage(role="tool", content=item.output, **answers))
            continue
        if isinstance(item, MessageItem) and item.role != "assistant":
            messages.append(ChatMessage(role=item.role, content=item.content))
            continue
        if not (messages and _belongs_to(messages[-1], item)):
            messages.append(ChatMessage(role="assistant", tool_calls=[]))
        if isinstance(item, CallItem):
            names[item.call_id] = item.name
            messages[-1].tool_calls.append(PastCall(id=item.call_id, function=item))
        elif isinstance(item, MessageItem):
            messages[-1].content = (messages[-1].content or "") + item.content
        else:
            messages[-1].reasoning_content = item.content
    return messages


def _belongs_to(message: ChatMessage, item: Item) -> bool:
    if message.role != "assistant" or isinstance(item, ReasoningItem):
        return False
    # Text after a call stays in its turn, since a result must come right after that turn.
    return isinstance(item, CallItem) or message.content is None or bool(message.tool_calls)
