"""One behaviour at a time, on a quiet simulated cluster."""

import asyncio
import re
from collections import Counter
from dataclasses import replace

import cbor2
import pytest

from sdcp.protocol.stored.records import Fence, Opening
from sdcp.protocol.wire.messages import Action, Options, Sampling
from sdcp.protocol.wire.problems import BadContract, NotFound, Overloaded, QUnavailable, Unavailable
from sdcp.runtime.ports import Delete, Put
from sdcp.runtime.tuning import Limits
from tests.simulation.fakes.models import greedy
from tests.simulation.scenario import is_idle, session_request, with_options
from tests.simulation.stories import (
    GOOD,
    USELESS,
    ask,
    holder,
    logs_of,
    rounds_of,
    story,
)
from tests.simulation.world import LIMITS, TIMING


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


@story(timing=TIMING.model_copy(update={"abandon_s": 2}), drafters=[])
async def test_only_a_background_session_outlasts_its_reader(world):
    attended = session_request(world.rng, 100)
    background = session_request(world.rng, 100).model_copy(
        update={"options": Options(background=True)}
    )
    for request in (attended, background):
        await world.front_end()[1].create(request)
    await asyncio.sleep(12)
    endings = [world.referee.logs[request.session].ending for request in (attended, background)]
    assert endings == [Action.FAIL, Action.FINISH]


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


@story(drafters=[])
async def test_a_bug_in_a_pass_ends_its_answer(world):
    world.verifiers[0].gateway.scheduler.submit = None
    logged = []
    world.loop.fail = logged.append
    async with asyncio.timeout(30):
        _, final = await ask(world, session_request(world.rng, 10))
    assert final.finish == Action.FAIL
    assert {type(error) for error in logged} == {TypeError}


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


@story(verifiers=2)
async def test_a_policy_outlives_its_verifier(world):
    request = session_request(world.rng, 100, temperature_milli=1000)

    async def change_then_kill():
        await world.front_end()[1].change_policy(request.session, Sampling(top_k=1))
        world.kill(await holder(world, request, "verifier"))

    tokens, final = await ask(world, request, change_then_kill)
    assert final.epoch == 2
    assert all(tokens[n] == greedy(request.prompt + tokens[:n]) for n in range(50, 100))


@story(routers=2, verifiers=3)
async def test_of_two_routers_one_fences(world):
    request = session_request(world.rng, 100)

    async def kill():
        world.kill(await holder(world, request, "verifier"), silently=True)

    tokens, final = await ask(world, request, kill)
    assert (len(tokens), final.epoch) == (100, 2)


@story(verifiers=2, drafters=[GOOD, GOOD])
async def test_a_draining_instance_leaves_only_after_its_sessions_have_moved(world):
    request = session_request(world.rng, 240)

    async def drain_both():
        for role in ("drafter", "verifier"):
            machine = await holder(world, request, role)
            await world.drain(machine)
            assert machine.gateway.sessions() == 0
            assert not world.referee.logs[request.session].ending

    tokens, final = await ask(world, request, drain_both)
    assert (len(tokens), final.epoch) == (240, 2)


@story(verifiers=2)
async def test_a_verifier_that_loses_only_etcd_is_replaced(world):
    request = session_request(world.rng, 100)

    async def cut():
        world.network.cut.append(((await holder(world, request, "verifier")).uri, "etcd"))

    tokens, final = await ask(world, request, cut)
    assert (len(tokens), final.epoch) == (100, 2)


@story()
async def test_a_session_that_cannot_go_on_and_has_no_reader_is_removed(world):
    world.kill(world.drafters[0])
    request = session_request(world.rng, 100, self_load=None)
    await world.front_end()[1].create(request)
    await asyncio.sleep(3 * world.timing.stall_s + world.timing.retention_s + 2)
    assert world.referee.logs[request.session].ending == Action.FAIL
    await asyncio.sleep(world.timing.retention_s + 2)
    assert is_idle(world)


@story()
async def test_a_session_that_no_verifier_takes_is_removed(world):
    request = session_request(world.rng, 200).model_copy(update={"attachment": b"a conversation"})
    await world.front_end()[1].create(request)
    assert any("/attachments/" in key for key in world.database.entries)
    world.kill(world.verifiers[0])
    await asyncio.sleep(2 * world.timing.outage_s + world.timing.retention_s + 5)
    assert all(re.search("/(instances|routers|secrets)/", key) for key in world.database.entries)


@story()
async def test_the_log_of_an_outside_router_is_removed_once_silent(world):
    request, logs = session_request(world.rng, 5), logs_of(world)
    opening = Opening(contract=request.contract, prompt=request.prompt)
    fence = Fence(epoch=1, owner=world.verifiers[0].uri)
    await logs.store.transact([], logs.creation(request.session, fence, opening))
    await asyncio.sleep(world.timing.abandon_s)
    assert await logs.read(request.session)
    await asyncio.sleep(world.timing.retention_s + 3 * world.timing.compact_s)
    assert await logs.read(request.session) is None


