"""The items of a response's input, and the turns of a conversation that they make."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sdcp.frontend.dialects.openai.conversation import CalledFunction, HistoryBody, qualified
from sdcp.frontend.errors import excerpt
from sdcp.frontend.request.body import Text
from sdcp.frontend.request.conversation import INPUT, Call, Turn, unpack_reasoning


class MessageItem(HistoryBody):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text = ""


class CallItem(CalledFunction):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None

    def translate(self) -> Call:
        return Call(self.call_id, qualified(self.namespace, self.name), self.arguments)


class CustomCallItem(HistoryBody):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def translate(self) -> Call:
        return Call(self.call_id, qualified(self.namespace, self.name), {INPUT: self.input})


class ResultItem(HistoryBody):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Text


class ReasoningItem(HistoryBody):
    """Past reasoning. We give the same text in three members, and clients keep different ones."""

    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = Field("", exclude=True)
    encrypted_content: Annotated[str, AfterValidator(unpack_reasoning)] = Field("", exclude=True)

    @model_validator(mode="after")
    def _has_its_text_in_content(self) -> "ReasoningItem":
        self.content = self.content or self.encrypted_content or self.summary
        return self


class Reference(HistoryBody):
    """An item of a stored response's output, which the routes look up."""

    type: Literal["item_reference"]
    id: str


_TYPES = (
    *("message", "reasoning", "item_reference", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output"),
)


def _typed(item: Any) -> Any:
    """Check an input item's `type`, and fill it in where it is left out."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    if kind not in _TYPES:
        raise ValueError(f"an item of type {excerpt(str(kind))} is not supported")
    return item | {"type": kind}


_Whole = MessageItem | CallItem | CustomCallItem | ResultItem | ReasoningItem
Item = Annotated[Annotated[_Whole, Field(discriminator="type")], BeforeValidator(_typed)]
ItemOrReference = Annotated[
    Annotated[_Whole | Reference, Field(discriminator="type")], BeforeValidator(_typed)
]


def turns_of(items: Sequence[Item]) -> list[Turn]:
    """Convert input items to turns, joining an assistant's reasoning, text and calls in one."""
    turns: list[Turn] = []
    for item in items:
        if isinstance(item, ResultItem):
            turns.append(Turn("tool", item.output, call_id=item.call_id))
            continue
        if isinstance(item, MessageItem) and item.role != "assistant":
            turns.append(Turn("user" if item.role == "user" else "system", item.content))
            continue
        if not (turns and _belongs_to(turns[-1], item)):
            turns.append(Turn("assistant"))
        if isinstance(item, MessageItem):
            turns[-1].content = (turns[-1].content or "") + item.content
        elif isinstance(item, ReasoningItem):
            turns[-1].reasoning = item.content
        else:
            turns[-1].calls.append(item.translate())
    return turns


def _belongs_to(turn: Turn, item: Item) -> bool:
    if turn.role != "assistant" or isinstance(item, ReasoningItem):
        return False
    # Text after a call stays in its turn, since a result must come right after that turn.
    return not isinstance(item, MessageItem) or turn.content is None or bool(turn.calls)
