"""Tools and reasoning, from the prompt to the reply, in each family's format."""

import json
from random import Random

import jsonschema
import numpy as np
import openai
import pytest
from transformers.utils.chat_parsing import ResponseParser

from sdcp.frontend.service.planning import Conventions
from sdcp_models.interface.grammar import GrammarCompiler
from tests.gateway.frontend.posting import spy
from tests.gateway.frontend.tool_calls import CITY, ONE, OSLO, RIO, TWO, tool

QUESTION = [{"role": "user", "content": "Weather?"}]
TWO_CALLS = {
    "hermes": f"Let me see.\n<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>",
    "smollm2": f"Let me see.<tool_call>[{ONE},\n{TWO}]</tool_call>",
    "mistral": f"Let me see.[TOOL_CALLS] [{ONE}, {TWO}]",
    "mistral-args": f"Let me see.[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather[ARGS]{RIO}",
    "llama3": f"<|python_tag|>{ONE}; {TWO}".replace("arguments", "parameters"),
}
TWO_CALLS["qwen3"] = TWO_CALLS["hermes"]
every_family = pytest.mark.parametrize("family", TWO_CALLS)


async def ask(client, messages=QUESTION, **fields):
    fields = {"tools": [tool()]} | fields
    return (
        await client.chat.completions.create(model="tiny", messages=messages, **fields)
    ).choices[0]


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


@every_family
@pytest.mark.parametrize("round_tokens", [1, 7, 1000])
async def test_text_and_two_calls_come_whole_and_streamed_equals_not_streamed(
    client, backend, say, family, round_tokens
):
    say(TWO_CALLS[family])
    backend.round_tokens = round_tokens
    whole = await ask(client)
    assert whole.message.content == (None if family == "llama3" else "Let me see.")
    assert calls_of(whole.message) == [("weather", OSLO), ("weather", RIO)]
    assert len({call.id for call in whole.message.tool_calls}) == 2

    request = {"model": "tiny", "messages": QUESTION, "tools": [tool()], "stream": True}
    chunks = [chunk.choices[0] async for chunk in await client.chat.completions.create(**request)]
    assert "".join(chunk.delta.content for chunk in chunks) == (whole.message.content or "")
    assert [call for chunk in chunks for call in calls_of(chunk.delta)] == calls_of(whole.message)
    assert [call.index for chunk in chunks for call in chunk.delta.tool_calls or ()] == [0, 1]
    assert chunks[-1].finish_reason == whole.finish_reason == "tool_calls"


@every_family
@pytest.mark.parametrize("tool_choice", ["none", "auto"])
async def test_a_past_call_and_its_result_are_in_the_prompt(
    client, say, prompt, family, tool_choice
):
    say(TWO_CALLS[family])
    past = (await ask(client)).message.model_dump() | {"content": None}
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"{index} degrees"}
        for index, call in enumerate(past["tool_calls"])
    ]
    reply = await ask(client, [*QUESTION, past, *results], tool_choice=tool_choice)
    assert all(text in prompt() for text in (OSLO, "0 degrees", "1 degrees"))
    assert (prompt().index("0 degrees") < prompt().index("Rio")) == (family == "llama3")
    assert ("maxLength" in prompt()) == bool(reply.message.tool_calls) == (tool_choice == "auto")


@pytest.mark.parametrize("family", ["hermes"])
@pytest.mark.parametrize(
    "text",
    [
        "a < b, and <tool is no call  ",
        '<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call> and more',
        '<tool_call>{"name": "weather", "arguments": {"n": NaN}}</tool_call>',
        '<tool_call>\n{"name": "weather", "argu',
        "<tool_call>" + "[" * 1500,
        '<tool_call>{"name": "weather", "arguments": "\\ud83d"}</tool_call>',
    ],
    ids=len,
)
async def test_what_is_no_call_stays_text(client, say, text):
    say(text)
    reply = await ask(client)
    assert (reply.message.content, reply.message.tool_calls) == (text, None)
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("family", ["hermes", "qwen3"])
async def test_a_closing_marker_inside_an_argument_does_not_end_the_call(client, say):
    arguments = '{"text": "a \\" </tool_call> <tool_call> b"}'
    say(f'<tool_call>\n{{"name": "write", "arguments": {arguments}}}\n</tool_call>')
    assert calls_of((await ask(client)).message) == [("write", arguments)]


@pytest.mark.parametrize("family", ["hermes"])
async def test_a_stray_quote_spoils_only_its_own_call(client, say):
    malformed = '<tool_call>\n{"name": "weather", "arguments": {"a": "5" inch"}}\n</tool_call>'
    say(f"{malformed}\n<tool_call>\n{ONE}\n</tool_call>")
    message = (await ask(client)).message
    assert (message.content, calls_of(message)) == (malformed, [("weather", OSLO)])


