"""The tools that a request offers, and the limits on which of them the model may call."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from sdcp.frontend.request.body import Body, Json
from sdcp.frontend.request.constraints import Schema

MAX_TOOLS = 128

# These members of a schema declare no parameter. Under other keywords, `{}` allows any value.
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
