"""Finds a model's format at start-up, and proves it.

The chat template renders a probe conversation with reasoning and two calls. A description is the
model's only if its parser reads from that text exactly what went in, with the arguments' JSON
types, and no markup is left over. If several do, the one that also writes the calls most like the
template wins, since a grammar enforces that spelling.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq

from sdcp.frontend.model_formats.checkpoint_parser import (
    CheckpointParser,
    load_template,
    reasoning_in,
)
from sdcp.frontend.model_formats.description import (
    Calls,
    ModelFormat,
    families,
    first_marker,
    literal_start,
)
from sdcp.frontend.model_formats.parser import ReplyFormat, ReplyParser
from sdcp.frontend.model_formats.pieces import Parser, Piece, text_of
from sdcp.frontend.prompt.history import (
    ANSWER,
    PROBE_TOOL,
    QUESTION,
    RESULT,
    THOUGHT,
    Jinja,
    fallback,
    probe_chat,
)
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.schemas import parameter_types

_TOOLS = {PROBE_TOOL.name: parameter_types(PROBE_TOOL.parameters)}
_THINKING = {"enable_thinking": True}
_NO_STOP = "\0"  # This ends a reply after which the template writes no stop token.


@dataclass(frozen=True, slots=True)
class Proved:
    format: ModelFormat
    response_template: str | None = None
    """The checkpoint's own description as JSON, if only that one reads the model's calls."""
    fault: str | None = None
    """Why the model's calls cannot be read, if they cannot."""
    refusal: str | None = None
    """Why the operator's description does not fit the chat template, if it does not."""


