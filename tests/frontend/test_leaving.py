"""Streams that fall silent, clients that go away, and a front end that is full or stopping."""

import asyncio
import json
import logging
import re
from contextlib import asynccontextmanager

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from sdcp.frontend import sending, service
from sdcp.frontend.access import Keys
from sdcp.frontend.api import Api
from sdcp.frontend.fair_queue import FairQueue
from sdcp.frontend.request_record import RECORD, RequestRecord
from sdcp.ports import Response
from sdcp.protocol.extensions import UNKNOWN_MODEL
from sdcp.protocol.problems import BadContract, Overloaded, Unavailable
from sdcp.tenants import parse_keys
from sdcp.tuning import Limits, Timing

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "max_tokens": 20}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "a", "max_tokens": 20},
    "/v1/responses": {"input": "a", "max_output_tokens": 20},
}
every_route = pytest.mark.parametrize("route", BODIES)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch, node):
    node.timing = Timing(finish_s=0.05)
    for module in (sending, service):
        monkeypatch.setattr(module, "KEEP_ALIVE_S", 0.02)


@pytest.fixture
def serving(node, service):
    @asynccontextmanager
    async def serving(keys=""):
        application = Api(node, service, Keys(parse_keys(keys))).application()
        async with TestClient(TestServer(application, handler_cancellation=True)) as http:
            yield http

    return serving


async def until(condition):
    async with asyncio.timeout(5):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def events_in(text):
    fields = [dict(line.split(": ", 1) for line in e.splitlines()) for e in text.split("\n\n") if e]
    return [(own.get("id"), json.loads(own["data"])) for own in fields if own["data"] != "[DONE]"]


def text_of(events):
    choices = [choice for _, data in events for choice in data.get("choices", [])]
    pieces = [choice.get("text") or choice.get("delta", {}).get("content") for choice in choices]
    return "".join(filter(None, pieces + [data.get("delta") for _, data in events]))


def counted_tokens(caplog):
    return [getattr(line, "completion_tokens", 0) for line in caplog.records]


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
    node.timing, backend.refusal = Timing(), Unavailable("no verifier of this model is up")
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
    refused = count_refusals(backend, monkeypatch, ("sessions", "sessions-v2"), problem)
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


async def test_a_stream_gets_bytes_while_its_grammar_waits_to_be_checked(
    http, vocabulary, monkeypatch
):
    is_checked = asyncio.Event()
    monkeypatch.setattr(vocabulary.grammars, "check", lambda *_: is_checked.wait())
    async with asyncio.timeout(5):
        body = CHAT | {"stream": True, "guided_regex": "a+"}
        reply = await http.post("/v1/chat/completions", json=body)
        await reply.content.readuntil(b": keep-alive\n")
    is_checked.set()
    assert text_of(events_in((await reply.content.read()).decode()))


@every_route
async def test_a_dropped_stream_is_resumed_and_counted_once(serving, backend, route, caplog):
    caplog.set_level(logging.INFO, "sdcp.access")
    body, backend.committed = BODIES[route] | {"stream": True}, 8
    async with serving() as http:
        reply, received = await http.post(route, json=body), []
        while len(text_of(received)) < 8:
            received += events_in((await reply.content.readuntil(b"\n\n")).decode())
        reply.close()
        await until(lambda: backend.suspended)
        assert not backend.cancelled
        backend.committed = None
        for _ in range(2):
            rest = await http.post(route, json=body, headers={"Last-Event-ID": received[-1][0]})
            whole = text_of(received + events_in(await rest.text()))
            assert whole == text_of(events_in(await (await http.post(route, json=body)).text()))
    assert len(whole) == 20
    assert counted_tokens(caplog) == [8, 12, 20, 0, 20]


async def test_resuming_takes_a_place_of_its_key_and_none_of_its_rate(serving, backend):
    backend.committed, body = 8, CHAT | {"stream": True}
    async with serving("a concurrent_requests=1 requests_per_minute=2") as http:
        http.session.headers["Authorization"] = "Bearer a"
        urls = []
        for _ in range(2):
            reply = await http.post("/v1/chat/completions", json=body)
            urls.append(f"/v1/chat/completions/{reply.headers['X-Request-Id']}?stream=true")
            reply.close()
            await until(lambda: len(backend.suspended) == len(urls))
        assert [reply.status for reply in [await http.get(url) for url in urls]] == [200, 429]