@story()
async def test_routers_keep_the_history_of_an_etcd_that_another_program_uses(world):
    store, period_s = logs_of(world).store, 3 * world.timing.compact_s
    foreign = (await store.transact([], [Put("/registry/v1/pods/a", b"1")])).revision
    await asyncio.sleep(period_s)
    assert world.database.compacted < foreign
    await store.transact([], [Delete("/registry/v1/pods/a"), Put("/sdcp/other/secrets/a", b"1")])
    await asyncio.sleep(period_s)
    assert world.database.compacted > foreign


@story(routers=2, timing=TIMING.model_copy(update={"outage_s": 3}))
async def test_a_router_that_is_cut_off_ends_no_healthy_session(world):
    async def cut():
        world.network.cut.append((world.routers[1].uri, world.verifiers[0].uri))

    tokens, _ = await ask(world, session_request(world.rng, 200, speculate=False), cut)
    assert len(tokens) == 200


@story()
async def test_a_verifier_that_restarts_between_two_calls_of_a_router(world):
    machine = world.verifiers[0]
    handle = machine.gateway.handle

    async def restart_after_the_open(peer, request):
        response = await handle(peer, request)
        world.kill(machine, silently=True)
        world.boot(machine)
        return response

    machine.gateway.handle = restart_after_the_open
    assert len((await ask(world, session_request(world.rng, 20)))[0]) == 20


@story(verifiers=3)
async def test_an_idle_verifier_without_etcd_attracts_no_session(world):
    world.network.cut += [(machine.uri, "etcd") for machine in world.verifiers[:2]]
    await asyncio.sleep(world.timing.stall_s + 1)
    assert (await ask(world, session_request(world.rng, 20)))[1].epoch == 1


@story()
async def test_a_garbled_reply_from_the_model_hangs_nothing(world):
    model = world.verifiers[0].gateway.scheduler.health._model

    async def garble_once():
        async def no_results(_):
            del model.run
            return []

        model.run = no_results

    assert len((await ask(world, session_request(world.rng, 50), garble_once))[0]) == 50


@story(drafters=[], timing=TIMING.model_copy(update={"drain_s": 60}))
async def test_the_only_verifier_finishes_its_sessions_while_it_drains(world):
    async def drain():
        world.drain(world.verifiers[0])

    assert len((await ask(world, session_request(world.rng, 150), drain))[0]) == 150


@story(timing=TIMING.model_copy(update={"call_timeout_s": 30}))
async def test_a_frozen_router_holds_up_no_stream(world):
    async def freeze():
        world.routers[0].process.paused = True
        world.verifiers[0].server.up = False  # long enough for an empty response
        world.loop.call_later(1, setattr, world.verifiers[0].server, "up", True)

    await ask(world, session_request(world.rng, 20, speculate=False), freeze)
    assert world.loop.time() < 10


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


@story()
async def test_sessions_that_do_not_fit_the_kv_pool_wait_instead_of_evicting_each_other(world):
    server = world.verifiers[0].server
    server.pool_tokens = 500
    await asyncio.sleep(1)
    requests = [session_request(world.rng, 150, prompt_length=40) for _ in range(8)]
    answers = await asyncio.gather(*(ask(world, request) for request in requests))
    assert [len(tokens) for tokens, _ in answers] == [150] * 8
    assert server.misses <= 8


@story(drafters=[])
async def test_the_sessions_of_a_group_are_retained_until_the_last_has_ended(world):
    short, long, alone = (session_request(world.rng, count) for count in (1, 240, 1))
    short, long = (each.model_copy(update={"group": short.session}) for each in (short, long))
    await asyncio.gather(*(ask(world, request) for request in (short, long, alone)))
    routers = world.front_end()[1]
    assert (await routers.locate(short.session)).finish == Action.FINISH
    with pytest.raises(NotFound):
        await routers.locate(alone.session)
    await asyncio.sleep(TIMING.retention_s + 2)
    assert not await logs_of(world).sessions()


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


@story(routers=2, verifiers=2)
async def test_a_full_store_pauses_answers_and_is_named_to_new_ones(world):
    async def fill():
        world.database.is_full = True
        for _ in range(2):  # The second request comes when the verifier has withdrawn its status.
            with pytest.raises(Unavailable, match="etcd is full"):
                await ask(world, session_request(world.rng, 5))
            await asyncio.sleep(2 * world.timing.abandon_s)
        world.database.is_full = False

    tokens, _ = await ask(world, session_request(world.rng, 200), fill)
    assert len(tokens) == 200
