"""The scheduler: batching, admission, preemption, and failures that stay where they start."""

import asyncio
from functools import partial

import pytest

from sdcp.protocol.wire.messages import Action
from sdcp.roles.scheduling.failures import MAX_TRIES, ModelRefused
from sdcp.roles.scheduling.sequence import Step, TokenSequence
from sdcp.roles.scheduling.transfers import MAX_TRANSFER_BYTES
from sdcp_models.interface.messages import PassRequest, ReleaseRequest, VerifyRequest
from tests.simulation.scenario import session_request, with_options
from tests.simulation.stories import GOOD, ask, holder, restart_verifiers, story
from tests.simulation.world import LIMITS, TIMING

POISON = [15] * 5


def limits(**changes):
    return LIMITS.model_copy(update={"sessions": 64, "kv_cache": "off"} | changes)


def poisoned(world, length=20):
    request = session_request(world.rng, 30, prompt_length=length)
    return request.model_copy(update={"prompt": request.prompt[:-5] + POISON})


def has_poison(tokens):
    return bytes(POISON) in bytes(tokens)


def passes(machine):
    batches = ([r for r in batch if isinstance(r, PassRequest)] for batch in machine.server.batches)
    return [batch for batch in batches if batch]


def rows(request):
    return len(request.tokens) + len(getattr(request, "draft", ()))


def sequence_of(name, tokens, scope=None):
    return TokenSequence(name, name.encode(), scope, list(tokens))


def decode(scheduler, sequence, q_bytes=0):
    return scheduler.submit(sequence, Step(partial(VerifyRequest, draft=[], rule=1), 0, q_bytes))


# Batching


@story(limits=limits(prefill_chunk=8, batch_tokens=40))
async def test_a_batch_and_a_prefill_chunk_each_keep_to_their_own_limit(world):
    requests = [session_request(world.rng, 40, prompt_length=50) for _ in range(16)]
    await asyncio.gather(*(ask(world, request) for request in requests))
    batches = passes(world.verifiers[0])
    assert max(len(request.tokens) for batch in batches for request in batch) == 8
    assert max(sum(map(rows, batch)) for batch in batches) == 40


@story(drafters=[], limits=limits())
async def test_new_prompts_add_about_one_chunk_to_a_pass_of_a_running_stream(world):
    async def send_long_prompts():
        world.verifiers[0].server.batches.clear()
        requests = [session_request(world.rng, 1, prompt_length=40) for _ in range(6)]
        await asyncio.gather(*(ask(world, request) for request in requests))

    stream = with_options(session_request(world.rng, 200, speculate=False), background=True)
    await ask(world, stream, send_long_prompts)
    sizes = [sum(map(rows, batch)) for batch in passes(world.verifiers[0])]
    assert LIMITS.prefill_chunk < max(sizes) <= 2 * LIMITS.prefill_chunk


@pytest.mark.parametrize(("device", "chunk"), [("cpu", 128), ("cuda:0", 300 - 64)])
def test_a_gpus_prefill_chunks_fill_its_passes(device, chunk):
    @story(drafters=[], limits=limits(prefill_chunk=None))
    async def check(world):
        await restart_verifiers(world, device=device, batch_tokens=300)
        await ask(world, session_request(world.rng, 1, prompt_length=250))
        assert max(rows(batch[0]) for batch in passes(world.verifiers[0])) == chunk

    check()


@story(drafters=[], limits=limits(batch_tokens=8))
async def test_streams_that_fill_every_batch_do_not_starve_a_new_prompt(world):
    streams = [session_request(world.rng, 200, speculate=False) for _ in range(30)]
    for request in streams:
        await world.front_end()[1].create(request)
    await asyncio.sleep(3)
    await ask(world, session_request(world.rng, 1, prompt_length=30))
    assert not any(world.referee.logs[request.session].ending for request in streams)


@story(drafters=[], limits=limits(batch_tokens=4))
async def test_a_full_batch_is_sent_while_the_last_runs_and_a_small_one_waits(world):
    machine = world.verifiers[0]
    scheduler = machine.gateway.scheduler

    async def sent_during_the_first_pass(count):
        machine.server.batches.clear()
        steps = [decode(scheduler, sequence_of(f"{count} {n}", [1])) for n in range(count)]
        await asyncio.sleep(0.04)
        sizes = list(map(len, passes(machine)))
        await asyncio.gather(*steps)
        return sizes

    assert await sent_during_the_first_pass(7) == [4]
    assert await sent_during_the_first_pass(13) == [4, 4]


