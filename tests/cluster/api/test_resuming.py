"""Streams that outlive a connection or a front end, and the routes of a running answer."""

import asyncio
import json
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from signal import SIGKILL, SIGTERM

import aiohttp
import openai
import pytest

from sdcp.cli.commands.sessions import session_id
from sdcp.protocol.stored.records import PolicyChange, Round
from tests import tiny_models
from tests.cluster.harness import eventually

CHAT = "/v1/chat/completions"
REQUEST = {
    "messages": [{"role": "user", "content": "Hello"}],
    "max_tokens": 400,
    "seed": 3,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}
BACKGROUND = REQUEST | {"sdcp": {"background": True}}


class Listener:
    """What an application has received, over any number of connections."""

    def __init__(self):
        self.last_id = self.answer = self.error = None
        self.chunks = []

    @asynccontextmanager
    async def connect(self, url, body=None):
        headers = {"Last-Event-ID": self.last_id} if self.last_id else {}
        method = "POST" if body else "GET"
        async with aiohttp.request(method, url, json=body, headers=headers) as self._response:
            assert self._response.ok, await self._response.text()
            self.answer = self._response.headers["X-Request-Id"]
            yield

    async def read(self, events=10**6):
        for _ in range(events):
            event = (await self._response.content.readuntil(b"\n\n")).decode()
            fields = dict(line.split(": ", 1) for line in event.splitlines() if line)
            if fields["data"] == "[DONE]":
                return
            chunk = json.loads(fields["data"])
            if not (error := chunk.get("error")):
                self.last_id = fields["id"]
                self.chunks.append(chunk)
            self.error = error

    async def listen(self, url, body=None, events=10**6):
        async with self.connect(url, body):
            await self.read(events)
        return self

    def received(self):
        """All of it, apart from how it was cut into chunks."""
        parts = defaultdict(list)
        for chunk in self.chunks:
            if usage := chunk["usage"]:
                parts["usage"].append(usage["total_tokens"])
            for choice in chunk["choices"]:
                own = parts[choice["index"]]
                own += filter(None, [choice["delta"].get("role"), *choice["delta"]["content"]])
                own += filter(None, [choice["finish_reason"]])
                parts["logprobs", choice["index"]] += (choice["logprobs"] or {}).get("content", [])
        return parts

    def text(self):
        return "".join(c["delta"]["content"] for chunk in self.chunks for c in chunk["choices"])


async def undisturbed_answer(cluster, request):
    """The seed fixes the text, and a tiny target writes it three times as fast without drafts."""
    return await Listener().listen(cluster.api + CHAT, request | {"sdcp": {"speculate": False}})


async def call(method, url, body=None, headers=None):
    async with aiohttp.request(method, url, json=body, headers=headers) as response:
        return response.status, await response.json()


@pytest.mark.parametrize("number", [SIGKILL, SIGTERM])
async def test_a_front_end_ends_and_the_client_resumes_at_another(cluster, number):
    request = REQUEST | {"max_tokens": 200, "n": 2, "logprobs": True, "top_logprobs": 1}
    undisturbed, listener = await undisturbed_answer(cluster, request), Listener()
    async with (
        cluster.another_front_end(SDCP_TIMING__FINISH_S="0.01") as (url, process),
        listener.connect(url + CHAT, request),
    ):
        await listener.read(events=10)
        process.send_signal(number)
        with suppress(aiohttp.ClientPayloadError):
            await listener.read()
    assert 0 < len(listener.text()) < len(undisturbed.text())
    await listener.listen(cluster.api + CHAT, request)
    assert (listener.error, listener.received()) == (None, undisturbed.received())


async def test_a_background_answer_is_read_over_many_connections(cluster):
    request = BACKGROUND | {"max_tokens": 60, "n": 2}
    undisturbed = await Listener().listen(cluster.api + CHAT, request)
    listener = await Listener().listen(cluster.api + CHAT, request, events=1)
    for _ in range(135):  # more than it has events, so the last ones find only [DONE]
        await listener.listen(f"{cluster.api}{CHAT}/{listener.answer}", events=1)
    assert (listener.error, listener.received()) == (None, undisturbed.received())


async def test_a_hang_up_suspends_the_answer_and_the_next_reader_gets_exactly_the_rest(cluster):
    request = REQUEST | {"max_tokens": 600, "n": 2}
    undisturbed = await undisturbed_answer(cluster, request)
    listener = await Listener().listen(cluster.api + CHAT, request, events=5)
    await cluster.idle()
    _, so_far = await call("GET", f"{cluster.api}{CHAT}/{listener.answer}")
    assert (so_far["status"], so_far["usage"]["completion_tokens"] < 1200) == ("in_progress", True)
    assert (await cluster.locate(session_id(listener.answer))).at_rest
    await listener.listen(cluster.api + CHAT, request)
    assert (listener.error, listener.received()) == (None, undisturbed.received())


