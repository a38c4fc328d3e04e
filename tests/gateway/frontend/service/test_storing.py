"""Which answers are stored, how they are deleted, and what `store: false` leaves behind."""

import asyncio
import json

import openai
import pytest

from sdcp.runtime.ports import NoAnswer

CHAT = "/v1/chat/completions"
HELLO = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}
ASK = {"model": "tiny", "input": "Hello", "max_output_tokens": 20}
BACKGROUND = {"sdcp": {"background": True}}


async def settle(service):
    """Wait until no request holds an answer, and the routers have heard of that."""
    while service.open._of_requests:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await service.open.wait_for_routers()


@pytest.mark.parametrize(
    ("path", "body", "stored", "in_memory"),
    [
        (CHAT, HELLO, False, None),
        (CHAT, HELLO | {"store": True, "n": 2}, True, None),
        (CHAT, HELLO | BACKGROUND, True, None),
        (CHAT, HELLO | BACKGROUND | {"store": False}, False, True),
        (CHAT, HELLO | {"store": True, "prompt_cache_retention": "in_memory"}, True, True),
        ("/v1/completions", {"prompt": "Hello"} | BACKGROUND, True, None),
        ("/v1/responses", ASK, True, None),
        ("/v1/responses", ASK | {"prompt_cache_retention": "in_memory"}, True, True),
        ("/v1/responses", ASK | {"store": False}, False, True),
    ],
)
async def test_what_a_request_asks_to_have_stored(http, backend, path, body, stored, in_memory):
    assert (await http.post(path, json=body)).status == 200
    asked = {(own.stored, own.options.in_memory) for own in backend.sessions.values()}
    assert asked == {(stored, in_memory)}


async def test_deleting_a_chat_removes_every_choice_and_the_first_last(client, backend):
    chat = await client.chat.completions.create(**HELLO, n=3, store=True)
    deleted = await client.chat.completions.delete(chat.id)
    assert (deleted.id, deleted.object, deleted.deleted) == (
        chat.id,
        "chat.completion.deleted",
        True,
    )
    assert sorted(backend.deleted) == sorted(backend.sessions)
    assert backend.sessions[backend.deleted[-1]].memo
    for again in (client.chat.completions.retrieve, client.chat.completions.delete):
        with pytest.raises(openai.NotFoundError, match="30 days"):
            await again(chat.id)


async def test_only_its_owner_deletes_a_response(serving, backend):
    async with (
        serving("mine\ntheirs") as server,
        openai.AsyncOpenAI(base_url=str(server.make_url("/v1")), api_key="mine") as mine,
    ):
        name = (await mine.responses.create(**ASK)).id
        with pytest.raises(openai.NotFoundError):
            await mine.with_options(api_key="theirs").responses.delete(name)
        assert not backend.deleted
        reply = (await mine.responses.with_raw_response.delete(name)).http_response
        assert reply.json() == {"id": name, "object": "response", "deleted": True}
        with pytest.raises(openai.BadRequestError, match="no such answer"):
            await mine.responses.create(**ASK, previous_response_id=name)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), [(CHAT, HELLO | {"n": 2}), ("/v1/responses", ASK)])
async def test_an_answer_goes_once_delivered_if_store_is_false(
    http, service, backend, path, body, stream
):
    await (await http.post(path, json=body | {"stream": stream})).read()
    await settle(service)
    assert not backend.deleted
    kept = set(backend.sessions)
    await (await http.post(path, json=body | {"stream": stream, "store": False})).read()
    await settle(service)
    assert sorted(backend.deleted) == sorted(backend.sessions.keys() - kept)


@pytest.fixture
def hang_up(http, service, backend, monkeypatch):
    """A function that breaks off a stream with `store: false`, and gives its id and first lines."""
    has_hung_up, send = asyncio.Event(), backend.send

    async def pause_halfway(uri, request, timeout_s):
        if int(request.query.get("from", 1)) > 10:
            await has_hung_up.wait()
            await asyncio.sleep(0.01)
        return await send(uri, request, timeout_s)

    async def hang_up(path, body):
        reply = await http.post(path, json=body | {"stream": True, "store": False})
        first = (await reply.content.readuntil(b"\n\n")).decode()
        reply.close()
        has_hung_up.set()
        await settle(service)
        return reply.headers["X-Request-Id"], first

    backend.round_tokens = 1
    monkeypatch.setattr(backend, "send", pause_halfway)
    return hang_up


async def test_such_a_stream_resumes_if_it_broke_but_is_never_fetched(
    http, service, backend, hang_up
):
    name, first = await hang_up(CHAT, HELLO)
    for query in ("", "?stream=true"):
        assert (await http.get(f"{CHAT}/{name}{query}")).status == 404
    assert not backend.deleted

    last_event = {"Last-Event-ID": first.splitlines()[0].removeprefix("id: ")}
    rest = await (await http.get(f"{CHAT}/{name}", headers=last_event)).text()
    chunks = [json.loads(line[6:]) for line in rest.splitlines() if line.startswith("data: {")]
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    await settle(service)
    assert backend.deleted == list(backend.sessions)
    whole = await (await http.post(CHAT, json=HELLO)).json()
    assert text == whole["choices"][0]["message"]["content"]


async def test_such_an_answer_goes_when_it_is_cancelled(http, service, backend, hang_up):
    name, _ = await hang_up(CHAT, HELLO)
    assert (await http.post(f"{CHAT}/{name}/cancel")).status == 200
    await settle(service)
    assert backend.deleted == list(backend.sessions)


async def test_such_a_response_resumes_too_and_then_goes(http, service, backend, hang_up):
    name, _ = await hang_up("/v1/responses", ASK)
    rest = await http.post("/v1/responses", json=ASK, headers={"Last-Event-ID": f"{name}:0"})
    assert "response.output_text.done" in await rest.text()
    await settle(service)
    assert backend.deleted == list(backend.sessions)


@pytest.mark.parametrize("away", ["request", "attachment", "output", "the catalogue"])
async def test_a_previous_response_that_cannot_be_read_is_not_the_clients_fault(
    client, node, service, backend, monkeypatch, away
):
    name, send = (await client.responses.create(**ASK)).id, backend.send

    async def fail(uri, request, timeout_s):
        if request.path.endswith(away):
            raise NoAnswer("the router is away")
        return await send(uri, request, timeout_s)

    monkeypatch.setattr(backend, "send", fail)
    node.timing = node.timing.model_copy(update={"stall_s": 0.05})
    if away == "the catalogue":  # It is all that knows the response's tokenizer.
        first = backend.last
        contract = first.contract.model_copy(update={"tokenizer": b"\x07" * 32})
        backend.sessions[first.session] = first.model_copy(update={"contract": contract})
    with pytest.raises(openai.InternalServerError) as failure:
        await client.responses.create(**ASK, previous_response_id=name)
    assert failure.value.status_code == 503
