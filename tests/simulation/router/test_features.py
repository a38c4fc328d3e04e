"""A session goes only to instances whose statuses list the features that it needs."""

import asyncio

import pytest

from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Action, Options, SessionOpen
from sdcp.protocol.wire.problems import BadContract, Unavailable
from sdcp.rpc.peers import VerifierClient
from tests.simulation.faults import drop_feature
from tests.simulation.scenario import greedy_answer, session_request
from tests.simulation.stories import GOOD, ask, holder, logs_of, story
from tests.simulation.world import TIMING


def request_with(world, max_new, **options):
    return session_request(world.rng, max_new).model_copy(update={"options": Options(**options)})


def hide_from_status(machine, *members):
    status = machine.gateway.status
    machine.gateway.status = lambda: status().model_copy(update=dict.fromkeys(members))


@story(verifiers=3)
async def test_a_session_starts_and_fails_over_only_where_all_of_it_is_served(world):
    drop_feature(world.verifiers[0], "logprobs")
    await asyncio.sleep(1)
    request = request_with(world, 100, logprobs=0)
    opened = []

    async def kill():
        opened.append(await holder(world, request, "verifier"))
        world.kill(opened[0])

    _, final = await ask(world, request, kill)
    opened.append(await holder(world, request, "verifier"))
    assert (final.epoch, set(opened)) == (2, set(world.verifiers[1:]))


@story(verifiers=2)
async def test_a_session_waits_for_a_verifier_that_can_serve_it_and_says_why(world):
    drop_feature(world.verifiers[0], "background")
    await asyncio.sleep(1)
    request = request_with(world, 100, background=True)

    async def kill():
        world.kill(world.verifiers[1])
        with pytest.raises(Unavailable, match="lacks support for background"):
            await holder(world, request, "verifier")
        world.boot(world.verifiers[1])

    assert (await ask(world, request, kill))[1].finish == Action.FINISH


@story()
async def test_a_verifier_that_knows_only_the_spec_gets_only_what_the_spec_defines(world):
    hide_from_status(world.verifiers[0], "features", "boot_id")
    await asyncio.sleep(1)
    assert (await ask(world, session_request(world.rng, 5, 1000)))[1].finish == Action.FINISH
    for request, lacking in [
        (session_request(world.rng, 5, 1000, seed=7), "rule-65280"),
        (session_request(world.rng, 5, speculate=False), "self-decode"),
        (request_with(world, 5, logprobs=0, background=True), "logprobs and background"),
        (request_with(world, 5, in_memory=True), "in-memory"),
    ]:
        with pytest.raises(BadContract, match=f"every verifier .* lacks support for {lacking}$"):
            await ask(world, request)


@story(verifiers=2)
async def test_a_session_fails_over_to_a_verifier_that_knows_only_the_spec(world):
    request = session_request(world.rng, 100)

    async def leave_only_that_one():
        own = await holder(world, request, "verifier")
        (other,) = set(world.verifiers) - {own}
        hide_from_status(other, "features", "boot_id")
        await asyncio.sleep(TIMING.status_ttl_s / 2)
        world.kill(own)

    tokens, last = await ask(world, request, leave_only_that_one)
    assert (tokens, last.epoch) == (greedy_answer(request), 2)


@story()
async def test_a_verifier_refuses_an_open_that_it_cannot_honour(world):
    machine, request = world.verifiers[0], request_with(world, 5, logprobs=0)
    drop_feature(machine, "logprobs")
    verifier = VerifierClient(world.node("https://other", Role.ROUTER).transport, machine.uri, 1)
    terms = {name: getattr(request, name) for name in ("session", "contract", "prompt", "options")}
    log = logs_of(world).reference(request.session)
    with pytest.raises(BadContract, match="lacks support for logprobs"):
        await verifier.open(SessionOpen(epoch=1, commit_log=log, **terms))


@story(drafters=[GOOD])
async def test_a_drafter_neither_gets_nor_takes_a_rule_that_it_lacks(world):
    drafter, reported = world.drafters[0], world.drafters[0].gateway.status()
    drop_feature(drafter, "rule-2")
    await asyncio.sleep(1)
    _, final = await ask(world, session_request(world.rng, 20, 1000))
    assert (final.tally.proposed, world.referee.assignments) == (0, [])
    drafter.gateway.status = lambda: reported
    await asyncio.sleep(1)
    _, final = await ask(world, session_request(world.rng, 20, 1000))
    assert (final.tally.proposed, bool(world.referee.assignments)) == (0, True)
