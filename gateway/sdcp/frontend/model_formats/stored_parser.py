"""Parses the replies of stored answers whose memos are of versions 1 to 3.

Such a memo only names one of five formats. Its calls are released whole, and a malformed one is
text. A client may hold the ids of that answer's items and events, so this must never change.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from sdcp.frontend.model_formats.pieces import Pieces
from sdcp.frontend.request.body import Json
from sdcp.protocol.wire.messages import Message

_THINK, _END_THINK, _PYTHON_TAG = "<think>", "</think>", "<|python_tag|>"


@dataclass(frozen=True, slots=True)
class _Calls:
    opener: str
    closer: str = ""
    other_markers: str = ""

    def read(self, block: str) -> list[tuple[str, str]] | None:
        """Return each call's name and verbatim arguments, or None if the block is malformed."""
        text = block.strip().removeprefix(self.opener or _PYTHON_TAG).removesuffix(self.closer)
        calls, at = [], 0
        try:
            while True:
                if header := _NAME_THEN_ARGUMENTS.match(text, at):
                    arguments, at = _DECODER.raw_decode(text, header.end())
                    calls.append(_call(header[1], arguments, text[header.end() : at]))
                else:
                    at += len(text[at:]) - len(text[at:].lstrip())
                    value, end = _DECODER.raw_decode(text, at)
                    calls += self._calls_in(value, text[at:end])
                    at = end
                if not text[at:].strip():
                    return calls
                if separator := _SEPARATOR.match(text, at):
                    at = separator.end()
        except (ValueError, RecursionError):
            return None

    def _calls_in(self, value: Any, source: str) -> Iterator[tuple[str, str]]:
        keys = _ARGUMENTS_KEY.finditer(source)
        for call in value if isinstance(value, list) else [value]:
            match call:
                case {"name": name, "arguments": given} | {"name": name, "parameters": given}:
                    # Writing the value out again could change its numbers, so find its own text.
                    places = ((key.end(), *_DECODER.raw_decode(source, key.end())) for key in keys)
                    texts = (source[start:end] for start, found, end in places if found == given)
                    yield _call(name, given, next(texts, json.dumps(given)))
                case {"name": name} if self.opener and len(call) == 1:
                    yield _call(name, {}, "{}")
                case _:
                    raise ValueError("not a call")


def _call(name: Any, arguments: Any, text: str) -> tuple[str, str]:
    if not (isinstance(name, str) and isinstance(arguments, dict | str)):
        raise ValueError("not a call")
    text = arguments if isinstance(arguments, str) else text
    (name + text).encode()  # This raises if an escape stood for half of a surrogate pair.
    return name, text


def _not_json(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_not_json)
_NAME_THEN_ARGUMENTS = re.compile(r"\s*([\w.:/-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")
_ARGUMENTS_KEY = re.compile(r'(?<!\\)"(?:arguments|parameters)"\s*:\s*')
_SEPARATOR = re.compile(r"\s*(?:[;,]|\[TOOL_CALLS\])")

_FORMATS = {
    "hermes": _Calls("<tool_call>", "</tool_call>"),
    "smollm2": _Calls("<tool_call>", "</tool_call>"),
    "mistral": _Calls("[TOOL_CALLS]"),
    "mistral-args": _Calls("[TOOL_CALLS]", "", "[ARGS][CALL_ID]"),
    "llama3": _Calls("", "", _PYTHON_TAG),
}


class NamedFormat(Message):
    reasoning: Literal["optional", "open"] | None = None
    calls: str | None = None
    names: list[str] | None = None
    """The tools' names, for a format with no opening marker. JSON with another name is text."""

    def markup(self) -> str:
        calls = _FORMATS.get(self.calls or "", _Calls(""))
        reasoning = _THINK + _END_THINK if self.reasoning else ""
        return reasoning + calls.opener + calls.closer + calls.other_markers


class StoredParser:
    def __init__(self, reply: NamedFormat, session: bytes) -> None:
        self.pieces = Pieces(session)
        self._format, self._names = _FORMATS.get(reply.calls or ""), reply.names
        self._regions = ResponseParser(_template(bool(reply.reasoning), self._format), prefix="")
        self._whitespace = self._tail = ""
        self._after_a_call = self._in_a_call = False
        self._unfed: list[str] = []
        if reply.reasoning == "open":
            self.push(_THINK)

    def push(self, text: str) -> None:
        self._unfed.append(text)
        if not self._stays_in_a_call(text):
            self._take(self._feed())

    def end(self, is_cut: bool) -> None:
        self._take(self._feed() + self._regions.finalize()[1])
        if not self._after_a_call:
            self.pieces.add("text", self._whitespace)

    def _feed(self) -> list[Json]:
        text, self._unfed = "".join(self._unfed), []
        return self._regions.feed(text)

    def _take(self, events: list[Json]) -> None:
        for event in events:
            match event["type"], event["field"]:
                case "region_chunk", "reasoning":
                    self.pieces.add("reasoning", event["text"])
                case kind, "reasoning":
                    self.pieces.is_reasoning = kind == "region_open"
                case "region_chunk", "text":
                    self._add_text(event["text"])
                case "region_open", "calls":
                    self._in_a_call = True
                case "region_close", "calls":
                    self._in_a_call = False
                    self._add_calls("".join(event["value"].values()))

    def _stays_in_a_call(self, text: str) -> bool:
        """Return whether the text leaves a tool call open, so the parser need not be fed yet. The
        parser rereads an open call whenever it is fed, which would take quadratic time.
        """
        if not (self._format and (closer := self._format.closer)):
            return False
        recent = self._tail + text
        self._tail = recent[-len(closer) :]
        return self._in_a_call and closer not in recent

    def _add_text(self, text: str) -> None:
        """Add reply text, holding back trailing whitespace in case a tool call comes next."""
        text = self._whitespace + text
        released = text.rstrip() if self._format else text
        self._whitespace = text[len(released) :]
        self._after_a_call &= not released
        self.pieces.add("text", released)

    def _add_calls(self, block: str) -> None:
        calls = self._format.read(block) if self._format else None
        if calls is None or (self._names and any(name not in self._names for name, _ in calls)):
            self._add_text(block)
            return
        self._whitespace, self._after_a_call = "", True
        for name, arguments in calls:
            self.pieces.add_call(name, arguments)


@cache
def _template(reasoning: bool, calls: _Calls | None) -> Any:
    fields: dict[str, Json] = {"text": {}}
    if reasoning:
        fields["reasoning"] = {
            "open_pattern": rf"\A\s*{_THINK}",
            "close_pattern": rf"{_END_THINK}\n{{0,2}}",
        }
    if calls:
        # The opening pattern matches no text, which leaves the opener inside the region.
        whole_reply = rf'(?<=\A\s*)(?=(?:{re.escape(_PYTHON_TAG)})?\{{\s*"(?:name|type)")'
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
    return load_response_template({"start_anchor": _THINK, "fields": unstripped})
