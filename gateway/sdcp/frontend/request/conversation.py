"""The conversation of a neutral request: its messages, its tools and the template's options."""

from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.request.body import Body, Json
from sdcp.frontend.request.constraints import Schema, Source, within_depth
from sdcp.frontend.request.json_body import parse_object

MAX_MESSAGES = 32768
MAX_TOOLS = 128

INPUT = "input"
"""The one parameter with which a model sees a tool that takes free text."""
INVALID_JSON = "INVALID_JSON"
"""The key under which arguments that are no JSON object go, where an object is needed."""

_PACKED = "sdcp1:"

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]

# These members of a schema declare no parameter. Under other keywords, `{}` allows any value.
_NO_NAMES: tuple[tuple[str, object], ...] = (
    ("properties", {}),
    ("properties", []),
    ("required", []),
    ("$defs", {}),
    ("definitions", {}),
)


class InputFormat(Body):
    """The grammar of a tool that takes free text."""

    syntax: Literal["lark", "regex"]
    definition: Source


class Function(Body):
    ignored: ClassVar[Collection[str]] = ("output_schema",)
    no_op_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {"defer_loading": (False,)}

    name: ToolName
    description: str = ""
    parameters: Schema = Field(default={"type": "object", "properties": {}})
    strict: bool = False

    @property
    def input_format(self) -> InputFormat | None:
        return None

    def for_template(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"strict"})}

    def arguments_schema(self) -> Json:
        """Return the JSON schema of a tool's arguments: an object, empty if none is declared."""
        declared = {key for key, value in self.parameters.items() if (key, value) not in _NO_NAMES}
        if declared <= {"type"} and self.parameters != {"type": "object"}:
            return {"type": "object", "additionalProperties": False}
        return {"type": "object"} | self.parameters


class TextFunction(Function):
    """A tool that takes one text, such as a patch, which a grammar keeps in `INPUT`."""

    parameters: Json = Field(
        default={
            "type": "object",
            "properties": {INPUT: {"type": "string"}},
            "required": [INPUT],
            "additionalProperties": False,
        }
    )
    strict: bool = True
    grammar: InputFormat | None = None

    @property
    def input_format(self) -> InputFormat | None:
        return self.grammar

    def for_template(self) -> Json:
        description = self.description
        if own := self.grammar:
            description += (
                f"\n\nThe {INPUT} must match this {own.syntax} grammar:\n{own.definition}"
            )
        function = {"name": self.name, "description": description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def check_names(tools: Sequence[Function]) -> None:
    """Raise ValueError if there are too many tools, or two have one name."""
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"there are {len(tools)}, and the limit is {MAX_TOOLS}")
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise ValueError(f"two are named {name}")


class ToolChoice(Body):
    """Whether the model must call a tool and, if `names` is set, which ones it may call."""

    mode: Literal["none", "auto", "required"]
    names: list[str] | None = None
    is_one_function: bool = False
    """Whether the client named one function, and so asks for exactly one call."""


@dataclass(frozen=True, slots=True)
class AllowedCalls:
    functions: list[Function]
    required: bool
    several: bool
    must_be_enforced: bool
    """Whether the request restricts the calls, so that a grammar is needed."""


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call that the assistant made earlier in the conversation."""

    id: str
    name: str
    arguments: str | Json

    def for_template(self) -> Json:
        """Return the call for a chat template, most of which fail unless it has an object."""
        arguments = self.arguments
        if isinstance(text := arguments, str):
            arguments = {INVALID_JSON: text}
            with suppress(ValueError):
                arguments = within_depth(parse_object(text.encode() or b"{}"))
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(slots=True)
class Turn:
    """One message of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    """In a tool's result, the id of the call that it answers."""
    reasoning: str | None = None

    def for_template(self) -> Json:
        """Return the message for a chat template, without empty keys, which templates test for."""
        optional = {
            "name": self.name,
            "tool_calls": [call.for_template() for call in self.calls],
            "tool_call_id": self.call_id,
            "reasoning_content": self.reasoning,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": self.content or ""} | given


def pack_reasoning(text: str) -> str:
    """Encode reasoning for a field that clients send back unread, such as a signature."""
    return _PACKED + b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Decode what `pack_reasoning` made. We cannot read another provider's value."""
    if packed.startswith(_PACKED):
        return b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    return ""


@dataclass(frozen=True, slots=True)
class Thinking:
    """Whether and how much the model should reason."""

    mode: Literal["on", "off", "on if it can", "off if it can"] | None = None
    """The client's wish, or None to leave the choice to the chat template."""
    effort: str | None = None
    budget: int | None = None
    """The most tokens of reasoning."""

    @classmethod
    def of_effort(cls, effort: str | None) -> Self:
        return cls() if effort is None else cls("off" if effort == "none" else "on", effort)


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: Sequence[Turn]
    tools: Sequence[Function] = ()
    tool_choice: ToolChoice = field(default_factory=lambda: ToolChoice(mode="auto"))
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = field(default_factory=dict)
    thinking: Thinking = Thinking()

    def for_template(self) -> list[Json]:
        """Return the messages for a chat template, dropping empty ones unless continued."""
        continued = self.turns[-1] if self.continue_final_message and self.turns else None
        kept = [t for t in self.turns if t is continued or t.content is not None or t.calls]
        if not kept:
            raise ApiError(400, "No message has any content.", "messages")
        return [turn.for_template() for turn in kept]

    def prompt_ending(self) -> dict[str, bool]:
        """Return the template's flags for opening a new turn or continuing the last message."""
        continues, opens = self.continue_final_message, self.add_generation_prompt
        if continues and opens:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise ApiError(400, message, "continue_final_message")
        opens = not continues if opens is None else opens
        return {"continue_final_message": continues, "add_generation_prompt": opens}

    def shown_tools(self) -> Sequence[Function]:
        """Return the tools to put in the prompt. A model that sees tools tries to call them."""
        return [] if self.tool_choice.mode == "none" else self.tools

    def allowed_calls(self) -> AllowedCalls | None:
        choice, shown = self.tool_choice, self.shown_tools()
        functions = [f for f in shown if choice.names is None or f.name in choice.names]
        if unknown := set(choice.names or ()) - {tool.name for tool in self.tools}:
            message = f"tool_choice names {excerpt(min(unknown))}, which is not among the tools."
            raise ApiError(400, message, "tool_choice")
        if not functions:
            if choice.mode == "required" or shown:
                raise ApiError(400, "tool_choice leaves no tool to call.", "tool_choice")
            return None
        required = choice.mode == "required"
        several = self.parallel_tool_calls and not choice.is_one_function
        is_narrowed = len(functions) < len(shown) or any(f.strict for f in functions)
        return AllowedCalls(functions, required, several, required or is_narrowed or not several)
