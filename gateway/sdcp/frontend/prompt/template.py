"""Renders a conversation with the model's own chat template, and says how the reply will look.

history.py gives the template what it would otherwise drop, proof.py finds the model's format, and
arranging.py sees to it that no message is left out.
"""

import inspect
from collections.abc import Collection
from functools import partial
from typing import Literal

from transformers import PreTrainedTokenizerFast

from sdcp.frontend.errors import ApiError
from sdcp.frontend.model_formats.checkpoint_parser import load_template
from sdcp.frontend.model_formats.description import ModelFormat, Reasoning, first_marker
from sdcp.frontend.model_formats.parser import ReplyFormat
from sdcp.frontend.prompt.arranging import arranged
from sdcp.frontend.prompt.control_tokens import ControlTokens
from sdcp.frontend.prompt.history import QUESTION, Jinja, probe_chat, with_tools_prompt
from sdcp.frontend.prompt.proof import Proof
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import Conversation
from sdcp.frontend.request.schemas import parameter_types

# An assistant's past turn may hold these markers as the model wrote them, since none opens a turn.
_OWN_MARKUP = ("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>")
_END_OF_PROMPT_CHARACTERS = 256

_State = Literal["before", "in reasoning", "after reasoning", "in text"]


class ChatTemplate:
    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, stops: Collection[str], own: ModelFormat | None
    ) -> None:
        """`stops` are the texts of the stop tokens, and `own` is the operator's description."""
        self._jinja = jinja = Jinja(tokenizer)
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        proof = Proof(jinja, [token.content for token in added if token.special], stops)
        described = getattr(tokenizer, "response_template", None)
        self.proved = proof.of_operator(own) if own else proof.search(described)
        self.format = self.proved.format
        written = jinja.source + self.format.markup() + jinja.result_markup
        self.control_tokens = ControlTokens(tokenizer.backend_tokenizer, written)
        self._reserved = {"messages", *tokenizer.special_tokens_map}
        self._reserved |= set(inspect.signature(tokenizer.apply_chat_template).parameters)
        # A model whose reasoning we cannot separate may still have the usual variables.
        self._thinking = self.format.reasoning or Reasoning(open=["<think>"], close=["</think>"])
        self._switches = list(filter(self._is_a_switch, self._thinking.switch))
        # Some templates have only an effort for a switch, and each has its own words for "off".
        self._takes_none = bool(self._question(**{self._thinking.effort: "none"}))
        is_off = self._state_after(self._question(), Conversation([])) == "after reasoning"
        self._effort_to_turn_on = "high" if is_off and not self._switches else None

    def fault(self) -> str | None:
        """Return why the template cannot render even one question, or None if it can."""
        try:
            text = self._jinja.apply(probe_chat(0)[:1], [], {"add_generation_prompt": True})
        except ApiError as error:
            return str(error)
        return None if QUESTION in text else "It leaves the messages out."

    def render(self, chat: Conversation) -> tuple[str, ReplyFormat]:
        """Return the prompt, for `control_tokens.tokenizer_for`, and the format of its reply."""
        if reserved := self._reserved & set(chat.chat_template_kwargs):
            message = f"chat_template_kwargs must not set {min(reserved)}."
            raise ApiError(400, message, "chat_template_kwargs")
        if (functions := chat.shown_tools()) and self.proved.fault:
            message = (
                "tools are not supported: this model writes calls in a format that this server "
                f"cannot read. {self.proved.fault}"
            )
            raise ApiError(400, message, "tools", "unsupported_parameter")
        escape, form, ends = self.control_tokens.escape, self.format.calls, chat.prompt_ending()
        tools = escape([function.for_template() for function in functions])
        turns = [escape(m, _OWN_MARKUP * (m["role"] == "assistant")) for m in chat.for_template()]
        variables = escape(self._thinking_variables(chat) | chat.chat_template_kwargs) | ends
        turns = self._jinja.adapted(self._with_empty_reasoning(turns, variables), form)
        if tools and form and not self._jinja.lists_tools:
            turns, tools = with_tools_prompt(turns, tools, form), []
        apply = partial(self._jinja.apply, tools=tools, variables=variables)
        text = apply(arranged(turns, apply, chat.continue_final_message))
        if any(escape(function.name) not in text for function in functions):
            raise ApiError(400, "The chat template left the tools out of this prompt.", "tools")
        if ends["add_generation_prompt"]:
            text += self._start_of_reply(chat, self._state_after(text, chat))
        return text, self._reply_format(text, chat)

    def _with_empty_reasoning(self, turns: list[Json], variables: Json) -> list[Json]:
        """Start the turns whose calls we write with empty reasoning, if reasoning is on.

        SmolLM3's template does so only when it is off. After a turn with no reasoning or with its
        own, that model mostly gives its next answer inside its reasoning, and then stops.
        """
        is_on = self._switches and all(variables.get(own, True) for own in self._switches)
        if self._jinja.keeps_calls or not (is_on and (form := self.format.reasoning)):
            return turns
        empty = f"{form.open[0]}{form.close[0].rstrip()}\n"
        return [
            turn | {"content": empty + turn["content"]}
            if "tool_calls" in turn and first_marker(empty) not in turn["content"]
            else turn
            for turn in turns
        ]

    def _is_a_switch(self, variable: str) -> bool:
        return self._question(**{variable: True}) != self._question(**{variable: False})

    def _question(self, **variables: object) -> str:
        return self._jinja.probe(probe_chat(0)[:1], add_generation_prompt=True, **variables)

    def _thinking_variables(self, chat: Conversation) -> Json:
        thinking, effort_variable = chat.thinking, self._thinking.effort
        takes_effort = effort_variable in self._jinja.source
        if thinking.mode == "on" and not (self.format.reasoning or self._switches or takes_effort):
            message = "Reasoning is not supported by this model's chat template."
            raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")
        if thinking.mode is None:
            return {}
        is_on = thinking.mode in ("on", "on if it can")
        variables: Json = dict.fromkeys(self._switches, is_on)
        effort = thinking.effort or (self._effort_to_turn_on if is_on else None)
        is_known = effort != "none" or self._takes_none
        if takes_effort and effort and is_known and (is_on or not self._switches):
            variables[effort_variable] = effort
        return variables

    def _start_of_reply(self, chat: Conversation, state: _State) -> str:
        """Return markup for the end of the prompt, where the template has no way to do as asked."""
        if not (reasoning := self.format.reasoning) or state in ("after reasoning", "in text"):
            return ""
        opening = reasoning.open[0] if state == "before" else ""
        if chat.thinking.mode != "off":
            return opening if chat.thinking.budget is not None else ""
        has_a_way = self._switches or (
            reasoning.effort in self._jinja.source and self._takes_none and not self.format.text
        )
        return "" if has_a_way and state == "before" else opening + reasoning.close[0]

    def _state_after(self, prompt: str, chat: Conversation) -> _State:
        reasoning, text = self.format.reasoning, self.format.text
        if chat.continue_final_message:
            begun = chat.turns[-1].content or ""
            if reasoning and not text:
                opening, closing = first_marker(reasoning.open[0]), first_marker(reasoning.close[0])
                if begun.rfind(opening) > begun.rfind(closing):
                    return "in reasoning"
            return "in text"
        end = prompt[-_END_OF_PROMPT_CHARACTERS:].rstrip()
        if text and end.endswith(text.open[0].strip()):
            return "in text"
        if reasoning and end.endswith(reasoning.open[0].strip()):
            return "in reasoning"
        # In a format with channels, the markup that ends reasoning may also start a turn.
        if reasoning and end.endswith(closing := reasoning.close[0].strip()):
            is_empty = end.removesuffix(closing).rstrip().endswith(reasoning.open[0].strip())
            return "after reasoning" if is_empty or not text else "before"
        return "before"

    def _reply_format(self, prompt: str, chat: Conversation) -> ReplyFormat:
        state, allowed, form = self._state_after(prompt, chat), chat.allowed_calls(), self.format
        calls, own = form.calls if allowed else None, self.proved.response_template
        tools = None
        if allowed and (own or (calls and (calls.arguments or calls.whole_reply))):
            needs_types = bool(own or (calls and calls.arguments))
            tools = {
                tool.name: parameter_types(tool.parameters) if needs_types else {}
                for tool in allowed.functions
            }
        prefix = None
        if own:
            end = prompt[-_END_OF_PROMPT_CHARACTERS:]
            prefix = load_template(own).truncate_past_last_anchor(end)
            prefix = "" if prefix == end else prefix
        # A model with channels can open the one for reasoning whatever the prompt has done.
        reasoning = form.reasoning if form.text or state in ("before", "in reasoning") else None
        starts_in: Literal["reasoning", "text"] | None = None
        if state == "in reasoning":
            starts_in = "reasoning"
        elif state == "in text" and form.text:
            starts_in = "text"
        return ReplyFormat(
            format=ModelFormat(reasoning=reasoning, text=form.text, calls=calls),
            starts_in=starts_in,
            tools=tools,
            must_call=bool(allowed and allowed.required) or None,
            response_template=own,
            prefix=prefix,
        )
