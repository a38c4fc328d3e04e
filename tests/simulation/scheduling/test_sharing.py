"""How a model's time and KV memory are shared between streams, prompts and API keys."""

import asyncio
from functools import partial

import pytest

from tests.simulation.scenario import session_request, with_options
from tests.simulation.scheduling.test_scheduler import decode, limits, sequence_of
from tests.simulation.stories import GOOD, ask, story

LONG = 4000
ONE, OTHER = b"1" * 16, b"2" * 16


def allow_long_texts(world):
    for machine in world.verifiers + world.drafters:
        world.kill(machine)
        machine.server._context = 2 * LONG
        world.boot(machine)
    return asyncio.sleep(3)


async def pace(world, stream, seconds):
    log = world.referee.logs[stream.session]
    before = len(log.tokens)
    await asyncio.sleep(seconds)
    return (len(log.tokens) - before) / seconds


# Time


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("speculate", [False, True])
def test_a_stream_keeps_much_of_its_pace_beside_a_long_prompt(speculate, echo):
    @story(drafters=[GOOD], limits=limits(prefill_chunk=128))
    async def check(world):
        await allow_long_texts(world)
        stream = session_request(world.rng, LONG, speculate=speculate)
        stream = with_options(stream, background=True)  # Nobody reads it here.
        await world.front_end()[1].create(stream)
        await asyncio.sleep(2)
        alone = await pace(world, stream, 4)
        prompt = session_request(world.rng, 2, prompt_length=LONG)
        prompt = with_options(prompt, prompt_logprobs=True) if echo else prompt
        answering = asyncio.create_task(ask(world, prompt))
        await asyncio.sleep(1)
        assert await pace(world, stream, 6) > alone * 0.35
        assert not answering.done()
        await world.front_end()[1].cancel(stream.session)
        await answering

    check()


@story(drafters=[], limits=limits(prefill_chunk=128))
async def test_prompts_take_all_of_the_time_while_nothing_decodes(world):
    await allow_long_texts(world)
    server, started = world.verifiers[0].server, world.loop.time()
    prompts = [session_request(world.rng, 1, prompt_length=LONG // 2) for _ in range(2)]
    await asyncio.gather(*(ask(world, prompt) for prompt in prompts))
    assert server.busy_s > 0.85 * (world.loop.time() - started)


@pytest.mark.parametrize("keys", [0, 1, 2])
def test_short_prompts_sent_together_pause_only_for_another_keys_streams(keys):
    @story(drafters=[], limits=limits(prefill_chunk=128))
    async def check(world):
        await allow_long_texts(world)
        burst = []
        for n in range(8):
            request = session_request(world.rng, 300, 0, False, 200, scope=bytes([n] * 16))
            burst.append(with_options(request, tenant=bytes([n % keys] * 16) if keys else None))
        await asyncio.gather(*(ask(world, request) for request in burst))
        sizes = [
            max(len(getattr(r, "tokens", ())) for r in batch)
            for batch in world.verifiers[0].server.batches
        ]
        last_prefill = max(place for place, size in enumerate(sizes) if size > 2)
        assert (sizes[:last_prefill].count(1) > 10) == (keys == 2)

    check()


@story(drafters=[GOOD], limits=limits(prefill_chunk=128))
async def test_a_drafter_leaves_its_cores_to_a_stream_that_is_away_at_the_verifier(world):
    await allow_long_texts(world)
    machine = world.drafters[0]
    scheduler, started = machine.gateway.scheduler, world.loop.time()
    await decode(scheduler, sequence_of("away", [1]))
    await decode(scheduler, sequence_of("prompt", [2] * LONG))
    assert machine.server.busy_s < 0.3 * (world.loop.time() - started)


@story(drafters=[], limits=limits(prefill_chunk=128))
async def test_a_session_that_catches_up_does_not_wait_for_the_prompts_share(world):
    await allow_long_texts(world)
    scheduler, behind = world.verifiers[0].gateway.scheduler, sequence_of("behind", [1])
    await decode(scheduler, behind)
    prefill, steps = decode(scheduler, sequence_of("prompt", [2] * (LONG // 2))), 0
    while not prefill.done():
        behind.append([3] * 5)
        await decode(scheduler, behind)
        steps += 1
    assert steps > 4 * LONG // 2 // 128


# Turns


@pytest.mark.parametrize("pool_tokens", [10_000, 250])
def test_a_request_waits_for_only_a_few_of_another_keys(pool_tokens):
    @story(drafters=[], limits=limits(sessions=80, prefill_chunk=32, batch_tokens=32))
    async def check(world):
        world.verifiers[0].server.pool_tokens = pool_tokens
        await asyncio.sleep(1)
        short = partial(session_request, world.rng, 2, speculate=False, prompt_length=30)
        burst = [with_options(short(scope=bytes([n]) * 16), tenant=ONE) for n in range(64)]
        answers = [asyncio.create_task(ask(world, request)) for request in burst]
        await asyncio.sleep(1)
        before = sum(answer.done() for answer in answers)
        await ask(world, with_options(short(), tenant=OTHER))
        assert sum(answer.done() for answer in answers) - before <= 6
        assert before < 32
        await asyncio.gather(*answers)

    check()


@story(drafters=[], limits=limits())
async def test_short_prompts_pass_a_long_one_that_waits_for_memory_but_not_for_ever(world):
    world.verifiers[0].server.pool_tokens = 400
    await asyncio.sleep(1)
    scheduler = world.verifiers[0].gateway.scheduler
    running, long = sequence_of("running", [1] * 200), sequence_of("long", [2] * 200)
    decode(scheduler, running)
    waiting = decode(scheduler, long)
    for number in range(200 // 20):
        await decode(scheduler, short := sequence_of(str(number), [3] * 20))
        assert long in scheduler.admission.waiting
        scheduler.release(short)
    await decode(scheduler, sequence_of("late", [3] * 20))
    assert long in scheduler.admission.running
    await waiting


@story(drafters=[], limits=limits())
async def test_the_key_with_the_most_sessions_is_the_one_to_be_preempted(world):
    world.verifiers[0].server.pool_tokens = 300
    await asyncio.sleep(1)
    scheduler = world.verifiers[0].gateway.scheduler
    sequences = [sequence_of(name, [1]) for name in "abc"]
    for sequence, owner in zip(sequences, [ONE, ONE, OTHER], strict=True):
        sequence.owner = owner
        await decode(scheduler, sequence)
    sequences[0].append([1] * 220)
    await decode(scheduler, sequences[0])
    assert [sequence.name for sequence in scheduler.admission.running] == ["a", "c"]
