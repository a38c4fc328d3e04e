"""Requests that wait: in the queue, for their first token, or for an outage to end."""

import asyncio
import json

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from sdcp.frontend.dialects import dialect
from sdcp.frontend.http import sending
from sdcp.frontend.http.sending import RECORD
from sdcp.frontend.service.request_record import RequestRecord
from sdcp.protocol.extensions.resources import UNKNOWN_MODEL
from sdcp.protocol.wire.problems import BadContract, Overloaded, Unavailable
from sdcp.runtime.ports import Response
from sdcp.runtime.tuning import Limits, Timing
from tests.gateway.frontend.streams import BODIES, CHAT, events_in, every_route, text_of, until

pytestmark = pytest.mark.usefixtures("short_waits")


@every_route
@pytest.mark.parametrize("waits_in", ["the queue", "prefill"])
async def test_a_stream_that_waits_gets_bytes(http, backend, route, waits_in):
    backend.committed, backend.refusal = 0, Overloaded("full") if waits_in == "the queue" else None
    reply = await asyncio.wait_for(http.post(route, json=BODIES[route] | {"stream": True}), 5)
    for _ in range(2):
        await asyncio.wait_for(reply.content.readuntil(b": keep-alive\n"), 5)
    backend.committed = backend.refusal = None
    assert len(text_of(events_in((await reply.content.read()).decode()))) == 20


async def test_a_stream_gets_bytes_while_its_tokens_give_no_events():
    is_written = asyncio.Event()

    async def long_tool_call():
        while not is_written.is_set():
            yield b""
            await asyncio.sleep(0)

    async def stream(request):
        request[RECORD] = RequestRecord("tiny", allowance=None)
        return await sending.send_events(request, long_tool_call(), "an-id")

    (application := web.Application()).router.add_get("/", stream)
    async with TestClient(TestServer(application)) as http:
        reply = await http.get("/")
        try:
            assert await asyncio.wait_for(reply.content.readline(), 5) == b": keep-alive\n"
        finally:
            is_written.set()


async def test_a_stream_gets_bytes_while_its_grammar_waits_to_be_checked(
    http, vocabulary, monkeypatch
):
    is_checked = asyncio.Event()

    async def checked(grammar, _):
        await is_checked.wait()
        return grammar.text

    monkeypatch.setattr(vocabulary.grammars, "checked", checked)
    async with asyncio.timeout(5):
        body = CHAT | {"stream": True, "guided_regex": "a+"}
        reply = await http.post("/v1/chat/completions", json=body)
        await reply.content.readuntil(b": keep-alive\n")
    is_checked.set()
    assert text_of(events_in((await reply.content.read()).decode()))


async def test_the_openai_package_reads_past_those_bytes(client, backend):
    backend.committed = 5
    asyncio.get_running_loop().call_later(0.1, setattr, backend, "committed", None)
    chunks = await client.chat.completions.create(**CHAT, stream=True)
    assert len("".join([chunk.choices[0].delta.content async for chunk in chunks])) == 20


async def test_a_refusal_after_a_long_wait_in_the_queue_comes_as_an_event(client, backend):
    backend.refusal = Overloaded("full")
    chunks = await client.chat.completions.create(**CHAT, stream=True)
    backend.refusal = BadContract("too long")
    with pytest.raises(openai.APIError, match="too long"):
        await anext(chunks)


async def test_by_default_a_stream_that_finds_no_verifier_gets_a_503(
    http, node, backend, monkeypatch
):
    """Clients repeat a request after a 503, and not after an error in a stream."""
    monkeypatch.undo()
    # Both default waits are cut to a fifth, which keeps their order.
    monkeypatch.setattr(dialect, "KEEP_ALIVE_S", dialect.KEEP_ALIVE_S / 5)
    node.timing = Timing(stall_s=Timing().stall_s / 5)
    backend.refusal = Unavailable("no verifier of this model is up")
    reply = await http.post("/v1/chat/completions", json=CHAT | {"stream": True})
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")


def count_refusals(backend, monkeypatch, path, problem):
    """Routers refuse the calls whose path ends so, until they have refused three."""
    refused, send = [], backend.send

    async def refuse(uri, request, timeout_s):
        if request.method == "POST" and request.path.endswith(path) and len(refused) < 3:
            refused.append(request)
            await asyncio.sleep(0.02)
            return Response.of_problem(problem)
        return await send(uri, request, timeout_s)

    monkeypatch.setattr(backend, "send", refuse)
    return refused


