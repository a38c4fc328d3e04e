"""An answer goes on whatever its drafter does, with another drafter or with the target alone."""

import asyncio
from dataclasses import replace

import cbor2

from sdcp.protocol.wire.messages import Action
from sdcp.protocol.wire.problems import QUnavailable
from tests.simulation.scenario import session_request, with_options
from tests.simulation.stories import (
    GOOD,
    USELESS,
    ask,
    rounds_of,
    story,
)


@story(drafters=[USELESS])
async def test_a_useless_drafter_neither_fails_an_answer_nor_loses_it_for_good(world):
    request = session_request(world.rng, 240)
    tokens, final = await ask(world, request)
    assert (len(tokens), final.finish) == (240, Action.FINISH)
    drafted = [record.drafter is not None for record in await rounds_of(world, request)]
    assert True in drafted[drafted.index(False) :], "self-decoding never gave way to a drafter"


@story(drafters=[USELESS])
async def test_a_ladder_that_runs_out_fails_the_session(world):
    request = session_request(world.rng, 100, low_rounds=1, fallback=[Action.REDUCE])
    _, final = await ask(world, request)
    assert final.finish == Action.FAIL
    assert "fallback" in final.reason


@story(drafters=[USELESS, GOOD])
async def test_a_switch_goes_to_the_other_drafter(world):
    world.kill(world.drafters[1])
    await asyncio.sleep(3)
    request = session_request(world.rng, 60, low_rounds=12, fallback=[Action.SWITCH] * 9)

    async def bring_the_good_one_up():
        world.boot(world.drafters[1])

    await ask(world, request, bring_the_good_one_up)
    rounds = await rounds_of(world, request)
    switch = next(i for i, r in enumerate(rounds) if r.verdict.action == Action.SWITCH)
    assert [r.drafter for r in rounds[switch : switch + 2]] == [m.uri for m in world.drafters]


@story(drafters=[])
async def test_the_target_decodes_alone_when_no_drafter_is_up(world):
    tokens, final = await ask(world, session_request(world.rng, 150))
    assert (len(tokens), final.tally.proposed) == (150, 0)


@story()
async def test_speculation_gives_way_to_the_target_while_the_cache_is_down(world):
    world.kill(world.cache)
    tokens, final = await ask(world, session_request(world.rng, 30, temperature_milli=1000))
    assert (len(tokens), final.tally.proposed) == (30, 0)


@story()
async def test_a_drafter_cannot_hold_an_answer_with_q_rows_that_never_come(world):
    transport = world.drafters[0].gateway.node.transport
    send = transport.send

    async def repeat(*call):
        while True:
            await send(*call)

    async def flood_with_proposals(base_uri, request, timeout_s):
        if request.path == "proposals":
            await asyncio.gather(*(repeat(base_uri, request, 60) for _ in range(3)))
        return await send(base_uri, request, timeout_s)

    async def never_come(*_):
        await asyncio.sleep(0.1)
        raise QUnavailable("no such object")

    transport.send = flood_with_proposals
    world.verifiers[0].gateway.objects.fetch_q = never_come
    async with asyncio.timeout(30):
        tokens, _ = await ask(world, session_request(world.rng, 10, temperature_milli=1000))
    assert len(tokens) == 10


@story(drafters=[GOOD])
async def test_a_drafter_hands_back_an_assignment_whose_round_cannot_be_followed(world):
    transport = world.routers[0].gateway._node.transport
    send = transport.send

    async def with_the_last_round(base_uri, request, timeout_s):
        if request.path == "assignments":
            body = cbor2.dumps(cbor2.loads(request.body) | {"round": 2**64 - 1})
            request = replace(request, body=body)
        return await send(base_uri, request, timeout_s)

    transport.send = with_the_last_round
    tokens, _ = await ask(world, session_request(world.rng, 10))
    assert len(tokens) == 10
    assert world.referee.assignments[0].round == 2**64 - 1


@story()
async def test_a_drafter_that_keeps_failing_is_retried_slowly(world):
    world.kill(world.cache)
    request = session_request(world.rng, 20, temperature_milli=1000, self_load=None)
    await world.front_end()[1].create(with_options(request, background=True))
    await asyncio.sleep(5)
    assert 3 < world.routers[0].gateway._placements.all[request.session].placement.assign_seq < 12
    world.boot(world.cache)
    await asyncio.sleep(5)
    assert world.referee.logs[request.session].ending == Action.FINISH
