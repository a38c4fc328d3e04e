"""Named keys, their limits, and the access log."""

import asyncio
import hmac
import logging
import re
from contextlib import AsyncExitStack
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from aiohttp.test_utils import TestClient, TestServer

from sdcp.frontend.answer.metadata import AnswerMetadata
from sdcp.frontend.server.api import Api
from sdcp.frontend.tenants import allowance
from sdcp.frontend.tenants.access import Keys
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import BadContract
from sdcp.runtime import metrics
from sdcp.tenancy import meter
from sdcp.tenancy.tenants import Tenant, parse_key_list

PROMPT = [40] * 10


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(s=1000.0)
    monkeypatch.setattr(meter, "now", lambda: clock.s)
    return clock


@pytest.fixture
async def serve(node, service, clock):
    """A function that starts the API with a file's text."""
    async with AsyncExitStack() as stack:

        async def serve(text, **options):
            keys = Keys(parse_key_list(text).tenants)
            application = Api(node, service, keys, **options).application()
            server = TestServer(application, handler_cancellation=True)
            http = await stack.enter_async_context(TestClient(server))

            async def ask(key, path="/v1/completions", **body):
                usual = {"prompt": PROMPT, "max_tokens": 5} if path == "/v1/completions" else {}
                headers = {"Authorization": f"Bearer {key}"}
                return await http.post(path, json=usual | body, headers=headers)

            async def statuses(*keys):
                return [(await ask(key)).status for key in keys]

            return SimpleNamespace(keys=keys, http=http, ask=ask, statuses=statuses)

        yield serve


@pytest.fixture
def logged(caplog):
    """A function that waits for this many lines of the access log."""
    caplog.set_level(logging.INFO, "sdcp.access")

    async def logged(count):
        async with asyncio.timeout(5):
            while len(lines := [r for r in caplog.records if r.name == "sdcp.access"]) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        return lines

    return logged


def test_the_example_of_the_docs_as_editors_save_it():
    page = (Path(__file__).parents[4] / "docs/tenants.md").read_text()
    text = re.search(r"```\n(.*?)```", page, re.DOTALL)[1]
    search, batch, unnamed, operator = sorted(
        parse_key_list(text).tenants.values(), key=lambda tenant: bool(tenant.operator)
    )
    assert operator.is_operator
    assert search == Tenant("search", None, 600, 200_000, 8)
    assert (batch.models, unnamed) == ({"HuggingFaceTB/SmolLM2-1.7B-Instruct"}, Tenant())
    for old, new in (("\n", " \r\n"), ("\n", "\r"), (" ", "\t"), (" ", "\N{NO-BREAK SPACE}")):
        assert parse_key_list(text.replace(old, new)).tenants == parse_key_list(text).tenants


async def test_requests_come_back_evenly_and_a_refused_one_costs_nothing(serve, clock):
    api = await serve("a requests_per_minute=2\nb requests_per_minute=2\nc")
    assert await api.statuses(*"aaaaabccc") == [200, 200, 429, 429, 429, 200, 200, 200, 200]
    clock.s += 20
    refusal = await api.ask("a")
    assert (await refusal.json())["error"]["code"] == "rate_limit_exceeded"
    assert refusal.headers["Retry-After"] == "10"
    figures = [refusal.headers.get(name) for name in allowance.RATE_LIMIT_HEADERS]
    assert figures == ["2", "0", "40s", None, None, None]
    clock.s += 10.01
    assert await api.statuses(*"aa") == [200, 429]
    clock.s += 3600
    assert await api.statuses(*"aaa") == [200, 200, 429]


async def test_every_route_that_starts_an_answer_counts(serve):
    api = await serve("a requests_per_minute=1")
    assert await api.statuses("a") == [200]
    chat = await api.ask("a", "/v1/chat/completions", messages=[{"role": "user", "content": "x"}])
    assert (chat.status, (await api.ask("a", "/v1/responses", input="x")).status) == (429, 429)


