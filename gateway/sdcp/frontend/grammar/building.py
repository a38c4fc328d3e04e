"""Builds the one grammar that a session follows, and checks it before the session is created.

An answer's constraint may apply to only a part of the reply: reasoning is free text, and a tool
call may come in the answer's place. A Lark grammar lays out those parts, and refers by name to a
sub-grammar for the answer and for JSON in a tool's arguments.

Only compiling shows whether a schema can be enforced. If the whole grammar fails, each tool is
compiled alone. A strict one that fails is refused by name, and any other loses keywords until it
passes.
"""

import asyncio
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from cachetools import LRUCache
from llguidance import grammar_from

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.grammar.arguments import arguments_grammar
from sdcp.frontend.grammar.checking import CheckerFailed, GrammarChecker
from sdcp.frontend.grammar.json_schemas import LOWER_BOUNDS, UPPER_BOUNDS, json_grammar, pruned
from sdcp.frontend.grammar.lark import Lark
from sdcp.frontend.grammar.reply import reply_grammar
from sdcp.frontend.model_formats.parser import ReplyFormat
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.constraints import StructuredOutputs
from sdcp.frontend.request.conversation import AllowedCalls, Function
from sdcp.protocol.wire.messages import MAX_GRAMMAR_CHARACTERS
from sdcp_models.interface.grammar import GrammarCompiler

log = logging.getLogger(__name__)

MAX_GBNF_RULES = 1024  # Converting GBNF to Lark takes time that grows with the square of this.

_REGEXES = ("pattern", "patternProperties")
_NUMBERS = (*LOWER_BOUNDS, *UPPER_BOUNDS, "multipleOf")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ANY_ARGUMENTS: Json = {"type": "object"}
_MALFORMED = (ValueError, TypeError, RecursionError)


@dataclass(frozen=True)
class Grammar:
    fields: list[str]
    """The fields of the request that the grammar comes from."""
    reply: ReplyFormat
    special: Mapping[str, int]
    answer: Json | None
    calls: AllowedCalls | None
    loosened: Mapping[str, Json] = field(default_factory=dict)
    """The schemas to enforce for the tools whose own cannot be, keyed by the tool's name."""

    @cached_property
    def text(self) -> str:
        form = self.reply.format
        if not (self.calls or form.reasoning or form.text):
            return json.dumps({"grammars": [self.answer]})
        lark = Lark(self.special)
        answer = lark.subgrammar(self.answer) if self.answer else None
        tools = self.calls.functions if self.calls else []
        arguments = {tool.name: self._arguments(lark, tool) for tool in tools}
        start = reply_grammar(lark, self.reply, answer, self.calls, arguments)
        text = json.dumps({"grammars": lark.grammars(start)})
        if len(text) <= MAX_GRAMMAR_CHARACTERS:
            return text
        free = {tool.name: _ANY_ARGUMENTS for tool in tools if not tool.strict}
        if all(self.loosened.get(name) == _ANY_ARGUMENTS for name in free):
            raise self.refusal(f"the grammar has over {MAX_GRAMMAR_CHARACTERS} characters.")
        return replace(self, loosened=free).text

    def of_one_tool(self, tool: Function, schema: Json) -> "Grammar":
        alone = AllowedCalls([tool], required=True, several=False, must_be_enforced=True)
        return Grammar(["tools"], self.reply, self.special, None, alone, {tool.name: schema})

    def refusal(self, reason: str) -> ApiError:
        message = f"{' with '.join(self.fields)} cannot be enforced: {excerpt(reason, 200)}"
        return ApiError(400, message, self.fields[0])

    def _arguments(self, lark: Lark, tool: Function) -> str:
        form = self.reply.format.calls
        assert form
        schema = self.loosened.get(tool.name) or next(_ever_looser(tool))
        try:
            return arguments_grammar(lark, form, tool, schema)
        except _MALFORMED as error:
            if tool.strict:
                raise _refusal_of(tool, str(error)) from error
            return arguments_grammar(lark, form, tool, _ANY_ARGUMENTS)


class Grammars:
    def __init__(self, tokenizer_file: Path, size: int, added_tokens: dict[str, int]) -> None:
        compiler = GrammarCompiler.of(tokenizer_file, size)
        self._checker = GrammarChecker(tokenizer_file, size) if compiler else None
        self.are_supported = compiler is not None
        self._special = {
            text: token
            for text, token in added_tokens.items()
            if compiler and compiler.is_special(token)
        }
        # An agent sends the same tools with every request.
        self._loosened: LRUCache[str, str] = LRUCache(16)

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
        markup = reply.format.markup()
        special = {text: token for text, token in self._special.items() if text in markup}
        grammar = Grammar(fields + ["tools"] * bool(calls), reply, special, None, calls)
        if calls and not reply.format.calls:
            raise grammar.refusal("this model's own response_template gives no grammar for calls.")
        try:
            return replace(grammar, answer=_grammar_of(constraints[fields[0]]) if fields else None)
        except (ValueError, RecursionError) as error:
            raise replace(grammar, fields=fields).refusal(str(error)) from error

    async def checked(self, grammar: Grammar, tenant_id: bytes = b"") -> str:
        """Return a text of the grammar that compiles, or refuse the request."""
        if known := self._loosened.get(grammar.text):
            return known
        if not (fault := await self._fault_in(grammar, tenant_id)):
            return grammar.text
        loosened = {}
        for tool in grammar.calls.functions if grammar.calls else ():
            for schema in _ever_looser(tool):
                own_fault = await self._fault_in(grammar.of_one_tool(tool, schema), tenant_id)
                if own_fault and tool.strict:
                    raise _refusal_of(tool, own_fault)
                if not own_fault:
                    loosened[tool.name] = schema
                    break
        looser = replace(grammar, loosened=loosened)
        if loosened and not (fault := await self._fault_in(looser, tenant_id)):
            self._loosened[grammar.text] = looser.text
            return looser.text
        raise grammar.refusal(fault or "")

    async def _fault_in(self, grammar: Grammar, tenant_id: bytes) -> str | None:
        if self._checker is None:
            raise grammar.refusal("llguidance cannot read this model's tokenizer.")
        if "text" not in vars(grammar):  # Writing a large grammar would pause other streams.
            await asyncio.to_thread(getattr, grammar, "text")
        try:
            return await self._checker.fault_in(grammar.text, tenant_id)
        except CheckerFailed as error:
            log.error("the grammar checker failed: %s", error)
            message = "The grammar could not be checked. The server's log says why."
            raise ApiError(500, message, code="grammar_checker_failed") from error

    def keep_checker(self, is_kept: bool) -> None:
        if self._checker:
            self._checker.keep_children(is_kept)


def _ever_looser(tool: Function) -> Iterator[Json]:
    """Yield a tool's schema, and then versions of it that each lack some kinds of keyword."""
    yield (own := pruned(tool.arguments_schema(), lenient=not tool.strict))
    for keywords in (_REGEXES, _NUMBERS, _SIZES, (*_REGEXES, *_NUMBERS, *_SIZES, "format")):
        if (looser := pruned(own, without=keywords)) != own:
            yield looser
    yield _ANY_ARGUMENTS


def _refusal_of(tool: Function, reason: str) -> ApiError:
    return ApiError(
        400, f"The tool {tool.name} cannot be enforced: {excerpt(reason, 200)}", "tools"
    )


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
    return json_grammar(pruned(schema), constraint.whitespace_pattern)
