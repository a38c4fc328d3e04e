"""The Messages API, through the real `anthropic` package."""

import json

import anthropic
import pytest

from tests.gateway.frontend.grammar.walking import allows
from tests.gateway.frontend.posting import post
from tests.gateway.frontend.streams import events_in
from tests.gateway.frontend.tool_calls import CITY, ONE, OSLO

pytestmark = pytest.mark.parametrize("family", ["qwen3"])

MESSAGES = "/v1/messages"
QUESTION = [{"role": "user", "content": "Weather?"}]
WEATHER = {"name": "weather", "input_schema": CITY}
PLAIN = {"model": "tiny", "max_tokens": 200, "messages": QUESTION}
ASK = PLAIN | {"tools": [WEATHER], "thinking": {"type": "adaptive"}}
EVERYTHING = f"<think>\nHm é.\n</think>\n\nLet me see.\n<tool_call>\n{ONE}\n</tool_call>"
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


def client_of(http, key="unused"):
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    return anthropic.AsyncAnthropic(base_url=str(http.make_url("")), **options)


@pytest.fixture
async def messages(http):
    async with client_of(http) as client:
        yield client.messages


def blocks_of(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


async def both_ways(messages, /, **request):
    whole = await messages.create(**request)
    async with messages.stream(**request) as stream:
        streamed = await stream.get_final_message()
    assert blocks_of(streamed) == blocks_of(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (
        whole.stop_reason,
        whole.stop_sequence,
    )
    counts = {"input_tokens", "output_tokens", "cache_read_input_tokens"}
    assert streamed.usage.model_dump(include=counts) == whole.usage.model_dump(include=counts)
    return whole


@pytest.mark.parametrize("round_tokens", [1, 5, 1000])
async def test_thinking_text_and_a_call_are_blocks(messages, backend, say, round_tokens):
    say(EVERYTHING)
    backend.round_tokens, backend.cached = round_tokens, 16
    message = await both_ways(messages, **ASK)
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == (
        "Hm é.",
        "Let me see.",
        "tool_use",
    )
    assert (call.name, call.input, call.id[:6]) == ("weather", json.loads(OSLO), "toolu_")
    usage = message.usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (
        16,
        len(backend.last.prompt) - 16,
    )
    assert 0 < usage.output_tokens_details.thinking_tokens < usage.output_tokens


async def test_a_stream_resumes_after_any_event_from_the_same_byte(http, backend, say):
    def flattened(events):
        """Spell out each delta a character at a time, since rounds decide how they are grouped."""
        for _, data in events:
            delta = data.get("delta", {})
            if text := delta.get("text") or delta.get("thinking") or delta.get("partial_json"):
                yield from ((data["index"], character) for character in text)
            else:
                yield data

    say(EVERYTHING)
    body, backend.round_tokens = ASK | {"stream": True}, 3
    events = events_in(await (await http.post(MESSAGES, json=body)).text())
    assert sum("partial_json" in data.get("delta", ()) for _, data in events) > 3
    backend.round_tokens = 7
    for seen, (event_id, _) in enumerate(events, start=1):
        rest = await http.post(MESSAGES, json=body, headers={"Last-Event-ID": event_id})
        assert list(flattened(events_in(await rest.text()))) == list(flattened(events[seen:]))
    assert len(backend.sessions) == 1


async def test_the_history_gives_the_prompt_that_chat_would(messages, http, say, prompt):
    say(EVERYTHING)
    first = await messages.create(**ASK)
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "is_error": True}
    result |= {"content": [{"type": "text", "text": "No such city"}]} | EPHEMERAL
    history = [
        *QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
    ]
    system = [
        {"type": "text", "text": "Be brief."} | EPHEMERAL,
        {"type": "text", "text": "Be kind."},
    ]
    request = ASK | {"messages": history, "system": system, "tools": [WEATHER | EPHEMERAL]}
    await messages.create(**request)
    ours = prompt()
    counted = await messages.count_tokens(**{k: v for k, v in request.items() if k != "max_tokens"})
    assert counted.input_tokens == (await messages.create(**request)).usage.input_tokens

    call = {"id": "1", "function": {"name": "weather", "arguments": OSLO}}
    chat = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *QUESTION,
        {"role": "assistant", "content": "Let me see.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Error: No such city"},
        {"role": "user", "content": "Go on."},
    ]
    tools = [{"function": {"name": "weather", "parameters": CITY}}]
    await post(http, "/v1/chat/completions", {"messages": chat, "tools": tools})
    assert prompt() == ours


async def test_the_billing_block_changes_neither_the_prompt_nor_its_scope(messages, backend):
    for number in range(2):
        texts = (f"x-anthropic-billing-header: cch={number};", "Be brief.")
        system = [{"type": "text", "text": text} for text in texts]
        await messages.create(**PLAIN, system=system, metadata={"user_id": "ada"})
    await messages.create(
        **PLAIN, system="x-anthropic-billing-header: 2\nBe brief.", metadata={"user_id": "bo"}
    )
    first, second, others = backend.sessions.values()
    assert first.prompt == second.prompt == others.prompt
    assert first.contract.scope == second.contract.scope != others.contract.scope


