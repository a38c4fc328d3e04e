"""Tools and reasoning, from the prompt to the reply, in each family's format."""

import json
import re
from random import Random

import jsonschema
import openai
import pytest

from sdcp.frontend.service.planning import Conventions
from tests.gateway.frontend.grammar.walking import allows, random_walk
from tests.gateway.frontend.tool_calls import CITY, ONE, OSLO, RIO, TWO, tool

QUESTION = [{"role": "user", "content": "Weather?"}]
TWO_CALLS = {
    "hermes": f"Let me see.\n<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>",
    "smollm2": f"Let me see.<tool_call>[{ONE},\n{TWO}]</tool_call>",
    "mistral": f"Let me see.[TOOL_CALLS] [{ONE}, {TWO}]",
    "mistral-args": f"Let me see.[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather[ARGS]{RIO}",
    "llama3": f"<|python_tag|>{ONE}; {TWO}".replace("arguments", "parameters"),
}
TWO_CALLS["qwen3"] = TWO_CALLS["smollm3"] = TWO_CALLS["hermes"]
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
async def test_text_and_two_calls_are_the_same_streamed_or_not(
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
    entries = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert [(e.index, e.function.name) for e in entries if e.id] == [(0, "weather"), (1, "weather")]
    for index, arguments in enumerate((OSLO, RIO)):
        own = [entry.function.arguments for entry in entries if entry.index == index]
        assert "".join(own) == arguments
        assert round_tokens > 1 or len(own) > 10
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
        '<tool_call>\n{"title": "weather"}\n</tool_call> and more',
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
    assert calls_of(message) == [("weather", '{"a": "5" inch"}}'), ("weather", OSLO)]
    assert message.content is None


@pytest.mark.parametrize("family", ["hermes"])
@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        (f'{{"arguments": {OSLO}, "name": "weather"}}', OSLO),
        (f'{{"name": "weather", "arguments": {json.dumps(OSLO)}}}', OSLO),
        ('{"name": "weather"}', "{}"),
        (f"[{ONE}]", OSLO),
        (ONE + "}", OSLO),
        (ONE[:-1], OSLO),
        (ONE[:-1] + ', "id": 1, "type": "function"}', OSLO),
        ('{ "name" : "weather" ,\n"arguments":{"n": NaN}}', '{"n": NaN}'),
    ],
)
async def test_a_call_that_is_spelt_a_little_differently(client, say, call, arguments):
    say(f"<tool_call>\n{call}\n</tool_call>")
    message = (await ask(client)).message
    assert (message.content, calls_of(message)) == (None, [("weather", arguments)])


@pytest.mark.parametrize("family", ["hermes", "qwen3.5"])
async def test_a_call_with_invalid_arguments_can_be_sent_back(client, prompt):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"a": '}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Invalid JSON"}
    await ask(
        client, [*QUESTION, {"role": "assistant", "tool_calls": [call]}, result], max_tokens=1
    )
    assert "INVALID_JSON" in prompt()


@every_family
@pytest.mark.parametrize("max_tokens", [1, 4, 60])
async def test_a_call_that_the_limit_cuts_says_so(client, vocabulary, say, max_tokens):
    say(
        vocabulary.chat_template.format.calls.write(
            [{"name": "weather", "arguments": {"city": "7" * 99}}]
        )
    )
    reply = await ask(client, tool_choice="required", max_tokens=max_tokens)
    assert (reply.finish_reason, reply.message.content or "") == ("length", "")
    assert len(calls_of(reply.message)) == (max_tokens == 60)


@pytest.mark.parametrize("family", ["hermes"])
async def test_a_call_that_a_stop_string_cuts_is_not_reported_as_finished(client, say):
    say(f"<tool_call>\n{ONE}\n</tool_call>")
    reply = await ask(client, stop="Oslo")
    assert (reply.finish_reason, calls_of(reply.message)) == ("stop", [("weather", '{"city": "')])


@pytest.mark.parametrize("family", ["smollm2"])
async def test_an_empty_list_of_calls_after_a_result_leads_on_to_an_answer(
    client, say, prompt, vocabulary, matcher
):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
    history = [
        {"role": "user", "content": "Write a long report."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    say(answered := "<tool_call>[]</tool_call>\n\nAnswer: It rains.")
    assert (await ask(client, history)).message.content == "It rains."
    assert not re.search("sentence|short|brief", prompt())
    assert allows(matcher(), vocabulary.encode(answered))
    assert allows(matcher(), vocabulary.encode("It rains."))
    for end in (">", "Answer:", "Answer: "):
        assert not allows(matcher(), vocabulary.encode(answered[: answered.rindex(end) + len(end)]))
    say("<tool_call>[]</tool_call>")
    assert (await ask(client)).message.content == "[]"


@pytest.mark.parametrize("family", ["llama3"])
@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "age": 36}', '{"name": "net", "parameters": {}}']
)
async def test_json_that_calls_no_tool_is_the_answer(client, say, vocabulary, matcher, text):
    say(text)
    assert (await ask(client, tools=[tool(strict=True)])).message.content == text
    assert allows(matcher(), vocabulary.encode(text))