@story(drafters=[])
async def test_large_q_rows_go_to_the_model_in_separate_passes(world):
    scheduler = world.verifiers[0].gateway.scheduler
    sequences = [sequence_of(name, [1]) for name in "abc"]
    await asyncio.gather(*(decode(scheduler, s, MAX_TRANSFER_BYTES // 2) for s in sequences))
    assert list(map(len, passes(world.verifiers[0]))) == [2, 1]


# KV memory


@pytest.mark.parametrize(("shared_tokens", "running"), [(0, "a"), (152, "abc"), (200, "abcd")])
def test_shared_pages_count_once(shared_tokens, running):
    @story(drafters=[], limits=limits(prefill_chunk=256))
    async def check(world):
        world.verifiers[0].server.pool_tokens = 460
        await asyncio.sleep(1)
        scheduler = world.verifiers[0].gateway.scheduler
        for own, name in enumerate("abcd"):
            tokens = [9] * shared_tokens + [own] * (200 - shared_tokens)
            decode(scheduler, sequence_of(name, tokens, "scope"))
        await asyncio.sleep(0.01)
        assert "".join(sequence.name for sequence in scheduler.admission.running) == running

    check()


@pytest.mark.parametrize(
    ("costs", "running"),
    [
        ({}, "abc"),
        ({"session_tokens": 100}, "ab"),
        ({"max_sessions": 1}, "a"),
        ({"window_tokens": 40, "window_share": 0.5}, "abcd"),
    ],
)
def test_recurrent_states_and_sliding_windows_count_as_the_engine_says(costs, running):
    @story(drafters=[], limits=limits(prefill_chunk=256))
    async def check(world):
        vars(world.verifiers[0].server).update(costs, pool_tokens=800)
        await asyncio.sleep(1)
        scheduler = world.verifiers[0].gateway.scheduler
        for own, name in enumerate("abcde"):
            decode(scheduler, sequence_of(name, [own] * 200))
        await asyncio.sleep(0.01)
        assert "".join(sequence.name for sequence in scheduler.admission.running) == running

    check()


@story(drafters=[], limits=limits())
async def test_the_newest_session_is_preempted_and_finishes_later(world):
    server = world.verifiers[0].server
    server.pool_tokens = 300
    await asyncio.sleep(1)
    old, new = (session_request(world.rng, 200, speculate=False) for _ in range(2))
    answering = asyncio.create_task(ask(world, old))
    await asyncio.sleep(0.5)
    await ask(world, new)
    assert answering.done()
    first, second = dict.fromkeys(r.session for batch in passes(world.verifiers[0]) for r in batch)
    releases = [r.session for b in server.batches for r in b if isinstance(r, ReleaseRequest)]
    assert (releases[:2], server.misses) == ([second, first], 0)


@story(drafters=[], limits=limits())
async def test_an_idle_session_gives_its_memory_to_one_that_waits(world):
    world.verifiers[0].server.pool_tokens = 200
    await asyncio.sleep(1)
    scheduler = world.verifiers[0].gateway.scheduler
    idle, busy = sequence_of("idle", [1] * 100), sequence_of("busy", [2] * 100)
    await decode(scheduler, idle)
    await decode(scheduler, busy)
    assert (list(scheduler.admission.running), idle.num_computed) == ([busy], 0)


@story(drafters=[], limits=limits())
async def test_a_session_that_is_evicted_between_its_chunks_is_sent_whole(world):
    server = world.verifiers[0].server
    run = server.run
    server.run = lambda requests: (server.lose_kv(), run(requests))[1]
    streams = [session_request(world.rng, 100, speculate=False) for _ in range(4)]
    for request in streams:
        await world.front_end()[1].create(request)
    tokens, _ = await ask(world, session_request(world.rng, 3, prompt_length=245))
    assert len(tokens) == 3
    assert not any(world.referee.logs[request.session].ending for request in streams)


# Failures


@story(verifiers=2, drafters=[GOOD], limits=limits())
async def test_a_request_that_always_fails_the_model_ends_alone(world):
    failures = []
    for machine in world.verifiers + world.drafters:
        machine.server.fails_on = lambda tokens: has_poison(tokens) and not failures.append(1)
    streams = [session_request(world.rng, 120) for _ in range(7)]
    answering = asyncio.gather(*(ask(world, request) for request in streams))
    await asyncio.sleep(1)
    _, final = await ask(world, poisoned(world))
    assert (final.finish, final.epoch) == (Action.FAIL, 1)
    assert f"this request made it fail {MAX_TRIES} times" in final.reason
    assert [(len(tokens), final.epoch) for tokens, final in await answering] == [(120, 1)] * 7
    assert len(failures) <= 2 * (MAX_TRIES + 3)


@story(drafters=[], limits=limits(batch_tokens=64))
async def test_a_session_that_shares_every_failed_batch_is_not_blamed(world):
    machine = world.verifiers[0]
    machine.server.fails_on = lambda tokens: tokens == [2]
    sequences = [sequence_of(str(n), [1 if n else 2]) for n in range(2**MAX_TRIES)]
    steps = [decode(machine.gateway.scheduler, sequence) for sequence in sequences]
    replies = await asyncio.gather(*steps, return_exceptions=True)
    assert [n for n, reply in enumerate(replies) if isinstance(reply, ModelRefused)] == [0]


@story(verifiers=2, drafters=[], limits=limits())
async def test_a_request_that_kills_the_model_server_ends_too(world):
    deaths = []

    def dies(server, tokens):
        if has_poison(tokens):
            deaths.append(server)
            server.up = False
            server.lose_kv()
            world.loop.call_later(1, setattr, server, "up", True)
        return has_poison(tokens)

    for machine in world.verifiers:
        machine.server.fails_on = partial(dies, machine.server)
    async with asyncio.timeout(200):
        (tokens, _), (_, final) = await asyncio.gather(
            ask(world, session_request(world.rng, 120)), ask(world, poisoned(world))
        )
    assert (len(tokens), final.finish) == (120, Action.FAIL)
    assert len(deaths) <= 2 * (MAX_TRIES + 1)


@story(verifiers=2, drafters=[])
async def test_a_model_that_fails_every_pass_is_unhealthy_and_blames_no_session(world):
    request, broken = session_request(world.rng, 60), []

    async def break_the_device():
        broken.append(await holder(world, request, "verifier"))
        broken[0].server.fails_on = lambda _: True

    tokens, final = await ask(world, request, break_the_device)
    assert (len(tokens), final.epoch, broken[0].gateway.fit()) == (60, 2, False)
    broken[0].server.fails_on = lambda _: False
    await asyncio.sleep(1)
    assert broken[0].gateway.fit()


@story(drafters=[GOOD])
async def test_a_model_that_only_drafts_is_unhealthy_while_it_fails_every_pass(world):
    machine = world.drafters[0]
    machine.server.only_drafts, machine.server.fails_on = True, lambda _: True
    tokens, _ = await ask(world, session_request(world.rng, 60))
    assert (len(tokens), machine.gateway.fit()) == (60, False)
    machine.server.fails_on = lambda _: False
    await asyncio.sleep(1)
    assert machine.gateway.fit()


@story()
async def test_a_model_that_refuses_its_trial_is_unhealthy(world):
    machine = world.verifiers[0]
    machine.server.only_drafts = True
    assert not await machine.gateway.scheduler.health.check(after_failed_pass=True)
    machine.server.only_drafts = False
    await asyncio.sleep(1)
    assert machine.gateway.fit()


@story(verifiers=2, drafters=[])
async def test_one_lost_call_to_the_model_moves_no_session(world):
    request = session_request(world.rng, 100)

    async def lose_a_call():
        machine = await holder(world, request, "verifier")
        world.network.cut.append((f"triton of {machine.uri}", machine.uri))
        await asyncio.sleep(0.6)  # long enough for a pass and a health probe
        world.network.cut.clear()

    tokens, final = await ask(world, request, lose_a_call)
    assert (len(tokens), final.epoch) == (100, 1)


@story(drafters=[], timing=TIMING.model_copy(update={"model_timeout_s": 60}))
async def test_a_hung_model_is_unhealthy_long_before_its_call_times_out(world):
    machine = world.verifiers[0]
    machine.server.busy_until = world.loop.time() + 10
    await asyncio.sleep(TIMING.stall_s)
    assert machine.gateway.fit()
    await asyncio.sleep(2 * TIMING.stall_s)
    assert not machine.gateway.fit()
    await asyncio.sleep(10)
    assert machine.gateway.fit()


@pytest.mark.parametrize("context", [100, 1000])
def test_a_model_that_comes_back_with_another_context_is_served(context):
    @story(drafters=[])
    async def run(world):
        machine, routers = world.verifiers[0], world.front_end()[1]
        machine.server._context = context
        await asyncio.sleep(2)
        assert [status.context for status in await routers.instances()] == [context]
        tokens, _ = await ask(world, session_request(world.rng, 30))
        assert len(tokens) == 30

    run()