async def test_a_suspended_answer_can_be_cancelled(cluster):
    request = REQUEST | {"max_tokens": 2000}
    listener = await Listener().listen(cluster.api + CHAT, request, events=2)
    await cluster.idle()
    _, cancelled = await call("POST", f"{cluster.api}{CHAT}/{listener.answer}/cancel")
    await listener.listen(cluster.api + CHAT, request)
    assert (cancelled["status"], listener.error["code"]) == ("cancelled", "answer_cancelled")


async def test_a_front_end_that_is_told_to_stop_finishes_its_answers(cluster):
    request, listener = REQUEST | {"max_tokens": 250}, Listener()
    async with (
        cluster.another_front_end(SDCP_TIMING__DRAIN_S="0.01") as (url, process),
        listener.connect(url + CHAT, request),
    ):
        whole = asyncio.create_task(call("POST", url + CHAT, request | {"stream": False}))
        await listener.read(events=10)
        process.send_signal(SIGTERM)
        await listener.read()
        _, answer = await whole
        assert await process.wait() == 0
    assert (listener.error, listener.text()) == (None, answer["choices"][0]["message"]["content"])


async def test_a_background_answer_ends_at_its_stop_string_with_nobody_reading(cluster):
    text = (await undisturbed_answer(cluster, REQUEST | {"max_tokens": 200})).text()
    request = BACKGROUND | {"max_tokens": 2000, "stop": text[100:110]}
    listener = await Listener().listen(cluster.api + CHAT, request, events=1)
    await cluster.idle()
    assert (await cluster.history(session_id(listener.answer))).records[-1].reason == "cancelled"
    async with openai.AsyncOpenAI(base_url=f"{cluster.api}/v1", api_key="unused") as client:
        answer = await client.chat.completions.retrieve(listener.answer)
    (choice,) = answer.choices
    assert (answer.status, choice.finish_reason) == ("completed", "stop")
    assert choice.message.content == text.partition(request["stop"])[0]


async def test_an_answer_is_fetched_changed_and_cancelled(cluster):
    request = BACKGROUND | {"max_tokens": 2000, "temperature": 2}
    listener = await Listener().listen(cluster.api + CHAT, request, events=3)
    url = f"{cluster.api}{CHAT}/{listener.answer}"
    _, early = await call("GET", url)
    assert (early["status"], early["choices"][0]["finish_reason"]) == ("in_progress", None)
    assert early["choices"][0]["message"]["content"].startswith(listener.text())
    assert (await call("POST", f"{url}/sampling", {"seed": 1}))[0] == 400
    _, changed = await call("POST", f"{url}/sampling", {"top_k": 1})

    async def went_on():
        usage = (await call("GET", url))[1]["usage"]
        return usage["completion_tokens"] > changed["usage"]["completion_tokens"] + 100

    await eventually(went_on)
    _, cancelled = await call("POST", f"{url}/cancel")
    assert (cancelled["status"], cancelled) == ("cancelled", (await call("GET", url))[1])
    assert (await call("POST", f"{url}/sampling", {"top_k": 2}))[0] == 410

    log = await cluster.history(session_id(listener.answer))
    (policy,) = (record for record in log.records if isinstance(record, PolicyChange))
    assert (policy.sampling.top_k, policy.sampling.temperature_milli) == (1, 2000)
    rounds = [record.verdict.emitted for record in log.records if isinstance(record, Round)]
    before, after = (
        [token for emitted in part for token in emitted]
        for part in (rounds[: policy.from_round - 1], rounds[policy.from_round - 1 :])
    )
    tiny_models.assert_greedy(cluster.target, log.opening.prompt + before, after)


async def test_a_greedy_answer_has_no_sampling_to_change(cluster):
    request = REQUEST | {"seed": None, "temperature": 0, "max_tokens": 2}
    listener = await Listener().listen(cluster.api + CHAT, request)
    url = f"{cluster.api}{CHAT}/{listener.answer}/sampling"
    assert (await call("POST", url, {"temperature": 1}))[1]["error"]["code"] == "answer_is_greedy"


async def test_ids_that_name_nothing(cluster):
    answer = (await Listener().listen(cluster.api + CHAT, REQUEST | {"max_tokens": 2})).answer
    paths = [f"{CHAT}/x", f"{CHAT}/chatcmpl-{'A' * 22}", f"/v1/completions/{answer[4:]}"]
    replies = await asyncio.gather(*(call("GET", cluster.api + path) for path in paths))
    assert {body["error"]["code"] for _, body in replies} == {"answer_not_found"}
    for event_id in ("7", f"{answer}:1.1", f"chatcmpl-{'A' * 22}:1"):
        headers = {"Last-Event-ID": event_id}
        assert (await call("GET", f"{cluster.api}{CHAT}/{answer}", None, headers))[0] == 400