@pytest.mark.parametrize("family", ["llama3"])
async def test_arguments_in_a_string_without_a_marker(client, say):
    say(json.dumps({"name": "weather", "parameters": OSLO}))
    assert calls_of((await ask(client)).message) == [("weather", OSLO)]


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
    form = vocabulary.chat_template.format.calls
    good, bad = (form.write([{"name": "weather", "arguments": {"city": c}}]) for c in ("Rio", 1))
    before = "Let me see. " if not form.whole_reply else ""
    for text, is_allowed in (("No call. {}", True), (before + good, True), (before + bad, False)):
        assert allows(matcher(), vocabulary.encode(text)) == is_allowed, text


@every_family
async def test_with_a_schema_and_tools_the_reply_is_either(client, vocabulary, matcher):
    person = {"properties": {"name": {"type": "string"}}, "type": "object", "required": ["name"]}
    asked = {"type": "json_schema", "json_schema": {"name": "person", "schema": person}}
    await ask(client, response_format=asked, max_tokens=1)
    call = vocabulary.chat_template.format.calls.write(
        [{"name": "weather", "arguments": {"city": ""}}]
    )
    for text, is_allowed in ((call, True), ('{"name": "we"}', True), ("{}", False), ("Hi", False)):
        assert allows(matcher(), vocabulary.encode(text)) == is_allowed, text


@pytest.mark.parametrize("family", ["smollm2"])
@pytest.mark.parametrize(
    ("choice", "counts"),
    [
        ("auto", [1, 2]),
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
        ({"properties": {"n": {"type": "integer", "minimum": -(2**63), "maximum": 2**64}}}, True),
        ({"properties": {"n": {"type": "number", "minimum": -1.7e308, "maximum": 3.4e38}}}, True),
        ({"properties": {"city": {"type": "string", "maxLength": 2**53 - 1}}}, True),
    ],
)
async def test_a_grammar_allows_the_arguments_that_their_schema_does(
    client, vocabulary, matcher, parameters, strict
):
    tools = [tool(parameters=parameters, strict=strict)]
    await ask(client, tools=tools, tool_choice="required", max_tokens=1)
    assert allows(matcher(), vocabulary.encode(f"<tool_call>\n{ONE}\n</tool_call>"))


@pytest.mark.parametrize("family", ["hermes", "qwen3-coder", "gemma4"])
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": "^[[]$"},
        {"type": "integer", "minimum": 2**70},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "https://example.invalid/schema"},
        {"type": "text"},
    ],
    ids=str,
)
async def test_only_a_strict_tool_is_refused_for_a_keyword(client, vocabulary, matcher, odd):
    parameters = CITY | {
        "properties": CITY["properties"] | {"odd": odd},
        "required": ["city", "odd"],
    }
    tools = [tool(strict=True), tool("odd", parameters)]
    for _ in range(2):
        await ask(client, tools=tools, parallel_tool_calls=False, max_tokens=1)
        cases = [("weather", "Oslo", True), ("weather", "Bergen", False)]
        cases += [("odd", "Oslo", True), ("odd", "Bergen", False)] * ("pattern" in odd)
        for name, city, is_allowed in cases:
            arguments = {"city": city} | ({"odd": "x"} if name == "odd" else {})
            call = vocabulary.chat_template.format.calls.write(
                [{"name": name, "arguments": arguments}]
            )
            assert allows(matcher(), vocabulary.encode(call)) == is_allowed, call
    with pytest.raises(openai.BadRequestError, match="The tool odd cannot be enforced"):
        await ask(client, tools=[tool(), tool("odd", parameters, strict=True)])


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
@pytest.mark.parametrize(("choice", "may_stop"), [("auto", True), ("required", False)])
async def test_a_strict_tool_does_not_forbid_stopping_inside_reasoning(
    client, vocabulary, matcher, choice, may_stop
):
    await ask(client, tools=[tool(strict=True)], tool_choice=choice, max_tokens=1)
    assert allows(matcher(), vocabulary.encode("<think>It rains.")) == may_stop


@thinks
async def test_a_schema_binds_after_the_reasoning(client, vocabulary, matcher):
    for effort, may_think in ((None, True), ("none", False)):
        fields = {"response_format": {"type": "json_object"}, "reasoning_effort": effort}
        await ask(client, tools=[], max_tokens=1, **fields)
        assert allows(matcher(), vocabulary.encode("<think>Hm.</think>\n\n{}")) == may_think
        assert allows(matcher(), vocabulary.encode("{}"))
        assert not allows(matcher(), vocabulary.encode("<think>Hm.</think>Yes."))
