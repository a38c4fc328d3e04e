"""Parses a reply by its checkpoint's own `response_template`, with transformers' response parser.

This serves a family that we have no description of. Reasoning and text stream, but a call arrives
whole, and no grammar can be made for it.
"""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from sdcp.frontend.model_formats.description import Reasoning
from sdcp.frontend.model_formats.parser import ReplyFormat
from sdcp.frontend.model_formats.pieces import Pieces
from sdcp.frontend.request.body import Json

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CALLS_FIELD = "tool_calls"


class CheckpointParser:
    def __init__(self, reply: ReplyFormat, session: bytes) -> None:
        self.pieces = Pieces(session)
        tools: list[Any] = [
            {
                "name": name,
                "parameters": {"properties": {k: {"type": v.split()} for k, v in types.items()}},
            }
            for name, types in (reply.tools or {}).items()
        ]
        template = load_template(reply.response_template or "")
        self._regions: ResponseParser | None = ResponseParser(
            template, reply.prefix or "", tools=tools
        )
        self._has_tools = bool(tools)
        self._unreleased: list[str] = []
        self._whitespace = ""

    def push(self, text: str) -> None:
        self._unreleased.append(text)
        try:
            if self._regions:
                self._take(self._regions.feed(text))
                return
        except (ValueError, KeyError, TypeError, RecursionError):
            self._regions = None  # The parser cannot go on after a malformed call.
        self._release_as_text()

    def end(self, is_cut: bool) -> None:
        try:
            if self._regions:
                events = self._regions.finalize()[1]
                # The parser would close a call that was cut off, with the arguments it has so far.
                self._take([e for e in events if not (is_cut and e["field"] == _CALLS_FIELD)])
        except (ValueError, KeyError, TypeError, RecursionError):
            if not is_cut:
                self._release_as_text()

    def _take(self, events: list[Json]) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if field == _CALLS_FIELD:
                if kind == "region_close" and not self._has_tools:
                    self._release_as_text()
                elif kind == "region_close":
                    for name, arguments in list(_calls_in(event["value"])):
                        self.pieces.add_call(name, arguments)
                    self._whitespace, self._unreleased = "", []
                continue
            self.pieces.is_reasoning = field in _REASONING_FIELDS and kind != "region_close"
            if kind == "region_chunk":
                self._add(event["text"])
            else:
                self._whitespace = ""
            self._unreleased = self._unreleased[-1:] if kind == "region_close" else []

    def _add(self, text: str) -> None:
        text = self._whitespace + text
        released = text.rstrip()
        self._whitespace = text[len(released) :]
        self.pieces.add("reasoning" if self.pieces.is_reasoning else "text", released)

    def _release_as_text(self) -> None:
        self.pieces.add("text", "".join(self._unreleased))
        self._unreleased.clear()


def _calls_in(value: Any) -> Iterator[tuple[str, str]]:
    for call in value if isinstance(value, list) else [value]:
        match call:
            case {"function": {"name": str(name), "arguments": dict(arguments)}}:
                yield name, json.dumps(arguments, allow_nan=False)
            case _:
                raise ValueError("the region is not a call")


@lru_cache(maxsize=64)
def load_template(as_json: str) -> Any:
    return load_response_template(json.loads(as_json))


def reasoning_in(response_template: Json) -> Reasoning | None:
    """Return the template's markers of reasoning, if they are texts that a grammar can use."""
    for name in _REASONING_FIELDS:
        match response_template["fields"].get(name):
            case {"open": opening, "close": closing}:
                return Reasoning(open=opening, close=closing)
    return None
