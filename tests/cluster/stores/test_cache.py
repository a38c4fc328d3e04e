"""The three levels on real Triton, a real folder and a real S3 server."""

import random
from signal import SIGKILL

import pytest

from tests import tiny_models
from tests.cluster import chaos
from tests.cluster.harness import Cluster, eventually
from tests.cluster.stores import seaweed

LENGTH, PAGE_TOKENS = 600, 16
WHOLE_PAGES = (LENGTH - 1) // PAGE_TOKENS * PAGE_TOKENS
# A tiny model's page has 8 KiB, so each level holds a few prompts.
SMALL = {"target_kv_mb": 1, "draft_kv_mb": 1}
LIMITS = {"cache_mb": 1, "store_mb": 2, "kv_cache": "always", "publish_share": 1}


def prompt(number):
    return random.Random(number).choices(range(256), k=LENGTH)


async def ask(cluster, number, max_tokens=8, **options):
    """How many of the prompt's tokens were cached. The answer must be the target's regardless."""
    answer = await cluster.stream(prompt(number), max_tokens, **options)
    assert len(answer.tokens) == max_tokens
    tiny_models.assert_greedy(cluster.target, prompt(number), answer.tokens)
    await cluster.idle()
    return answer.usage["prompt_tokens_details"]["cached_tokens"]


async def usage(cluster, name):
    async with cluster.console() as console:
        return await console.usage(cluster.member(name))


async def hits(cluster):
    """At levels 2 and 3."""
    return [level.hits for level in (await usage(cluster, "cache-1")).levels]


async def empty_level_1(cluster):
    """Prompts too short to be published."""
    for number in range(20):
        await cluster.stream(prompt(-number - 1000)[:120], 1, cache_salt=str(random.random()))


async def restart_the_cache(cluster):
    await cluster.restart("cache-1")

    async def in_use_again():
        return await ask(cluster, random.getrandbits(32)) == 0 and await misses()

    async def misses():
        return (await usage(cluster, "cache-1")).levels[1].misses

    await eventually(in_use_again)


@pytest.fixture(scope="module")
def small(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("cache")
    with Cluster(folder, llama[0], [llama[1]], limits=LIMITS, **SMALL) as cluster:
        yield cluster


async def test_each_level_in_turn(small):
    assert [await ask(small, 1) for _ in range(2)] == [0, WHOLE_PAGES]
    assert await hits(small) == [0, 0]
    assert await ask(small, 1, cache_salt="another scope") == 0

    assert await ask(small, 2) == 0
    await empty_level_1(small)
    assert await ask(small, 2) == WHOLE_PAGES
    assert (await hits(small))[0] >= WHOLE_PAGES / PAGE_TOKENS

    await restart_the_cache(small)
    await empty_level_1(small)
    assert await ask(small, 2) == WHOLE_PAGES
    assert (await hits(small))[1] >= WHOLE_PAGES / PAGE_TOKENS
    assert (await usage(small, "verifier-1")).cache_mbps > 0
    assert "% of" in small.sdcp("status").stdout


async def test_an_earlier_turn_is_not_computed_again(small):
    first = await small.stream(prompt(3), 100)
    second = await small.stream([*prompt(3), *first.tokens, 1, 2], 1)
    assert second.usage["prompt_tokens_details"]["cached_tokens"] > LENGTH + 100 - 2 * PAGE_TOKENS


async def test_damaged_objects_cost_time_only(small):
    await ask(small, 4)
    chaos.damage_stored_pages(small, random.Random(0))
    await restart_the_cache(small)
    await empty_level_1(small)
    faults = (await usage(small, "verifier-1")).cache_faults
    assert await ask(small, 4) == 0
    assert (await usage(small, "verifier-1")).cache_faults > faults
    assert "/pages/" in small.home.log("verifier-1").read_text()
    await empty_level_1(small)
    assert await ask(small, 4) == WHOLE_PAGES, "the pages were not replaced"


async def test_the_cache_is_killed_in_mid_answer(small):
    async def kill(_):
        small.signal("cache-1", SIGKILL)

    await ask(small, 5, max_tokens=200, meanwhile=kill, temperature=1, top_k=1)
    await small.healthy()


async def test_every_level_keeps_its_budget_under_ten_times_its_size(small):
    await restart_the_cache(small)
    for first in range(100, 136, 4):
        for number in range(first, first + 4):  # 0.6 MB each, with the drafter's pages
            await small.stream(prompt(number), 4)
        await small.idle()
        levels = [
            level
            for name in ("verifier-1", "drafter-1", "cache-1")
            for level in (await usage(small, name)).levels
        ]
        assert all(level.used_bytes <= level.budget_bytes for level in levels)
        files = [file for file in small.home.cache.rglob("*") if file.is_file()]
        assert sum(file.stat().st_size for file in files) <= LIMITS["store_mb"] << 20
    assert all(level.used_bytes > 0.9 * level.budget_bytes for level in levels)


async def test_one_key_never_finds_anothers_prefix(small, tmp_path):
    (tmp_path / "keys").write_text("a\nb\n")
    async with small.another_front_end("--api-keys", tmp_path / "keys") as (url, _):

        async def cached(key):
            body = {"prompt": prompt(6), "max_tokens": 1}
            async with small.post("/v1/completions", body, url, key) as response:
                return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [await cached(key) for key in "abab"] == [0, 0, WHOLE_PAGES, WHOLE_PAGES]


async def test_s3_outlives_the_whole_cluster_and_its_death_costs_time_only(tmp_path, llama):
    async with seaweed.s3_server(tmp_path / "s3") as (endpoint, server):
        store = {"location": f"s3://{seaweed.BUCKET}/kv", "endpoint": endpoint}
        cluster = Cluster(
            tmp_path, llama[0], [], limits=LIMITS | {"store_mb": 1}, store=store, **SMALL
        )
        cluster.environment |= seaweed.CREDENTIALS
        with cluster:
            assert [await ask(cluster, number) for number in range(1, 6)] == [0] * 5
            cluster.sdcp("down")
            cluster.up()
            assert 0.9 < (await usage(cluster, "cache-1")).levels[1].used_bytes / 2**20 <= 1
            assert await ask(cluster, 5) == WHOLE_PAGES
            assert await hits(cluster) == [0, WHOLE_PAGES / PAGE_TOKENS]
            assert not list(cluster.home.cache.iterdir())

            server.kill()
            assert await ask(cluster, 4) == 0
            assert (await usage(cluster, "cache-1")).cache_faults > 0
