"""Makes a custom tool's grammar apply to its input, which the model writes as an argument.

Most formats put that argument in a JSON string, where a line end is `\\n` and a quote is `\\"`. So
each string and regex of the client's grammar is rewritten to match the escaped text.

llguidance's lexer takes the longest match and never goes back. If one lexeme may go on with `\\"`
and the next starts with `\\n`, it takes the backslash for the first and is then stuck. A grammar
without recursion is therefore joined into a single lexeme, in which that cannot happen.
"""

import json
import re
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import regex as unicode_regex

from sdcp.frontend.grammar.lark import Lark, regex, text
from sdcp.frontend.request.conversation import InputFormat

_STRING = r'"(?:\\.|[^"\\\n])*"'
_LEXEME = re.compile(
    rf"""(?P<skipped>(?://|\#)[^\n]*|[^\S\n]+|->[ \t]*\w+)
    |%import[ \t]+common(?P<imports>[^\n\#/]*)
    |(?P<ignore>%ignore)
    |(?P<line>\n)
    |[?!]?(?P<defined>[A-Za-z_][\w-]*)(?:\.-?\d+)?[ \t]*:
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
    |(?P<first>{_STRING})[ \t]*\.\.[ \t]*(?P<last>{_STRING})
    |(?P<string>{_STRING})(?P<any_case>i?)
    |/(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[imsu]*)
    |(?P<operator>[|()\[\]?*+]|~[ \t]*\d+(?:\.\.\d+)?|\{{\d*,?\d*\}})
    |(?P<other>\S+)""",
    re.VERBOSE | re.ASCII,
)
_REGEX_PART = re.compile(
    r"""(?P<group>\((?:\?P?<\w+>|\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?(?P<end>[:)]))?)
    |(?P<syntax>[)|?*+^$]|\{\d*,?\d*\}|\\[Az])
    |(?P<character>\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]
        |\\(?:[pP]\{[^}]*\}|[pP]\w|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = {'"': r'\\"', "\\": r"\\\\", "\n": r"\\n", "\r": r"\\r", "\t": r"\\t"}
_NEEDS_NO_ESCAPE = r'[^"\\\x00-\x1f]'
# These terminals of Lark's `common` library can match a character that JSON escapes.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#.*",
    "CPP_COMMENT": r"//.*",
    "SQL_COMMENT": r"--.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}


def input_through(
    lark: Lark, form: InputFormat, closing: str, is_escaped: bool, breaks: Sequence[str] = ()
) -> str:
    """Return the expression of a tool's input and the markup after it, or raise ValueError."""
    source = form.definition if form.syntax == "lark" else f"start: {regex(form.definition)}"
    lexemes = [found for found in _LEXEME.finditer(source) if not found["skipped"]]
    if not _is_one_lexeme(lexemes):
        own = "".join(_rewritten(lexemes, is_escaped, None))
        return f"{lark.subgrammar({'lark_grammar': own})} {lark.markup(closing)}"
    prefix = f"{lark.new_name().upper()}_"
    lark.define("".join(_rewritten(lexemes, is_escaped, prefix)))
    start = _renamed("start", prefix)
    return (
        lark.terminal(f"{start} {text(closing)}")
        if is_escaped
        else lark.through(closing, start, breaks)
    )


def _is_one_lexeme(lexemes: list[re.Match[str]]) -> bool:
    uses: dict[str, set[str]] = {}
    current: set[str] = set()
    for found in lexemes:
        if found["ignore"]:
            return False
        if found["defined"]:
            current = uses.setdefault(found["defined"], set())
        elif found["name"]:
            current.add(found["name"])
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return False
    return True


def _renamed(name: str, prefix: str | None) -> str:
    """With a prefix, return a terminal's name. The rule `a` and the terminal `A` stay apart."""
    return name if prefix is None else f"{prefix}{name.upper()}{'_R' * (name != name.upper())}"


def _rewritten(lexemes: list[re.Match[str]], is_escaped: bool, prefix: str | None) -> Iterator[str]:
    def pattern(source: str, flags: str = "") -> str:
        source = f"(?{flags}:{source})"
        return regex(_escaped(source) if is_escaped else source)

    for found in lexemes:
        if found["other"]:
            raise ValueError(f"its grammar has {found['other']}, which is not supported.")
        if (imports := found["imports"]) is not None:
            for name, alias in re.findall(r"(\w+)(?:\s*->\s*(\w+))?", imports):
                own = _renamed(alias or name, prefix)
                is_ours = name in _COMMON
                yield (
                    f"{own}: {pattern(_COMMON[name])}\n"
                    if is_ours
                    else f"%import common.{name} -> {own}\n"
                )
        elif found["defined"]:
            yield f"{_renamed(found['defined'], prefix)}:"
        elif found["name"]:
            yield f" {_renamed(found['name'], prefix)}"
        elif found["first"]:
            first, last = (
                rf"\U{ord(_value(found[end])[:1] or ' '):08x}" for end in ("first", "last")
            )
            yield f" {pattern(f'[{first}-{last}]')}"
        elif found["string"] and not found["any_case"]:
            value = _value(found["string"])
            yield f" {text(text(value)[1:-1] if is_escaped else value)}"
        elif found["string"]:
            characters = "".join(rf"\U{ord(own):08x}" for own in _value(found["string"]))
            yield f" {pattern(characters, 'i')}"
        elif found["regex"]:
            yield f" {pattern(found['regex'], found['flags'])}"
        else:
            yield found[0] if found["line"] or found["ignore"] else f" {found[0]}"


def _value(string: str) -> str:
    return str(json.loads(string, strict=False))


def _escaped(pattern: str) -> str:
    """Return a regex for the JSON escapes of the texts that `pattern` matches."""
    parts, dot_matches_all = [], [False]
    for found in _REGEX_PART.finditer(pattern):
        if found["group"]:
            on, off = found["on"] or "", found["off"] or ""
            if "x" in on:
                raise ValueError("its grammar has a regex with the flag x, which is not supported.")
            is_set = "s" in on or (dot_matches_all[-1] and "s" not in off)
            dot_matches_all[len(dot_matches_all) - (found["end"] == ")") :] = [is_set]
        elif found[0] == ")" and len(dot_matches_all) > 1:
            dot_matches_all.pop()
        if found[0] == ".":
            parts.append(_escaped_character(r"[\s\S]" if dot_matches_all[-1] else r"[^\n]"))
        else:
            parts.append(_escaped_character(found[0]) if found["character"] else found[0])
    return "".join(parts)


def _escaped_character(character: str) -> str:
    """Rewrite a regex for one character, such as `a`, `\\s` or `[^,]`."""
    if len(character) == 1 and character >= " " and character not in _ESCAPES:
        return character
    try:
        matches = unicode_regex.compile(character).fullmatch
    except unicode_regex.error as error:
        raise ValueError(f"its grammar has an invalid regex: {error}") from error
    escapes = [f"(?-i:{escape})" for raw, escape in _ESCAPES.items() if matches(raw)]
    return f"(?:{'|'.join([f'[{character}&&{_NEEDS_NO_ESCAPE}]', *escapes])})"
