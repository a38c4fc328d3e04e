"""A drafter that stays assigned while the verifier decodes alone, and what a failover keeps."""

import asyncio
from itertools import groupby

import pytest

from sdcp.protocol.extensions.activity import Alone
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Action
from sdcp.protocol.wire.problems import NotAssigned
from sdcp.rpc.peers import Routers, VerifierClient
from sdcp.runtime import metrics
from tests.simulation.faults import drop_feature
from tests.simulation.router.test_liveness import restart
from tests.simulation.scenario import session_request
from tests.simulation.stories import (
    BACKING_OFF,
    GOOD,
    USELESS,
    ask,
    holder,
    rounds_of,
    story,
)


async def phases_of(world, request):
    """Whether each stretch of the session's rounds was drafted."""
    rounds = await rounds_of(world, request)
    return [drafted for drafted, _ in groupby(record.drafter is not None for record in rounds)]


async def without_a_router(world, request):
    """Answer the request, with the only router dead from just after the session's creation."""
    world.loop.call_later(0.1, world.kill, world.routers[0])
    async with asyncio.timeout(60):
        assert (await ask(world, request))[1].finish == Action.FINISH


async def saturate(world):
    """Fill the verifier's passes for about five seconds."""
    for _ in range(14):
        await world.front_end()[1].create(session_request(world.rng, 55, speculate=False))


def periods_counted(reason):
    return metrics.self_decode_periods.labels(reason)._value.get()


@story(limits=BACKING_OFF)
async def test_the_drafter_prefills_beside_the_target(world):
    request, prefilled = session_request(world.rng, 20, prompt_length=200), []

    def look():
        assert not world.referee.logs[request.session].tokens
        prefilled.append(world.drafters[0].server.sessions())

    world.loop.call_later(0.3, look)
    await ask(world, request)
    assert (prefilled, await phases_of(world, request)) == ([1], [False, True])


@story(limits=BACKING_OFF)
async def test_a_frozen_drafter_does_not_delay_the_first_token(world):
    world.drafters[0].process.paused = True
    started = world.loop.time()

    async def first_token():
        assert world.loop.time() - started < 0.15

    await ask(world, session_request(world.rng, 20), first_token)


@story(drafters=[GOOD], limits=BACKING_OFF)
async def test_a_drafter_is_idle_while_the_verifier_is_saturated_and_then_needs_no_router(world):
    await saturate(world)
    request = session_request(world.rng, 80, prompt_length=100, self_max=8)
    answer = asyncio.create_task(without_a_router(world, request))
    await asyncio.sleep(3)
    drafter = world.drafters[0]
    assert (drafter.gateway.sessions(), drafter.server.sessions()) == (1, 0)
    await answer
    assert await phases_of(world, request) == [False, True]


@story(drafters=[GOOD], limits=BACKING_OFF)
async def test_a_saturated_verifier_waits_for_no_drafter_between_periods(world):
    await saturate(world)
    world.loop.call_later(0.1, world.kill, world.drafters[0])
    await without_a_router(world, session_request(world.rng, 20, self_max=4))


@story(drafters=[USELESS], limits=BACKING_OFF)
async def test_a_drafter_backs_off_without_a_router(world):
    request = session_request(world.rng, 200, low_rounds=99)
    await without_a_router(world, request)
    assert (await phases_of(world, request))[:3] == [False, True, False]


@story(drafters=[USELESS])
async def test_drafting_resumes_without_a_router_after_the_fallback_lists_period(world):
    request = session_request(world.rng, 60, low_rounds=2, self_max=5, fallback=[3] * 60)
    await without_a_router(world, request)
    assert (await phases_of(world, request))[:4] == [True, False, True, False]


@story(drafters=[USELESS], limits=BACKING_OFF)
async def test_the_router_counts_the_periods_that_it_did_not_start(world):
    before = periods_counted("does_not_pay")
    await ask(world, session_request(world.rng, 200, low_rounds=99))
    assert periods_counted("does_not_pay") - before >= 2
    assert len(world.referee.assignments) == 1


