"""Lays out the parts of a reply as one grammar: its reasoning, and then its answer or its calls."""

import re
from collections.abc import Mapping

from sdcp.frontend.grammar.lark import ANY, Lark, text
from sdcp.frontend.model_formats.description import Calls, fill, first_marker
from sdcp.frontend.model_formats.parser import ReplyFormat
from sdcp.frontend.request.conversation import AllowedCalls

_JSON_LEXEMES = re.compile(r'"[^"]*"|[:,] |.')
_SOME_TEXT = r"/\s*\S(?s:.*)/"


def reply_grammar(
    lark: Lark,
    reply: ReplyFormat,
    answer: str | None,
    allowed: AllowedCalls | None,
    arguments: Mapping[str, str],
) -> str:
    """Return the expression of a reply, given those of its answer and of each tool's arguments."""
    form, opening, closing = reply.format, "", ""
    if form.text:
        opening = "" if reply.starts_in == "text" else lark.markup(form.text.open[0])
        closing = lark.markup(form.text.close[0])
    body = f"{opening} {answer}"
    if allowed and (calls := form.calls):
        block = _Block(lark, calls, allowed, arguments, bool(answer))
        # Some formats open and close the channel of the answer even when they leave it empty.
        alone = (
            f"({opening} {closing}){'?' * bool(opening)} {block.whole}"
            if form.text
            else block.whole
        )
        if allowed.required:
            body = alone
        elif answer:
            body = f"{body} | {alone}"
        elif form.text:
            closed = lark.through(form.text.close[0])
            unclosed = lark.without(form.text.close[0])
            body = f"{opening} ({unclosed} | {closed} ({block.whole})?) | {block.whole}"
        else:
            body = block.after_any_text()
    if form.text:
        body = f"({body}) ({' | '.join(map(lark.markup, form.text.close))}){{0,2}}"
    if not form.reasoning or reply.starts_in == "text":
        return body
    reasoning, is_open = form.reasoning, reply.starts_in == "reasoning"
    opening = "" if is_open else lark.markup(reasoning.open[0].rstrip())
    thought = lark.through(reasoning.close[0].rstrip()) + ("" if form.text else r" /\n{1,2}/?")
    whole = f"({opening} {thought}){'' if is_open else '?'} {lark.rule(body)}"
    if answer or (allowed and allowed.required):
        return whole
    # A model may stop without closing its reasoning. Forbidden to, it would go on to the limit.
    return f"{whole} | {opening} {lark.without(first_marker(reasoning.close[0]))}"


class _Block:
    """The grammar of one or more calls, with the markup around them."""

    def __init__(
        self,
        lark: Lark,
        form: Calls,
        allowed: AllowedCalls,
        arguments: Mapping[str, str],
        has_answer: bool,
    ) -> None:
        self._lark, self._form, self._arguments = lark, form, arguments
        # The lexer never goes back. Where a call and a JSON answer can start alike, both must
        # therefore be cut into the same lexemes.
        self._is_like_json = has_answer and form.whole_reply
        self._rest = lark.markup(form.close[0])
        if allowed.several and form.between is not None:
            self._rest = f"({lark.markup(form.between[0])} {self._call('')})* {self._rest}"
        opening, *others = form.open
        special = [own for own in map(lark.markup, others) if re.fullmatch(r"<\[\d+\]>", own)]
        first = f"({' | '.join(special)})? " if special and not opening else ""
        self.whole = lark.rule(f"{first}{self._call(opening)} {self._rest}")

    def after_any_text(self) -> str:
        lark, form = self._lark, self._form
        if form.whole_reply:
            starts = [
                " ".join(rf"/\s*/ {text(part)}" for part in _words(opening + fill(head, name=name)))
                for name in self._arguments
                for opening in form.open
                for head in form.heads
            ]
            is_no_call = lark.terminal(f"{ANY} & ~(({' | '.join(starts)}) {ANY})")
            # A text that only starts like a call needs no markup to stay text.
            return f"{is_no_call} | {self.whole}"
        calls = f"{self._call(form.open[0], form.trigger)} {self._rest}"
        if form.after_none:
            lead = form.none.removeprefix(form.trigger) + form.after_none
            calls = f"({calls} | {lark.markup(lead)} {lark.without(form.trigger, body=_SOME_TEXT)})"
        return f"{lark.without(form.trigger)} | {lark.through(form.trigger)} {calls}"

    def _call(self, opening: str, already_written: str = "") -> str:
        """Return a rule for `opening` and one call, less the markup that it starts with."""
        head, _, tail = (opening + self._form.call[0]).partition("$arguments")
        head = head.lstrip().removeprefix(already_written) if already_written else head
        options = []
        for name, arguments in self._arguments.items():
            own = fill(head, name=name)
            parts = _JSON_LEXEMES.findall(own) if self._is_like_json else [own]
            markup = " ".join(map(self._lark.markup, parts))
            options.append(f"{markup} {arguments} {self._lark.markup(fill(tail, name=name))}")
        return self._lark.rule(" | ".join(options))


def _words(markup: str) -> list[str]:
    return re.findall(r"[{}\[\],:]|[^{}\[\],:\s]+", markup)