@pytest.mark.parametrize("family", ["hermes"])
async def test_a_long_call_is_not_read_again_for_each_token(client, say, monkeypatch):
    arguments = json.dumps({"text": "7" * 2000})
    say(f'<tool_call>\n{{"name": "write", "arguments": {arguments}}}\n</tool_call>')
    readings = spy(monkeypatch, ResponseParser, "feed", lambda *_: None)
    assert calls_of((await ask(client)).message) == [("write", arguments)]
    assert len(readings) < 30


@pytest.mark.parametrize("family", ["llama3"])
@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "age": 36}', '{"name": "net", "parameters": {}}']
)
async def test_json_that_calls_no_tool_is_the_answer(client, say, vocabulary, matcher, text):
    say(text)
    assert (await ask(client, tools=[tool(strict=True)])).message.content == text
    assert allows(matcher(), vocabulary.encode(text))


@pytest.mark.parametrize("family", ["unknown"])
async def test_tools_are_refused_where_calls_could_not_be_read(client):
    with pytest.raises(openai.BadRequestError, match="format that this server cannot read"):
        await ask(client)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [tool(f"f{i}") for i in range(129)]}, "129, and the limit is 128"),
        ({"tools": [tool(), tool()]}, "two are named weather"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "type custom is not supported"),
        ({"tools": [], "tool_choice": "required"}, "no tool to call"),
        ({"tool_choice": tool("other")}, "other, which is not among the tools"),
        ({"tools": [tool(parameters={"not": {"required": ["a"]}}, strict=True)]}, "not"),
    ],
)
async def test_a_refusal_of_tools(client, fields, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        await ask(client, **fields)
    assert refusal.value.param.startswith("tool")


# Grammars


@pytest.fixture
def matcher(backend, vocabulary, tokenizer_folder, family):
    """A function that compiles the last session's grammar."""
    compiler = GrammarCompiler(tokenizer_folder(family) / "tokenizer.json", vocabulary.size)
    return lambda: compiler.compile(backend.last.options.processors.grammar)


def allows(matcher, tokens):
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def random_walk(matcher, vocabulary, rng):
    """Tokens that the grammar allows, up to a place where it may end."""
    tokens = []
    while not matcher.is_stopped() and not (matcher.is_accepting() and rng.random() < 0.5):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
        if not len(allowed := np.flatnonzero(bits[: vocabulary.size])):
            break
        tokens.append(int(rng.choice(allowed)))
        assert matcher.consume_token(tokens[-1])
    return tokens


@pytest.mark.parametrize("family", ["hermes"])
@pytest.mark.parametrize(
    ("parameters", "takes_arguments"),
    [
        ({"type": "object", "additionalProperties": {}}, True),
        ({"type": "object", "properties": {}, "required": [], "additionalProperties": {}}, True),
        ({"additionalProperties": {}}, True),
        ({"type": "object", "additionalProperties": True}, True),
        ({"type": "object", "properties": {"city": {}}}, True),
        ({"type": "object"}, True),
        ({"type": "object", "properties": {}, "required": []}, False),
        ({}, False),
    ],
    ids=str,
)
async def test_an_empty_schema_allows_any_value(
    client, vocabulary, matcher, parameters, takes_arguments
):
    await ask(client, tools=[tool(parameters=parameters)], tool_choice="required", max_tokens=1)
    call = f"<tool_call>\n{ONE}\n</tool_call>"
    assert allows(matcher(), vocabulary.encode(call)) == takes_arguments
    assert allows(matcher(), vocabulary.encode(call.replace(OSLO, "{}")))


def allowed_tools(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@every_family
@pytest.mark.parametrize(
    ("fields", "names", "most"),
    [
        ({"tool_choice": "required"}, {"weather", "weather2", "now"}, 99),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"weather", "weather2", "now"},
            1,
        ),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, {"weather"}, 1),
        ({"tool_choice": allowed_tools("required", "weather2", "now")}, {"weather2", "now"}, 99),
    ],
)
async def test_whatever_the_grammar_allows_is_read_as_valid_calls(
    client, backend, vocabulary, matcher, fields, names, most
):
    tools = [tool(), tool("weather2"), {"type": "function", "function": {"name": "now"}}]
    fields = fields | {"tools": tools, "reasoning_effort": "none"}
    await ask(client, max_tokens=1, **fields)
    rng, seen, start = Random(0), set(), matcher()
    for _ in range(15):
        backend.script = random_walk(start.deep_copy(), vocabulary, rng) + vocabulary.stop_tokens
        message = (await ask(client, **fields)).message
        assert message.content is None
        assert 1 <= len(message.tool_calls) <= most
        for name, arguments in calls_of(message):
            seen.add(name)
            jsonschema.validate(json.loads(arguments), {"const": {}} if name == "now" else CITY)
    assert seen == names


