"""The messages of a request, and the blocks of content in them."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sdcp.frontend.dialects.openai.conversation import HistoryBody
from sdcp.frontend.errors import excerpt
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.constraints import within_depth
from sdcp.frontend.request.conversation import Call, Turn, unpack_reasoning

# Claude Code starts the system prompt with this line for Anthropic's accounts. It differs in each
# request, so in the prompt it would leave no prefix to reuse.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _blocks(*kinds: str) -> BeforeValidator:
    """Return a validator that makes a string a text block, and refuses other kinds by name."""

    def check(content: Any) -> Any:
        for block in content if isinstance(content, list) else ():
            if isinstance(block, dict) and (kind := block.get("type")) not in kinds:
                raise ValueError(f"a block of type {excerpt(str(kind))} is not supported here")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return BeforeValidator(check)


class TextBlock(HistoryBody):
    type: Literal["text"]
    text: str


class ToolReference(HistoryBody):
    """A tool that the client's own search has found. The model has seen every tool already."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can be called."


class ThinkingBlock(HistoryBody):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: Annotated[str, AfterValidator(unpack_reasoning)] = ""


class ToolUse(HistoryBody):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Annotated[Json, AfterValidator(within_depth)]


class ToolResult(HistoryBody):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[TextBlock | ToolReference, Field(discriminator="type")]],
        Field(fail_fast=True),
        _blocks("text", "tool_reference"),
    ] = Field(default=[])
    is_error: bool = False

    def translate(self) -> Turn:
        text = "\n".join(block.text for block in self.content)
        # No chat template has a flag for a failed call.
        return Turn("tool", f"Error: {text}" if self.is_error else text, call_id=self.tool_use_id)


System = Annotated[list[TextBlock], Field(fail_fast=True), _blocks("text")]
Block = Annotated[TextBlock | ThinkingBlock | ToolUse | ToolResult, Field(discriminator="type")]

_KINDS_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class Message(HistoryBody):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[Block], Field(fail_fast=True), _blocks("tool_result", *_KINDS_OF_ROLE["assistant"])
    ]

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        for block in self.content:
            if block.type not in _KINDS_OF_ROLE[self.role]:
                raise ValueError(f"a message of role {self.role} cannot have a {block.type} block")
        return self


def system_turns(blocks: Sequence[Block]) -> list[Turn]:
    texts = [_BILLING.sub("", block.text) for block in blocks if isinstance(block, TextBlock)]
    return [Turn("system", "\n\n".join(filter(None, texts)))] if any(texts) else []


def turns_of(role: str, blocks: Sequence[Block]) -> list[Turn]:
    """Translate the blocks of consecutive messages of one role, which count as one message."""
    texts = [block.text for block in blocks if isinstance(block, TextBlock)]
    if role == "system":
        return system_turns(blocks)
    if role == "user":
        results = [block.translate() for block in blocks if isinstance(block, ToolResult)]
        return results + [Turn("user", "\n\n".join(texts))] * bool(texts)
    calls = [Call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUse)]
    thoughts = [b.thinking or b.signature for b in blocks if isinstance(b, ThinkingBlock)]
    reasoning = "\n\n".join(filter(None, thoughts))
    return [Turn("assistant", "".join(texts) if texts else None, calls=calls, reasoning=reasoning)]
