"""The messages of a conversation."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from sdcp.frontend.request.body import Body, Json, Text
from sdcp.frontend.request.constraints import within_depth
from sdcp.frontend.request.json_body import parse_object

MAX_MESSAGES = 32768


class HistoryBody(Body):
    """Clients send their history back with keys of their own, such as ids, which we ignore."""

    model_config = ConfigDict(extra="ignore")


class CalledFunction(HistoryBody):
    name: str
    arguments: str | Annotated[Json, AfterValidator(within_depth)] = ""

    def parsed_arguments(self) -> Any:
        """Templates expect an object. Any other text is shown as the model wrote it."""
        if isinstance(self.arguments, str):
            with suppress(ValueError):
                return within_depth(parse_object(self.arguments.encode() or b"{}"))
        return self.arguments


class PastCall(HistoryBody):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> Json:
        function = {"name": self.function.name, "arguments": self.function.parsed_arguments()}
        return {"id": self.id, "type": self.type, "function": function}


class ChatMessage(HistoryBody):
    no_op_values = {"prefix": (False,), "partial": (False,), "images": ([],), "tools": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    tool_calls: list[PastCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    refusal: str | None = None
    audio: None = None
    function_call: None = None
    # Other servers read these, and answer differently for them.
    prefix: None = None
    partial: None = None
    images: None = None
    tools: None = None

    @field_validator("audio", "function_call", "images", "tools", mode="plain")
    @classmethod
    def _refuse(cls, _: Any) -> None:
        raise ValueError("is not supported")

    @field_validator("prefix", "partial", mode="plain")
    @classmethod
    def _refuse_to_continue(cls, _: Any) -> None:
        raise ValueError("is not supported. Set continue_final_message in the request")

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise ValueError("content is required")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant's message has tool_calls")
        return self

    @property
    def is_empty(self) -> bool:
        return self.content is None and not (self.tool_calls or self.refusal)

    def for_template(self) -> Json:
        """Templates test for keys, so one without a value is left out."""
        reasoning = self.reasoning_content or self.reasoning
        optional = {
            "name": self.name,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "reasoning_content": isinstance(reasoning, str) and reasoning,
        }
        return {
            "role": self.role.replace("developer", "system"),
            "content": "\n".join(filter(None, (self.content, self.refusal))),
        } | {key: value for key, value in optional.items() if value}
