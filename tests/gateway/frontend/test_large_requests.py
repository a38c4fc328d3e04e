"""No request holds up another. These tests count work, and never measure time."""

import asyncio
import gc
import json
import threading
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sdcp.frontend.answer.detokenizer import Detokenizer
from sdcp.frontend.answer.steps import MAX_DELTA_TOKENS
from sdcp.frontend.dialects.chat.request import ChatRequest
from sdcp.frontend.dialects.completions.request import CompletionRequest
from sdcp.frontend.errors import ApiError
from sdcp.frontend.http.sending import PerToken, json_fragments, to_json
from sdcp.frontend.pacing import Workers
from sdcp.frontend.prompt.tokenizing import tokenize
from sdcp.frontend.request import body as body_module
from sdcp.frontend.request import json_body
from sdcp.frontend.request.conversation import MAX_MESSAGES, Turn
from sdcp.frontend.request.json_body import MAX_ITEMS, MAX_KEYS
from sdcp.frontend.tenants.access import ANYONE
from sdcp.protocol.wire.problems import BadContract
from tests.gateway.frontend.posting import CHAT, COMPLETIONS, HELLO, compact, post, spy
from tests.gateway.frontend.stand_ins import CONTEXT, LONGEST_TOKEN

EMPTY = {"role": "user", "content": ""}
DIGITS = "7" * (CONTEXT * len(LONGEST_TOKEN) - 1)
HUGE = "k" * 4_000_000


# Bodies


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param(lambda: {f"{i:x}": 0 for i in range(400_000)}, id="400,000 unknown keys"),
        pytest.param(lambda: {f"{i:x}": None for i in range(100_000)}, id="100,000 null keys"),
        pytest.param(lambda: {"messages": [EMPTY] * 140_000}, id="140,000 messages"),
        pytest.param(lambda: {"metadata": [[]] * 1_000_000}, id="a million arrays"),
        pytest.param(lambda: {"stop": ['"'] * 800_000}, id="800,000 strings"),
    ],
)
def test_a_body_with_too_much_in_it_is_refused_without_being_parsed(fields, monkeypatch):
    body = compact(HELLO | fields())
    parsed = spy(monkeypatch, json, "loads", len)
    with pytest.raises(ApiError, match="has over"):
        ChatRequest.parse(body)
    assert not parsed


def test_too_many_keys_or_messages_are_refused_without_being_validated():
    with pytest.raises(ApiError, match=f"over {MAX_KEYS} keys"):
        ChatRequest.parse(compact({f"{i}": {} for i in range(MAX_KEYS + 1)}))
    with pytest.raises(ApiError, match=f"the limit is {MAX_MESSAGES}"):
        ChatRequest.parse(compact({"messages": [0] * (MAX_MESSAGES + 1)}))


