"""Builds the one grammar that a session follows, and checks it before the session is created.

An answer's constraint may apply to only a part of the reply: reasoning is free text, and a tool
call may come in the answer's place. A Lark grammar lays out those parts, and refers by name to a
sub-grammar for the answer and for each tool's arguments.
"""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llguidance import grammar_from

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.grammar.checking import CheckerFailed, GrammarChecker
from sdcp.frontend.model_formats.call_formats import PYTHON_TAG, SMOLLM2, CallFormat
from sdcp.frontend.model_formats.parser import END_THINK, THINK, ReplyFormat
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.constraints import StructuredOutputs
from sdcp.frontend.request.conversation import AllowedCalls
from sdcp.protocol.wire.messages import MAX_GRAMMAR_CHARACTERS
from sdcp_models.interface.grammar import GrammarCompiler

log = logging.getLogger(__name__)

_ANY = "(?s:.*)"
_JSON_LEXEMES = re.compile(r'"[^"]*"|[:,] |.')

MAX_GBNF_RULES = 1024  # Converting GBNF to Lark takes time that grows with the square of this.

# Without free whitespace, a model cannot pad its answer for ever, and the text between two values
# is forced, which makes it free to draft.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# Pydantic and Zod write these keywords, which llguidance refuses.
_CONSTRAIN_NOTHING = (
    ("format", "password"),
    ("format", "binary"),
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
)
# llguidance has no look-around, word boundaries or back-references.
_UNSUPPORTED_IN_A_REGEX = re.compile(r"\(\?<?[=!]|\\[bB1-9]")


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str
    fields: list[str]
    """The fields of the request that the grammar comes from."""

    def refusal(self, reason: str) -> ApiError:
        message = f"{' with '.join(self.fields)} cannot be enforced: {excerpt(reason, 200)}"
        return ApiError(400, message, self.fields[0])


class Grammars:
    def __init__(self, tokenizer_file: Path, size: int, added_tokens: dict[str, int]) -> None:
        compiler = GrammarCompiler.of(tokenizer_file, size)
        self._checker = GrammarChecker(tokenizer_file, size) if compiler else None
        self._special = {
            text: token
            for text, token in added_tokens.items()
            if compiler and compiler.is_special(token)
        }

    def build(
        self,
        constraints: Mapping[str, StructuredOutputs],
        calls: AllowedCalls | None,
        reply: ReplyFormat,
    ) -> Grammar | None:
        """Return the session's grammar, or None if the request leaves the model free."""
        fields = list(constraints)
        if len(fields) > 1:
            raise ApiError(400, f"Give only one of {' and '.join(fields)}.", fields[0])
        if not (fields or (calls and calls.must_be_enforced)):
            return None
        try:
            answer = _grammar_of(constraints[fields[0]]) if fields else None
        except (ValueError, RecursionError) as error:
            raise Grammar("", fields).refusal(str(error)) from error
        grammars = [answer]
        if calls or reply.reasoning:
            grammars = [{"lark_grammar": _Lark(self._special, reply, calls, bool(answer)).text()}]
            grammars += [answer | {"name": "answer"}] if answer else []
            for index, function in enumerate(calls.functions if calls else ()):
                arguments = _json_grammar(function.arguments_schema(), lenient=not function.strict)
                grammars.append(arguments | {"name": f"arguments_{index}"})
        grammar = Grammar(json.dumps({"grammars": grammars}), fields + ["tools"] * bool(calls))
        if len(grammar.text) > MAX_GRAMMAR_CHARACTERS:
            raise grammar.refusal(f"the grammar has over {MAX_GRAMMAR_CHARACTERS} characters.")
        return grammar

    async def check(self, grammar: Grammar, tenant_id: bytes = b"") -> None:
        if self._checker is None:
            raise grammar.refusal("llguidance cannot read this model's tokenizer.")
        try:
            fault = await self._checker.fault_in(grammar.text, tenant_id)
        except CheckerFailed as error:
            log.error("the grammar checker failed: %s", error)
            message = "The grammar could not be checked. The server's log says why."
            raise ApiError(500, message, code="grammar_checker_failed") from error
        if fault:
            raise grammar.refusal(fault)

    def keep_checker(self, is_kept: bool) -> None:
        if self._checker:
            self._checker.keep_children(is_kept)


