"""Splits a reply, as it arrives, into its reasoning, its text and its tool calls.

transformers' response parser finds the regions, and holds back what may be the start of a marker.
A call is released whole once its region has closed, so a client never acts on half of one. A region
that holds no well-formed call is released as text, so nothing that the model wrote is lost.
"""

import re
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from typing import Any, Literal

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from sdcp.frontend.model_formats.call_formats import FORMATS, PYTHON_TAG, CallFormat
from sdcp.frontend.request.body import Json
from sdcp.protocol.wire.messages import Message

THINK, END_THINK = "<think>", "</think>"

Reasoning = Literal["optional", "open"]
"""Whether a reply may start by reasoning, or the prompt has already opened its reasoning."""


class ReplyFormat(Message):
    """The reasoning and tool-call markup that a reply may have. It is stored with the answer."""

    reasoning: Reasoning | None = None
    calls: str | None = None
    names: list[str] | None = None
    """The tools' names, for a format with no opening marker. JSON with another name is text."""

    @property
    def call_format(self) -> CallFormat | None:
        return FORMATS[self.calls] if self.calls else None

    @property
    def markers(self) -> list[str]:
        of_calls = self.call_format.markers if self.call_format else []
        return of_calls + ([THINK, END_THINK] if self.reasoning else [])


@dataclass(frozen=True, slots=True)
class ToolCall:
    index: int
    id: str  # Each dialect puts its own prefix before the id.
    name: str
    arguments: str


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    def __init__(self, reply: ReplyFormat, session: bytes) -> None:
        self.calls = 0
        self.is_reasoning = False
        self._format = reply.call_format
        self._names = reply.names
        self._session = session
        self._regions = ResponseParser(_template(bool(reply.reasoning), self._format), prefix="")
        self._whitespace = ""
        self._after_a_call = False
        self._in_a_call = False
        self._unfed: list[str] = []
        self._tail = ""
        if reply.reasoning == "open":
            self.push(THINK)

    def push(self, text: str, is_last: bool = False) -> Parts:
        self._unfed.append(text)
        if self._stays_in_a_call(text) and not is_last:
            return Parts()
        events, parts = self._regions.feed("".join(self._unfed)), Parts()
        self._unfed.clear()
        if is_last:
            events += self._regions.finalize()[1]
        for event in events:
            match event["type"], event["field"]:
                case "region_chunk", "reasoning":
                    parts.reasoning += event["text"]
                case kind, "reasoning":
                    self.is_reasoning = kind == "region_open"
                case "region_chunk", "text":
                    self._add_text(parts, event["text"])
                case "region_open", "calls":
                    self._in_a_call = True
                case "region_close", "calls":
                    self._in_a_call = False
                    self._add_calls(parts, "".join(event["value"].values()))
        if is_last and not self._after_a_call:
            parts.text += self._whitespace
        return parts

    def _stays_in_a_call(self, text: str) -> bool:
        """Return whether the text leaves a tool call open, so the parser need not be fed yet. The
        parser rereads an open call whenever it is fed, which would take quadratic time.
        """
        if not (self._format and (closer := self._format.closer)):
            return False
        recent = self._tail + text
        self._tail = recent[-len(closer) :]
        return self._in_a_call and closer not in recent

    def _add_text(self, parts: Parts, text: str) -> None:
        """Add reply text, holding back trailing whitespace in case a tool call comes next."""
        text = self._whitespace + text
        released = text.rstrip() if self._format else text
        self._whitespace = text[len(released) :]
        self._after_a_call &= not released
        parts.text += released

    def _add_calls(self, parts: Parts, block: str) -> None:
        calls = self._format.read(block) if self._format else None
        if calls is None or (self._names and any(name not in self._names for name, _ in calls)):
            self._add_text(parts, block)
            return
        self._whitespace, self._after_a_call = "", True
        for name, arguments in calls:
            # Every front end must give a call the same id, so that a stream can be resumed.
            digest = sha256(b"call\0" + self._session + self.calls.to_bytes(4)).hexdigest()
            parts.calls.append(ToolCall(self.calls, digest[:24], name, arguments))
            self.calls += 1


@cache
def _template(reasoning: bool, calls: CallFormat | None) -> Any:
    fields: dict[str, Json] = {"text": {}}
    if reasoning:
        fields["reasoning"] = {
            "open_pattern": rf"\A\s*{THINK}",
            "close_pattern": rf"{END_THINK}\n{{0,2}}",
        }
    if calls:
        # The opening pattern matches no text, which leaves the opener inside the region.
        whole_reply = rf'(?<=\A\s*)(?=(?:{re.escape(PYTHON_TAG)})?\{{\s*"(?:name|type)")'
        opening = f"(?={re.escape(calls.opener)})" if calls.opener else whole_reply
        # The region's text is in `closed` if its closer came, and otherwise in `content`.
        fields["calls"] = {
            "open_pattern": f"{opening}(?P<closed>)",
            "transform": {"closed": "{closed}", "content": "{content}"},
        }
        if calls.closer:
            # A closer inside a JSON string is part of an argument, so strings are stepped over.
            # A line's end closes a string too, so that a stray quote cannot swallow the next call.
            piece = r'"(?:[^"\\\n]++|\\.)*+["\n]|[^"]'
            fields["calls"]["close_pattern"] = (
                rf"\G(?P<closed>(?:{piece})*?{re.escape(calls.closer)})"
            )
    unstripped = {name: f | {"content_args": {"strip": False}} for name, f in fields.items()}
    return load_response_template({"start_anchor": THINK, "fields": unstripped})
