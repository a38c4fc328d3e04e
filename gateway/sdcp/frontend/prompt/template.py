"""Renders a conversation with the model's own chat template.

A template does not say what it supports, and most ignore what they do not. So at start-up it
renders a probe conversation, which shows whether it lists tools, keeps past calls and their
results, and in which format its model writes a call. Whatever it would drop, we write into the
messages' text ourselves. arranging.py then sees to it that no message is left out.
"""

import inspect
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerFast

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.model_formats.call_formats import FORMATS, HERMES, PROBE_FUNCTION, SMOLLM2
from sdcp.frontend.model_formats.parser import END_THINK, THINK, Reasoning
from sdcp.frontend.prompt.arranging import arranged, one_call_a_turn
from sdcp.frontend.prompt.control_tokens import ControlTokens
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import Function

# SmolLM2 was trained on this prompt, so it is quoted exactly. It is from the model card of
# HuggingFaceTB/SmolLM2-1.7B-Instruct, which Hugging Face publishes under the Apache 2.0 licence.
_SMOLLM2_TOOLS_PROMPT = (
    "You are an expert in composing functions. You are given a question and a set of possible "
    "functions. \nBased on the question, you will need to make one or more function/tool calls to "
    "achieve the purpose. \nIf none of the functions can be used, point it out and refuse to "
    "answer. \nIf the given question lacks the parameters required by the function, also point it "
    "out.\n\nYou have access to the following tools:\n<tools>TOOLS</tools>\n\nThe output MUST "
    "strictly adhere to the following format, and NO other text MUST be included.\nThe example "
    "format is as follows. Please make sure the parameter type is correct. If no function call is "
    "needed, please make the tool calls an empty list '[]'.\n<tool_call>[\n"
    '{"name": "func_name1", "arguments": {"argument1": "value1", "argument2": "value2"}},\n'
    "... (more tool calls as required)\n]</tool_call>"
)
# SmolLM2 was not trained on results. Unless it is told this, it repeats its last call for ever.
_AFTER_RESULTS = (
    "If my request has a next step, take it. Otherwise tell me the answer in a sentence."
)
# An assistant's past turn may hold these markers as the model wrote them, since none opens a turn.
_OWN_MARKUP = (THINK, END_THINK, HERMES.opener, HERMES.closer)

