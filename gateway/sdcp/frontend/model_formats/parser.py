"""Splits a reply, as it arrives, into its reasoning, its text and its tool calls.

A call is released as soon as its name is complete, and its arguments follow as they are written.
Markup that turns out to open no call is released as text, so nothing that the model wrote is lost,
unless a limit cut it off. transformers' response parser cannot do this job, because it gives a
call only once that has ended: see checkpoint_parser.py for where it serves.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from typing import Literal

from sdcp.frontend.model_formats.arguments import ArgumentsReader
from sdcp.frontend.model_formats.description import MARKER, Calls, ModelFormat
from sdcp.frontend.model_formats.pieces import Kind, Pieces
from sdcp.frontend.model_formats.scanner import (
    SPACE,
    Markup,
    Match,
    Reading,
    Scanner,
    loosely,
    own_text,
)
from sdcp.protocol.wire.messages import Message

# A text that is cut off after "<" or "<t" more likely goes on as text than as markup.
_SURE_AFTER = 3
_NEVER = 1 << 30
_NEWLINE = Markup([r"\n"])
_SCALAR = r'(?:"[^"\n]{0,128}+"|[\w.+-]{1,64}+)'
_MORE_MEMBERS = rf"(?:{SPACE},{SPACE}{_SCALAR}{SPACE}:{SPACE}{_SCALAR}){{1,8}}{SPACE}\}}"
_STRAY_PUNCTUATION = Markup([SPACE + r"[}\],;]"])


class ReplyFormat(Message):
    """The markup that one reply may have. It is stored with the answer."""

    format: ModelFormat = ModelFormat()
    """The model's format, without the parts that the request rules out."""
    starts_in: Literal["reasoning", "text"] | None = None
    """The part of the reply that the prompt has already opened."""
    tools: dict[str, dict[str, str]] | None = None
    """Each tool's parameters and their JSON types, if the format cannot be read without them."""
    must_call: bool | None = None
    response_template: str | None = None
    """The checkpoint's own description as JSON, if that is what reads the reply."""
    prefix: str | None = None
    """The start of the assistant's turn in the prompt, for `response_template`."""

    def with_reasoning_as_text(self) -> "ReplyFormat":
        """Leave reasoning in the text, unless the format has channels, which no client reads."""
        if self.format.text or self.response_template:
            return self
        form = self.format.model_copy(update={"reasoning": None})
        return self.model_copy(update={"format": form, "starts_in": None})