class _Lark:
    def __init__(
        self,
        special: dict[str, int],
        reply: ReplyFormat,
        calls: AllowedCalls | None,
        has_answer: bool,
    ) -> None:
        self._special = {text: special[text] for text in reply.markers if text in special}
        self._rules = {"reply": "@answer"}
        if calls and reply.call_format:
            self._rules["reply"] = self._reply_with_calls(reply.call_format, calls, has_answer)
        self._rules["start"] = "reply"
        if reply.reasoning:
            thought = self._text_through("thought", END_THINK) + r" /\n{1,2}/?"
            if reply.reasoning == "optional":
                thought = f"({self._literal(THINK)} {thought})?"
            self._rules["start"] = f"{thought} reply"

    def text(self) -> str:
        return "\n".join(f"{name}: {rule}" for name, rule in self._rules.items())

    def _reply_with_calls(self, form: CallFormat, calls: AllowedCalls, has_answer: bool) -> str:
        heads = [form.head.replace("NAME", function.name) for function in calls.functions]
        if has_answer and not form.opener:
            # The lexer never backtracks. Where a call and a JSON answer can start alike, both must
            # therefore be cut into the same lexemes.
            heads = [" ".join(map(self._literal, _JSON_LEXEMES.findall(head))) for head in heads]
        else:
            heads = list(map(self._literal, heads))
        self._rules["call"] = " | ".join(
            f"{head} @arguments_{index} {self._literal(form.tail)}"
            for index, head in enumerate(heads)
        )
        more = f"({self._literal(form.between)} call)*" if calls.several and form.between else ""
        # SmolLM2's prompt tells it to write an empty list if it needs no call.
        times = "?" if form == SMOLLM2 and not (calls.required or has_answer) else ""
        start, end = self._literal(form.start), self._literal(form.end + form.closer)
        block = f"{start} (call {more}){times} {end}"
        opener = self._literal(form.opener)
        if PYTHON_TAG in self._special:
            opener = f"{self._literal(PYTHON_TAG)}?"
        if calls.required:
            return f"{opener} {block}"
        if has_answer:
            return f"@answer | {opener} {block}"
        if not form.opener:
            names = "|".join(_regex(function.name) for function in calls.functions)
            names_one = rf'\s*({_regex(PYTHON_TAG)})?\{{{_ANY}"name"\s*:\s*"({names})"'
            self._rules["TEXT"] = f"/{_ANY}/ & ~/{names_one}{_ANY}/"
            return f"TEXT | {opener} {block}"
        without_calls = self._text_without("text", form.opener)
        return f"{without_calls} | {self._text_through('text', form.opener)} {block}"

    def _literal(self, text: str) -> str:
        """Write a text in Lark. A marker that is a special token matches only by its id."""
        markers = "|".join(map(re.escape, self._special))
        pieces = filter(None, re.split(f"({markers})", text) if markers else [text])
        return " ".join(
            f"<[{self._special[piece]}]>" if piece in self._special else json.dumps(piece)
            for piece in pieces
        )

    def _text_without(self, name: str, marker: str) -> str:
        self._rules[name.upper()] = f"/(?s:.+)/ & ~/{_ANY}{_regex(marker)}{_ANY}/"
        return f"{name.upper()}?"

    def _text_through(self, name: str, marker: str) -> str:
        """Return a rule that matches any text up to and including the first `marker`."""
        if marker in self._special:
            return f"{self._text_without(name, marker)} {self._literal(marker)}"
        self._rules[f"{name}[lazy]"] = f"/{_ANY}{_regex(marker)}/"
        return name


def _regex(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{ord(c):02x}" for c in text)


def _grammar_of(constraint: StructuredOutputs) -> Json:
    """Return one entry of llguidance's list of grammars. Raises ValueError for bad GBNF."""
    if constraint.regex is not None:
        return dict(json.loads(grammar_from("regex", constraint.regex))["grammars"][0])
    if constraint.choice is not None:
        return {"lark_grammar": grammar_from("choice", json.dumps(constraint.choice))}
    if constraint.grammar is not None:
        if constraint.grammar.count("::=") > MAX_GBNF_RULES:
            raise ValueError(f"a grammar in GBNF may have {MAX_GBNF_RULES} rules.")
        return {"lark_grammar": grammar_from("grammar", constraint.grammar)}
    schema = {"type": "object"} if constraint.json_schema is None else constraint.json_schema
    return _json_grammar(schema, constraint.whitespace_pattern)


def _json_grammar(schema: Json, whitespace: str | None = None, lenient: bool = False) -> Json:
    """Return a JSON schema's grammar. `lenient` skips keywords that llguidance cannot enforce."""
    layout = _ONE_LINE if whitespace is None else {"whitespace_pattern": whitespace}
    return {"json_schema": _pruned(schema, lenient) | {"x-guidance": layout | {"lenient": lenient}}}


def _pruned(schema: Any, lenient: bool) -> Any:
    """Copy a schema without the keywords that llguidance would refuse needlessly."""
    if isinstance(schema, list):
        return [_pruned(each, lenient) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for keyword, value in schema.items():
        if (keyword, value) in _CONSTRAIN_NOTHING:
            continue
        if lenient and keyword == "pattern" and _UNSUPPORTED_IN_A_REGEX.search(str(value)):
            continue
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _pruned(each, lenient) for name, each in value.items()}
        else:
            kept[keyword] = value if keyword in ("const", "enum") else _pruned(value, lenient)
    return kept
