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

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.formats.call_formats import PYTHON_TAG, SMOLLM2, CallFormat
from sdcp.frontend.formats.parser import END_THINK, THINK, ReplyFormat
from sdcp.frontend.grammar.checking import CheckerFailed, GrammarChecker
from sdcp.frontend.grammar.structured import grammar_of, json_grammar
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.constraints import StructuredOutputs
from sdcp.frontend.request.tools import AllowedCalls
from sdcp.protocol.wire.messages import MAX_GRAMMAR_CHARACTERS
from sdcp_models.interface.grammar import GrammarCompiler

log = logging.getLogger(__name__)

_ANY = "(?s:.*)"
_JSON_LEXEMES = re.compile(r'"[^"]*"|[:,] |.')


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
            answer = grammar_of(constraints[fields[0]]) if fields else None
        except (ValueError, RecursionError) as error:
            raise Grammar("", fields).refusal(str(error)) from error
        grammars = [answer]
        if calls or reply.reasoning:
            grammars = [{"lark_grammar": _Lark(self._special, reply, calls, bool(answer)).text()}]
            grammars += [answer | {"name": "answer"}] if answer else []
            grammars += _arguments_grammars(calls) if calls else []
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


def _arguments_grammars(calls: AllowedCalls) -> list[Json]:
    return [
        json_grammar(function.arguments_schema(), lenient=not function.strict)
        | {"name": f"arguments_{index}"}
        for index, function in enumerate(calls.functions)
    ]


class _Lark:
    def __init__(
        self,
        special: dict[str, int],
        reply: ReplyFormat,
        calls: AllowedCalls | None,
        has_answer: bool,
    ) -> None:
        self._special = {text: special[text] for text in reply.markers if text in special}
        self._rules: dict[str, str] = {}
        self._rules["reply"] = "@answer"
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
        return f"{self._text_without('text', form.opener)} | " + (
            f"{self._text_through('text', form.opener)} {block}"
        )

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