class ReplyParser:
    def __init__(self, reply: ReplyFormat, session: bytes) -> None:
        self.pieces = Pieces(session)
        self.has_skipped_markup = False
        """Whether the markup after some call was not as the format describes it."""
        self._reply = reply
        self._syntax = _syntax_of(reply.format.model_dump_json(exclude_none=True))
        self._scanner = Scanner()
        self._whitespace: list[str] = []
        self._has_text = self._has_reasoning = self._is_after_markup = False
        self._empty_list = ""
        self._reading = self._read()

    def push(self, text: str) -> None:
        if text:
            self._scanner.add(text)
            next(self._reading, None)

    def end(self, is_cut: bool) -> None:
        self._scanner.is_ended, self._scanner.is_cut = True, is_cut
        next(self._reading, None)
        if not (self._is_after_markup or self.pieces.is_reasoning):
            self.pieces.add("text", "".join(self._whitespace))
        if not (self._has_text or self.pieces.calls):  # A client cannot use an empty reply.
            self.pieces.add("text", self._empty_list)

    def _read(self) -> Reading[None]:
        syntax, scanner = self._syntax, self._scanner
        if self._reply.starts_in == "reasoning":
            yield from self._reasoning()
        elif self._reply.starts_in == "text":
            yield from self._text()
        while found := (yield from scanner.take(syntax.at_the_start)):
            yield from syntax.readers[found.re](self, found)
        first = yield from scanner.peek(syntax.whole_reply)
        if first and first["name"] in (self._reply.tools or ()):
            scanner.move_past(first)
            yield from self._calls(first)
        while found := (yield from scanner.copy_until(syntax.in_text, self._add_text)):
            yield from syntax.readers[found.re](self, found)

    def _reasoning(self, _: Match | None = None) -> Reading[None]:
        self._drop_whitespace()
        self.pieces.is_reasoning, self._has_reasoning = True, False
        if (yield from self._scanner.copy_until(self._syntax.reasoning_end, self._add_reasoning)):
            self.pieces.is_reasoning = False
            yield from self._after_reasoning()

    def _after_reasoning(self, _: Match | None = None) -> Reading[None]:
        self._whitespace.clear()
        self._is_after_markup = bool(self._reply.format.text)
        if (yield from self._scanner.take(_NEWLINE)):
            yield from self._scanner.take(_NEWLINE)

    def _text(self, _: Match | None = None) -> Reading[None]:
        self._drop_whitespace()
        yield from self._scanner.copy_until(self._syntax.text_end, self._add_text)

    def _no_calls(self, _: Match) -> Reading[None]:
        self._empty_list = "[]"
        self._drop_whitespace()
        if self._syntax.calls:
            yield from self._scanner.take(self._syntax.calls.after_none)

    def _calls(self, head: Match | None) -> Reading[None]:
        syntax, scanner = self._syntax.calls, self._scanner
        assert syntax
        while head:
            if "object" not in head.re.groupindex:
                self._drop_whitespace()
                self.pieces.start_call(name := head["name"])
                write, types = partial(self.pieces.add, "arguments"), self._reply.tools or {}
                if not (yield from syntax.arguments.read(scanner, write, types.get(name, {}))):
                    return
                self.pieces.end_call()
                self.has_skipped_markup |= not (yield from scanner.take(syntax.tail))
            elif not (yield from self._call_as_one_object(syntax.arguments, own_text(head))):
                return
            while not (head := (yield from scanner.take(syntax.next_call))):
                if (yield from scanner.take(syntax.close)):
                    return
                # Models miscount their brackets, and a call's arguments are complete by now.
                self.has_skipped_markup = True
                if not (yield from scanner.take(_STRAY_PUNCTUATION)):
                    return

    def _call_as_one_object(self, reader: ArgumentsReader, markup: str) -> Reading[bool]:
        """Read a JSON object that does not start as described, such as one with its name last."""
        parts: list[str] = []
        is_whole = yield from reader.copy_json(self._scanner, parts.append)
        if call := _call_in("".join(parts)):
            self._drop_whitespace()
            self.pieces.add_call(*call)
        elif is_whole or not self._scanner.is_cut:
            self._add_text(markup + "".join(parts))
        return bool(call)

    def _add_text(self, text: str) -> None:
        """Add reply text, holding back whitespace at its end in case that belongs to a call."""
        if self._reply.must_call and self._scanner.is_cut:
            return  # A grammar allows only calls, so this is the start of their markup.
        if self._release("text", text, text.rstrip() if self._syntax.holds_whitespace else text):
            self._has_text, self._is_after_markup = True, False

    def _add_reasoning(self, text: str) -> None:
        """Add reasoning, without the line ends at its start and its end, which are markup."""
        text = text if self._has_reasoning else text.lstrip("\n")
        self._has_reasoning |= self._release("reasoning", text, text.rstrip("\n"))

    def _release(self, kind: Kind, text: str, start: str) -> bool:
        """Release the start of a text and hold the rest. Return whether anything was released."""
        if start:
            self.pieces.add(kind, "".join(self._whitespace) + start)
            self._whitespace.clear()
        if len(start) < len(text):
            self._whitespace.append(text[len(start) :])
        return bool(start)

    def _drop_whitespace(self) -> None:
        self._whitespace.clear()
        self._is_after_markup = True


def _call_in(text: str) -> tuple[str, str] | None:
    with suppress(ValueError, RecursionError):
        match call := json.loads(text):
            case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
                pass
            case {"name": str(name)} if len(call) == 1:
                given = {}
            case _:
                return None
        if isinstance(given, dict):
            given = json.dumps(given, ensure_ascii=False, allow_nan=False)
        if isinstance(given, str):
            (name + given).encode()  # This raises if an escape stood for half of a surrogate pair.
            return name, given
    return None