_PROBE_ID = "probecall"  # This id has the nine characters that `has_short_ids` asks for.
_PROBE_TOOLS = [Function(name=PROBE_FUNCTION, description="probe_description").for_template()]
_PROBE_CALL = {"name": PROBE_FUNCTION, "arguments": {"probe_argument": 1}}
_PROBE_CHAT: list[Json] = [
    {"role": "user", "content": "probe_question"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _PROBE_ID, "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "content": "probe_result", "tool_call_id": _PROBE_ID, "name": PROBE_FUNCTION},
]


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._tokenizer = tokenizer
        template = tokenizer.chat_template
        self._source = "".join(template.values()) if isinstance(template, dict) else str(template)
        self.control_tokens = ControlTokens(tokenizer.backend_tokenizer, self._source)
        self._reserved = {"messages", *tokenizer.special_tokens_map}
        self._reserved |= set(inspect.signature(tokenizer.apply_chat_template).parameters)
        question, call, result = (self._probe(_PROBE_CHAT[:turns]) for turns in (1, 2, 3))
        self._lists_tools = "probe_description" in question
        self._keeps_calls = "probe_argument" in call + result
        # A template that knows no tools would give a result a role that its model never saw.
        self._keeps_results = self._lists_tools and "probe_result" in result
        seen = "".join((question + call + result).split())
        found = next((each for each in FORMATS.values() if each.signature in seen), None)
        self.call_format = found if self._lists_tools or self._keeps_calls else SMOLLM2

    def fault(self) -> str | None:
        """Return why the template cannot render even one question, or None if it can."""
        try:
            text = self._apply(_PROBE_CHAT[:1], [], {"add_generation_prompt": True})
        except ApiError as error:
            return str(error)
        return None if _PROBE_CHAT[0]["content"] in text else "It leaves the messages out."

    def uses(self, variable: str) -> bool:
        return variable in self._source

    def reasoning_after(self, end_of_prompt: str) -> Reasoning | None:
        """Return whether the prompt's end opens reasoning, allows it, or (None) rules it out."""
        if not self.uses(END_THINK) and not self.uses(THINK):
            return None
        if end_of_prompt.rstrip().endswith(THINK):
            return "open"
        return None if end_of_prompt.rstrip().endswith(END_THINK) else "optional"

    def render(
        self, messages: Sequence[Json], functions: Sequence[Function], variables: Json, **ends: bool
    ) -> str:
        """Return the prompt's text, for `control_tokens.tokenizer_for` to tokenize.

        `ends` are transformers' `add_generation_prompt` and `continue_final_message`.
        """
        if reserved := self._reserved & set(variables):
            message = f"chat_template_kwargs must not set {min(reserved)}."
            raise ApiError(400, message, "chat_template_kwargs")
        if functions and not self.call_format:
            message = "This model writes tool calls in a format that this server cannot read."
            raise ApiError(400, message, "tools", "unsupported_parameter")
        escape = self.control_tokens.escape
        tools = escape([function.for_template() for function in functions])
        turns = self._adapted(
            [escape(m, _OWN_MARKUP if m["role"] == "assistant" else ()) for m in messages]
        )
        if tools and not self._lists_tools:
            turns, tools = _with_tools_prompt(turns, tools), []
        apply = partial(self._apply, tools=tools, variables=escape(variables) | ends)
        text = apply(arranged(turns, apply, ends["continue_final_message"]))
        if any(escape(function.name) not in text for function in functions):
            raise ApiError(400, "The chat template left the tools out of this prompt.", "tools")
        return text

    def _adapted(self, messages: list[Json]) -> list[Json]:
        """Rewrite the messages' tool calls and results in a form that the template keeps."""
        turns: list[Json] = []
        names = {c["id"]: c["function"]["name"] for m in messages for c in m.get("tool_calls", ())}
        if self.call_format and self.call_format.between is None:
            messages = list(one_call_a_turn(messages))
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results and not self._keeps_results:
                turns.append(_results_as_a_turn(run, names))
                continue
            for message in run:
                if self.call_format and self.call_format.has_short_ids:
                    _shorten_ids(message)
                if "tool_calls" in message and not self._keeps_calls:
                    functions = [call["function"] for call in message.pop("tool_calls")]
                    message["content"] += (self.call_format or SMOLLM2).write(functions)
                turns.append(message)
        return turns

    def _probe(self, messages: list[Json]) -> str:
        with suppress(ApiError):
            return self._apply(messages, _PROBE_TOOLS, {})
        return ""

    def _apply(self, messages: list[Json], tools: list[Any], variables: Json) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, **variables
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = excerpt(str(error), 200)  # The error may quote a message.
            raise ApiError(400, f"The chat template refused: {reason}", "messages") from error
        return str(text)


def _with_tools_prompt(messages: list[Json], tools: list[Json]) -> list[Json]:
    for function in (tool["function"] for tool in tools):
        # SmolLM2 takes "properties" for an argument if a schema starts with it, as LangChain's do.
        function["parameters"] = {"type": "object"} | function["parameters"]
    prompt = _SMOLLM2_TOOLS_PROMPT.replace("TOOLS", json.dumps(tools, ensure_ascii=False))
    if messages[0]["role"] == "system":
        prompt, messages = f"{messages[0]['content']}\n\n{prompt}", messages[1:]
    return [{"role": "system", "content": prompt}, *messages]


def _results_as_a_turn(results: Iterable[Json], names: dict[str, str]) -> Json:
    lines = (
        f"{names.get(result.get('tool_call_id', ''), 'The function')} returned: {result['content']}"
        for result in results
    )
    return {"role": "user", "content": "\n\n".join([*lines, _AFTER_RESULTS])}


def _shorten_ids(message: Json) -> None:
    places = [(call, "id") for call in message.get("tool_calls", ())]
    for holder, key in [*places, (message, "tool_call_id")]:
        if key in holder:
            holder[key] = sha256(holder[key].encode()).hexdigest()[: len(_PROBE_ID)]
