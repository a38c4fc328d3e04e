"""Routers choose instances for a session, or refuse it."""

import asyncio
from collections import Counter

import pytest

from sdcp.protocol.wire.problems import BadContract, Overloaded, Unavailable
from sdcp.runtime.tuning import Limits
from tests.simulation.scenario import session_request
from tests.simulation.stories import (
    GOOD,
    ask,
    holder,
    rounds_of,
    story,
)
from tests.simulation.world import LIMITS, TIMING


@story(drafters=[{"error": 0.6}, GOOD])
async def test_the_router_prefers_the_model_that_is_accepted_most(world):
    first_drafters = []
    for _ in range(8):
        request = session_request(world.rng, 40)
        await ask(world, request)
        first_drafters.append(next(r.drafter for r in await rounds_of(world, request) if r.drafter))
    assert set(first_drafters[:2]) == {m.uri for m in world.drafters}, "each model is tried"
    assert set(first_drafters[2:]) == {world.drafters[1].uri}


@story(verifiers=2, drafters=[GOOD, GOOD])
async def test_the_router_spreads_sessions_over_equal_instances(world):
    requests = [session_request(world.rng, 200) for _ in range(6)]
    for request in requests:
        await world.front_end()[1].create(request)
    await asyncio.sleep(0.3)
    for role in ("verifier", "drafter"):
        placed = Counter([(await holder(world, request, role)).uri for request in requests])
        assert list(placed.values()) == [3, 3]


@story(limits=Limits(sessions=3))
async def test_overload_is_refused_and_accepted_work_finishes(world):
    answers = [ask(world, session_request(world.rng, 30)) for _ in range(10)]
    results = await asyncio.gather(*answers, return_exceptions=True)
    assert sum(isinstance(result, Overloaded) for result in results) == 7
    assert [len(result[0]) for result in results if isinstance(result, tuple)] == [30] * 3


@story()
async def test_without_a_verifier_a_request_is_refused(world):
    world.kill(world.verifiers[0])
    await asyncio.sleep(3)
    with pytest.raises(Unavailable, match="no verifier"):
        await ask(world, session_request(world.rng, 5))


@story()
async def test_a_model_that_no_verifier_ever_had_is_a_bad_contract(world):
    with pytest.raises(BadContract, match="no verifier has this target"):
        await ask(world, session_request(world.rng, 5, target=bytes(32)))


@story(verifiers=3)
async def test_an_idle_verifier_without_etcd_attracts_no_session(world):
    world.network.cut += [(machine.uri, "etcd") for machine in world.verifiers[:2]]
    await asyncio.sleep(world.timing.stall_s + 1)
    assert (await ask(world, session_request(world.rng, 20)))[1].epoch == 1


@story(drafters=[], limits=LIMITS.model_copy(update={"sessions": 1}))
async def test_a_full_verifier_still_serves_an_answer_that_has_ended(world):
    ended = session_request(world.rng, 3)
    tokens, _ = await ask(world, ended)
    await asyncio.sleep(1)
    running = session_request(world.rng, 240)
    await world.front_end()[1].create(running)
    await asyncio.sleep(TIMING.linger_s + 2)
    assert (await ask(world, ended))[0] == tokens
    assert world.referee.logs[running.session].ending is None
