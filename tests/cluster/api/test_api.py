"""The OpenAI API, through the real `openai` package."""

import asyncio
from codecs import getincrementaldecoder

import openai
import pytest

from sdcp.protocol.stored.records import Failure
from tests import tiny_models
from tests.cluster.harness import CONTEXT, eventually

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.api}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
async def async_client(cluster):
    async with openai.AsyncOpenAI(base_url=f"{cluster.api}/v1", api_key="unused") as client:
        yield client


def test_streamed_and_whole_answers_agree(client):
    (model,) = client.models.list()
    request = {"model": model.id, "messages": HELLO, "max_tokens": 30, "temperature": 0}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert last.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 30


def test_a_model_is_found_by_its_name(client, cluster):
    assert client.models.retrieve(cluster.target).max_model_len == CONTEXT


def test_the_stream_helper_assembles_n_choices_and_a_reply_goes_back_as_history(client, cluster):
    request = {"model": cluster.target, "messages": HELLO, "max_completion_tokens": 20}
    request |= {"n": 3, "seed": 5, "extra_body": {"ignore_eos": True, "top_k": 50}}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    texts = [choice.message.content for choice in whole.choices]
    assert [choice.message.content for choice in streamed.choices] == texts
    assert ([choice.index for choice in whole.choices], len(set(texts))) == ([0, 1, 2], 3)
    assert whole.usage.completion_tokens == 60

    alone = client.chat.completions.create(**request | {"n": 1})
    assert (alone.choices[0], alone.usage.prompt_tokens) == (
        whole.choices[0],
        whole.usage.prompt_tokens,
    )
    history = [*HELLO, whole.choices[0].message.model_dump(), *HELLO]
    assert client.chat.completions.create(**request | {"messages": history}).choices


async def test_several_prompts_in_one_request(async_client, cluster):
    request = {"model": cluster.target, "max_tokens": 10, "temperature": 0}
    prompts = [[1, 2, 3], "abcd"]
    both = await async_client.completions.create(**request, prompt=prompts, n=2)
    each = [await async_client.completions.create(**request, prompt=p) for p in prompts]
    expected = [answer.choices[0].text for answer in each for _ in range(2)]
    assert [choice.text for choice in both.choices] == expected
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (7, 40)


@pytest.mark.parametrize("temperature", [0, 1.5])
async def test_logprobs_are_the_targets_before_any_sampling(async_client, cluster, temperature):
    extras = {"ignore_eos": True, "sdcp": {"token_ids": True}}
    request = {"model": cluster.target, "temperature": temperature, "extra_body": extras}
    answer = await async_client.completions.create(
        **request, prompt=[1, 2], max_tokens=300, logprobs=3
    )
    tokens, logprobs = answer.choices[0].token_ids, answer.choices[0].logprobs
    rows = tiny_models.reference_logits(cluster.target, [1, 2, *tokens[:-1]])[1:].log_softmax(1)
    expected = [float(row[token]) for row, token in zip(rows, tokens, strict=True)]
    assert logprobs.token_logprobs == pytest.approx(expected, abs=tiny_models.EPSILON)
    for row, best in zip(rows, logprobs.top_logprobs, strict=True):
        expected = pytest.approx(row.topk(3).values.tolist(), abs=tiny_models.EPSILON)
        assert sorted(best.values(), reverse=True)[:3] == expected


