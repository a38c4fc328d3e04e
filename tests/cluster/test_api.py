"""The OpenAI API, through the real `openai` package."""

import asyncio

import openai
import pytest

from sdcp.protocol.records import Failure
from tests import tiny_models
from tests.cluster.harness import CONTEXT, Refused, eventually

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.api}/v1", api_key="unused", max_retries=0) as client:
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
    answer = await cluster.stream([4], CONTEXT, temperature=2, ignore_eos=False)
    for _ in range(10):
        if answer.finish_reason == "length":
            answer = await cluster.stream([4], CONTEXT, temperature=2, ignore_eos=False)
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
        ([1] * (CONTEXT + 1), f"{CONTEXT + 1} tokens, and the context holds {CONTEXT}"),
    ],
)
def test_a_bad_prompt_is_a_400(client, cluster, prompt, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.completions.create(model=cluster.target, prompt=prompt)


def test_an_unknown_model_is_a_404(client):
    with pytest.raises(openai.NotFoundError, match="has one model"):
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
            return [s.session for s in await console.routers.sessions() if s.finish is None]

    request = asyncio.create_task(ask())
    (session,) = await eventually(running)
    request.cancel()
    await cluster.idle()
    assert (await cluster.history(session)).records[-1] == Failure(epoch=1, reason="cancelled")


async def test_overload_is_refused_with_retry_after_and_the_rest_finish(cluster):
    answers = (cluster.stream([n], 200) for n in range(40))
    results = await asyncio.gather(*answers, return_exceptions=True)
    refused = [result for result in results if isinstance(result, Refused)]
    assert {(refusal.status, refusal.retry_after) for refusal in refused} == {(429, "1")}
    assert len(results) - len(refused) >= 16
    assert all(len(result.tokens) == 200 for result in results if result not in refused)
