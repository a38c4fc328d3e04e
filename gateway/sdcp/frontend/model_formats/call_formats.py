"""The formats in which families of models write their tool calls.

One description serves three uses: to read the calls in a reply, to build the grammar that enforces
them, and to write past calls into a prompt where the chat template does not.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sdcp.frontend.request.body import Json

PYTHON_TAG = "<|python_tag|>"
PROBE_FUNCTION = "probe_function"


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are written as `opener + start`, the calls with `between` them, and `end + closer`.

    One call is `head`, with NAME replaced, then its arguments, and then `tail`.
    """

    name: str
    signature: str
    """Text that identifies the format in a template's rendered tool call, less whitespace."""
    opener: str
    """The marker that starts the calls, which is empty if a call is the whole reply."""
    start: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    between: str | None = None
    """The separator between two tool calls, or None if the format allows one call per reply."""
    end: str = ""
    closer: str = ""
    other_markers: tuple[str, ...] = ()
    has_short_ids: bool = False  # Mistral's templates refuse an id that is not nine characters.

    @property
    def markers(self) -> list[str]:
        """Return the parts of the format that a tokenizer may have as special tokens."""
        return [marker for marker in (self.opener, self.closer, *self.other_markers) if marker]

    def write(self, functions: Sequence[Json]) -> str:
        calls = (
            self.head.replace("NAME", function["name"])
            + json.dumps(function["arguments"], ensure_ascii=False)
            + self.tail
            for function in functions
        )
        return self.opener + self.start + (self.between or "").join(calls) + self.end + self.closer

    def read(self, block: str) -> list[tuple[str, str]] | None:
        """Return each call's name and verbatim arguments, or None if the block is malformed."""
        text = block.strip().removeprefix(self.opener or PYTHON_TAG).removesuffix(self.closer)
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

HERMES = CallFormat(  # Qwen 2.5, Qwen 3 and SmolLM3 use it too.
    "hermes",
    signature='<tool_call>{"name":',
    opener="<tool_call>",
    start="\n",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n",
    closer="</tool_call>",
)
SMOLLM2 = CallFormat(
    "smollm2",
    signature='<tool_call>[{"name":',
    opener="<tool_call>",
    start="[",
    between=", ",
    end="]",
    closer="</tool_call>",
)
MISTRAL = CallFormat(
    "mistral",
    signature='[TOOL_CALLS][{"name":',
    opener="[TOOL_CALLS]",
    start="[",
    between=", ",
    end="]",
    has_short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    "mistral-args",
    signature=f"[TOOL_CALLS]{PROBE_FUNCTION}[",
    opener="[TOOL_CALLS]",
    head="NAME[ARGS]",
    tail="",
    between="[TOOL_CALLS]",
    other_markers=("[ARGS]", "[CALL_ID]"),
    has_short_ids=True,
)
LLAMA3 = CallFormat(
    "llama3",
    signature=f'{{"name":"{PROBE_FUNCTION}","parameters":{{"probe_argument"',
    opener="",
    head='{"name": "NAME", "parameters": ',
    other_markers=(PYTHON_TAG,),
)

FORMATS = {each.name: each for each in (HERMES, SMOLLM2, MISTRAL, MISTRAL_ARGS, LLAMA3)}
