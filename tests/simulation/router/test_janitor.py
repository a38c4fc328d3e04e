"""Routers remove what nobody needs from etcd, and cope with an etcd that is shared or full."""

import asyncio
import re

import pytest

from sdcp.protocol.stored.records import Fence, Opening
from sdcp.protocol.wire.messages import Action, Options
from sdcp.protocol.wire.problems import NotFound, Unavailable
from sdcp.runtime.ports import Delete, Put
from tests.simulation.scenario import is_idle, session_request
from tests.simulation.stories import (
    ask,
    logs_of,
    story,
)
from tests.simulation.world import TIMING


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