async def test_a_second_reader_needs_a_place_once_the_first_has_gone(serving, backend, monkeypatch):
    backend.committed, body, output = 8, CHAT | {"stream": True}, backend.output

    def idle_if_suspended(request, start):
        is_busy = request.session not in backend.suspended
        return output(request, start).model_copy(update={"busy": is_busy})

    monkeypatch.setattr(backend, "output", idle_if_suspended)
    async with serving("a concurrent_requests=1") as http:
        http.session.headers["Authorization"] = "Bearer a"
        first = await http.post("/v1/chat/completions", json=body)
        second = await http.get(f"/v1/chat/completions/{first.headers['X-Request-Id']}?stream=true")
        await second.content.readuntil(b"\n\n")
        first.close()
        await until(lambda: backend.resumed)
        assert (await http.post("/v1/chat/completions", json=body)).status == 429


async def test_a_revoked_key_loses_its_open_stream_and_its_successor_gets_the_rest(
    node, service, backend
):
    node.timing, backend.committed = Timing(check_s=0.01), 8
    api = Api(node, service, keys := Keys(parse_keys("old name=x")))
    async with TestClient(TestServer(api.application())) as http:
        body, headers = CHAT | {"stream": True}, {"Authorization": "Bearer old"}
        reply = await http.post("/v1/chat/completions", json=body, headers=headers)
        await until(lambda: backend.has_waiting_reader)
        keys.replace(parse_keys("new name=x"))
        *received, (_, refusal) = events_in(await asyncio.wait_for(reply.text(), 5))
        backend.committed = None
        headers = {"Authorization": "Bearer new", "Last-Event-ID": received[-1][0]}
        rest = await http.post("/v1/chat/completions", json=body, headers=headers)
        received += events_in(await rest.text())
    assert (refusal["error"]["code"], len(text_of(received))) == ("invalid_api_key", 20)


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key"])
async def test_named_users_of_one_key_share_no_cached_prefix(http, backend, field):
    scopes = []
    for name in ("ada", "ada", "bob", None):
        await http.post("/v1/chat/completions", json=CHAT | {field: name})
        scopes.append(backend.last.contract.scope)
    assert (scopes[0] == scopes[1], len(set(scopes))) == (True, 3)


async def test_a_key_has_one_turn_at_a_model_whichever_users_it_names(serving, backend):
    marks = []
    async with serving("a name=x\nb name=x\nc") as http:
        for key, user in ("a", "ada"), ("a", "bob"), ("b", None), ("c", "ada"):
            headers = {"Authorization": f"Bearer {key}"}
            await http.post("/v1/chat/completions", json=CHAT | {"user": user}, headers=headers)
            marks.append(backend.last.options.tenant)
    assert marks[0] == marks[1] == marks[2] != marks[3]


async def test_a_client_that_hangs_up_before_it_has_an_id_cancels_its_answer(serving, backend):
    backend.committed = 3
    async with serving() as http:
        asking = asyncio.ensure_future(http.post("/v1/chat/completions", json=CHAT))
        await until(lambda: backend.sessions)
        asking.cancel()
        await until(lambda: backend.cancelled)
    assert not backend.suspended


async def test_by_default_a_stopping_front_end_finishes_its_answers(
    serving, node, service, backend
):
    node.timing, backend.committed = Timing(), 8
    async with serving() as http:
        whole = asyncio.ensure_future(http.post("/v1/chat/completions", json=CHAT))
        streamed = await http.post("/v1/chat/completions", json=CHAT | {"stream": True})
        await until(lambda: len(backend.sessions) == 2)
        stopping = asyncio.create_task(http.app.shutdown())
        await until(lambda: service.closing)
        backend.has_waiting_reader = False
        await until(lambda: backend.has_waiting_reader or backend.suspended)
        backend.committed = None
        await stopping
        assert len(text_of(events_in(await streamed.text()))) == 20
        assert (await (await whole).json())["usage"]["completion_tokens"] == 20
    assert not backend.suspended


