"""What the roles assume of the store, checked against a real etcd."""

import asyncio
import os

import pytest

from sdcp.runtime.ports import Delete, Holds, NoAnswer, Put


@pytest.fixture
async def store(cluster):
    async with cluster.console() as console:
        yield console.logs.store
        await console.logs.store.transact([], [Delete("/test/", prefix=True)])


async def test_transactions_that_share_a_request_keep_their_own_outcomes(store):
    keys = [f"/test/{number:03}" for number in range(200)]
    await store.transact([], [Put(keys[7], b"taken")])
    attempts = (store.transact([Holds(key, None)], [Put(key, b"mine")]) for key in keys)
    outcomes = await asyncio.gather(*attempts)
    assert [n for n, outcome in enumerate(outcomes) if not outcome.succeeded] == [7]
    assert outcomes[7].found[keys[7]].value == b"taken"
    assert len({outcome.revision for outcome in outcomes}) < 10
    assert (await store.get(keys[99])).revision == outcomes[99].revision
    assert (await store.last("/test/")).key == keys[-1]


async def test_a_write_sees_the_fence_that_was_sent_just_before_it(store):
    await store.transact([], [Put("/test/fence", b"1")])
    guard = [Holds("/test/fence", b"1")]
    outcomes = await asyncio.gather(
        store.transact(guard, [Put("/test/fence", b"2")]),
        store.transact(guard, [Put("/test/record", b"late")]),
    )
    assert [outcome.succeeded for outcome in outcomes] == [True, False]


async def test_a_scan_reads_past_a_page_and_grpcs_default_size(store):
    puts = [Put(f"/test/{number:04}", os.urandom(3000)) for number in range(2100)]
    await asyncio.gather(*(store.transact([], puts[n : n + 50]) for n in range(0, 2100, 50)))
    entries, _ = await store.scan("/test/")
    assert [Put(entry.key, entry.value) for entry in entries] == puts


async def test_a_watch_behind_a_compaction_is_reported_lost(store):
    first = (await store.transact([], [Put("/test/a", b"1")])).revision
    last = (await store.transact([], [Delete("/test/a")])).revision
    watch = store.watch("/test/", first - 1)
    assert [(await anext(watch)).value for _ in range(2)] == [b"1", None]
    await watch.aclose()
    await store.compact(last)
    with pytest.raises(NoAnswer):
        await anext(store.watch("/test/", first - 1))


@pytest.mark.parametrize("key", ["/sdcp", "/sdcp0", "/test/a"])
async def test_a_key_on_either_side_of_a_prefix_is_found(store, key):
    assert not await store.may_hold_keys_outside("/sdcp/")
    await store.transact([], [Put(key, b"1")])
    try:
        assert await store.may_hold_keys_outside("/sdcp/")
    finally:
        await store.transact([], [Delete(key)])
