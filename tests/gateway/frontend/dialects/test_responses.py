"""The Responses API, through the real `openai` package."""

import openai
import pytest
from pydantic import BaseModel

from tests.gateway.frontend.tool_calls import CITY, ONE, OSLO

pytestmark = pytest.mark.parametrize("family", ["qwen3"])

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
JSON = {"type": "json_object"}
ASK = {"model": "tiny", "input": "Weather?", "tools": [WEATHER]}
EVERYTHING = f"<think>Hm.</think>Let me see.\n<tool_call>\n{ONE}\n</tool_call>"


def without_ids(response):
    return [
        item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output
    ]


async def test_reasoning_text_and_a_call_are_items_and_a_stream_builds_the_same(client, say):
    say(EVERYTHING)
    whole = await client.responses.create(**ASK, metadata={"run": "7"})
    reasoning, _, call = whole.output
    assert (reasoning.content[0].text, whole.output_text) == ("Hm.", "Let me see.")
    assert (call.name, call.arguments, whole.status) == ("weather", OSLO, "completed")
    assert (whole.metadata, whole.tools[0].name) == ({"run": "7"}, "weather")
    assert await client.responses.retrieve(whole.id) == whole

    async with client.responses.stream(**ASK) as stream:
        deltas = [e.delta async for e in stream if e.type == "response.output_text.delta"]
        streamed = await stream.get_final_response()
    assert ("".join(deltas), without_ids(streamed)) == ("Let me see.", without_ids(whole))


async def test_a_stream_resumes_after_any_event_whatever_the_rounds(client, backend, say):
    say(EVERYTHING)
    events = [e async for e in await client.responses.create(**ASK, stream=True, background=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    backend.round_tokens = 3
    for seen, last in enumerate(events, start=1):
        rest = await client.responses.retrieve(
            events[0].response.id, stream=True, starting_after=last.sequence_number
        )
        assert [event async for event in rest] == events[seen:]


async def test_a_previous_response_stands_for_the_conversation_so_far(client, backend, say, prompt):
    say(EVERYTHING)
    first = await client.responses.create(**ASK, instructions="Be terse.")
    result = {
        "type": "function_call_output",
        "call_id": first.output[-1].call_id,
        "output": "Cloudy",
    }
    say("Sunny.")
    second = await client.responses.create(
        **ASK | {"input": [result]}, previous_response_id=first.id
    )
    del backend.sessions[next(iter(backend.sessions))]  # The first has expired.
    await client.responses.create(**ASK | {"input": "Thanks."}, previous_response_id=second.id)
    chained = prompt()
    assert "terse" not in chained
    assert all(text in chained for text in ("Weather?", OSLO, "Cloudy", "Sunny.", "Thanks."))

    asked, thanked = ({"role": "user", "content": text} for text in ("Weather?", "Thanks."))
    await client.responses.create(
        **ASK | {"input": [asked, *first.output, result, *second.output, thanked]}
    )
    assert prompt() == chained


async def test_text_after_a_call_stays_whole_and_in_the_calls_turn(client, say, prompt):
    say(f"<tool_call>\n{ONE}\n</tool_call>Done now")
    response = await client.responses.create(**ASK)
    call, text = response.output
    assert text.content[0].text == "Done now"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Cold"}
    await client.responses.create(**ASK | {"input": [result]}, previous_response_id=response.id)
    assert "</tool_call><end><start>tool" in prompt()
    assert "Done now" in prompt()


async def test_a_response_that_was_not_stored_cannot_be_found(client, backend, say):
    say("Hi.")
    response = await client.responses.create(**ASK, store=False)
    assert backend.last.attachment is None
    with pytest.raises(openai.NotFoundError):
        await client.responses.retrieve(response.id)
    with pytest.raises(openai.BadRequestError, match="no such answer") as refusal:
        await client.responses.create(**ASK, previous_response_id=response.id)
    assert refusal.value.code == "previous_response_not_found"


async def test_a_response_is_only_for_the_key_that_asked_for_it(serving, say):
    say("Hi.")
    async with (
        serving("mine\ntheirs") as server,
        openai.AsyncOpenAI(base_url=str(server.make_url("/v1")), api_key="mine") as mine,
    ):
        name = (await mine.responses.create(**ASK)).id
        theirs = mine.with_options(api_key="theirs").responses
        for attempt in (theirs.retrieve, theirs.cancel):
            with pytest.raises(openai.NotFoundError):
                await attempt(name)
        with pytest.raises(openai.BadRequestError, match="no such answer"):
            await theirs.create(**ASK, previous_response_id=name)
        assert (await mine.responses.retrieve(name)).output_text == "Hi."


async def test_parse_returns_the_object(client, backend, say):
    class Place(BaseModel):
        city: str

    say(OSLO)
    response = await client.responses.parse(model="tiny", input="Where?", text_format=Place)
    assert response.output_parsed == Place(city="Oslo")
    assert "city" in backend.last.options.processors.grammar


async def test_a_cut_or_failed_response_says_so(client, backend, say):
    say("x" * 20, ends=False)
    cut = await client.responses.create(**ASK, max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output_text, cut.usage.output_tokens) == ("xxxxx", 5)

    backend.failure = "the target model failed"
    *_, last = [event async for event in await client.responses.create(**ASK, stream=True)]
    assert (last.type, last.response.status) == ("response.failed", "failed")
    with pytest.raises(openai.InternalServerError, match=backend.failure):
        await client.responses.create(**ASK)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "teleport"}]}, "type teleport is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "type file_search is not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "a is no item of a stored response"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ({"input": []}, "No message"),
        ({"input": "7" * 5000}, "maximum context length"),
        ({"conversation": "c"}, "conversation is not supported"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"text": {"format": JSON}, "response_format": JSON}, "only one of text.format"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "only one of reasoning"),
        ({"metadata": {"a": 1}}, "valid string"),
        ({"store": False, "background": True}, "must be stored"),
        (
            {
                "store": True,
                "input": [
                    {"type": "reasoning", "content": "a" * 800_000},
                    {"role": "user", "content": "a"},
                ],
            },
            "Set store to false",
        ),
    ],
)
async def test_a_refusal_names_the_field(client, fields, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        await client.responses.create(**ASK, extra_body=fields)
    assert refusal.value.param.startswith(next(iter(fields)))
