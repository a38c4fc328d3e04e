"""Sessions whose reader goes away, and those that wait their turn for a verifier."""

import asyncio
from functools import partial

from sdcp.frontend.sessions.fair_queue import FairQueue
from sdcp.frontend.sessions.reader import SessionReader
from sdcp.protocol.stored.records import CANCELLED
from sdcp.protocol.wire.messages import Action
from sdcp.runtime import metrics
from tests.simulation.scenario import greedy_answer, is_idle, session_request, with_options
from tests.simulation.stories import GOOD, ask, story
from tests.simulation.world import LIMITS

ONE_SESSION = LIMITS.model_copy(update={"sessions": 1})


async def begun(world, request):
    """A reader that has had the first tokens."""
    reader = SessionReader(*world.front_end(), request)
    await reader.create()
    await anext(reader.outputs())
    return reader


async def found(world, request):
    reader = SessionReader(*world.front_end(1), request, partial(FairQueue().run, b""))
    await reader.find()
    return reader


async def read(reader, follow=True):
    outputs = [output async for output in reader.outputs(follow)]
    return [token for output in outputs for token in output.tokens], outputs[-1]


async def assert_costs_nothing(world, request):
    instances, log = world.verifiers + world.drafters, world.referee.logs[request.session]
    assert not any(m.gateway.sessions() or m.server.sessions() for m in instances)
    before = list(log.tokens)
    await asyncio.sleep(5)
    assert (log.tokens, log.ending) == (before, None)


@story(drafters=[GOOD])
async def test_a_suspended_session_costs_nothing_and_goes_on_exactly(world):
    request = session_request(world.rng, 200)
    await (await begun(world, request)).suspend()
    await asyncio.sleep(0.3)
    await assert_costs_nothing(world, request)
    tokens, final = await read(await found(world, request))
    assert (tokens, final.epoch, final.tally.accepted > 100) == (greedy_answer(request), 1, True)


@story(drafters=[])
async def test_a_session_is_suspended_when_its_front_end_dies(world):
    await begun(world, request := session_request(world.rng, 200))
    await asyncio.sleep(3 * world.timing.stall_s + 0.5)
    await assert_costs_nothing(world, request)
    assert (await read(await found(world, request)))[0] == greedy_answer(request)


@story(drafters=[])
async def test_a_verifier_that_missed_the_suspension_soon_stops(world):
    reader = await begun(world, request := session_request(world.rng, 200))
    world.network.cut.append((world.routers[0].uri, world.verifiers[0].uri))
    await reader.suspend()
    world.network.heal()
    await asyncio.sleep(3 * world.timing.stall_s + 0.5)
    await assert_costs_nothing(world, request)


@story()
async def test_fetching_a_suspended_session_does_not_resume_it(world):
    await (await begun(world, request := session_request(world.rng, 200))).suspend()
    await asyncio.sleep(0.3)
    tokens, last = await read(await found(world, request), follow=False)
    assert (tokens, last.final) == (world.referee.logs[request.session].tokens, False)
    await assert_costs_nothing(world, request)


@story()
async def test_a_late_suspension_does_not_stop_a_reader_that_has_come_back(world):
    first = await begun(world, request := session_request(world.rng, 200))
    second = asyncio.create_task(read(await found(world, request)))
    await asyncio.sleep(0.5)
    await first.suspend()
    assert (await second)[0] == greedy_answer(request)


@story(routers=2)
async def test_only_one_of_two_readers_takes_over_the_count(world):
    first = await begun(world, request := session_request(world.rng, 100))
    first.counted = 3
    await first.suspend()
    readers = [await found(world, request) for _ in range(2)]
    await asyncio.gather(*map(read, readers))
    assert {reader.counted for reader in readers} == {3, None}