@every_route
@pytest.mark.parametrize("stream", [True, False])
async def test_past_the_bound_a_stopping_front_end_hands_its_answers_on(
    serving, backend, route, stream
):
    backend.committed = 8
    async with serving() as http:
        asking = asyncio.ensure_future(http.post(route, json=BODIES[route] | {"stream": stream}))
        await until(lambda: backend.has_waiting_reader)
        await http.app.shutdown()
        async with asyncio.timeout(5):
            reply = await asking
            text = await reply.text()
    assert f"The answer {reply.headers['X-Request-Id']} is kept" in text
    assert '"code": "front_end_stopping"' in text
    assert (reply.status, list(backend.suspended.values())) == (200 if stream else 503, [8])
    assert not backend.cancelled


@every_route
async def test_an_unstored_answer_that_was_not_streamed_resumes_by_the_id_in_its_error(
    http, service, backend, route
):
    backend.committed, body = 8, BODIES[route] | {"store": False}
    asking = asyncio.ensure_future(http.post(route, json=body))
    await until(lambda: backend.has_waiting_reader)
    service.open.interrupt()
    message = (await (await asking).json())["error"]["message"]
    await service.open.wait_for_routers()
    service.open.is_interrupted, backend.committed = False, None
    headers = {"Last-Event-ID": re.search(r"or with (\S+)", message)[1]}
    rest = await http.post(route, json=body, headers=headers)
    assert len(text_of(events_in(await rest.text()))) == 20


async def test_a_stopping_front_end_reads_a_background_answer_to_its_end(
    serving, node, backend, caplog
):
    caplog.set_level(logging.INFO, "sdcp.access")
    node.timing, backend.committed = Timing(finish_s=5), 8
    async with serving() as http:
        await http.post("/v1/responses", json=BODIES["/v1/responses"] | {"background": True})
        asyncio.get_running_loop().call_later(0.1, setattr, backend, "committed", None)
    assert (counted_tokens(caplog), backend.suspended) == ([20], {})


async def test_a_stopping_front_end_hands_on_the_count_of_a_background_answer(serving, backend):
    backend.committed = 8
    async with serving() as http:
        await http.post("/v1/responses", json=BODIES["/v1/responses"] | {"background": True})
        await until(lambda: backend.has_waiting_reader)
    assert list(backend.suspended.values()) == [8]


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


async def test_keys_take_turns_and_a_session_that_leaves_gives_up_its_turn():
    queue, places, order = FairQueue(), 0, []

    async def ask(key):
        nonlocal places
        if not places:
            raise Overloaded("full")
        places -= 1
        order.append(key)

    keys = [b"a"] * 6 + [b"b"] * 3 + [b"c"]
    tasks = [asyncio.create_task(queue.run(key, lambda key=key: ask(key))) for key in keys]
    await until(lambda: len(queue) == len(keys))
    tasks.pop(6).cancel()
    for served in range(1, len(tasks) + 1):
        places = 1
        await until(lambda served=served: len(order) == served)
    assert b"".join(order) == b"acababaaa"


@pytest.mark.parametrize("field", ["cache_salt", "user", "safety_identifier", "prompt_cache_key"])
@every_route
async def test_only_requests_of_one_named_user_share_an_author(serving, backend, route, field):
    async with serving("a\nb") as http:

        async def author(key="a", **fields):
            headers = {"Authorization": f"Bearer {key}"}
            assert (await http.post(route, json=BODIES[route] | fields, headers=headers)).ok
            return backend.last.options.author

        ada, other = await author(**{field: "ada"}), "cache_salt" if field == "user" else "user"
        assert ada is not None
        assert await author(**{field: "ada"}) == ada
        assert await author() is await author(**{field: "ada"}, store=False) is None
        others = [
            await author(**{field: "bob"}),
            await author("b", **{field: "ada"}),
            await author(**{field: "ada", other: "x"}),
            await author(**{other: "ada"}),
        ]
        assert len({ada, *others}) == 5
