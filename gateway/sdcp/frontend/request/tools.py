"""The tools that a request offers, and which of them the model may call."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.request.body import Body, Json, at_most
from sdcp.frontend.request.constraints import Schema

MAX_TOOLS = 128

# These list no parameter. Under other keywords, `{}` is the schema that allows any value.
_NO_NAMES: tuple[tuple[str, object], ...] = (
    ("properties", {}),
    ("properties", []),
    ("required", []),
    ("$defs", {}),
    ("definitions", {}),
)


class Function(Body):
    no_op_values = {"defer_loading": (False,)}

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: str = ""
    parameters: Schema = Field(default={"type": "object", "properties": {}})
    strict: bool = False

    def for_template(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"strict"})}

    def arguments_schema(self) -> Json:
        """Arguments are an object, and a function that declares no parameter takes none."""
        schema = {"type": "object"} | self.parameters
        declared = {key for key, value in self.parameters.items() if (key, value) not in _NO_NAMES}
        if declared <= {"type"} and self.parameters != {"type": "object"}:
            return {"type": "object", "additionalProperties": False}
        return schema


def only_functions(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
        raise ValueError(f"a tool of type {excerpt(str(kind))} is not supported, only a function")
    return tool


class Tool(Body):
    ignored = ("type", "cache_control")
    no_op_values = Function.no_op_values

    function: Function


class ToolChoice(Body):
    """Each of the API's forms, brought into the shape of `allowed_tools`."""

    mode: Literal["none", "auto", "required"]
    names: list[str] | None = None
    is_one_function: bool = False
    """It has the form that names a function, which asks for exactly one call."""


def _as_tool_choice(given: Any) -> Any:
    """The Responses API has the same forms as chat, less one level of nesting."""
    match given:
        case "none" | "auto" | "required":
            return {"mode": given}
        case {"type": "function"}:
            return {"mode": "required", "names": [_name_in(given)], "is_one_function": True}
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}:
            return {"mode": mode, "names": list(map(_name_in, tools))}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"mode": mode, "names": list(map(_name_in, tools))}
    only_functions(given)
    raise ValueError('must be "none", "auto", "required", a function or allowed_tools')


def _name_in(tool: Any) -> str:
    match only_functions(tool):
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise ValueError("a function needs a name")


@dataclass(frozen=True, slots=True)
class AllowedCalls:
    functions: list[Function]
    required: bool
    several: bool
    must_be_enforced: bool
    """False if the model may do as it likes, so that no grammar is needed."""


class ToolFields(Body):
    tools: Annotated[
        list[Annotated[Tool, BeforeValidator(only_functions)]],
        Field(fail_fast=True),
        at_most(MAX_TOOLS),
    ] = Field(default=[])
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True

    @field_validator("tools")
    @classmethod
    def _names_differ(cls, tools: list[Tool]) -> list[Tool]:
        for name, count in Counter(tool.function.name for tool in tools).items():
            if count > 1:
                raise ValueError(f"two are named {name}")
        return tools

    def shown_tools(self) -> list[Function]:
        """Those that go in the prompt. A model that sees tools tries to call them."""
        return [] if self.tool_choice.mode == "none" else [tool.function for tool in self.tools]

    def allowed_calls(self) -> AllowedCalls | None:
        choice, shown = self.tool_choice, self.shown_tools()
        functions = [f for f in shown if choice.names is None or f.name in choice.names]
        if unknown := set(choice.names or ()) - {tool.function.name for tool in self.tools}:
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
