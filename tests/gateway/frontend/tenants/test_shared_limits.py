"""A key's limits at two front ends, with the routers' real counting between them."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestClient, TestServer

from sdcp.frontend.server.api import Api
from sdcp.frontend.tenants import allowance, counting_routers
from sdcp.frontend.tenants.access import Keys
from sdcp.protocol.extensions.allowances import EXPIRY_S
from sdcp.protocol.wire.identifiers import Peer, Role
from sdcp.roles.router import allowances
from sdcp.rpc.resources import Resource, Resources
from sdcp.runtime.ports import NoAnswer
from sdcp.tenancy import meter
from sdcp.tenancy.tenants import parse_key_list

ROUTERS = ["https://one.invalid", "https://two.invalid"]


class Routers:
    """The transport of both front ends, as far as limits go."""

    def __init__(self):
        self.calls = []
        self.silent = set()
        self.loses_replies = False
        self.restart()

    def restart(self):
        self.accounts = {uri: allowances.Accounts() for uri in ROUTERS}

    async def send(self, uri, request, timeout_s):
        self.calls.append(uri)
        if uri in self.silent:
            raise NoAnswer("timed out")
        resource = Resource("POST", "allowances", [Role.FRONTEND], self.accounts[uri].report)
        response = await Resources([resource]).handle(Peer(role=Role.FRONTEND, uri=uri), request)
        if self.loses_replies:
            raise NoAnswer("timed out")
        return response


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(s=1000.0)
    for module in (meter, allowance, allowances):
        monkeypatch.setattr(module, "now", lambda: clock.s)
    for module in (allowance, counting_routers):
        monkeypatch.setattr(module, "REPORT_S", 0.02)
    return clock


@pytest.fixture
def routers():
    return Routers()


@pytest.fixture
async def pair(node, service, routers, clock):
    """A function that starts two front ends, which list the routers in different orders."""
    async with AsyncExitStack() as stack:

        async def start(seed, fields):
            listed = ROUTERS[:: 1 if seed else -1]
            own = replace(node, transport=routers, rng=Random(seed), routers=listed, _tasks=set())
            api = Api(own, service, Keys(parse_key_list(f"key {fields}").tenants))
            server = TestServer(api.application(), handler_cancellation=True)
            http = TestClient(server, headers={"Authorization": "Bearer key"})
            await stack.enter_async_context(http)

            async def ask(**body):
                usual = {"prompt": [40] * 10, "max_tokens": 5}
                return await http.post("/v1/completions", json=usual | body)

            ask.node = own
            return ask

        async def pair(fields):
            return await start(0, fields), await start(1, fields)

        yield pair


async def statuses(*front_ends, **body):
    return [(await ask(**body)).status for ask in front_ends]


async def reported(*front_ends):
    """Wait until the front ends have nothing more to tell a router."""
    async with asyncio.timeout(5):
        for ask in front_ends:
            tasks = ask.node._tasks
            await asyncio.gather(*(t for t in tasks if t.get_coro().__name__ != "repeat"))


async def test_two_requests_a_minute_are_two_in_all(pair, clock):
    a, b = await pair("requests_per_minute=2")
    assert await statuses(a, b, a, b) == [200, 200, 429, 429]
    clock.s += 20
    assert (await a()).headers["Retry-After"] == "10"
    clock.s += 10.01
    assert await statuses(b, a) == [200, 429]


async def test_a_burst_at_both_gets_exactly_the_limit(pair):
    replies = await asyncio.gather(*(ask() for ask in 20 * await pair("requests_per_minute=7")))
    assert sorted(reply.status for reply in replies) == [200] * 7 + [429] * 33


async def test_output_counts_everywhere_and_is_reported_in_batches(pair, routers, backend):
    a, b = await pair("tokens_per_minute=300")
    backend.round_tokens = 1
    assert (await a(max_tokens=285)).status == 200
    await reported(a)
    assert len(routers.calls) < 285 / 4
    refusal = await b()
    assert (refusal.status, refusal.headers["x-ratelimit-remaining-tokens"]) == (429, "5")


async def test_a_place_is_held_everywhere_until_its_request_ends(pair, held, clock, routers):
    a, b = await pair("concurrent_requests=1")
    stream = await a(stream=True)
    for _ in range(3):  # Reports keep the place for longer than it would take to expire.
        clock.s += EXPIRY_S / 2
        calls = len(routers.calls)
        async with asyncio.timeout(5):
            while len(routers.calls) == calls:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
    assert await statuses(b, a, stream=True) == [429, 429]
    held.set()
    await stream.read()
    assert await statuses(b, a, b, a) == [200] * 4


async def test_a_dead_front_end_loses_its_places(pair, held, clock):
    a, b = await pair("concurrent_requests=1")
    stream = await a(stream=True)
    for task in a.node._tasks:
        task.cancel()
    assert await statuses(b, stream=True) == [429]
    clock.s += EXPIRY_S
    assert (await b(stream=True)).status == 200
    held.set()
    await stream.read()


@pytest.mark.parametrize("fate", ["restarts", "is silent"])
async def test_the_counts_outlive_their_router(pair, routers, fate):
    a, b = await pair("requests_per_minute=3")
    assert await statuses(a, b) == [200, 200]
    await reported(a, b)
    (own,) = set(routers.calls)
    routers.restart() if fate == "restarts" else routers.silent.add(own)
    assert await statuses(b, a, b) == [200, 429, 429]


async def test_with_no_router_a_front_end_keeps_the_limit_and_waits_no_more(
    pair, routers, monkeypatch
):
    monkeypatch.setattr(counting_routers, "REPORT_S", 60)
    a, b = await pair("requests_per_minute=4")
    assert await statuses(b, a) == [200, 200]
    await reported(a, b)
    routers.silent, routers.calls = set(ROUTERS), []
    assert await statuses(a, a, a) == [200, 200, 429]
    assert sorted(routers.calls) == ROUTERS


async def test_a_grant_whose_reply_was_lost_counts_once(pair, routers):
    a, b = await pair("requests_per_minute=3")
    routers.loses_replies = True
    assert await statuses(a) == [200]
    routers.loses_replies = False
    await reported(a)
    assert await statuses(a, b, a, b) == [200, 200, 429, 429]


async def test_a_key_without_limits_costs_no_call(pair, routers):
    a, b = await pair("name=free")
    assert await statuses(a, b) == [200, 200]
    await reported(a, b)
    assert routers.calls == []


async def test_a_router_forgets_a_tenant_only_when_its_buckets_are_empty(pair, routers, clock):
    a, b = await pair("requests_per_minute=1")
    assert await statuses(a) == [200]
    await reported(a)
    accounts = routers.accounts[routers.calls[0]]
    clock.s += 2 * EXPIRY_S
    await accounts.forget_idle()
    assert await statuses(b) == [429]
    clock.s += 60
    await accounts.forget_idle()
    assert accounts._by_tenant == {}
