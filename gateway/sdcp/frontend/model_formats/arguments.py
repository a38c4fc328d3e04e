"""Reads a call's arguments in a family's own syntax, and writes them as JSON while they arrive.

By the time that a fault shows, the call's name has been sent. Apart from a missing closing line in
Qwen's format, nothing is repaired then: the rest is passed on as the model wrote it, so the client
gets invalid JSON and runs no tool.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from sdcp.frontend.model_formats.description import MARKER, Arguments, Calls, literal_start
from sdcp.frontend.model_formats.scanner import SPACE, Markup, Reading, Scanner, loosely, own_text
from sdcp.frontend.request.schemas import OTHER_PARAMETERS, type_of

Write = Callable[[str], object]
Types = Mapping[str, str]
"""The JSON types that each parameter of a tool allows, joined by spaces."""

_LONGEST_SCALAR = 128
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BRACKETS = {"(": "[", ")": "]"}
_CONTAINER = Markup([SPACE + r"(?P<next>[\[{])"])
_ESCAPES = [r"\\u[0-9a-fA-F]{4}", r"\\x[0-9a-fA-F]{2}", r"\\U000[0-9a-fA-F]{5}", r"\\."]
_STRING_ENDS = {quote: Markup([quote, *_ESCAPES], quote + "\\") for quote in "'\""}


class ArgumentsReader:
    """A reader for one format, which any number of replies can share."""

    def __init__(self, calls: Calls) -> None:
        tails = calls.tails
        ends = {found[0] for s in (*tails, *calls.close) if (found := MARKER.search(s))}
        closers = [f"(?P<next>{re.escape(end)})" for end in sorted(ends)]
        starts = "".join(end[0] for end in ends)
        self._closer = Markup(closers, starts)
        self._outside_strings = Markup([*closers, r'["{}\[\]]'], starts + '"{}[]')
        # A string has no raw line ends, so a closer on a new line shows that a quote went astray.
        self._in_a_string = Markup(['"', r"\\.", *(rf"\n{own}" for own in closers)], '"\\\n')
        self._keyed = _KeysAndValues(calls.arguments, calls) if calls.arguments else None
        self.first = self._keyed.next if self._keyed else r"\{"
        """A regex for what must follow a call's name."""

    def read(self, scanner: Scanner, write: Write, types: Types) -> Reading[bool]:
        """Write the arguments, and return whether they ended before the reply did."""
        if not self._keyed:
            return (yield from self.copy_json(scanner, write))
        if (yield from self._keyed.read(scanner, write, types)):
            return True
        return bool((yield from scanner.copy_until(self._closer, write)))

    def copy_json(self, scanner: Scanner, write: Write) -> Reading[bool]:
        depth, in_a_string = 0, False
        while found := (
            yield from scanner.copy_until(
                self._in_a_string if in_a_string else self._outside_strings, write
            )
        ):
            if "next" in found.re.groupindex:
                return True
            write(text := found[0])
            in_a_string ^= text == '"'
            if not (depth := depth + (text in "{[") - (text in "}]")):
                return True
        return False


