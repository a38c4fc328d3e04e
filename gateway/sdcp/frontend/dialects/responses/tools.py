"""The tools of a response: functions, custom tools that take free text, and namespaces of both."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from sdcp.frontend.dialects.openai.conversation import qualified
from sdcp.frontend.errors import excerpt
from sdcp.frontend.request.body import Body, Json, at_most
from sdcp.frontend.request.conversation import (
    MAX_TOOLS,
    Function,
    InputFormat,
    TextFunction,
    ToolName,
    check_names,
)
from sdcp.frontend.request.generation import Notes

# OpenAI runs these tools itself, or has trained its own models on them. Many clients offer some by
# default, and an offer asks for nothing: a model may always leave a tool unused.
_HOSTED = re.compile(
    r"web_search\w*|file_search|code_interpreter|image_generation|computer\w*|mcp|tool_search"
    r"|local_shell|shell|apply_patch"
)
_NOTE = "tools"


class FunctionTool(Function):
    # The model sees a deferred tool at once, and a result's schema is for the client.
    ignored = ("output_schema", "defer_loading", "cache_control")
    no_op_values = {"allowed_callers": (["direct"],)}

    type: Literal["function"]

    def translate(self, name: str, description: str) -> Function:
        own: Json = {"parameters": self.parameters, "strict": self.strict}
        return Function.model_construct(None, name=name, description=description, **own)


class AnyText(Body):
    type: Literal["text"] = "text"


class Grammar(InputFormat):
    type: Literal["grammar"]


class CustomTool(Body):
    ignored = ("defer_loading",)
    no_op_values = FunctionTool.no_op_values

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: Annotated[AnyText | Grammar, Field(discriminator="type")] = AnyText()

    def translate(self, name: str, description: str) -> Function:
        grammar = self.format if isinstance(self.format, Grammar) else None
        return TextFunction.model_construct(name=name, description=description, grammar=grammar)


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]],
        Field(fail_fast=True),
        at_most(MAX_TOOLS),
    ]


Tool = FunctionTool | CustomTool | Namespace


def _offered(tools: Any) -> Any:
    """Leave out hosted tools, refuse unknown ones by name, and accept a function in chat's form."""
    if not isinstance(tools, list):
        return tools
    kept = []
    for tool in tools:
        kind = str(tool.get("type", "function")) if isinstance(tool, dict) else "function"
        if kind in ("function", "custom", "namespace"):
            match tool:
                case {"function": dict(function)}:
                    tool = function | {"type": "function"}
            kept.append(tool)
        elif not _HOSTED.fullmatch(kind):
            raise ValueError(f"a tool of type {excerpt(kind)} is not supported")
    return kept


def _checked(tools: list[Tool]) -> list[Tool]:
    check_names(functions := functions_of(tools))
    for function in functions:
        if len(function.name) > 128:
            raise ValueError(f"{excerpt(function.name)} has over 128 characters with its namespace")
    return tools


Tools = Annotated[
    list[Annotated[Tool, Field(discriminator="type")]],
    Field(fail_fast=True),
    BeforeValidator(_offered),
    at_most(MAX_TOOLS),
    AfterValidator(_checked),
]


def _flattened(
    tools: Sequence[Tool],
) -> Iterator[tuple[Namespace | None, FunctionTool | CustomTool]]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from ((tool, member) for member in tool.tools)
        else:
            yield None, tool


def functions_of(tools: Sequence[Tool]) -> list[Function]:
    """Return the tools as the model sees them. A namespace's first one has its description too."""
    functions = []
    for namespace, tool in _flattened(tools):
        name, description = (
            qualified(namespace.name if namespace else None, tool.name),
            tool.description,
        )
        if namespace and namespace.description and tool is namespace.tools[0]:
            description += f"\n\nAbout the {namespace.name} tools: {namespace.description}"
        functions.append(tool.translate(name, description))
    return functions


class Called(NamedTuple):
    """A tool as the client declared it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    def members(self) -> Json:
        return {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})


def notes_on(tools: Sequence[Tool]) -> Notes:
    """Return what any front end needs to report a call of a tool that is no plain function."""
    special = [
        Called(tool.name, namespace.name if namespace else None, isinstance(tool, CustomTool))
        for namespace, tool in _flattened(tools)
        if namespace or isinstance(tool, CustomTool)
    ]
    return {_NOTE: json.dumps(special, separators=(",", ":"))} if special else {}


def tools_in(notes: Notes) -> dict[str, Called]:
    """Read `notes_on`, keyed by the names that the model knows."""
    tools = (Called(*own) for own in json.loads(str(notes.get(_NOTE, "[]"))))
    return {qualified(tool.namespace, tool.name): tool for tool in tools}


class InputDecoder:
    """Takes a custom tool's input out of the JSON arguments in which it arrives, piece by piece."""

    _OPENING = re.compile(r'[^:]*:\s*"')
    # An escape is held back until it is whole, and so is the first half of a surrogate pair.
    _WHOLE = re.compile(
        r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]\w\w(?:\\u\w{4}|(?=[^\\]|\\[^u]))|\\u(?![dD][89abAB])\w{4})*+'
    )

    def __init__(self) -> None:
        self._held, self._has_begun = "", False

    def push(self, arguments: str) -> str:
        self._held += arguments
        if not self._has_begun:
            if not (opening := self._OPENING.match(self._held)):
                return ""
            self._held, self._has_begun = self._held[opening.end() :], True
        whole = self._WHOLE.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
