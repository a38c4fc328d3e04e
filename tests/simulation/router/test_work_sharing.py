"""Routers check verifiers by their summaries, and share that work."""

import asyncio
from collections import Counter

import pytest

from sdcp.roles.router.running.checks import OTHER_SHARES_EVERY
from tests.simulation.faults import drop_feature
from tests.simulation.scenario import greedy_answer, reading, session_request, with_options
from tests.simulation.stories import GOOD, holder, story
from tests.simulation.world import LIMITS, TIMING

CHECKS = 6


async def start_sessions(world, count):
    for _ in range(count):
        request = session_request(world.rng, 250, speculate=False)
        await world.front_end()[1].create(with_options(request, background=True))
    await asyncio.sleep(2 * TIMING.check_s)


async def calls_of(routers):
    """For each router, its calls during some checks, by the callee and the path's first part."""
    calls = [Counter() for _ in routers]
    for router, own in zip(routers, calls, strict=True):
        transport = router.gateway._node.transport

        def counted(uri, request, timeout_s, own=own, send=transport.send):
            own[uri, request.path.partition("/")[0]] += 1
            return send(uri, request, timeout_s)

        transport.send = counted
    await asyncio.sleep(CHECKS * TIMING.check_s)
    return [own.copy() for own in calls]


@story(routers=2, verifiers=4, drafters=[], limits=LIMITS.model_copy(update={"kv_cache": "off"}))
async def test_each_verifier_gets_one_call_a_check_and_a_dead_routers_share_passes_on(world):
    await start_sessions(world, 12)
    first, second = await calls_of(world.routers)
    assert len(first) == len(second) == 2
    assert first + second == {(verifier.uri, "summary"): CHECKS for verifier in world.verifiers}

    world.kill(world.routers[0], silently=True)
    await asyncio.sleep(TIMING.status_ttl_s + TIMING.check_s)
    assert await calls_of(world.routers[1:]) == [first + second]
    assert sum("/routers/" in key for key in world.database.entries) == 1


@story(drafters=[])
async def test_a_verifier_without_summaries_is_asked_about_each_session(world):
    drop_feature(verifier := world.verifiers[0], "summary")
    await start_sessions(world, 3)
    assert await calls_of(world.routers) == [{(verifier.uri, "sessions"): 3 * CHECKS}]


def stall(drafter):
    """It stays alive, but proposes no more."""
    for running in drafter.gateway._assigned.values():
        running.task.cancel()


async def seconds_with_a_stalled_drafter(world, meanwhile):
    """Nobody reads the answer, because a waiting front end would itself prompt a router."""
    request, started = session_request(world.rng, 60), world.loop.time()
    await world.front_end()[1].create(with_options(request, background=True))
    await asyncio.sleep(0.3)
    stall(await holder(world, request, "drafter"))
    meanwhile()
    log = world.referee.logs[request.session]
    while not log.ending:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    assert len(log.tokens) == 60
    return world.loop.time() - started


@story(routers=2, drafters=[GOOD, GOOD])
async def test_a_stall_is_noticed_although_the_router_with_that_share_has_died(world):
    seconds = await seconds_with_a_stalled_drafter(world, lambda: world.kill(world.routers[0]))
    assert TIMING.stall_s < seconds < OTHER_SHARES_EVERY * TIMING.check_s / 2


@story(routers=2, drafters=[GOOD, GOOD])
async def test_a_stall_is_noticed_although_the_router_with_that_share_is_cut_off(world):
    router, verifier = world.routers[0].uri, world.verifiers[0].uri
    links = [(router, verifier), (verifier, router)]
    seconds = await seconds_with_a_stalled_drafter(world, lambda: world.network.cut.extend(links))
    assert TIMING.stall_s < seconds < 3 * OTHER_SHARES_EVERY * TIMING.check_s


@story(routers=4, drafters=[])
async def test_sessions_are_created_at_every_router_that_works(world):
    node, routers = world.front_end()
    node.every(TIMING.check_s, routers.try_failed_by_reading)
    created, send = Counter(), node.transport.send

    def counted(uri, request, timeout_s):
        created[uri] += request.method == "POST"
        return send(uri, request, timeout_s)

    async def spread():
        created.clear()
        for last_byte in range(48):
            request = session_request(world.rng, 1)
            session = request.session[:-1] + bytes([last_byte])
            await routers.create(request.model_copy(update={"session": session}))
            await asyncio.sleep(0.2)
        return sorted(created[router.uri] for router in world.routers)

    node.transport.send = counted
    assert await spread() == [12] * 4
    links = [(world.routers[0].uri, "etcd")]
    world.network.cut += links
    assert await spread() in ([1, 15, 16, 17], [1, 16, 16, 16])
    world.network.heal()
    await asyncio.sleep(2)
    assert await spread() == [12] * 4


@story(drafters=[])
async def test_a_reader_asks_no_router_while_a_slow_pass_runs(world):
    request, (node, routers) = session_request(world.rng, 3, speculate=False), world.front_end()
    world.verifiers[0].server.busy_until = world.loop.time() + 3 * TIMING.output_wait_s
    routers.locate = pytest.fail
    async with reading(node, routers, request) as answer:
        assert [token async for o in answer.outputs() for token in o.tokens] == greedy_answer(
            request
        )