class Proof:
    def __init__(self, jinja: Jinja, special: Collection[str], stops: Collection[str]) -> None:
        """`special` and `stops` are the texts of the tokenizer's special tokens and stop tokens."""
        self._jinja, self._special, self._stops = jinja, special, stops
        self._prompt = jinja.probe(probe_chat(0)[:1], add_generation_prompt=True, **_THINKING)
        self._answered = jinja.probe(probe_chat(0), **_THINKING)
        self._called = jinja.probe(probe_chat(1), **_THINKING) or jinja.probe(probe_chat(1)[:2])
        self._seen = jinja.source + self._prompt + self._answered + self._called

    def of_operator(self, form: ModelFormat) -> Proved:
        if form.reasoning and not self._reads_the_answer(form):
            return Proved(form, refusal="It does not read the reasoning that the template writes.")
        if form.calls:
            return Proved(form, fault=(fault := self._fault(form)), refusal=fault)
        return Proved(form, fault="Its description has no [calls].")

    def search(self, response_template: Json | None) -> Proved:
        jinja = self._jinja
        thinkers = [own for own in families().values() if self._reasons_like(own)]
        plain = thinkers[0].model_copy(update={"calls": None}) if thinkers else ModelFormat()
        candidates = [
            own if own in thinkers else plain.model_copy(update={"calls": own.calls})
            for own in families().values()
            if own.calls and self._may_call_like(own.calls)
        ]
        if passing := [own for own in candidates if not self._fault(own)]:
            return Proved(max(passing, key=self._likeness))
        if response_template and (own := self._by_the_checkpoint(response_template)):
            return own
        if not (jinja.lists_tools or jinja.keeps_calls or plain.text):
            return Proved(plain.model_copy(update={"calls": fallback()}))
        if not jinja.probe(probe_chat(1)):
            return Proved(plain, fault="Its chat template fails on a conversation with a call.")
        if not jinja.keeps_calls:
            return Proved(plain, fault="Its chat template does not show how a call is written.")
        return Proved(plain, fault="No known format reads back the calls in its chat template.")

    def _reasons_like(self, form: ModelFormat) -> bool:
        if not (reasoning := form.reasoning):
            return False
        opening, closing = literal_start(reasoning.open[0]), first_marker(reasoning.close[0])
        if form.text:
            is_used = opening in self._seen and any(own in self._seen for own in form.text.open)
        else:
            is_used = opening in self._seen or closing in self._seen
        return is_used and self._reads_the_answer(form)

    def _reads_the_answer(self, form: ModelFormat) -> bool:
        if THOUGHT not in self._answered and not form.text:
            return True  # The template drops past reasoning, so there is nothing to compare.
        reply = self._reply_in(self._answered, form)
        # A template may leave the opening marker to the generation prompt, also in a past turn.
        is_open = reply.lstrip().startswith(THOUGHT)
        own = ReplyFormat(format=form, starts_in="reasoning" if is_open else None)
        pieces = _read(ReplyParser(own, b""), reply)
        expected = THOUGHT if THOUGHT in self._answered else ""
        is_answer = text_of(pieces, "text").lstrip().startswith(ANSWER)
        return is_answer and text_of(pieces, "reasoning").strip() == expected

    def _may_call_like(self, calls: Calls) -> bool:
        if self._jinja.keeps_calls:
            starts = (first_marker(own + head) for own in calls.open for head in calls.heads)
            return any(start in self._called for start in starts)
        # The template leaves past calls to us, so only its instructions show their format. The
        # first marker does not tell enough, since several families have `<tool_call>`.
        start = "".join(literal_start(calls.open[0] + calls.call[0]).split()).removesuffix('"')
        return len(start) > len(calls.trigger) and start in "".join(self._prompt.split())

    def _rendered(self, form: ModelFormat) -> tuple[str, list[Json]]:
        """Return the reply with the most calls that the template keeps, and those calls."""
        for count in (2, 1) if form.calls is None or form.calls.between is not None else (1,):
            chat = probe_chat(count)
            turns = self._jinja.adapted(chat, form.calls)
            text = self._jinja.probe(turns, **_THINKING) or self._jinja.probe(turns[:2])
            reply = self._reply_in(text, form)
            if reply.count("probe argument") == count:
                break
        return reply, [call["function"] for call in chat[1]["tool_calls"]]

    def _reply_in(self, text: str, form: ModelFormat) -> str:
        """Cut out the assistant's turn, from where the model would start to where it would stop."""
        header, turn = (own.rpartition(QUESTION)[2] for own in (self._prompt, text))
        if form.reasoning:  # The prompt may already open the reasoning, or rule it out.
            for marker in (form.reasoning.close[0], form.reasoning.open[0]):
                header = header.rstrip().removesuffix(marker.strip())
        shared = sum(1 for _ in takewhile(bool, map(eq, header.rstrip(), turn)))
        reply = turn[shared:].partition(RESULT)[0]
        last = max(reply.rfind("probe argument"), reply.rfind(ANSWER), 0)
        if ends := [end for stop in self._stops if (end := reply.find(stop, last)) >= 0]:
            return reply[: min(ends)]
        return reply + _NO_STOP

    def _fault(self, form: ModelFormat) -> str | None:
        reply, calls = self._rendered(form)
        markup = form.markup()
        for hidden in (own for own in self._special if own not in markup and own in reply):
            reply = reply.replace(hidden, "")  # The detokenizer would leave it out.
        parser = ReplyParser(ReplyFormat(format=form, tools=_TOOLS), b"")
        fault = _difference(parser, reply, calls)
        return fault or ("The markup after a call differs." if parser.has_skipped_markup else None)

    def _likeness(self, form: ModelFormat) -> float:
        reply, calls = self._rendered(form)
        written = form.calls.write(calls) if form.calls else ""
        return SequenceMatcher(None, written, reply, autojunk=False).ratio()

    def _by_the_checkpoint(self, response_template: Json) -> Proved | None:
        if not (self._jinja.keeps_calls and self._jinja.lists_tools):
            return None
        try:
            load_template(as_json := json.dumps(response_template))
            form = ModelFormat(reasoning=reasoning_in(response_template))
        except (ValueError, TypeError) as error:
            return Proved(ModelFormat(), fault=f"Its response_template is invalid: {error}")
        parser = CheckpointParser(ReplyFormat(response_template=as_json, tools=_TOOLS), b"")
        return None if _difference(parser, *self._rendered(form)) else Proved(form, as_json)


def _read(parser: Parser, reply: str) -> list[Piece]:
    parser.push(reply)
    parser.end(is_cut=False)
    return parser.pieces.take()


def _difference(parser: Parser, reply: str, expected: list[Json]) -> str | None:
    """Return how a parser's reading of the probe's reply differs from what went in."""
    pieces = _read(parser, reply)
    if reply.endswith(_NO_STOP) and pieces and pieces[-1].kind == "text":
        pieces.pop()  # This is the start of the next turn.
    if text_of(pieces, "text").strip():
        return f"It leaves this as text: {text_of(pieces, 'text').strip()[:200]!r}."
    if text_of(pieces, "reasoning").strip() != (THOUGHT if THOUGHT in reply else ""):
        return "It does not read the reasoning back."
    calls = [piece.call for piece in pieces if piece.kind == "call_end" and piece.call]
    if [call.name for call in calls] != [function["name"] for function in expected]:
        return "It does not find the calls."
    for call, function in zip(calls, expected, strict=True):
        arguments = text_of((piece for piece in pieces if piece.call == call), "arguments")
        try:
            found = json.dumps(json.loads(arguments), sort_keys=True)
        except ValueError:
            found = ""
        if found != json.dumps(function["arguments"], sort_keys=True):
            return f"It reads the arguments as {arguments[:200]!r}."
    return None