class _CallSyntax:
    def __init__(self, calls: Calls) -> None:
        self.arguments = ArgumentsReader(calls)
        self._calls = calls
        # A model may add members to a call's object, or leave out a line of its closing markup.
        tails = [
            *calls.tails,
            *(line for line in calls.tails[0].splitlines() if MARKER.search(line)),
        ]
        members = [_MORE_MEMBERS] if "}" in calls.tails else []
        self.tail = Markup([*map(_after_space, _longest_first(tails)), *members])
        self.close = Markup(map(_after_space, _longest_first(calls.close)))
        lead = _after_space(calls.after_none or "")
        self.after_none = Markup([f"{lead} ", lead])
        # A model that is meant to write one call may still go on to another.
        self.next_call = Markup(SPACE + own for own in self.heads_after(calls.between or [";", ""]))

    def heads_after(self, openings: list[str]) -> list[str]:
        """Return regexes for the start of a call, up to its arguments, after any of `openings`."""
        heads = [
            f"{loosely(f'{opening} {head}')}{SPACE}(?P<next>{self.arguments.first})"
            for opening, head in product(openings, self._calls.heads)
        ]
        if self._calls.call[0].startswith('{"name"'):
            # Without a marker, an object is a call only if it starts like one.
            start = f'{loosely(self._calls.heads[0])}{SPACE}"' if self._calls.whole_reply else r"\{"
            heads += [f"{loosely(own)}{SPACE}(?P<object>)(?P<next>{start})" for own in openings]
        return heads


_Reader = Callable[[ReplyParser, Match], Reading[None]]


class _Syntax:
    """A format's regexes, and for those that open a part of the reply, the method that reads it."""

    def __init__(self, form: ModelFormat) -> None:
        reasoning, text, calls = form.reasoning, form.text, form.calls
        self.calls = _CallSyntax(calls) if calls else None
        self.holds_whitespace = bool(calls or text)
        self.readers: dict[object, _Reader] = {}
        self.reasoning_end = _ending(reasoning.close if reasoning else [])
        self.text_end = _ending(text.close if text else [])
        heads = self.calls.heads_after(calls.open) if self.calls and calls else []
        is_whole_reply = bool(calls and calls.whole_reply)
        self.whole_reply = Markup([SPACE + h for h in heads if is_whole_reply], sure_after=_NEVER)

        thoughts: dict[str, _Reader] = {}
        if reasoning:
            thoughts |= dict.fromkeys(map(loosely, reasoning.open), ReplyParser._reasoning)
            thoughts |= dict.fromkeys(map(loosely, reasoning.close), ReplyParser._after_reasoning)
        parts: dict[str, _Reader] = {}
        spellings: list[str] = []
        if calls and not is_whole_reply:
            parts |= dict.fromkeys(heads, ReplyParser._calls)
            spellings += map("".join, product(calls.open, calls.heads))
            if calls.open[0].strip().endswith("["):
                parts[loosely(f"{calls.open[0]} {calls.close[0]}")] = ReplyParser._no_calls
        if text:  # Between channels, any part may come next. Otherwise reasoning comes only first.
            parts |= dict.fromkeys(map(loosely, text.open), ReplyParser._text) | thoughts
            parts |= dict.fromkeys(map(loosely, text.close), ReplyParser._after_reasoning)
            spellings += [s for r in (reasoning, text) if r for s in (*r.open, *r.close)]
        self.in_text = self._openers(parts, _starts(spellings))
        self.at_the_start = self._openers(
            {} if text else {SPACE + p: r for p, r in thoughts.items()}
        )

    def _openers(self, readers: dict[str, _Reader], starts: str = "") -> Markup:
        markup = Markup(readers, starts, _SURE_AFTER)
        self.readers |= zip(markup.patterns, readers.values(), strict=True)
        return markup


@lru_cache(maxsize=256)
def _syntax_of(format_as_json: str) -> _Syntax:
    return _Syntax(ModelFormat.model_validate_json(format_as_json))


def _ending(spellings: list[str]) -> Markup:
    return Markup(map(loosely, _longest_first(spellings)), _starts(spellings), _SURE_AFTER)


def _after_space(spelling: str) -> str:
    return SPACE + loosely(spelling) if spelling.strip() else ""


def _longest_first(spellings: Iterable[str]) -> list[str]:
    return sorted(spellings, key=lambda spelling: -len(spelling.strip()))


def _starts(spellings: Iterable[str]) -> str:
    return "".join({spelling.strip()[0] for spelling in spellings})