def test_the_largest_real_bodies_are_taken():
    text_of_json = {"role": "user", "content": json.dumps([{"a": "\\"}] * (MAX_ITEMS // 2))}
    for messages in ([EMPTY | {"name": None}] * MAX_MESSAGES, [text_of_json]):
        assert len(ChatRequest.parse(compact({"messages": messages})).messages) == len(messages)
    prompts = [[50_000] * 20_000] * 32
    assert CompletionRequest.parse(compact({"prompt": prompts})).prompt == prompts


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text('\\"[{:aé', max_size=6)), st.integers(1, 9))
def test_strings_are_told_from_syntax_wherever_a_slice_ends(strings, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_SLICE_BYTES", slice_bytes)
        syntax, counts = zip(*json_body._without_strings(compact(strings)), strict=True)
    assert b"".join(syntax) == b"[" + b"," * (len(strings) - 1) + b"]"
    assert sum(counts) == len(strings)


async def test_a_body_is_parsed_and_tokenized_off_the_event_loop(http, vocabulary, monkeypatch):
    steps = [(body_module, "parse_object"), (Turn, "for_template"), (vocabulary, "encode")]
    threads = [spy(monkeypatch, *step, lambda *_: threading.current_thread()) for step in steps]
    assert (await post(http, CHAT, HELLO))[0] == 200
    assert (await post(http, f"{CHAT}/x/sampling", {}))[0] == 404
    assert list(map(len, threads)) == [2, 1, 1]
    assert not any(threading.current_thread() in seen for seen in threads)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b'{"n": ' + b"9" * 4299 + b"," + compact(HELLO)[1:], id="digits"),
        pytest.param(HELLO | {HUGE: 1}, id="key"),
        pytest.param(HELLO | {"sdcp": {"a\nb": 1}}, id="key of two lines"),
        pytest.param(HELLO | {"temperature": HUGE}, id="value"),
        pytest.param(HELLO | {"stop": [1] * 50_000}, id="many faults"),
        pytest.param(HELLO | {"tools": [{"type": HUGE}]}, id="type of a tool"),
        pytest.param({"messages": [EMPTY | {"role": HUGE}]}, id="role"),
        pytest.param({"messages": [EMPTY | {"name": HUGE}]}, id="quoted by the template"),
        pytest.param(compact(HUGE)[:-1], id="cut short"),
        pytest.param(compact(HUGE) + b"\xff", id="not UTF-8"),
        pytest.param(HELLO | {"user": [HUGE + "\ud83d"]}, id="half an emoji"),
    ],
)
async def test_an_error_quotes_at_most_a_line(http, body):
    status, reply = await post(http, CHAT, body)
    assert (status, set(reply["error"])) == (400, {"message", "type", "param", "code"})
    assert len(json.dumps(reply)) < 400
    assert "\n" not in reply["error"]["message"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": [[]] * 250_000}),
        (CHAT, {"messages": [EMPTY] * MAX_MESSAGES}),
        ("/v1/responses", {"input": [[]] * 250_000}),
        (COMPLETIONS, {"prompt": [[]] * 250_000}),
    ],
    ids=["bad messages", "too long a chat", "bad items", "too many prompts"],
)
async def test_the_garbage_collector_never_walks_a_large_body(http, route, body):
    """It holds the GIL for a whole walk, whether the body is in use or was left in a cycle."""
    body, walked = compact(body), []

    def note(phase, facts):
        if phase == "start":
            walked.append(sum(len(gc.get_objects(age)) for age in range(facts["generation"] + 1)))

    gc.collect()
    gc.freeze()
    gc.callbacks.append(note)
    try:
        assert (await post(http, route, body))[0] == 400
        gc.collect()
    finally:
        gc.callbacks.remove(note)
        gc.unfreeze()
    assert max(walked) < 10_000
    assert gc.isenabled()


def test_only_the_first_bad_tool_has_its_faults_listed():
    """pydantic builds all the faults in one call, which holds the GIL."""
    tool = {"function": {"name": "f"} | {f"key{i}": 1 for i in range(1000)}}
    with pytest.raises(ApiError, match="There are 984 more faults"):
        ChatRequest.parse(compact(HELLO | {"tools": [tool] * 128}))


async def test_more_calls_than_the_context_holds_are_not_rendered(http, monkeypatch):
    rendered = spy(monkeypatch, Turn, "for_template", id)
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * CONTEXT}
    _, reply = await post(http, CHAT, {"messages": [message]})
    assert (reply["error"]["code"], rendered) == ("context_length_exceeded", [])


async def test_a_keys_burst_of_bodies_holds_up_another_keys_by_only_a_few():
    workers, may_go, order = Workers(), threading.Event(), []

    def send(key):
        def work(body):
            may_go.wait()
            order.append(body)

        return asyncio.create_task(workers.run(replace(ANYONE, key=key), work, key))

    sent = [send(b"busy") for _ in range(100)] + [send(b"other")]
    await asyncio.sleep(0)
    may_go.set()
    await asyncio.gather(*sent)
    assert order.index(b"other") <= 2


async def test_a_burst_of_bodies_is_parsed_while_the_event_loop_is_busy():
    workers, all_parsed = Workers(), threading.Event()
    sent = [asyncio.create_task(workers.run(ANYONE, len, b"")) for _ in range(100)]
    sent.append(asyncio.create_task(workers.run(ANYONE, lambda _: all_parsed.set(), b"")))
    await asyncio.sleep(0)
    assert all_parsed.wait(5)
    await asyncio.gather(*sent)


async def test_the_body_of_a_client_that_has_gone_is_not_parsed():
    workers, may_go, parsed = Workers(), threading.Event(), []
    first = asyncio.create_task(workers.run(ANYONE, lambda _: may_go.wait(5), b""))
    gone = asyncio.create_task(workers.run(ANYONE, parsed.append, b"gone"))
    await asyncio.sleep(0)
    gone.cancel()
    await asyncio.wait([gone])
    may_go.set()
    await asyncio.gather(first, workers.run(ANYONE, parsed.append, b"stays"))
    assert parsed == [b"stays"]


# Prompts


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (COMPLETIONS, {"prompt": DIGITS}),
        (COMPLETIONS, {"prompt": "<end>" + " \t" * 5000 + DIGITS}),
        (COMPLETIONS, {"prompt": " \t" * 1_000_000}),
        (CHAT, {"messages": [{"role": "user", "content": DIGITS}]}),
        (CHAT, {"messages": [{"role": "user", "content": DIGITS[:100]}] * 2000}),
    ],
    ids=["digits", "a misleading start", "whitespace", "one message", "many messages"],
)
async def test_a_prompt_far_past_the_context_is_not_tokenized_whole(
    http, vocabulary, monkeypatch, route, body
):
    characters = spy(monkeypatch, vocabulary, "encode", lambda text, *_: len(text))
    status, reply = await post(http, route, body)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert sum(characters) < 20 * CONTEXT < len(DIGITS) / 3


