"""The cache's levels, one behaviour at a time."""

import asyncio

from sdcp.protocol.stored.pages import Seal
from sdcp.protocol.wire.limits import MAX_LOOKUP_NAMES
from tests.simulation.fakes.models import PAGE_TOKENS
from tests.simulation.scenario import read_prompt_logprobs, session_request, with_options
from tests.simulation.stories import GOOD, ask, holder, restart_verifiers, story
from tests.simulation.world import LIMITS, TIMING

PROMPT_LENGTH = 101
CACHED = PROMPT_LENGTH // PAGE_TOKENS * PAGE_TOKENS


def request_for(world, text=0, scope=bytes(16), max_new=4):
    request = session_request(world.rng, max_new, scope=scope)
    prompt = [(text + i * i // 3) % 16 for i in range(PROMPT_LENGTH)]
    return request.model_copy(update={"prompt": prompt})


async def cached_tokens(world, **terms):
    """Of a prompt that no model remembers. The referee checks the answer."""
    for machine in world.verifiers + world.drafters:
        machine.server.lose_kv()
    _, final = await ask(world, request_for(world, **terms))
    await asyncio.sleep(2)
    return final.tally.cached


async def restart_caches(world):
    for cache in world.caches:
        world.kill(cache)
        world.boot(cache)
    await asyncio.sleep(1)


async def hits(machine):
    return [level.hits for level in (await machine.gateway.usage(None)).levels]


@story(drafters=[], caches=2)
async def test_a_prefix_comes_from_memory_and_after_a_restart_from_the_store(world):
    assert [await cached_tokens(world) for _ in range(2)] == [0, CACHED]
    from_memory = [await hits(cache) for cache in world.caches]
    assert all(memory and not store for memory, store in from_memory)
    await restart_caches(world)
    assert await cached_tokens(world) == CACHED
    assert [(await hits(cache))[::-1] for cache in world.caches] == from_memory
    assert await cached_tokens(world, scope=bytes([1] * 16)) == 0
    assert [await cached_tokens(world, scope=None) for _ in range(2)] == [0, 0]
    assert world.verifiers[0].gateway.status().cache_mbps is not None


@story(drafters=[])
async def test_a_long_lookup_goes_in_parts(world):
    pages = [number.to_bytes(32) for number in range(2 * MAX_LOOKUP_NAMES + 1)]
    stored = world.verifiers[0].gateway.stored
    for page in pages[::MAX_LOOKUP_NAMES]:
        await stored.put(page, b"kv")
    levels = await stored.levels(pages, reading=True)
    assert (levels[::MAX_LOOKUP_NAMES], sum(levels)) == ([2, 2, 2], 6)


@story(drafters=[])
async def test_a_stored_page_moves_into_memory_when_it_is_read_again(world):
    await cached_tokens(world)
    await restart_caches(world)
    assert [await cached_tokens(world) for _ in range(3)] == [CACHED] * 3
    from_memory, from_store = await hits(world.cache)
    assert from_store == 2 * from_memory > 0


@story(drafters=[])
async def test_damage_is_counted_and_mended(world):
    await cached_tokens(world)
    stored = world.cache.bucket.objects
    verifier = world.verifiers[0]
    first = verifier.gateway.stored.reference(next(iter(verifier.server.pages))).rpartition("/")[2]
    stored[first] = stored[first][:-1]
    await restart_caches(world)
    assert [await cached_tokens(world) for _ in range(2)] == [0, CACHED]
    assert world.verifiers[0].gateway.caches.faults == 1


@story(drafters=[])
async def test_a_store_that_was_full_or_dead_is_used_again(world):
    bucket = world.cache.bucket
    for text, fault in enumerate(["full", "dead"]):
        setattr(bucket, fault, True)
        assert [await cached_tokens(world, text=text) for _ in range(2)] == [0, CACHED]
        setattr(bucket, fault, False)
        await asyncio.sleep(2)
        await cached_tokens(world, text=text)
        assert (await world.cache.gateway.usage(None)).cache_faults > 0
        await restart_caches(world)
        assert await cached_tokens(world, text=text) == CACHED


@story(drafters=[])
async def test_a_slow_store_is_given_up_and_later_tried_again(world):
    await cached_tokens(world)
    await restart_caches(world)
    world.cache.bucket.delay_s = 0.25
    for machine in world.verifiers:
        machine.gateway.scheduler.times.record(1000, 1)  # computing is quick
    assert 0 < await cached_tokens(world) < CACHED
    await restart_caches(world)
    assert await cached_tokens(world) == 0
    world.cache.bucket.delay_s = 0
    await asyncio.sleep(60)
    assert await cached_tokens(world) > 0


@story(verifiers=2, drafters=[GOOD])
async def test_a_failover_fetches_instead_of_prefilling(world):
    request, killed = request_for(world, scope=None, max_new=60), []

    async def kill():
        await asyncio.sleep(1)
        killed.append(await holder(world, request, "verifier"))
        world.kill(killed[0])

    await ask(world, request, kill)
    (successor,) = (machine for machine in world.verifiers if machine not in killed)
    assert successor.server.adopted_tokens >= CACHED
    reference = world.referee.opens[-1].resume.target_kv
    assert reference.rpartition("/")[2] in world.cache.bucket.objects


@story(verifiers=2, drafters=[])
async def test_the_router_follows_a_prefix_until_the_load_outweighs_it(world):
    places = []
    for _ in range(6):
        places.append((await world.front_end()[1].create(request_for(world, max_new=99))).verifier)
    assert places[0] == places[1] != places[3]


@story(drafters=[GOOD])
async def test_long_runs_of_tokens_travel_by_reference_unless_the_cache_is_down(world):
    request = request_for(world, max_new=140)

    async def restart_the_drafter():
        await asyncio.sleep(1.5)
        world.kill(world.drafters[0])
        world.boot(world.drafters[0])

    await ask(world, request, restart_the_drafter)
    assignment = world.referee.assignments[-1]
    references = world.referee.opens[-1].prompt, assignment.prompt, assignment.committed_tokens
    assert all(reference.startswith(world.cache.uri) for reference in references)
    await asyncio.sleep(0.1)
    assert (await world.cache.gateway.usage(None)).objects == 0

    world.network.cut.append((world.verifiers[0].uri, world.cache.uri))
    tokens, _ = await ask(world, request_for(world))
    assert (len(tokens), world.referee.opens[-1].prompt) == (4, request.prompt)


@story(drafters=[], limits=LIMITS.model_copy(update={"publish_share": 0.001}))
async def test_publishing_keeps_to_its_share_while_an_answer_runs(world):
    request = request_for(world, max_new=120)
    await ask(world, request)
    assert CACHED <= len(world.cache.bucket.objects) * PAGE_TOKENS < CACHED + 20
    await asyncio.sleep(2)
    assert len(world.cache.bucket.objects) == (PROMPT_LENGTH + 119) // PAGE_TOKENS


@story(drafters=[], limits=LIMITS.model_copy(update={"publish_share": 0.001}))
async def test_a_gpu_keeps_to_that_share_for_a_prompts_pages_too(world):
    await restart_verifiers(world, device="cuda:0")
    await ask(world, request_for(world, max_new=120))
    assert len(world.cache.bucket.objects) * PAGE_TOKENS < CACHED / 2
    await asyncio.sleep(2)
    assert len(world.cache.bucket.objects) == (PROMPT_LENGTH + 119) // PAGE_TOKENS


@story(drafters=[], limits=LIMITS.model_copy(update={"publish_share": 0.001, "prefill_chunk": 32}))
async def test_so_does_a_cpu_for_a_prompt_of_few_chunks(world):
    await ask(world, request_for(world, max_new=120))
    assert len(world.cache.bucket.objects) * PAGE_TOKENS < CACHED / 2


@story(drafters=[])
async def test_a_page_sealed_without_the_secret_is_refused(world):
    await cached_tokens(world)
    info, stored = world.verifiers[0].gateway.scheduler.info, world.cache.bucket.objects
    for page in world.verifiers[0].server.pages:
        name = world.verifiers[0].gateway.stored.reference(page).rpartition("/")[2]
        stored[name] = Seal(b"", info.model, info.kv_format).close(page, bytes(PAGE_TOKENS))
    await restart_caches(world)
    assert await cached_tokens(world) == 0


@story(drafters=[GOOD])
async def test_the_pages_of_a_session_that_stays_in_memory_reach_no_cache(world):
    request = with_options(request_for(world, max_new=60), prompt_logprobs=True)

    async def pages_cached_by(request):
        await ask(world, request)
        await read_prompt_logprobs(*world.front_end(), request.session)
        await asyncio.sleep(5)
        return len(world.cache.bucket.objects), world.cache.gateway._memory.used_bytes

    assert await pages_cached_by(with_options(request, in_memory=True)) == (0, 0)
    assert world.drafters[0].server.pages
    assert all(await pages_cached_by(request.model_copy(update={"session": bytes(range(16))})))


@story(drafters=[], timing=TIMING.model_copy(update={"page_s": 20}))
async def test_pages_expire_though_the_cache_restarts(world):
    for restarts in (False, True):
        assert [await cached_tokens(world) for _ in range(2)] == [0, CACHED]
        await asyncio.sleep(8)
        if restarts:
            await restart_caches(world)
        assert world.cache.bucket.objects
        await asyncio.sleep(12)
        levels = (await world.cache.gateway.usage(None)).levels
        assert (world.cache.bucket.objects, [level.used_bytes for level in levels]) == ({}, [0, 0])
