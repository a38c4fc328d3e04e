"""The same weights run under two identities, and an answer stays with the one that began it."""

import asyncio

import pytest

from sdcp.protocol.stored.records import Opening
from sdcp.protocol.stored.routing import Placement
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import SessionOpen
from sdcp.protocol.wire.problems import Unavailable
from sdcp.roles.router.placements import Placements
from sdcp.rpc.peers import VerifierClient
from tests.simulation.scenario import greedy_answer, identity_of, session_request
from tests.simulation.stories import ask, logs_of, story


@story(twin_verifiers=1)
async def test_an_answer_waits_for_its_own_identity(world):
    own = world.verifiers[0]
    request = session_request(world.rng, 60).model_copy(update={"identity": identity_of(own)})

    async def outage():
        world.kill(own)
        await asyncio.sleep(4 * world.timing.status_ttl_s)
        assert world.referee.logs[request.session].epoch == 1
        world.boot(own)

    tokens, _ = await ask(world, request, outage)
    assert tokens == greedy_answer(request)


@story(verifiers=2, twin_verifiers=1)
async def test_a_session_stored_with_no_identity_resumes_once_there_is_no_doubt(world):
    gone, heir, twin = world.verifiers
    world.kill(gone)
    request, placements = session_request(world.rng, 20), Placements(logs_of(world))
    placement = Placement(epoch=1, verifier=gone.uri, speculate=True)
    opening = Opening(contract=request.contract, prompt=request.prompt)
    await placements.create(request.session, placement, opening, None)
    await asyncio.sleep(4 * world.timing.status_ttl_s)
    assert world.referee.logs[request.session].epoch == 1
    world.kill(twin)
    await asyncio.sleep(4 * world.timing.status_ttl_s)
    assert world.referee.logs[request.session].tokens == greedy_answer(request)
    assert (await placements.logs.fence(request.session)).identity == identity_of(heir)


@story(verifiers=2, twin_verifiers=1)
async def test_a_router_that_knows_only_the_spec_cannot_move_an_answer_across(world):
    (first, heir, twin), request = world.verifiers, session_request(world.rng, 20)
    transport = world.node("https://outside-router", Role.ROUTER).transport
    terms = {"session": request.session, "contract": request.contract, "prompt": request.prompt}
    terms["commit_log"] = logs_of(world).reference(request.session)

    def open_at(verifier, epoch):
        return VerifierClient(transport, verifier.uri, 1).open(SessionOpen(epoch=epoch, **terms))

    await open_at(first, 1)
    with pytest.raises(Unavailable, match="another configuration or arithmetic"):
        await open_at(twin, 2)
    assert (await open_at(heir, 2)).epoch == 2
