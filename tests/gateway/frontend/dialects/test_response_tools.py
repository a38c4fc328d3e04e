"""Namespaces, custom tools, hosted tools and item references, as agents use them in responses."""

import json
from random import Random

import openai
import pytest
import regex

from sdcp.frontend.dialects.responses.tools import InputDecoder
from tests.gateway.frontend.grammar.walking import allows, random_walk
from tests.gateway.frontend.model_formats.replies import chunks, text
from tests.gateway.frontend.streams import until
from tests.gateway.frontend.tool_calls import CITY, ONE, OSLO

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
SKY = {"type": "namespace", "name": "sky", "description": "All about it.", "tools": [WEATHER]}
PATCH = r"""
// A patch has a file's name, and lines to add.
start: "*** Begin" LF hunk+ "*** End" LF?
hunk: "File: " name LF line+ -> aliased
    | "Drop: "i ("0".."9")~2 LF
name: /(.+)/
line: "+" /(.*)/ LF
%import common.LF
"""
NESTED = 'start: "(" start ")" | ESCAPED_STRING | INT\n%import common (ESCAPED_STRING, INT)'
GRAMMARS = {
    "patch": ("lark", PATCH, '*** Begin\nFile: a/b\n+x = "é\\n"\n+\n*** End', "*** Begin\n*** End"),
    "nested": ("lark", NESTED, '(("a"))', "((1)"),
    "regex": ("regex", r'[a-c"]{2}/\s\d', 'a"/\n7', "ab/x7"),
}


@pytest.fixture
def family():
    return "qwen3"


def custom(syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "edit", "format": grammar}


async def test_a_turn_as_codex_sends_it(client, say, prompt):
    say(f"<think>Hm.</think><tool_call>\n{ONE}\n</tool_call>".replace("weather", "sky__weather"))
    rules = [{"role": "developer", "id": "msg_1", "content": text} for text in ("One.", "Two.")]
    request = {
        "model": "tiny",
        "input": [*rules, {"role": "user", "content": "Weather?"}],
        "tools": [WEATHER | {"output_schema": CITY}, SKY, {"type": "web_search"}],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "extra_body": {"client_metadata": {"turn_id": "1"}},
    }
    async with client.responses.stream(**request) as stream:
        response = await stream.get_final_response()
    call = response.output[-1]
    assert (call.namespace, call.name, call.arguments) == ("sky", "weather", OSLO)
    assert [tool.type for tool in response.tools] == ["function", "namespace"]
    assert all(text in prompt() for text in ("One.", "Two.", "All about it."))
    assert "web_search" not in prompt()

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    await client.responses.create(
        **request | {"input": [*request["input"], *response.output, result]}
    )
    assert f'{{"name": "sky__weather", "arguments": {OSLO}}}' in prompt()


@pytest.mark.parametrize("choice", [{"type": "web_search"}, "required"])
async def test_a_hosted_tool_cannot_be_demanded(client, choice):
    with pytest.raises(openai.BadRequestError) as refusal:
        await client.responses.create(
            model="tiny", input="?", tools=[{"type": "web_search"}], tool_choice=choice
        )
    assert refusal.value.param == "tool_choice"


@pytest.mark.parametrize("family", ["hermes", "qwen3-coder", "glm-5", "gemma4", "llama4-pythonic"])
@pytest.mark.parametrize("grammar", GRAMMARS)
async def test_a_custom_tools_input_matches_its_grammar(
    client, backend, vocabulary, say, matcher, prompt, grammar
):
    syntax, definition, good, bad = GRAMMARS[grammar]
    request = {"model": "tiny", "input": "?", "tools": [custom(syntax, definition)]}
    request |= {"tool_choice": {"type": "custom", "name": "edit"}, "reasoning": {"effort": "none"}}
    write = vocabulary.chat_template.format.calls.write
    right, wrong = (write([{"name": "edit", "arguments": {"input": own}}]) for own in (good, bad))
    say(right)
    events = [event async for event in await client.responses.create(**request, stream=True)]
    (call,) = events[-1].response.output
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert (call.type, call.name, call.input, "".join(deltas)) == (
        "custom_tool_call",
        "edit",
        good,
        good,
    )
    assert allows(matcher(), vocabulary.encode(right))
    assert not allows(matcher(), vocabulary.encode(wrong))

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Patched"}
    await client.responses.create(
        **request | {"input": [result]}, previous_response_id=events[0].response.id
    )
    assert "Patched" in prompt()
    for seed in range(5 * (syntax == "regex")):
        backend.script = random_walk(matcher(), vocabulary, Random(seed)) + vocabulary.stop_tokens
        assert regex.fullmatch(
            definition, (await client.responses.create(**request)).output[0].input
        )