@every_route
@pytest.mark.parametrize("problem", [Unavailable("down"), BadContract("unknown", UNKNOWN_MODEL)])
async def test_a_stream_that_began_in_the_queue_outlasts_an_outage(
    http, node, backend, monkeypatch, route, problem
):
    node.timing, backend.refusal = Timing(stall_s=0.01), Overloaded("full")
    reply = await http.post(route, json=BODIES[route] | {"stream": True})
    refused = count_refusals(backend, monkeypatch, ("sessions",), problem)
    backend.refusal = None
    assert (len(text_of(events_in(await reply.text()))), len(refused)) == (20, 3)


async def test_such_a_stream_ends_with_an_error_if_the_outage_lasts_too_long(client, node, backend):
    node.timing, backend.refusal = Timing(stall_s=0.01, outage_s=0.2), Overloaded("full")
    chunks = await client.chat.completions.create(**CHAT, stream=True)
    backend.refusal = Unavailable("down")
    with pytest.raises(openai.APIError, match="down"):
        await asyncio.wait_for(anext(chunks), 5)


async def test_a_resumed_stream_outlasts_an_outage_while_it_takes_over_the_count(
    serving, node, backend, monkeypatch
):
    node.timing, backend.committed = Timing(stall_s=0.01), 8
    async with serving() as http:
        reply = await http.post("/v1/chat/completions", json=CHAT | {"stream": True})
        reply.close()
        await until(lambda: backend.suspended)
        read = backend.read

        def still_running(*arguments):
            found = read(*arguments)
            return found.model_copy(update={"at_rest": False})

        monkeypatch.setattr(backend, "read", still_running)
        refused = count_refusals(backend, monkeypatch, "resume", Unavailable("down"))
        backend.committed = None
        rest = await http.get(f"/v1/chat/completions/{reply.headers['X-Request-Id']}?stream=true")
        assert (len(text_of(events_in(await rest.text()))), len(refused)) == (20, 3)


@pytest.mark.parametrize("chunked", [None, True])
async def test_a_full_queue_refuses_the_key_that_filled_it_and_no_other(
    serving, node, service, backend, chunked
):
    node.limits, backend.refusal = Limits(requests=64), Overloaded("full")
    async with serving("a\nb") as http:

        async def status(key):
            headers = {"Authorization": f"Bearer {key}"}
            route = "/v1/chat/completions"
            return (await http.post(route, json=CHAT, headers=headers, chunked=chunked)).status

        burst = []
        for _ in range(65):
            burst.append(asyncio.create_task(status("a")))
            await until(lambda: service.queued() == len(burst) or burst[-1].done())
        await until(lambda: any(task.done() for task in burst))
        other = asyncio.create_task(status("b"))
        await asyncio.sleep(0.05)
        backend.refusal = None
        assert (sorted(await asyncio.gather(*burst)), await other) == ([200] * 64 + [429], 200)


@pytest.mark.parametrize("sent", [{}, {"chunked": True}, {"compress": "deflate"}])
async def test_a_large_body_takes_several_places_however_it_is_sent(
    serving, node, service, backend, sent
):
    node.limits, backend.refusal = Limits(requests=4), Overloaded("full")
    route, padded = "/v1/chat/completions", json.dumps(CHAT) + " " * (800 << 10)
    async with serving() as http:
        large = asyncio.ensure_future(http.post(route, data=padded, **sent))
        await until(service.queued)
        small = asyncio.ensure_future(http.post(route, json=CHAT))
        await until(lambda: small.done() or service.queued() == 2)
        backend.refusal = None
        assert [(await reply).status for reply in (large, small)] == [200, 429]


@pytest.mark.parametrize(("requests", "choices"), [(2, 32), (90, 1)])
async def test_a_keys_burst_is_served_whole_and_another_key_waits_for_only_a_few(
    serving, service, backend, requests, choices
):
    backend.refusal = Overloaded("full")
    async with serving("a\nb") as http:

        def ask(key, **fields):
            body, headers = CHAT | fields, {"Authorization": f"Bearer {key}"}
            return asyncio.ensure_future(
                http.post("/v1/chat/completions", json=body, headers=headers)
            )

        asked = [ask("a", n=choices, max_tokens=2) for _ in range(requests)]
        await until(lambda: service.queued() == requests * choices)
        asked.append(ask("b", max_tokens=3))
        await until(lambda: service.queued() > requests * choices)
        backend.refusal = None
        assert {reply.status for reply in await asyncio.gather(*asked)} == {200}
    assert [own.contract.max_new for own in backend.sessions.values()].index(3) < 4
