"""OpenAI's messages and tools, with vLLM's fields for the chat template."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from sdcp.frontend.errors import excerpt
from sdcp.frontend.request.body import Body, Json, Text, at_most
from sdcp.frontend.request.constraints import Schema, within_depth
from sdcp.frontend.request.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Call,
    Conversation,
    Function,
    Thinking,
    ToolChoice,
    Turn,
    check_names,
)


class HistoryBody(Body):
    """A part of a chat's history, in which unknown keys such as a client's ids are ignored."""

    model_config = ConfigDict(extra="ignore")


class CalledFunction(HistoryBody):
    name: str
    arguments: str | Annotated[Json, AfterValidator(within_depth)] = ""


class PastCall(HistoryBody):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


_TEXT = TypeAdapter[str](Text)


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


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
    # Other servers read these fields, and answer differently for them.
    prefix: None = None
    partial: None = None
    images: None = None
    tools: None = None

    @model_validator(mode="before")
    @classmethod
    def _thinking_parts_are_reasoning(cls, message: Any) -> Any:
        """Move the `thinking` parts that Mistral's and Anthropic's clients send out of content."""
        match message:
            case {"role": "assistant", "content": list(parts)} if any(map(_is_thinking, parts)):
                thoughts = [
                    _TEXT.validate_python(p.get("thinking")) for p in filter(_is_thinking, parts)
                ]
                reasoning = message.get("reasoning_content") or "\n".join(thoughts)
                others = [part for part in parts if not _is_thinking(part)]
                return message | {"content": others, "reasoning_content": reasoning}
        return message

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

    def translate(self) -> Turn:
        reasoning = self.reasoning_content or self.reasoning
        content = self.content
        if self.refusal:
            content = f"{content}\n{self.refusal}" if content else self.refusal
        return Turn(
            "system" if self.role == "developer" else self.role,
            content,
            self.name,
            [Call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            self.tool_call_id,
            reasoning if isinstance(reasoning, str) else None,
        )


Messages = Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True), at_most(MAX_MESSAGES)]


def _only_functions(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
        raise ValueError(f"a tool of type {excerpt(str(kind))} is not supported, only a function")
    return tool


class Tool(Body):
    ignored = ("type", "cache_control")
    no_op_values = Function.no_op_values

    function: Function


def qualified(namespace: str | None, name: str) -> str:
    """Return the name by which a model knows a tool, since chat templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def _as_tool_choice(given: Any) -> Any:
    """Convert `tool_choice`, in the chat or the Responses API's form, to the neutral form."""
    match given:
        case "none" | "auto" | "required":
            return {"mode": given}
        case {"type": "function" | "custom"}:
            return {"mode": "required", "names": [_name_in(given)], "is_one_function": True}
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}:
            return {"mode": mode, "names": list(map(_name_in, tools))}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"mode": mode, "names": list(map(_name_in, tools))}
    _only_functions(given)
    raise ValueError('must be "none", "auto", "required", a function or allowed_tools')


def _name_in(tool: Any) -> str:
    match tool:
        case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
            return qualified(namespace, name)
        case {"type": "custom", "name": str(name)}:
            return name
    match _only_functions(tool):
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise ValueError("a function needs a name")


class PromptFields(Body):
    """The fields besides the messages and the tools that go into a conversation's prompt."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Schema = Field(default={})
    reasoning_effort: str | None = None
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True

    def conversation_of(self, turns: Sequence[Turn], tools: Sequence[Function]) -> Conversation:
        return Conversation(
            turns,
            tools,
            self.tool_choice,
            self.parallel_tool_calls,
            self.add_generation_prompt,
            self.continue_final_message,
            self.chat_template_kwargs,
            Thinking.of_effort(self.reasoning_effort),
        )


class ConversationFields(PromptFields):
    messages: Messages
    tools: Annotated[
        list[Annotated[Tool, BeforeValidator(_only_functions)]],
        Field(fail_fast=True),
        at_most(MAX_TOOLS),
    ] = Field(default=[])

    @field_validator("tools")
    @classmethod
    def _names_differ(cls, tools: list[Tool]) -> list[Tool]:
        check_names([tool.function for tool in tools])
        return tools

    def conversation(self) -> Conversation:
        turns = [message.translate() for message in self.messages]
        return self.conversation_of(turns, [tool.function for tool in self.tools])
