"""Ten times the input costs the gateways at most ten times the work and the memory.

Work is counted in calls, which do not depend on the machine. `make overhead` times the real thing.
"""

import asyncio
import gc
import multiprocessing
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest

from sdcp.runtime.tuning import Limits
from tests.simulation.fakes import models
from tests.simulation.fakes.loop import CURRENT
from tests.simulation.scenario import session_request
from tests.simulation.stories import ask
from tests.simulation.world import TIMING, World

PROMPT, BATCH = 40, 4
PATIENT = TIMING.model_copy(update={"model_timeout_s": 60, "call_timeout_s": 60, "stall_s": 60})


@cache
def cost(prompt_length, batch):
    """Calls and peak bytes, measured in a new process because both counters see all of it.

    Earlier tests leave garbage, whose collection makes calls, and megabytes of asyncio's table of
    tasks, which is allocated anew whenever it fills.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        # What a process allocates only once would pad the smaller cost, and so hide growth.
        process.submit(measure, prompt_length, batch).result()
        return process.submit(measure, prompt_length, batch).result()


def measure(prompt_length, batch):
    # A model that slowed with its batch would add the sessions' checks while they wait for it.
    models.FREE_ROWS = 10**6
    limits = Limits(sessions=128, prefill_chunk=512, back_off=False)
    # The drafter is never wrong, so that every prompt takes the same number of rounds.
    world = World(0, drafters=[{"error": 0, "context": 999}], limits=limits, timing=PATIENT)
    world.verifiers[0].server._context = 999
    for machine in world.verifiers + world.drafters:
        machine.server.pool_tokens = 10**6
    calls = 0

    def count(*_):
        nonlocal calls
        calls += CURRENT.get() is not None  # the models and the network are in no process

    async def serve():
        await asyncio.sleep(1)
        # The first answer in a process fills caches, which is no part of a prompt's cost.
        await ask(world, session_request(world.rng, 40, prompt_length=PROMPT))
        requests = [
            session_request(world.rng, 16, prompt_length=prompt_length) for _ in range(batch)
        ]
        gc.collect()
        tracemalloc.start()
        sys.setprofile(count)
        try:
            await asyncio.gather(*(ask(world, request) for request in requests))
            return calls, tracemalloc.get_traced_memory()[1]
        finally:
            sys.setprofile(None)
            tracemalloc.stop()

    return world.run(serve())


@pytest.mark.parametrize("larger", [(10 * PROMPT, BATCH), (PROMPT, 10 * BATCH)])
def test_cost_grows_no_faster_than_the_input(larger):
    calls, memory = (a / b for a, b in zip(cost(*larger), cost(PROMPT, BATCH), strict=True))
    assert 1 < calls <= 10
    assert 1 < memory <= 10


def test_a_prompt_token_costs_no_more_in_a_long_prompt():
    """The fixed costs of a session would hide a quadratic term from the test above."""
    short, middle, long = (cost(length, BATCH)[0] for length in (PROMPT, 5 * PROMPT, 10 * PROMPT))
    assert (long - middle) / 5 <= 1.5 * (middle - short) / 4
