"""A verifier's answers end or go on when its model fails or runs short of KV."""

import asyncio

from sdcp.protocol.wire.messages import Action
from tests.simulation.scenario import session_request
from tests.simulation.stories import (
    ask,
    story,
)


@story(drafters=[])
async def test_a_bug_in_a_pass_ends_its_answer(world):
    world.verifiers[0].gateway.scheduler.submit = None
    logged = []
    world.loop.fail = logged.append
    async with asyncio.timeout(30):
        _, final = await ask(world, session_request(world.rng, 10))
    assert final.finish == Action.FAIL
    assert {type(error) for error in logged} == {TypeError}


@story()
async def test_a_garbled_reply_from_the_model_hangs_nothing(world):
    model = world.verifiers[0].gateway.scheduler.health._model

    async def garble_once():
        async def no_results(_):
            del model.run
            return []

        model.run = no_results

    assert len((await ask(world, session_request(world.rng, 50), garble_once))[0]) == 50


@story()
async def test_sessions_that_do_not_fit_the_kv_pool_wait_instead_of_evicting_each_other(world):
    server = world.verifiers[0].server
    server.pool_tokens = 500
    await asyncio.sleep(1)
    requests = [session_request(world.rng, 150, prompt_length=40) for _ in range(8)]
    answers = await asyncio.gather(*(ask(world, request) for request in requests))
    assert [len(tokens) for tokens, _ in answers] == [150] * 8
    assert server.misses <= 8