async def test_an_answer_may_overdraw_the_tokens_and_the_next_waits(serve, clock):
    api = await serve("a tokens_per_minute=60")
    reply = await api.ask("a", max_tokens=40, n=2)
    assert (await reply.json())["usage"]["total_tokens"] == 90
    assert reply.headers["x-ratelimit-remaining-tokens"] == "0"
    clock.s += 35
    assert (await api.ask("a")).headers["Retry-After"] == "5"
    clock.s += 5.01
    assert await api.statuses("a") == [200]


async def test_a_prompt_that_can_never_fit_is_not_retried(serve, logged, backend):
    api = await serve("a tokens_per_minute=9")
    async with openai.AsyncOpenAI(base_url=str(api.http.make_url("/v1")), api_key="a") as client:
        with pytest.raises(openai.RateLimitError, match=r"9 tokens a minute.* has 10"):
            await client.completions.create(model="tiny", prompt=PROMPT)
    assert (len(await logged(1)), backend.sessions) == (1, {})


async def test_a_request_that_the_cluster_refuses_keeps_no_tokens_and_no_place(serve, backend):
    api = await serve("a tokens_per_minute=100 concurrent_requests=1 requests_per_minute=3")

    async def refuse(*_):
        raise BadContract("too long")

    backend.send = refuse
    assert (await api.ask("a")).headers["x-ratelimit-remaining-tokens"] == "100"
    del backend.send
    assert (await api.ask("a", max_tokens=-1)).status == 400
    assert await api.statuses("a") == [200]


async def test_a_stream_holds_its_place_until_the_client_hangs_up(serve, held, logged):
    api = await serve("a name=x concurrent_requests=1\nb name=x concurrent_requests=1")
    stream = await api.ask("a", stream=True)
    assert await api.statuses(*"ab") == [429, 429]
    stream.close()
    line = (await logged(3))[-1]
    assert (line.status, line.outcome, line.first_token_s) == (200, "left", None)
    held.set()
    assert await api.statuses("b") == [200]


async def test_a_background_answer_counts_though_nobody_waits_for_it(serve, held, logged):
    api = await serve("a concurrent_requests=1 tokens_per_minute=1000")
    reply = await api.ask("a", "/v1/responses", input="x", max_output_tokens=500, background=True)
    assert (reply.status, await api.statuses("a")) == (200, [429])
    held.set()
    line = (await logged(2))[-1]
    assert (line.outcome, line.completion_tokens) == ("completed", 500)
    assert int((await api.ask("a")).headers["x-ratelimit-remaining-tokens"]) < 500


async def test_a_change_of_keys_keeps_what_was_used(serve):
    api = await serve("a name=x requests_per_minute=2")
    assert await api.statuses(*"aaa") == [200, 200, 429]
    api.keys.replace(parse_key_list("b name=x requests_per_minute=3").tenants)
    assert await api.statuses(*"abb") == [401, 200, 429]
    api.keys.replace({})
    assert await api.statuses("b", "") == [401, 401]


async def owners(api, answer_id, keys):
    """The keys that can both fetch a response and continue it."""
    found = ""
    for key in keys:
        headers = {"Authorization": f"Bearer {key}"}
        fetched = await api.http.get(f"/v1/responses/{answer_id}", headers=headers)
        body = {"input": "x", "max_output_tokens": 5, "previous_response_id": answer_id}
        continued = await api.ask(key, "/v1/responses", **body)
        assert (fetched.status, continued.status) in ((200, 200), (404, 400))
        found += key * fetched.ok
    return found


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("a name=x", "b name=x\nc name=y\nd\nx", "b"),
        ("a name=x", "a name=y\nb name=z", "a"),
        ("a name=x", "a\nb", "a"),
        ("a", "a name=x\nb name=x\nc", "ab"),
        ("a", "b name=a\nc", ""),
    ],
)
async def test_an_answer_survives_a_change_of_its_key_or_its_name(serve, before, after, expected):
    api = await serve(before)
    made = await (await api.ask("a", "/v1/responses", input="x", max_output_tokens=5)).json()
    api.keys.replace(keys := parse_key_list(after).tenants)
    assert await owners(api, made["id"], keys) == expected


