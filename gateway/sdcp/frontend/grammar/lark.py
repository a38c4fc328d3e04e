"""Writes a Lark grammar for llguidance, in which markup may be text or special tokens.

llguidance's lexer takes the longest match and never goes back. Free text would therefore swallow
the marker that ends it, unless that marker is a special token, which no text matches, or is a part
of the same lazy lexeme.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from sdcp.frontend.model_formats.description import PLACEHOLDER, first_marker
from sdcp.frontend.request.body import Json

ANY = "/(?s:.*)/"

_PLACEHOLDERS = {
    "id": "/[a-zA-Z0-9]{9}/",
    "index": "/[0-9]{1,4}/",
    "key": r"/[\p{L}0-9_$@][\p{L}0-9_$@.-]{0,63}/",
}


class Lark:
    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the ids of the special tokens in the markup, keyed by their text."""
        self._special = special
        longest_first = sorted(special, key=len, reverse=True)
        self._tokens = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._subgrammars: dict[str, str] = {}

    def grammars(self, start: str) -> list[Json]:
        """Return llguidance's list of grammars, given the expression of the whole text."""
        own = {"lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        return [own, *(json.loads(g) | {"name": name} for g, name in self._subgrammars.items())]

    def new_name(self) -> str:
        """Return a name for a rule that may refer to itself, and is then given to `define`."""
        self._lines.append("")
        return f"r{len(self._lines)}"

    def define(self, line: str) -> None:
        self._lines.append(line)

    def rule(self, expression: str, options: str = "") -> str:
        if (key := (expression, options)) not in self._names:
            self._names[key] = name = f"r{len(self._lines) + 1}"
            self.define(f"{name}{options}: {expression}")
        return self._names[key]

    def terminal(self, expression: str) -> str:
        if (key := (expression, "terminal")) not in self._names:
            self._names[key] = name = f"T{len(self._lines) + 1}"
            self.define(f"{name}: {expression}")
        return self._names[key]

    def subgrammar(self, grammar: Json) -> str:
        return "@" + self._subgrammars.setdefault(json.dumps(grammar), f"g{len(self._subgrammars)}")

    def markup(self, spelling: str, key: str | None = None) -> str:
        """Return the expression of some markup. A special token matches only by its id."""
        parts: list[tuple[bool, str]] = []  # Each says whether it is a literal text.
        for index, part in enumerate(PLACEHOLDER.split(spelling)):
            if index % 2:
                is_given = part == "key" and key is not None
                parts.append(
                    (True, key or "") if is_given else (False, _PLACEHOLDERS.get(part, ""))
                )
                continue
            for piece in filter(None, self._tokens.split(part)):
                is_text = piece not in self._special
                parts.append((is_text, piece if is_text else f"<[{self._special[piece]}]>"))
        runs = (
            (is_text, [own for _, own in run]) for is_text, run in groupby(parts, itemgetter(0))
        )
        return " ".join(text("".join(run)) if is_text else " ".join(run) for is_text, run in runs)

    def without(self, *markers: str, body: str = ANY) -> str:
        """Return a terminal for the texts of `body` that contain none of the markers."""
        return self.terminal(f"({body}) & ~({ANY} ({' | '.join(map(text, markers))}) {ANY})")

    def through(self, closing: str, body: str = ANY, breaks: Sequence[str] = ()) -> str:
        """Return the expression of a text without `breaks` that ends with the first `closing`."""
        marker, padding = first_marker(closing), closing[: len(closing) - len(closing.lstrip())]
        if body == ANY:  # The padding is then free too, since a model may leave it out.
            closing = closing.removeprefix(padding)
        before, *rest = self._tokens.split(closing, maxsplit=1)
        lexeme = self.without(marker, *breaks, body=body) + (f" {text(before)}" if before else "")
        if rest and marker not in before:
            return f"{self.terminal(lexeme)} {self.markup(''.join(rest))}"
        return f"{self.rule(lexeme, '[lazy]')} {self.markup(''.join(rest))}"


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)


def regex(pattern: str) -> str:
    """Return a client's regex as one Lark terminal, which none of its characters can end."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\": r"\\", "\\\n": r"\n"}
    inside = re.sub(r"\\.|[\\/\n\r]", lambda m: escapes.get(m[0], m[0]), pattern, flags=re.DOTALL)
    return f"/(?:{inside})/"
