"""The helpers of stories. A story tests one behaviour on a quiet simulated cluster."""

import asyncio
from functools import wraps

from sdcp.protocol.stored.records import Round
from sdcp.roles.commit_log import CommitLogs
from sdcp.runtime.tuning import Limits
from tests.simulation.fakes.store import SimulatedStore
from tests.simulation.scenario import reading
from tests.simulation.world import World

GOOD, USELESS = {"error": 0.1}, {"error": 1}
BACKING_OFF = Limits(sessions=64, prefill_chunk=64)


def story(**cluster):
    def decorate(tell):
        async def main(world):
            await asyncio.sleep(1)
            async with asyncio.timeout(900):  # or a story that is stuck would run for ever
                await tell(world)

        @wraps(tell, assigned=["__name__", "__doc__"])
        def test():
            world = World(0, **cluster)
            world.run(main(world))

        del test.__wrapped__  # or pytest would look for a fixture named "world"
        return test

    return decorate


async def ask(world, request, meanwhile=None):
    """Return the tokens and the last output. `meanwhile` runs after the first tokens."""
    tokens = []
    async with reading(*world.front_end(), request) as answer:
        async for output in answer.outputs():
            tokens += output.tokens
            if meanwhile:
                await meanwhile()
                meanwhile = None
    return tokens, output


def logs_of(world):
    return CommitLogs(SimulatedStore(world.database, world.network, "test", 1), "simulated")


async def rounds_of(world, request):
    history = await logs_of(world).read(request.session)
    return [record for record in history.records if isinstance(record, Round)]


async def restart_verifiers(world, **facts):
    """Restart every verifier on a model server that has these attributes."""
    for machine in world.verifiers:
        world.kill(machine)
        vars(machine.server).update(facts)
        world.boot(machine)
    await asyncio.sleep(1)


async def holder(world, request, role):
    location = await world.front_end()[1].locate(request.session)
    return world.by_uri[getattr(location, role)]
