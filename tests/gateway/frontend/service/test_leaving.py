"""What becomes of an answer when its client goes away or its front end stops."""

import asyncio
import logging
import re

import pytest
from aiohttp.test_utils import TestClient, TestServer

from sdcp.frontend.server.api import Api
from sdcp.frontend.tenants.access import Keys
from sdcp.runtime.tuning import Timing
from sdcp.tenancy.tenants import parse_key_list
from tests.gateway.frontend.streams import BODIES, CHAT, events_in, every_route, text_of, until

pytestmark = pytest.mark.usefixtures("short_waits")


def counted_tokens(caplog):
    return [getattr(line, "completion_tokens", 0) for line in caplog.records]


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
    api = Api(node, service, keys := Keys(parse_key_list("old name=x").tenants))
    async with TestClient(TestServer(api.application())) as http:
        body, headers = CHAT | {"stream": True}, {"Authorization": "Bearer old"}
        reply = await http.post("/v1/chat/completions", json=body, headers=headers)
        await until(lambda: backend.has_waiting_reader)
        keys.replace(parse_key_list("new name=x").tenants)
        *received, (_, refusal) = events_in(await asyncio.wait_for(reply.text(), 5))
        backend.committed = None
        headers = {"Authorization": "Bearer new", "Last-Event-ID": received[-1][0]}
        rest = await http.post("/v1/chat/completions", json=body, headers=headers)
        received += events_in(await rest.text())
    assert (refusal["error"]["code"], len(text_of(received))) == ("invalid_api_key", 20)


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