@story(drafters=[USELESS, GOOD], limits=BACKING_OFF)
async def test_a_drafter_that_backs_off_gives_way_to_a_better_model(world):
    world.kill(world.drafters[1])
    await asyncio.sleep(3)
    request = session_request(world.rng, 200, low_rounds=99)

    async def bring_the_good_one_up():
        world.boot(world.drafters[1])

    await ask(world, request, bring_the_good_one_up)
    assert (await rounds_of(world, request))[-1].drafter == world.drafters[1].uri


@story(drafters=[USELESS], limits=BACKING_OFF)
async def test_a_drafter_goes_on_if_the_contract_forbids_backing_off_at_this_load(world):
    request = session_request(world.rng, 60, low_rounds=99, self_load=0)
    await ask(world, request)
    assert await phases_of(world, request) == [True]


@story(drafters=[GOOD])
async def test_a_drafter_takes_over_after_a_period_that_it_did_not_expect(world):
    request, uri = session_request(world.rng, 100, self_max=4), world.drafters[0].uri
    verifier = VerifierClient(world.node(uri, Role.DRAFTER).transport, world.verifiers[0].uri, 1)

    async def deliver_a_late_request():
        await asyncio.sleep(0.2)
        await verifier.self_decode(request.session, None, Alone.DOES_NOT_PAY)

    await asyncio.gather(without_a_router(world, request), deliver_a_late_request())
    assert await phases_of(world, request) == [True, False, True]


@story()
async def test_only_the_drafter_that_stands_by_may_wait_or_back_off(world):
    request = session_request(world.rng, 100)
    await world.front_end()[1].create(request)
    transport = world.node("https://another", Role.DRAFTER).transport
    verifier = VerifierClient(transport, world.verifiers[0].uri, 1)
    with pytest.raises(NotAssigned):
        await verifier.turn(request.session, 1)
    with pytest.raises(NotAssigned):
        await verifier.self_decode(request.session, None, Alone.DOES_NOT_PAY)


@story(drafters=[USELESS], limits=BACKING_OFF)
async def test_with_a_peer_that_cannot_stand_by_the_router_starts_each_period(world):
    for machine in (world.drafters[0], world.verifiers[0]):
        drop_feature(machine, "standby")
        await asyncio.sleep(35)  # The drafter forgets that drafting did not pay.
        request = session_request(world.rng, 150, low_rounds=99)
        await ask(world, request)
        assert (await phases_of(world, request))[:3] == [False, True, False]
        del machine.gateway.features
    assert not any(assignment.standby for assignment in world.referee.assignments)


@story(routers=2, drafters=[USELESS])
async def test_a_router_that_withdraws_standby_drafters_stalls_no_answer(world):
    """A router that does not know `standby` withdraws the drafter during each period."""
    assigner = world.routers[1].gateway._reconciler._assigner
    ensure_progress = assigner.ensure_progress
    assigner._can_stand_by = lambda *_: False
    assigner.ensure_progress = lambda tracked, placement, verifier, state, moved: ensure_progress(
        tracked, placement, verifier, state.model_copy(update={"standby": None}), moved
    )
    verifier = world.verifiers[0].gateway
    verifier.routers = Routers(verifier.node.transport, [world.routers[1].uri], 1)
    request = session_request(world.rng, 60, low_rounds=2, self_max=12, fallback=[3] * 60)
    await Routers(world.front_end()[0].transport, [world.routers[0].uri], 1).create(request)
    async with asyncio.timeout(60 * 0.12):
        await ask(world, request)
    assert world.referee.assignments[0].standby
    assert len(world.referee.assignments) > 1


@story(verifiers=2, drafters=[{"error": 0.9}])
async def test_a_failover_keeps_the_draft_length_that_the_session_had_learned(world):
    request = session_request(world.rng, 60, low_rounds=2, fallback=[Action.REDUCE] * 60)

    async def kill_the_verifier_and_the_drafter():
        await asyncio.sleep(1.5)
        restart(world, world.drafters[0])
        world.kill(await holder(world, request, "verifier"))

    await ask(world, request, kill_the_verifier_and_the_drafter)
    before = [r for r in await rounds_of(world, request) if r.verdict.epoch == 1]
    assignment = next(each for each in world.referee.assignments if each.epoch == 2)
    assert assignment.m_init == before[-1].verdict.m_cap < 4
    assert assignment.alpha_milli < 400
