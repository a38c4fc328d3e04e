"""Routers give a session only to the drafters that its model names."""

import asyncio

from sdcp.protocol.stored.catalogue import Catalogue, Version
from sdcp.protocol.wire.identifiers import Role
from sdcp.rpc.peers import Routers
from tests.simulation.fakes.models import TARGET, TOKENIZER
from tests.simulation.scenario import session_request, with_options
from tests.simulation.stories import GOOD, ask, rounds_of, story

OTHER = {"error": 0.15}


async def drafters_of(world, request, meanwhile=None):
    tokens, _ = await ask(world, request, meanwhile)
    assert len(tokens) == request.contract.max_new
    return {record.drafter for record in await rounds_of(world, request)} - {None}


async def digests(world):
    return {status.instance: status.model for status in await world.front_end()[1].instances()}


@story(drafters=[GOOD, OTHER])
async def test_a_session_gets_no_drafter_that_its_model_does_not_name(world):
    def naming(*machines):
        named = [known[machine.uri] for machine in machines]
        return with_options(session_request(world.rng, 60), drafters=named)

    known, (first, second) = await digests(world), world.drafters
    assert await drafters_of(world, naming(first)) == {first.uri}
    assert await drafters_of(world, naming()) == set()

    async def lose_it():
        world.kill(second)

    assert await drafters_of(world, naming(second), lose_it) == {second.uri}


@story(drafters=[GOOD, OTHER])
async def test_a_session_from_before_a_second_model_keeps_to_its_own_drafters(world):
    known, (own, later) = await digests(world), world.drafters
    world.kill(later)
    await asyncio.sleep(30)

    async def add_a_model_and_lose_the_drafter():
        transport = world.node("https://operator", Role.OPERATOR).transport
        version = Version(model=TARGET, tokenizer=TOKENIZER, source="toy", created=0)
        catalogue = Catalogue(revision=1).with_version("toy", version, [known[own.uri]])
        await Routers(transport, [world.routers[0].uri], 1).replace_catalogue(catalogue)
        world.boot(later)
        world.kill(own)

    request = session_request(world.rng, 200)
    assert await drafters_of(world, request, add_a_model_and_lose_the_drafter) == {own.uri}