@every_family
async def test_a_strict_tool_binds_only_once_a_call_is_opened(client, vocabulary, matcher, family):
    await ask(client, tools=[tool(strict=True)], max_tokens=1)
    form = vocabulary.chat_template.call_format
    good, bad = (form.write([{"name": "weather", "arguments": {"city": c}}]) for c in ("Rio", 1))
    before = "Let me see. " if form.opener else ""
    for text, is_allowed in (("No call. {}", True), (before + good, True), (before + bad, False)):
        assert allows(matcher(), vocabulary.encode(text)) == is_allowed, text


@every_family
async def test_with_a_schema_and_tools_the_reply_is_either(client, vocabulary, matcher):
    person = {"properties": {"name": {"type": "string"}}, "type": "object", "required": ["name"]}
    asked = {"type": "json_schema", "json_schema": {"name": "person", "schema": person}}
    await ask(client, response_format=asked, max_tokens=1)
    call = vocabulary.chat_template.call_format.write(
        [{"name": "weather", "arguments": {"city": ""}}]
    )
    for text, is_allowed in ((call, True), ('{"name": "we"}', True), ("{}", False), ("Hi", False)):
        assert allows(matcher(), vocabulary.encode(text)) == is_allowed, text


@pytest.mark.parametrize("family", ["smollm2"])
@pytest.mark.parametrize(
    ("choice", "counts"),
    [
        ("auto", [0, 1, 2]),
        (allowed_tools("required", "weather"), [1, 2]),
        (tool(), [1]),
    ],
)
async def test_how_many_calls_a_choice_allows(client, vocabulary, matcher, choice, counts):
    await ask(client, tools=[tool(strict=True)], tool_choice=choice, max_tokens=1)
    replies = [f"<tool_call>[{', '.join([ONE] * count)}]</tool_call>" for count in range(3)]
    assert [n for n in range(3) if allows(matcher(), vocabulary.encode(replies[n]))] == counts


@pytest.mark.parametrize("family", ["hermes"])
@pytest.mark.parametrize(
    ("parameters", "strict"),
    [
        ({"type": "object"}, True),
        ({"type": "object", "required": ["city"]}, True),
        (
            {"properties": {"city": {"format": "password"}}, "propertyNames": {"type": "string"}},
            True,
        ),
        ({"properties": {"city": {"type": "string", "pattern": r"^(?!\.)\w+\b"}}}, False),
    ],
)
async def test_a_grammar_allows_the_arguments_that_their_schema_does(
    client, vocabulary, matcher, parameters, strict
):
    tools = [tool(parameters=parameters, strict=strict)]
    await ask(client, tools=tools, tool_choice="required", max_tokens=1)
    assert allows(matcher(), vocabulary.encode(f"<tool_call>\n{ONE}\n</tool_call>"))


async def test_tools_that_are_not_strict_leave_the_model_free(client, backend):
    await ask(client, max_tokens=1)
    assert backend.last.options.processors is None


# Reasoning

thinks = pytest.mark.parametrize("family", ["qwen3"])


@thinks
@pytest.mark.parametrize("opens", [False, True])
async def test_reasoning_goes_in_a_field_of_its_own(client, say, opens):
    say("<think>" * (not opens) + f"Is <tool_call> needed?</think>\n\nYes.<tool_call>{ONE}")
    request = {"messages": QUESTION, "tools": [tool()], "model": "tiny"}
    answer = await client.chat.completions.create(
        **request, extra_body={"chat_template_kwargs": {"opens": opens}}
    )
    message = answer.choices[0].message
    assert message.reasoning_content == message.reasoning == "Is <tool_call> needed?"
    assert (message.content, calls_of(message)) == ("Yes.", [("weather", OSLO)])
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < 25


@thinks
@pytest.mark.parametrize("conventions", [Conventions(separate_reasoning=False)])
async def test_reasoning_can_stay_in_the_text(client, say):
    say("<think>Hm.</think>Yes.")
    assert (await ask(client, tools=[])).message.content == "<think>Hm.</think>Yes."


@thinks
async def test_a_schema_binds_after_the_reasoning(client, vocabulary, matcher):
    for effort, may_think in ((None, True), ("none", False)):
        fields = {"response_format": {"type": "json_object"}, "reasoning_effort": effort}
        await ask(client, tools=[], max_tokens=1, **fields)
        assert allows(matcher(), vocabulary.encode("<think>Hm.</think>\n\n{}")) == may_think
        assert allows(matcher(), vocabulary.encode("{}"))
        assert not allows(matcher(), vocabulary.encode("<think>Hm.</think>Yes."))
