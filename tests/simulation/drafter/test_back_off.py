"""Speculation backs off where it does not pay. The clock is virtual, so these ratios are exact."""

import asyncio

from tests.simulation.scenario import session_request
from tests.simulation.stories import (
    BACKING_OFF,
    GOOD,
    USELESS,
    ask,
    rounds_of,
    story,
)


async def timed_streams(world, streams, speculate):
    requests = [session_request(world.rng, 120, speculate=speculate) for _ in range(streams)]
    started = world.loop.time()
    answers = await asyncio.gather(*(ask(world, request) for request in requests))
    return world.loop.time() - started, sum(final.tally.proposed for _, final in answers)


async def speed_up(world, streams):
    plain_s, _ = await timed_streams(world, streams, speculate=False)
    speculative_s, drafted = await timed_streams(world, streams, speculate=True)
    return plain_s / speculative_s, drafted


@story(drafters=[GOOD], limits=BACKING_OFF)
async def test_speculation_backs_off_under_load_and_comes_back(world):
    assert (await speed_up(world, 1))[0] > 3
    assert (await speed_up(world, 4))[0] > 1.3
    for streams in (8, 10, 24):
        ratio, drafted = await speed_up(world, streams)
        assert ratio > 0.97
    assert drafted == 0
    assert (await speed_up(world, 1))[0] > 3


@story(drafters=[USELESS], limits=BACKING_OFF)
async def test_a_useless_drafter_costs_next_to_nothing(world):
    for _ in range(4):
        assert (await speed_up(world, 1))[0] > 0.97


@story(limits=BACKING_OFF)
async def test_the_first_token_waits_for_no_drafter(world):
    request = session_request(world.rng, 20)
    await ask(world, request)
    first, second, *_ = await rounds_of(world, request)
    assert (first.drafter, second.drafter) == (None, world.drafters[0].uri)
