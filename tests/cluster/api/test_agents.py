"""Grammars, penalties, predictions, echo, responses and messages, through a real cluster."""

import asyncio
import json
import re
from random import Random
from signal import SIGKILL
from typing import Literal

import anthropic
import jsonschema
import openai
import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from sdcp.cli.commands.sessions import session_id
from tests import tiny_models
from tests.cluster.api import generated
from tests.cluster.harness import eventually

HELLO = [{"role": "user", "content": "Hello"}]
WORDS = {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{8}$"}}
NOTE = {
    "type": "object",
    "properties": {"words": WORDS | {"minItems": 25, "maxItems": 25}},
    "required": ["words"],
    "additionalProperties": False,
}


def client_of(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


async def seeded_call(cluster, meanwhile=None, **options):
    """The arguments of a strict call, its usage and its session."""
    arguments, tokens, side_task = "", 0, None
    async with client_of(cluster.api) as client:
        async for chunk in await client.chat.completions.create(
            model=cluster.target,
            messages=HELLO,
            tools=[
                {
                    "type": "function",
                    "function": {"name": "note", "parameters": NOTE, "strict": True},
                }
            ],
            tool_choice={"type": "function", "function": {"name": "note"}},
            seed=3,
            frequency_penalty=0.2,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"sdcp": {"token_ids": True, **options}},
        ):
            for choice in chunk.choices:
                tokens += len(choice.token_ids)
                arguments += "".join(c.function.arguments for c in choice.delta.tool_calls or ())
            if meanwhile and not side_task and tokens > len('<tool_call>[{"name": "note", "arg'):
                side_task = asyncio.create_task(meanwhile(session_id(chunk.id)))
    if side_task:
        await side_task
    return arguments, chunk.usage.sdcp, session_id(chunk.id)


@pytest.fixture
async def client(cluster):
    async with client_of(cluster.api) as client:
        yield client


async def test_every_output_is_valid_for_its_generated_schema_or_regex(cluster):
    rng, at_once = Random(0), asyncio.Semaphore(8)
    schemas = [generated.schema(rng) for _ in range(100)]
    schemas += [generated.schema_with_a_reference(rng) for _ in range(10)]
    regexes = [generated.regex(rng) for _ in range(100)]

    async def ask(**constraint):
        async with at_once:
            options = {"temperature": 1, "ignore_eos": False, "structured_outputs": constraint}
            answer = await cluster.stream([1, 2], 1000, **options)
        assert (answer.error, answer.finish_reason) == (None, "stop"), constraint
        return answer

    answers = await asyncio.gather(*(ask(json=schema) for schema in schemas))
    for schema, answer in zip(schemas, answers, strict=True):
        jsonschema.validate(
            json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker()
        )
    assert all(map(sum, zip(*(answer.drafts for answer in answers), strict=True)))
    answers = await asyncio.gather(*(ask(regex=regex) for regex in regexes))
    for regex, answer in zip(regexes, answers, strict=True):
        assert re.fullmatch(regex, answer.text), (regex, answer.text)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ['n"o🙂', "é🙂"]}, 'n"o🙂|é🙂'),
        ({"guided_grammar": 'root ::= "(" root ")" | [0-9]'}, r"\(*[0-9]\)*"),
        ({"guided_grammar": 'start: "a" /[0-9]{2}/'}, "a[0-9]{2}"),
        ({"guided_json": json.dumps({"const": [1, 2]})}, r"\[1, 2\]"),
    ],
)
async def test_the_older_spellings_bind(cluster, fields, pattern):
    answer = await cluster.stream([1], 200, temperature=1, seed=1, ignore_eos=False, **fields)
    assert re.fullmatch(pattern, answer.text)


async def test_penalties_and_a_bias_give_the_references_greedy_tokens(cluster):
    prompt, fields = [5, 6, 7], {"frequency_penalty": 2, "presence_penalty": 0.5}
    answer = await cluster.stream(prompt, 80, logit_bias={"9": 30}, **fields)
    rows = tiny_models.reference_logits(cluster.target, prompt + answer.tokens[:-1])[2:].clone()
    rows[:, 9] += 30
    for index, (row, token) in enumerate(zip(rows, answer.tokens, strict=True)):
        for seen in set(answer.tokens[:index]):
            row[seen] -= 2 * answer.tokens[:index].count(seen) + 0.5
        assert row.max() - row[token] <= tiny_models.EPSILON
    assert answer.tokens[:3] == [9, 9, 9]
    assert answer.drafts[0]


async def test_a_request_that_leaves_no_token_fails_alone(cluster, client):
    async with cluster.post("/tokenize", {"prompt": "b"}) as reply:
        (banned,) = (await reply.json())["tokens"]
    other = asyncio.create_task(cluster.stream([1, 2], 100))
    with pytest.raises(openai.BadRequestError, match="logit_bias") as refusal:
        await client.completions.create(
            model=cluster.target,
            prompt="a",
            logit_bias={str(banned): -100},
            extra_body={"guided_regex": "aaab"},
        )
    assert refusal.value.code == "no_token_left"
    tiny_models.assert_greedy(cluster.target, [1, 2], (await other).tokens)