async def test_chat_logprobs_spell_the_text(async_client, cluster):
    request = {"model": cluster.target, "messages": HELLO, "max_tokens": 40, "temperature": 0}
    request |= {"logprobs": True, "top_logprobs": 2}
    (whole,) = (await async_client.chat.completions.create(**request)).choices
    stream = await async_client.chat.completions.create(**request, stream=True)
    entries = [entry async for chunk in stream for entry in chunk.choices[0].logprobs.content]
    assert entries == whole.logprobs.content
    spelled = b"".join(bytes(entry.bytes) for entry in entries)
    assert getincrementaldecoder("utf-8")("replace").decode(spelled) == whole.message.content
    assert all([e.bytes, 2] == [e.top_logprobs[0].bytes, len(e.top_logprobs)] for e in entries)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 33}, "33 choices, and the limit is 32"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"verbosity": "low"}, "verbosity is not supported"),
    ],
)
def test_a_refusal_has_openais_shape(client, cluster, fields, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        client.chat.completions.create(model=cluster.target, messages=HELLO, **fields)
    assert (refusal.value.param, refusal.value.type) == (*fields, "invalid_request_error")


def test_a_body_past_the_limit_is_a_413(client, cluster):
    with pytest.raises(openai.APIStatusError, match=str(4 << 20)) as refusal:
        client.completions.create(model=cluster.target, prompt="a" * (4 << 20))
    assert refusal.value.status_code == 413


def test_a_huge_prompt_is_refused_without_being_tokenized(client, cluster):
    with pytest.raises(openai.BadRequestError, match="has at least"):
        client.completions.create(model=cluster.target, prompt="a" * (1 << 20))
    with pytest.raises(openai.BadRequestError, match="has at least"):
        client.chat.completions.create(
            model=cluster.target, messages=[{"role": "user", "content": ""}] * CONTEXT
        )


def test_choices_that_do_not_all_fit_take_turns(client, cluster):
    reply = client.completions.create(
        model=cluster.target, prompt="a", n=32, max_tokens=30, temperature=0
    )
    assert (len(reply.choices), len({choice.text for choice in reply.choices})) == (32, 1)


async def test_delivered_tokens_and_usage_equal_the_limit(cluster):
    for limit in range(1, 13):
        answer = await cluster.stream([1, 2, 3], limit)
        assert len(answer.tokens) == answer.usage["completion_tokens"] == limit


async def test_a_stop_string_ends_the_answer(cluster):
    text = (await cluster.stream([4, 5], 60)).text
    stop = next(character for character in text[5:] if character.isascii())
    answer = await cluster.stream([4, 5], 60, stop=stop)
    assert (answer.text, answer.finish_reason) == (text.partition(stop)[0], "stop")


async def test_the_stop_token_is_counted_and_not_shown(cluster):
    for seed in range(50):
        answer = await cluster.stream([4], 200, temperature=2, seed=seed, ignore_eos=False)
        if answer.finish_reason != "length":
            break
    assert (answer.tokens.index(tiny_models.EOS), answer.finish_reason) == (
        len(answer.tokens) - 1,
        "stop",
    )
    assert "<|im_end|>" not in answer.text


async def test_unseeded_answers_vary(cluster):
    answers = [await cluster.stream([1, 2], 12, temperature=1) for _ in range(20)]
    assert len({answer.text for answer in answers}) > 10


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("", "empty"),
        ([-1], "Token ids"),
        ([tiny_models.VOCAB], "Token ids"),
        ([1] * (CONTEXT + 1), f"context length is {CONTEXT} tokens.* has {CONTEXT + 1} tokens"),
    ],
)
def test_a_bad_prompt_is_a_400(client, cluster, prompt, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.completions.create(model=cluster.target, prompt=prompt)


def test_an_unknown_model_is_a_404(client):
    with pytest.raises(openai.NotFoundError, match=r"The models are: .*target"):
        client.chat.completions.create(model="gpt-4", messages=HELLO)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_hang_up_frees_the_session_and_its_pages(cluster, stream):
    await cluster.idle()

    async def ask():
        body = {"prompt": [1], "max_tokens": CONTEXT, "ignore_eos": True, "stream": stream}
        async with cluster.post("/v1/completions", body) as response:
            await response.read()

    async def running():
        async with cluster.console() as console:
            return [
                s.session for s in await console.routers.sessions() if not (s.finish or s.at_rest)
            ]

    request = asyncio.create_task(ask())
    (session,) = await eventually(running)
    request.cancel()
    await cluster.idle()
    if not stream:  # Its client never had an id to resume by.
        assert (await cluster.history(session)).records[-1] == Failure(epoch=1, reason="cancelled")


async def test_a_burst_past_every_verifiers_limit_is_served_whole(cluster):
    answers = await asyncio.gather(*(cluster.stream([n], 20) for n in range(100)))
    assert {(answer.error, len(answer.tokens)) for answer in answers} == {(None, 20)}
