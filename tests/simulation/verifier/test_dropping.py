"""A session's tokens are freed when its verifier drops it, without a garbage collection."""

import asyncio
import gc
import weakref

import pytest

from tests.simulation.scenario import session_request
from tests.simulation.stories import ask, story
from tests.simulation.world import TIMING


@pytest.fixture(autouse=True)
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("speculate", [True, False])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_dropped_session_is_freed_at_once(replaced, speculate):
    @story()
    async def check(world):
        request = session_request(world.rng, 200, speculate=speculate)
        held, references = world.verifiers[0].gateway._held, []

        async def meanwhile():
            references.append(weakref.ref(held.all[request.session]))
            if replaced:  # The router then opens the session again.
                held.all[request.session].let_go()

        await ask(world, request, meanwhile)
        assert (references[0]() is None) == replaced
        references.append(weakref.ref(held.all[request.session].session))
        await asyncio.sleep(TIMING.linger_s + 2 * TIMING.check_s)
        assert [reference() for reference in references] == [None, None]

    check()