async def test_an_answer_that_only_a_key_owns_is_open_to_the_keys_of_its_name(serve, backend):
    """In memos of versions 1 and 2, both halves of the owner may stand for the key."""
    api = await serve("a name=x\nb name=x\nc name=y\nd")
    made = await (await api.ask("a", "/v1/responses", input="x", max_output_tokens=5)).json()
    first = backend.last
    owner = hmac.digest(sha256(b"a").digest(), b"owner\0" + first.session, "sha256")
    memo = codec.decode(AnswerMetadata, first.memo).model_copy(update={"owner": owner})
    backend.sessions[first.session] = first.model_copy(update={"memo": codec.encode(memo)})
    assert await owners(api, made["id"], "abcd") == "ab"


async def test_a_lower_rate_locks_nobody_out_for_what_the_old_one_allowed(serve, clock):
    api = await serve("a tokens_per_minute=3000")
    assert (await api.ask("a", max_tokens=2990)).status == 200
    api.keys.replace(parse_key_list("a tokens_per_minute=30").tenants)
    assert (await api.ask("a")).headers["x-ratelimit-reset-tokens"] == "60s"
    clock.s += 60
    assert await api.statuses("a") == [200]


@pytest.mark.parametrize("stream", [False, True])
async def test_output_that_is_lost_is_not_blamed_on_the_client(serve, backend, logged, stream):
    api, output = await serve("a"), backend.output
    backend.output = lambda *args: output(*args).model_copy(update={"digest": bytes(32)})
    await (await api.ask("a", stream=stream)).read()
    assert [line.outcome for line in await logged(1)] == ["failed"]


async def test_a_key_uses_and_sees_only_its_models(serve, backend):
    api = await serve("a models=other\nb models=other,tiny")
    assert ((await api.ask("a", model="tiny")).status, backend.sessions) == (404, {})
    assert (await api.ask("a", "/tokenize", model="tiny", prompt="x")).status == 404
    assert await api.statuses("a") == [400]
    page = await api.http.get("/dashboard/data/cluster", headers={"Authorization": "Bearer a"})
    assert page.status == 404
    assert await api.statuses("b") == [200]
    for key, names, status in (("a", [], 404), ("b", ["tiny"], 200)):
        headers = {"Authorization": f"Bearer {key}"}
        listing = await (await api.http.get("/v1/models", headers=headers)).json()
        assert [model["id"] for model in listing["data"]] == names
        assert (await api.http.get("/v1/models/tiny", headers=headers)).status == status


async def test_the_log_and_the_metrics_have_usage_and_no_text_or_key(serve, logged):
    api = await serve("hidden-key name=audited")
    reply = await (await api.ask("hidden-key", prompt="hidden text")).json()
    await api.http.get("/health")
    await api.ask("hidden-key", "/v1/hidden-key?q=hidden")
    await api.ask("hidden-wrong", "/v1/chat/completions/hidden-key/cancel")
    answered, unknown, stranger = lines = await logged(3)
    assert (answered.id, answered.key, answered.model) == (reply["id"], "audited", "tiny")
    assert 0 < answered.first_token_s <= answered.total_s
    for kind in ("prompt", "completion"):
        counted = metrics.key_tokens.labels("audited", "tiny", kind)._value.get()
        assert counted == getattr(answered, f"{kind}_tokens") == reply["usage"][f"{kind}_tokens"]
    assert metrics.key_requests.labels("audited", "tiny", "completed")._value.get() == 1
    assert (unknown.status, unknown.outcome, unknown.route) == (404, "refused", None)
    assert (stranger.key, stranger.outcome) == ("", "unauthenticated")
    assert stranger.route == "/v1/chat/completions/{id}/cancel"
    assert "hidden" not in repr([vars(line) for line in lines])


async def test_the_log_can_be_turned_off(serve, logged):
    api = await serve("a concurrent_requests=1", access_log=False)
    assert await api.statuses(*"aa") == [200, 200]
    assert await logged(0) == []
