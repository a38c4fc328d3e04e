"""Finds markup in a text that arrives a little at a time.

The parser is ordinary top-down code, written as generators: a step that cannot be decided yet
yields, and goes on when more text has come. Only text that may be the start of some markup is held
back, and that is bounded, so parsing takes linear time.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import regex

from sdcp.frontend.model_formats.description import PLACEHOLDER

T = TypeVar("T")
Reading = Generator[None, None, T]
Match = regex.Match[str]

SPACE = r"\s{0,64}+"

_PLACEHOLDERS = {
    "name": r"(?P<name>[\w.:/-]{1,128})",
    "id": r"[\w-]{1,64}",
    "index": r"[0-9]{1,9}",
    "type": r"(?P<type>[a-z]{1,8})",
    "is_string": r"(?P<is_string>true|false)",
    "any": r"[^\n]{0,160}?",
}
_JSON_PUNCTUATION = "{}[],:"


def loosely(spelling: str) -> str:
    """Return a regex for markup, which allows any whitespace between its parts and none around."""
    pattern, parts = "", PLACEHOLDER.split(spelling.strip())
    for index, part in enumerate(parts):
        if index % 2 == 0:
            for character in part.replace("><", "> <"):
                literal = "" if character.isspace() else regex.escape(character)
                is_spaced = not literal or character in _JSON_PUNCTUATION
                pattern += f"{SPACE}{literal}{SPACE}" if is_spaced else literal
        elif part == "key":
            pattern += rf"(?P<key>[^\n{regex.escape(parts[index + 1][0])}]{{1,128}})"
        else:
            pattern += _PLACEHOLDERS[part]
    pattern = re.sub(f"(?:{re.escape(SPACE)})+", lambda _: SPACE, pattern)
    return pattern.removeprefix(SPACE).removesuffix(SPACE)


class Markup:
    """Regexes to try in order. A group named `next` must be there, but is not part of the markup.

    A regex must end in a literal or in `next`, so that more text cannot make its match longer.
    """

    def __init__(self, patterns: Iterable[str], starts: str = "", sure_after: int = 1) -> None:
        """`starts` has the characters with which the markup can start, for `copy_until`.

        If the reply is cut off `sure_after` or more characters into the markup, those are dropped.
        """
        self.patterns = [regex.compile(pattern, regex.DOTALL) for pattern in patterns]
        self.start = re.compile(f"[{re.escape(starts)}]" if starts else "(?!)")
        self.sure_after = sure_after


class Scanner:
    def __init__(self) -> None:
        self.is_ended = self.is_cut = False
        self._text, self._at = "", 0

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self, markup: Markup) -> Reading[Match | None]:
        """Return the markup's match at the current place, without moving past it."""
        for pattern in markup.patterns:
            while (found := pattern.match(self._text, self._at, partial=True)) and found.partial:
                if self.is_cut and len(self._text) - self._at >= markup.sure_after:
                    self._at = len(self._text)
                if self.is_ended:
                    break
                yield
            if found and not found.partial:
                return found
        return None

    def take(self, markup: Markup) -> Reading[Match | None]:
        if found := (yield from self.peek(markup)):
            self.move_past(found)
        return found

    def move_past(self, found: Match) -> None:
        self._at = found.start("next") if "next" in found.re.groupindex else found.end()

    def copy_until(self, markup: Markup, write: Callable[[str], object]) -> Reading[Match | None]:
        """Write the text up to the markup, and move past that. Return None at the reply's end."""
        while True:
            start = markup.start.search(self._text, self._at)
            self._copy(start.start() if start else len(self._text), write)
            if not start:
                if self.is_ended:
                    return None
                yield
            elif found := (yield from self.take(markup)):
                return found
            else:
                self._copy(min(self._at + 1, len(self._text)), write)

    def _copy(self, stop: int, write: Callable[[str], object]) -> None:
        if stop > self._at:
            write(self._text[self._at : stop])
            self._at = stop


def own_text(found: Match) -> str:
    """Return the text of some markup, without what had to come next."""
    return (
        found.string[found.start() : found.start("next")]
        if "next" in found.re.groupindex
        else found[0]
    )
