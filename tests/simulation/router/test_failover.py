"""A session outlives its verifier, and moves only when it must."""

from sdcp.protocol.wire.messages import Sampling
from tests.simulation.fakes.models import greedy
from tests.simulation.scenario import session_request
from tests.simulation.stories import (
    GOOD,
    ask,
    holder,
    story,
)
from tests.simulation.world import TIMING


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