async def test_a_last_assistant_message_is_continued(messages, say, prompt):
    say(" 4 degrees.")
    history = [*QUESTION, {"role": "assistant", "content": "It is"}]
    message = await both_ways(messages, **PLAIN | {"messages": history})
    assert (message.content[0].text, message.stop_reason) == (" 4 degrees.", "end_turn")
    assert prompt().endswith("assistant\nIt is")


async def test_a_stop_sequence_and_the_limit_say_so(messages, say):
    say("one, two, three")
    stopped = await both_ways(messages, **PLAIN, stop_sequences=[", th"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ", th")
    assert stopped.content[0].text == "one, two"
    say(f'<tool_call>\n{{"name": "weather", "arguments": {{"n": 1, "city": "{"7" * 99}')
    cut = await both_ways(messages, **ASK | {"max_tokens": 80})
    assert (cut.stop_reason, [block.input for block in cut.content]) == ("max_tokens", [{"n": 1}])


async def test_invalid_arguments_do_not_pass_for_valid_ones(messages, say):
    say('<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>')
    assert (await messages.create(**ASK)).content[0].input == {"INVALID_JSON": '{"city": Oslo}'}


@pytest.mark.parametrize(
    ("thinking", "ending", "budget"),
    [
        (None, "</think>\n\n", None),
        ({"type": "disabled"}, "</think>\n\n", None),
        ({"type": "adaptive"}, "assistant\n", None),
        ({"type": "enabled", "budget_tokens": 1024}, "assistant\n<think>\n", 1024),
    ],
)
async def test_thinking_is_off_unless_it_is_asked_for(
    http, backend, vocabulary, prompt, thinking, ending, budget
):
    await post(http, MESSAGES, PLAIN | {"thinking": thinking})
    processors = backend.last.options.processors
    assert prompt().endswith(ending)
    assert (processors and processors.reasoning_tokens) == budget
    assert not budget or [processors.reasoning_end] == vocabulary.encode("</think>")
    assert not budget or processors.reasoning_close == vocabulary.encode("\n</think>\n\n")


@pytest.mark.parametrize(
    ("choice", "counts"),
    [
        ({"type": "any"}, [1, 2]),
        ({"type": "any", "disable_parallel_tool_use": True}, [1]),
        ({"type": "auto", "disable_parallel_tool_use": True}, [0, 1]),
        ({"type": "tool", "name": "weather"}, [1]),
    ],
)
async def test_tool_choice_binds(messages, vocabulary, matcher, choice, counts):
    await messages.create(**PLAIN, tools=[WEATHER], tool_choice=choice)
    replies = ["\n".join([f"<tool_call>\n{ONE}\n</tool_call>"] * n) or "Hi" for n in range(3)]
    assert [n for n in range(3) if allows(matcher(), vocabulary.encode(replies[n]))] == counts


async def test_an_output_format_binds(messages, vocabulary, matcher):
    await messages.create(
        **PLAIN, output_config={"format": {"type": "json_schema", "schema": CITY}}
    )
    assert [allows(matcher(), vocabulary.encode(text)) for text in (OSLO, "{}")] == [True, False]


async def test_the_fields_that_claude_code_sends(http, say):
    say("Hi.")
    body = ASK | {
        "messages": [*QUESTION, {"role": "system", "content": [{"type": "text", "text": "In /"}]}],
        "tools": [WEATHER | {"defer_loading": True}],
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    status, reply = await post(http, f"{MESSAGES}?beta=true", body)
    assert (status, reply["content"]) == (200, [{"type": "text", "text": "Hi."}])


async def test_the_key_may_be_in_either_header(serving):
    async with serving("mine") as http:
        async with client_of(http, "mine") as mine, client_of(http, "wrong") as wrong:
            assert (await mine.messages.create(**PLAIN)).role == "assistant"
            with pytest.raises(anthropic.AuthenticationError) as refusal:
                await wrong.messages.create(**PLAIN)
        assert refusal.value.body["error"]["type"] == "authentication_error"
        bearer = await http.post(MESSAGES, json=PLAIN, headers={"Authorization": "Bearer mine"})
        listed = await http.get("/v1/models", headers={"x-api-key": "mine"})
        assert (bearer.status, listed.status) == (200, 200)


async def test_a_failure_is_an_error_in_the_apis_shape(messages, backend, say):
    say("Hi", ends=False)
    backend.failure = "the target model failed"
    with pytest.raises(anthropic.InternalServerError, match=backend.failure):
        await messages.create(**PLAIN)
    with pytest.raises(anthropic.APIStatusError, match=f"{backend.failure}.*api_error"):
        _ = [event async for event in await messages.create(**PLAIN, stream=True)]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await messages.create(**PLAIN | {"model": "other"})


USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "type image is not"),
        ({"messages": [{"role": "user", "content": [USE]}]}, "cannot have a tool_use block"),
        ({"messages": [*QUESTION, {"role": "assistant", "content": [USE]}]}, "must follow"),
        ({"messages": [{"role": "user", "content": "7" * 5000}]}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_20250305 is not"),
        ({"tools": [WEATHER, WEATHER]}, "two are named weather"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice names other"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type"),
        ({"container": "c"}, "container is not supported"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management is not"),
    ],
)
async def test_a_refusal_names_the_field(http, backend, fields, words):
    status, reply = await post(http, MESSAGES, ASK | fields)
    assert (status, reply["type"], reply["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert words in reply["error"]["message"]
    assert not backend.sessions
