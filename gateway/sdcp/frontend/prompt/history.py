"""Hands a conversation's past reasoning, calls and results to a chat template.

A template does not say what it supports, and most ignore what they do not. So at start-up it
renders small probe conversations, which show whether it lists tools, whether it keeps past calls
and their results, and under which key it looks for reasoning. Whatever calls and results it would
drop, we write into the messages' text ourselves.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from itertools import count, groupby
from typing import Any

from transformers import PreTrainedTokenizerFast

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.model_formats.description import Calls, families, fill
from sdcp.frontend.prompt.arranging import one_call_a_turn
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import Call, Function, Turn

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
# SmolLM2 was not trained on results. Unless it is told this, it repeats its last call for ever. The
# last three words matter: with "in prose", "in sentences" or nothing, it mostly still does.
_AFTER_RESULTS = (
    "If my request has a next step, take it. Otherwise tell me the answer in natural language."
)

QUESTION, THOUGHT, ANSWER, RESULT = (
    "probe_question",
    "probe_thought",
    "probe_answer",
    "probe_result",
)
# The text "42" must stay a string, and the others must not become one.
ARGUMENTS = {"words": "probe argument", "digits": "42", "count": 7, "flag": True, "items": ["a", 1]}
_TYPES = {"words": "string", "digits": "string", "count": "integer", "flag": "boolean"}
_PROPERTIES = {key: {"type": _TYPES.get(key, "array"), "description": key} for key in ARGUMENTS}
PROBE_TOOL = Function(
    name="probe_function",
    description="probe_description",
    parameters={
        "type": "object",
        "properties": _PROPERTIES,
        "required": ["words"],
        "additionalProperties": False,
    },
)
_MARKED_RESULT = "<tool_response>\n{}\n</tool_response>"  # This is how Hermes marks a result.
_IN_BLOCKS = "content"  # Mistral's templates take reasoning as a block of the content.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", _IN_BLOCKS)
_ID_CHARACTERS = 9  # Mistral's templates refuse any other length.


def probe_chat(calls: int) -> list[Json]:
    """Return a question, and a reply with reasoning that is an answer or has that many calls."""
    made = [Call(f"probecal{n}", PROBE_TOOL.name, ARGUMENTS | {"count": n}) for n in range(calls)]
    reply = Turn("assistant", "" if calls else ANSWER, calls=made, reasoning=THOUGHT)
    results = (Turn("tool", RESULT, call.name, call_id=call.id) for call in made)
    return [turn.for_template() for turn in (Turn("user", QUESTION), reply, *results)]


class Jinja:
    """A chat template, and what its probes have shown."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._tokenizer = tokenizer
        template = tokenizer.chat_template
        self.source = "".join(template.values()) if isinstance(template, dict) else str(template)
        self._reasoning_key, self._arguments_are_text = _REASONING_KEYS[0], False
        self._of_every_reply: Json = {}
        self.lists_tools = PROBE_TOOL.description in self.probe(probe_chat(0)[:1])
        if not (with_a_call := self.probe(probe_chat(1))):
            # DeepSeek R1's template fails unless a call's arguments are a string, so try that too.
            self._arguments_are_text = True
            with_a_call = self.probe(probe_chat(1))
            self._arguments_are_text = bool(with_a_call)
        self.keeps_calls = "probe argument" in with_a_call + self.probe(probe_chat(1)[:2])
        # A template that knows no tools would give a result a role that its model never saw.
        self._keeps_results = (self.lists_tools or self.keeps_calls) and RESULT in with_a_call
        # SmolLM3's template writes a result as if the user had said it, and its model believes so.
        as_a_user = self.probe([*probe_chat(1)[:2], Turn("user", RESULT).for_template()])
        is_unmarked = self._keeps_results and as_a_user == with_a_call
        self.result_markup = _MARKED_RESULT if is_unmarked else "{}"
        key = next(filter(self._keeps_reasoning, _REASONING_KEYS), None)
        self._reasoning_key = key or _REASONING_KEYS[0]
        # Some templates refuse a past turn without the key for reasoning, which many clients drop.
        if key and not self.probe([probe_chat(0)[0], Turn("assistant", ANSWER).for_template()]):
            self._of_every_reply = {key: ""}

    def _keeps_reasoning(self, key: str) -> bool:
        self._reasoning_key = key
        texts = [self.probe(probe_chat(calls), enable_thinking=True) for calls in (0, 1)]
        # A template that knows no blocks may print the whole list of them.
        return any(THOUGHT in text and not re.search(f"['\"]{THOUGHT}", text) for text in texts)

    def probe(self, messages: list[Json], **variables: Any) -> str:
        """Render messages with the probe's tool, or return nothing if the template refuses."""
        with suppress(ApiError):
            return self.apply(messages, [PROBE_TOOL.for_template()], variables)
        return ""

    def apply(self, messages: list[Json], tools: list[Any], variables: Json) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(self._in_its_keys, messages)), tools or None, tokenize=False, **variables
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = excerpt(str(error), 200)  # The error may quote a message.
            raise ApiError(400, f"The chat template refused: {reason}", "messages") from error
        return str(text)

    def _in_its_keys(self, message: Json) -> Json:
        if thought := message.get("reasoning_content"):
            own: Any = thought
            if self._reasoning_key == _IN_BLOCKS:
                own = [
                    {"type": "thinking", "thinking": thought},
                    {"type": "text", "text": message["content"]},
                ]
            message = message | {self._reasoning_key: own}
        if message["role"] == "assistant":
            message = self._of_every_reply | message
        if self._arguments_are_text and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_with_text, message["tool_calls"]))}
        return message

    def adapted(self, messages: list[Json], form: Calls | None) -> list[Json]:
        """Rewrite the messages' tool calls and results in a form that the template keeps."""
        turns: list[Json] = []
        # Clients may use an id again in a later turn, so these have each id's latest call.
        names: dict[str, str] = {}
        ids: dict[str, str] = {}
        numbers = count()
        if form and form.between is None:
            messages = list(one_call_a_turn(messages))
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results and not self._keeps_results:
                turns.append(_results_as_a_turn(run, names))
                continue
            for message in map(dict, run):
                if are_results:
                    message["content"] = self.result_markup.format(message["content"])
                if (old := message.get("tool_call_id")) is not None:
                    message["tool_call_id"] = ids.get(old) or _new_id(form, old, "", 0)
                    if old in names:  # Some templates name the tool, which chat clients leave out.
                        message.setdefault("name", names[old])
                calls = [dict(call) for call in message.pop("tool_calls", ())]
                for call in calls:
                    old, name = call["id"], call["function"]["name"]
                    names[old] = name
                    ids[old] = call["id"] = _new_id(form, old, name, next(numbers))
                if calls and self.keeps_calls:
                    message["tool_calls"] = calls
                elif calls:
                    message["content"] += (form or fallback()).write([c["function"] for c in calls])
                turns.append(message)
        return turns