class _KeysAndValues:
    def __init__(self, form: Arguments, calls: Calls) -> None:
        self._is_text, self._quote = bool(form.after.strip()), form.quote
        key, between = loosely(form.key), f"(?:{loosely(form.between)})?"
        lines = (line for tail in calls.tails for line in literal_start(tail).splitlines())
        ends = "|".join(map(loosely, filter(str.strip, lines)))
        self.next = f"{ends}|{key}"
        self._end = Markup([f"{SPACE}{between}{SPACE}(?P<next>{ends})"])
        # Only the whitespace that the format has next to a bare value is markup.
        padding = form.key[len(form.key.rstrip()) :]
        padded = [key + re.escape(padding), key] if padding else [key]
        self._key = Markup(f"{SPACE}{between}{SPACE}{own}" for own in padded)
        # A value may quote its own closing marker, which counts only where the arguments go on.
        after = f"{loosely(form.after)}{SPACE}{between}{SPACE}(?P<next>{self.next})"
        padding = form.after[: len(form.after) - len(form.after.lstrip())]
        starts = form.after[:1] + form.after.strip()[:1]
        # Qwen3-Coder sometimes leaves that marker out, and goes on with a key or the call's end.
        breaks = [rf"\n(?P<unclosed>)(?P<next>{own})" for own in (key, loosely(calls.tails[0]))]
        breaks = breaks if calls.value_breaks else []
        self._after_text = Markup([re.escape(padding) + after, after, *breaks], starts)
        self._after_a_literal = Markup([SPACE + after])
        quotes = "|".join(map(re.escape, filter(None, [form.quote, '"', "'"])))
        self._opening_quote = Markup([f"{SPACE}(?P<next>{quotes})"])
        self._closing_quote = Markup([re.escape(form.quote or "")], (form.quote or "")[:1])
        word = rf"""(?P<word>[^,:()\[\]{{}}"'<\n]{{1,{_LONGEST_SCALAR}}}+)(?P<next>.)"""
        lexemes = [f"(?P<quote>{quotes})", r"(?P<sign>[,:()\[\]{}])", word]
        self._lexeme = Markup(SPACE + lexeme for lexeme in lexemes)

    def read(self, scanner: Scanner, write: Write, types: Types) -> Reading[bool]:
        write("{")
        separator, unwritten = "", set(types)
        while not (yield from scanner.peek(self._end)):
            if not (found := (yield from scanner.take(self._key))):
                return False
            write(f"{separator}{json.dumps(found['key'], ensure_ascii=False)}: ")
            separator, kinds = ", ", _types_of(found.groupdict(), types)
            unwritten.discard(found["key"])
            if self._is_text:
                value = self._bare_value(scanner, write, kinds, unwritten)
            else:
                value = self._literal_value(scanner, write, kinds)
            if not (yield from value):
                return False
        yield from scanner.take(self._end)
        write("}")
        return True

    def _bare_value(
        self, scanner: Scanner, write: Write, kinds: Collection[str], unwritten: Collection[str]
    ) -> Reading[bool]:
        if "string" not in kinds and (yield from scanner.peek(_CONTAINER)):
            is_whole = yield from self._literal(scanner, write)
            return is_whole and bool((yield from scanner.take(self._after_a_literal)))
        value = _BareText(write, kinds)
        while found := (yield from scanner.copy_until(self._after_text, value.add)):
            groups = found.groupdict()
            if "unclosed" not in groups or "key" not in groups or groups["key"] in unwritten:
                break
            value.add("\n")  # No parameter that could still come has this name, so it is text.
        value.end(is_whole=bool(found))
        return bool(found)

    def _literal_value(
        self, scanner: Scanner, write: Write, kinds: Collection[str]
    ) -> Reading[bool]:
        if "string" in kinds or not (yield from scanner.peek(self._opening_quote)):
            return (yield from self._literal(scanner, write))
        # Some chat templates put quotes around every value, and their models do so too.
        parts: list[str] = []
        is_whole = yield from self._literal(scanner, parts.append)
        quoted = "".join(parts)
        write((is_whole and _as_one_of(kinds, json.loads(quoted))) or quoted)
        return is_whole

    def _literal(self, scanner: Scanner, write: Write) -> Reading[bool]:
        """Write one value that is spelt as in JSON or in Python, or with the format's quotes."""
        depth, comma = 0, ""
        while found := (yield from scanner.take(self._lexeme)):
            groups = found.groupdict()
            sign = _BRACKETS.get(groups.get("sign", ""), groups.get("sign"))
            write("" if sign in ("]", "}") else comma)  # Python allows a comma before the end.
            comma = ", " if sign == "," else ""
            if quote := groups.get("quote"):
                if not (yield from self._string(scanner, write, quote)):
                    return False
            elif word := groups.get("word", "").strip():
                is_key = depth and groups["next"] == ":"
                write(json.dumps(word) if is_key else _CONSTANTS.get(word, word))
            elif sign and not comma:
                write(": " if sign == ":" else sign)
                depth += (sign in "[{") - (sign in "]}")
            if depth <= 0:
                return True
        return False

    def _string(self, scanner: Scanner, write: Write, quote: str) -> Reading[bool]:
        write('"')
        ends = self._closing_quote if quote == self._quote else _STRING_ENDS[quote]
        while found := (yield from scanner.copy_until(ends, lambda text: write(_escaped(text)))):
            if (escape := own_text(found)) == quote:
                write('"')
                return True
            if escape[1] in 'bfnrt"\\/' or (escape[1] == "u" and len(escape) > 2):
                write(escape)
            elif len(escape) > 2:
                write(_escaped(chr(int(escape[2:], 16)).encode(errors="replace").decode()))
            else:
                write("'" if escape[1] == "'" else _escaped(escape))
        return False


class _BareText:
    """A value without quotes. It is held back only while it may be something else than a string."""

    def __init__(self, write: Write, kinds: Collection[str]) -> None:
        self._write, self._kinds = write, kinds
        self._held: list[str] = []
        self._length = 0
        self._is_string = False

    def add(self, text: str) -> None:
        if self._is_string:
            self._write(_escaped(text))
            return
        self._held.append(text)
        was_short, self._length = self._length <= _LONGEST_SCALAR, self._length + len(text)
        if list(self._kinds) == ["string"]:
            self._start_string()
        elif was_short and self._length > _LONGEST_SCALAR:
            kind = {"[": "array", "{": "object"}.get("".join(self._held).lstrip()[:1])
            if kind not in self._kinds:
                self._start_string()

    def end(self, is_whole: bool) -> None:
        if not self._is_string:
            if is_whole and (value := _as_one_of(self._kinds, "".join(self._held))):
                self._write(value)
                return
            self._start_string()
        self._write('"' if is_whole else "")

    def _start_string(self) -> None:
        self._is_string = True
        self._write('"' + _escaped("".join(self._held)))


_NOT_STRINGS = ("integer", "number", "boolean", "null", "array", "object")


def _types_of(markup: Mapping[str, str], types: Types) -> Collection[str]:
    """Return a value's possible types: as its markup says, or else as its schema does."""
    if said := markup.get("type") or markup.get("is_string"):
        return ["string"] if said in ("string", "true") else _NOT_STRINGS
    declared = types.get(markup["key"], types.get(OTHER_PARAMETERS, ""))
    return declared.split() or ("string", *_NOT_STRINGS)


def _as_one_of(kinds: Collection[str], text: str) -> str | None:
    """Return the JSON of a text that spells a value of one of these types, other than a string."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            written = json.dumps(value := parse(text.strip()), allow_nan=False)
            kind = "integer" if isinstance(value, float) and value.is_integer() else type_of(value)
            if kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds)):
                # Python would read "1,2" as a tuple and "0x1f" as a number, where text was meant.
                if parse is json.loads:
                    return text.strip()
                return written if text.strip()[0] in "[{TFN" else None
    return None


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