async def test_an_edited_prediction_saves_rounds_and_changes_no_text(cluster):
    options = {"temperature": 1, "seed": 2, "guided_regex": "[a-z]{400}", "ignore_eos": False}
    plain = await cluster.stream([3], 500, **options)
    edited = plain.text[:100] + "ADDED" + plain.text[100:200] + plain.text[210:]
    predicted = await cluster.stream([3], 500, prediction={"content": edited}, **options)
    assert predicted.tokens == plain.tokens
    assert predicted.usage["sdcp"]["rounds"] < plain.usage["sdcp"]["rounds"]


async def test_echo_gives_the_prompts_logprobs_streamed_or_not(cluster, client):
    prompt = "The quick brown fox, 日本語. " * 12
    request = {"model": cluster.target, "prompt": prompt, "echo": True, "logprobs": 1}
    request |= {"temperature": 0, "logit_bias": {str(tiny_models.EOS): 100}}
    async with cluster.post("/tokenize", {"prompt": prompt}) as reply:
        tokens = [*(await reply.json())["tokens"], tiny_models.EOS]
    rows = tiny_models.reference_logits(cluster.target, tokens[:-1]).log_softmax(1)
    expected = rows[range(len(rows)), tokens[1:]].tolist()

    (whole,) = (await client.completions.create(**request, max_tokens=1)).choices
    first, *rest = whole.logprobs.token_logprobs
    assert (whole.text, first, whole.logprobs.top_logprobs[0]) == (prompt, None, None)
    assert rest == pytest.approx(expected, abs=tiny_models.EPSILON)
    assert whole.logprobs.text_offset[-1] == len(prompt)

    stream = await client.completions.create(**request, max_tokens=0, stream=True)
    chunks = [chunk.choices[0] async for chunk in stream]
    assert "".join(chunk.text for chunk in chunks) == prompt
    streamed = [value for chunk in chunks for value in chunk.logprobs.token_logprobs]
    assert streamed[1:] == pytest.approx(expected[:-1], abs=tiny_models.EPSILON)


async def test_a_background_response_is_resumed_and_continued_at_another_front_end(cluster, client):
    request = {"model": cluster.target, "input": "Hello", "extra_body": {"seed": 4}}
    request["text"] = {"format": {"type": "json_schema", "name": "note", "schema": NOTE}}
    expected = await client.responses.create(**request)
    async with await client.responses.create(**request, background=True, stream=True) as stream:
        seen = [await anext(stream) for _ in range(10)]  # and hang up
    name = seen[0].response.id
    cluster.signal((await cluster.locate(session_id(name))).verifier, SIGKILL)

    async with cluster.another_front_end() as (url, _), client_of(url) as other:
        rest = await other.responses.retrieve(name, stream=True, starting_after=9)
        events = seen + [event async for event in rest]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == events[-1].response.output_text == expected.output_text

        later = await other.responses.create(
            model=cluster.target, input="More", previous_response_id=name, background=True
        )

        async def has_begun():
            return (await client.responses.retrieve(later.id)).output

        await eventually(has_begun)
        ended = await client.responses.cancel(later.id)
    assert (later.status, ended.status) in (
        ("in_progress", "cancelled"),
        ("in_progress", "completed"),
    )
    assert ended.usage.input_tokens > expected.usage.total_tokens


async def test_a_message_goes_on_from_the_same_byte_when_its_verifier_dies_in_a_call(cluster):
    request = {
        "model": cluster.target,
        "max_tokens": 500,
        "messages": HELLO,
        "tools": [{"name": "note", "input_schema": NOTE, "strict": True}],
        "tool_choice": {"type": "tool", "name": "note"},
        "extra_body": {"seed": 5},
    }
    async with anthropic.AsyncAnthropic(base_url=cluster.api, api_key="-", max_retries=0) as client:
        expected = await client.messages.create(**request)
        async with client.messages.stream(**request) as stream:
            while (await anext(stream)).type != "input_json":
                pass
            session = session_id(stream.current_message_snapshot.id)
            cluster.signal((await cluster.locate(session)).verifier, SIGKILL)
            message = await stream.get_final_message()
    assert (message.stop_reason, message.content[0].input) == (
        "tool_use",
        expected.content[0].input,
    )
    jsonschema.validate(message.content[0].input, NOTE)
    assert (await cluster.locate(session)).epoch == 2


async def test_pydantic_ai_gets_its_typed_result_from_a_call(cluster, client):
    class Forecast(BaseModel):
        sky: Literal["clear", "cloudy"]

    model = OpenAIResponsesModel(cluster.target, provider=OpenAIProvider(openai_client=client))
    settings = {"parallel_tool_calls": False, "extra_body": {"seed": 1}}
    agent = pydantic_ai.Agent(model, output_type=Forecast, model_settings=settings)
    assert (await agent.run("The sky?")).output.sky in ("clear", "cloudy")
