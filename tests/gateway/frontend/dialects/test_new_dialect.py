"""A new dialect needs nothing but its own code and a place in the list."""

import pytest

from sdcp.frontend.server.api import DIALECTS
from tests.gateway.frontend.dialects.toy import Toy
from tests.gateway.frontend.stand_ins import CONTEXT
from tests.gateway.frontend.streams import events_in


@pytest.fixture
async def http(serving, say, backend):
    say("the quick brown fox")
    backend.round_tokens = 1
    async with serving("key", dialects=[*DIALECTS, Toy]) as http:
        http.session.headers["X-Toy-Key"] = "key"
        yield http


async def test_it_gets_the_session_that_chat_gets(http, backend):
    reply = await http.post("/toy", json={"ask": "Hi", "until": " bro"})
    assert await reply.json() == {"said": "the quick", "until": " bro", "cost": 3}
    assert reply.headers["X-Request-Id"].startswith("toy_")
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    await http.post("/v1/chat/completions", json=chat, headers={"Authorization": "Bearer key"})
    toys, chats = ((s.prompt, s.contract, s.options) for s in backend.sessions.values())
    assert toys == chats


async def test_its_stream_resumes_with_the_notes_that_it_stored(http):
    events = events_in(await (await http.post("/toy", json={"ask": "Hi?", "shout": True})).text())
    assert "".join(text for _, text in events) == "THE QUICK BROWN FOX"
    rest = await http.post("/toy", headers={"Last-Event-ID": events[1][0]})
    assert events_in(await rest.text()) == events[2:]


async def test_every_error_has_its_shape_and_its_names(http):
    async def error(method="POST", key="key", **body):
        return await (
            await http.request(method, "/toy", json=body, headers={"X-Toy-Key": key})
        ).json()

    assert await error(ask=1) == {"oops": 400, "field": "ask"}
    assert await error(ask="7" * CONTEXT) == {"oops": 400, "field": "ask"}
    assert await error(key="wrong") == {"oops": 401, "field": None}
    assert await error("PUT") == {"oops": 405, "field": None}


async def test_no_dialect_finds_anothers_answer(http):
    name = (await http.post("/toy", json={"ask": "Hi"})).headers["X-Request-Id"]
    http.session.headers["Authorization"] = "Bearer key"
    for disguise in (name, name.replace("toy_", "chatcmpl-", 1)):
        assert (await http.get(f"/v1/chat/completions/{disguise}")).status == 404
        assert (await http.delete(f"/v1/chat/completions/{disguise}")).status == 404
    assert (await http.get(f"/dashboard/data/answers/{name}/rounds")).status == 200