@pytest.mark.parametrize("definition", ["start: (", 'start: %json {"type": "null"}', "start: /[/"])
async def test_a_custom_tools_bad_grammar_is_refused_by_the_tools_name(client, definition):
    with pytest.raises(openai.BadRequestError, match="The tool edit cannot be enforced"):
        await client.responses.create(model="tiny", input="?", tools=[custom("lark", definition)])


def test_a_custom_tools_input_is_decoded_in_any_chunks():
    rng = Random(0)
    for _ in range(200):
        given, decoder = text(rng), InputDecoder()
        arguments = json.dumps({"input": given}, ensure_ascii=rng.random() < 0.5)
        assert "".join(map(decoder.push, chunks(rng, arguments))) == given


async def test_arguments_stream_and_a_cut_call_is_incomplete(client, backend, say):
    say(f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{"7" * 99}')
    request = {"model": "tiny", "input": "?", "tools": [WEATHER], "max_output_tokens": 70}
    events = [event async for event in await client.responses.create(**request, stream=True)]
    assert (events[2].type, events[2].item.name) == ("response.output_item.added", "weather")
    deltas = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    (call,) = events[-1].response.output
    assert len(deltas) > 10
    assert (call.arguments, call.status) == ("".join(deltas), "incomplete")
    assert events[-1].type == "response.incomplete"


@pytest.mark.parametrize("family", ["glm-5"])
async def test_an_item_reference_gives_the_prompt_that_the_item_does(client, say, prompt):
    say("Hm.</think>Let me see.<tool_call>sky__weather</tool_call>")
    ask, question = {"model": "tiny", "tools": [SKY]}, {"role": "user", "content": "?"}
    output = (await client.responses.create(**ask, input=[question])).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Rain"}
    await client.responses.create(**ask, input=[question, *output, result])
    expected = prompt()
    references = [{"type": "item_reference", "id": item.id} for item in output]
    del references[0]["type"]
    second = await client.responses.create(**ask, input=[question, *references, result])
    assert prompt() == expected
    await client.responses.delete(output[0].id.replace("rs_", "resp_").removesuffix("_0"))
    await client.responses.create(**ask, input="More", previous_response_id=second.id)
    assert prompt().startswith(expected)
    with pytest.raises(openai.BadRequestError, match="item_reference was not found") as refusal:
        await client.responses.create(**ask, input=references)
    assert refusal.value.code == "item_not_found"


async def test_an_item_of_another_key_or_of_an_unstored_response_is_not_found(
    serving, backend, say
):
    say("Secret.")
    async with (
        serving("mine\ntheirs") as server,
        openai.AsyncOpenAI(base_url=str(server.make_url("/v1")), api_key="mine") as mine,
    ):
        for store, key in ((True, "theirs"), (False, "mine")):
            (item,) = (await mine.responses.create(model="tiny", input="?", store=store)).output
            await until(lambda store=store: store or backend.deleted)
            backend.deleted.clear()  # An unstored answer is hidden even while its log lasts.
            with pytest.raises(openai.BadRequestError, match="not found"):
                await mine.with_options(api_key=key).responses.create(
                    model="tiny", input=[{"id": item.id}]
                )