RUNS = st.tuples(
    st.sampled_from(["=", "7", " ", "\n ", "<end>", " quick", "the", "日本語", "🙂"]),
    st.sampled_from([1, 3, 700, 9000]),
)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=30)
@given(st.lists(RUNS, min_size=1, max_size=4))
def test_a_prompt_that_just_fits_gets_the_tokenizers_own_tokens(vocabulary, runs):
    text = "".join(piece * count for piece, count in runs)
    tokens = vocabulary.backend.encode(text).ids
    assert tokenize([text], vocabulary, context=len(tokens) + 1)[0] == [tokens]
    with pytest.raises(ApiError, match=f"has {len(tokens)} tokens"):
        tokenize([text], vocabulary, context=len(tokens))


@pytest.mark.parametrize("text", [" \t" * 9000 + "<end>", "<end>" + " \t" * 9000], ids=len)
def test_whitespace_that_a_token_swallows_does_not_count(vocabulary, text):
    (tokens,), _ = tokenize([text], vocabulary, context=2)
    assert tokens == [vocabulary.special["<end>"]]


async def test_a_short_request_does_not_wait_behind_long_prompts(http, vocabulary, monkeypatch):
    short_one_answered = threading.Event()
    started = []

    def hold_if_long(text, *_):
        if text == DIGITS:
            started.append(threading.current_thread())
            short_one_answered.wait()

    spy(monkeypatch, vocabulary, "tokens_at_least", hold_if_long)
    long = asyncio.gather(*(post(http, COMPLETIONS, {"prompt": DIGITS}) for _ in range(8)))
    try:
        async with asyncio.timeout(60):  # The deadline only ends a hang.
            while (await (await http.get("/health")).json())["requests"] < 8 or not started:
                continue
            assert (await post(http, CHAT, HELLO))[0] == 200
    finally:
        short_one_answered.set()
    assert [status for status, _ in await long] == [400] * 8
    assert len(set(started)) == 1, "they are tokenized one at a time, so memory stays flat"


# Replies


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, HELLO | {"logprobs": True, "top_logprobs": 20, "n": 4}),
        (COMPLETIONS, {"prompt": "a", "logprobs": 20, "n": 2}),
        (COMPLETIONS, {"prompt": "a", "logprobs": 20, "n": 2, "stream": True}),
    ],
    ids=["chat", "completion", "stream"],
)
async def test_a_large_reply_is_built_a_little_at_each_turn_of_the_loop(
    http, backend, vocabulary, loop_turn, monkeypatch, route, fields
):
    steps = [(backend, "create"), (Detokenizer, "push"), (vocabulary, "bytes_of")]
    turns = [spy(monkeypatch, *step, lambda *_: loop_turn()) for step in steps]
    reply = await (await http.post(route, json=fields | {"max_tokens": 400})).text()
    sessions, tokens, entries = (max(Counter(seen).values()) for seen in turns)
    assert len(turns[2]) > fields["n"] * 400 * 21
    assert sessions == 1
    assert tokens <= 2 * MAX_DELTA_TOKENS
    assert entries < 400 * 21 / 2
    assert reply.count('"finish_reason": "length"') == fields["n"]
    if route == CHAT:
        choices = json.loads(reply)["choices"]
        assert [len(choice["logprobs"]["content"]) for choice in choices] == [400] * 4


async def test_no_session_is_created_after_its_answer_was_refused(http, backend, monkeypatch):
    attempts = []

    def refuse(request):
        attempts.append(request)
        raise BadContract("no verifier can take it")

    monkeypatch.setattr(backend, "create", refuse)
    assert (await post(http, CHAT, HELLO | {"n": 32}))[0] == 400
    for _ in range(200):
        await asyncio.sleep(0)
    assert len(attempts) < 8


@pytest.mark.parametrize("length", [0, 1, MAX_DELTA_TOKENS, 3 * MAX_DELTA_TOKENS + 1])
def test_the_fragments_of_a_reply_add_up_to_its_json(length):
    def reply():
        choices = ({"é": PerToken({"a": [i]} for i in range(length)), "b": {}} for _ in range(2))
        return {"choices": choices, "none": iter([]), "usage": None}

    assert "".join(json_fragments(reply())) == to_json(reply())