@story()
async def test_a_session_that_nobody_resumes_is_cancelled_without_a_pass_and_then_removed(world):
    await (await begun(world, request := session_request(world.rng, 200))).suspend()
    await asyncio.sleep(1)
    world.verifiers[0].server.batches.clear()
    await asyncio.sleep(world.timing.retention_s + 1)
    _, final = await read(await found(world, request))
    assert (final.finish, final.reason) == (Action.FAIL, CANCELLED)
    assert not any(hasattr(r, "tokens") for b in world.verifiers[0].server.batches for r in b)
    await asyncio.sleep(world.timing.retention_s + 2)
    assert is_idle(world)


@story()
async def test_a_background_session_is_never_suspended(world):
    request = with_options(session_request(world.rng, 200), background=True)
    await (await begun(world, request)).suspend()
    await asyncio.sleep(12)
    assert world.referee.logs[request.session].ending == Action.FINISH


@story(limits=ONE_SESSION)
async def test_a_suspended_session_frees_its_place_and_waits_for_one_to_resume(world):
    await (await begun(world, first := session_request(world.rng, 50))).suspend()
    other = asyncio.create_task(ask(world, session_request(world.rng, 100)))
    await asyncio.sleep(0.2)
    assert (await read(await found(world, first)))[0] == greedy_answer(first)
    assert other.done()


@story(drafters=[])
async def test_a_burst_is_served_whole_and_another_key_waits_for_one_place(world):
    front_end, queue, order = world.front_end(), FairQueue(), []

    async def serve(key):
        request = session_request(world.rng, 4)
        reader = SessionReader(*front_end, request, partial(queue.run, key))
        await reader.create()
        order.append(key)
        assert (await read(reader))[0] == greedy_answer(request)

    burst = asyncio.gather(*(serve(b"busy") for _ in range(100)))
    await asyncio.sleep(1)
    begun_before = len(order)
    await asyncio.gather(serve(b"other"), burst)
    assert begun_before < 50
    assert order.index(b"other") <= begun_before + 3


@story(drafters=[], limits=ONE_SESSION)
async def test_a_reader_that_comes_back_goes_before_its_keys_backlog(world):
    front_end, in_turn = world.front_end(), partial(FairQueue().run, b"key")
    first = await begun(world, request := session_request(world.rng, 100))

    async def serve():
        await (
            reader := SessionReader(*front_end, session_request(world.rng, 10), in_turn)
        ).create()
        await read(reader)

    backlog = [asyncio.create_task(serve()) for _ in range(10)]
    await first.suspend()
    await asyncio.sleep(1)
    await (again := SessionReader(*front_end, request, in_turn)).find()
    assert (await read(again))[0] == greedy_answer(request)
    assert sum(task.done() for task in backlog) < 5
    await asyncio.gather(*backlog)


@story(drafters=[])
async def test_a_reader_that_leaves_while_it_resumes_hands_the_count_on(world):
    first = await begun(world, request := session_request(world.rng, 100))
    first.counted = 3
    await first.suspend()
    reading = asyncio.create_task(read(second := await found(world, request)))
    tracked = world.routers[0].gateway._placements.all[request.session]
    while tracked.placement.suspended:  # noqa: ASYNC110
        await asyncio.sleep(0.0005)
    reading.cancel()
    await second.suspend()
    await read(third := await found(world, request))
    assert third.counted == 3


@story(routers=2, verifiers=2, drafters=[], limits=LIMITS.model_copy(update={"sessions": 4}))
async def test_two_routers_that_give_out_one_place_cause_no_failover(world):
    ends = [(world.front_end(number), partial(FairQueue().run, b"")) for number in range(2)]
    before = metrics.failovers._value.get()

    async def serve(number):
        (front_end, in_turn), request = ends[number % 2], session_request(world.rng, 4)
        await (reader := SessionReader(*front_end, request, in_turn)).create()
        assert (await read(reader))[0] == greedy_answer(request)

    await asyncio.gather(*map(serve, range(100)))
    assert metrics.failovers._value.get() == before