def fallback() -> Calls:
    """Return the format of calls for a chat template that knows no tools."""
    form = families()["smollm2"].calls
    assert form
    return form


def with_tools_prompt(messages: list[Json], tools: list[Json], form: Calls) -> list[Json]:
    """Describe the tools in the system message, for a template that does not list them."""
    for function in (tool["function"] for tool in tools):
        # SmolLM2 takes "properties" for an argument if a schema starts with it, as LangChain's do.
        function["parameters"] = {"type": "object"} | function["parameters"]
    listed = json.dumps(tools, ensure_ascii=False)
    prompt = _SMOLLM2_TOOLS_PROMPT.replace("TOOLS", listed)
    if form != fallback():
        example = form.write([{"name": "tool_name", "arguments": {"parameter": "value"}}])
        prompt = f"You can call these tools:\n{listed}\n\nWrite a call like this:\n{example}"
    if messages[0]["role"] == "system":
        prompt, messages = f"{messages[0]['content']}\n\n{prompt}", messages[1:]
    return [{"role": "system", "content": prompt}, *messages]


def _results_as_a_turn(results: Iterable[Json], names: dict[str, str]) -> Json:
    lines = (
        f"{names.get(result.get('tool_call_id', ''), 'The function')} returned: {result['content']}"
        for result in results
    )
    return {"role": "user", "content": "\n\n".join([*lines, _AFTER_RESULTS])}


def _new_id(form: Calls | None, old: str, name: str, index: int) -> str:
    if not (form and form.past_id):
        return old
    short = sha256(old.encode()).hexdigest()[:_ID_CHARACTERS]
    return fill(form.past_id, id=short, name=name, index=str(index))


def _with_text(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
