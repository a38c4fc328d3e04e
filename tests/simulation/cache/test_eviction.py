"""Which KV page a full level of the cache gives up."""

from random import Random

from sdcp.roles.cache.memory import Memory
from sdcp.roles.cache.page_store import PageStore
from tests.simulation.fakes.bucket import SimulatedBucket

NAMES = FIRST, SECOND, THIRD = "a" * 64, "b" * 64, "c" * 64
BODY, TWO_PAGES = bytes(10_000), 25_000


async def test_memory_evicts_the_least_recently_used_page():
    memory = Memory(TWO_PAGES, page_lifetime_s=60)
    for name in NAMES:
        memory.keep(name, BODY)
        memory.touch(FIRST)
    assert [name for name in NAMES if memory.page(name)] == [FIRST, THIRD]


async def test_the_store_does_too_after_a_fault_has_made_it_list_its_pages_again():
    bucket = SimulatedBucket(Random(0))
    store = PageStore(bucket, TWO_PAGES, lifetime_s=60)
    await store.refresh_index()
    for name in (FIRST, SECOND):
        await store.write(name, BODY)
    store.touch(FIRST)

    bucket.dead = True
    assert await store.read(SECOND) is None
    bucket.dead = False
    await store.refresh_index()
    await store.write(THIRD, BODY)
    assert sorted(bucket.objects) == [FIRST, THIRD]
