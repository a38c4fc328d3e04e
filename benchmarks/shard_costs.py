"""The appends that one etcd takes, and what it costs a front end to follow many shards."""

import asyncio
import os
import tempfile
import time
from pathlib import Path
from random import Random

from sdcp.frontend.catalogue.target import TargetTracker
from sdcp.frontend.sessions.shards import Shards
from sdcp.protocol.extensions.resources import Instances
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.protocol.wire import codec
from sdcp.runtime.node import Node
from sdcp.runtime.ports import Holds, Put, Response
from tests.cluster.harness import Cluster, build_pair

WRITERS, SECONDS, RECORD_BYTES = 256, 5, 270
SHARDS, INSTANCES_A_SHARD, POLLS = 100, 26, 10


async def appends_a_second(console):
    """Append with a fence and both guards, as a verifier does, from a client on one core."""
    store, deadline = console.logs.store, time.monotonic() + SECONDS

    async def write():
        fence = Put(console.logs.fence_key(session := os.urandom(16)), bytes(50))
        await store.transact([], [fence])
        number = 0
        while time.monotonic() < deadline:
            put = Put(console.logs.record_key(session, number), bytes(RECORD_BYTES))
            guards = [Holds(fence.key, fence.value), Holds(put.key, None)]
            assert (await store.transact(guards, [put])).succeeded
            number += 1
        return number

    return round(sum(await asyncio.gather(*(write() for _ in range(WRITERS)))) / SECONDS)


async def following_ms(console):
    """Time polls that really call the one router, but get a full shard's reply."""
    statuses = await console.routers.instances()
    full = Instances(instances=(statuses * INSTANCES_A_SHARD)[:INSTANCES_A_SHARD], catalogue=0)
    body, routers = codec.encode(full), console.config.routers

    class Enlarging:
        async def send(self, uri, request, timeout_s):
            response = await console.transport.send(uri, request, timeout_s)
            return Response(response.status, body)

    node = Node("https://frontend.invalid", Enlarging(), Random(0), routers)
    shards = Shards(node, dict.fromkeys(map(str, range(1, SHARDS)), routers))
    tracker, started = (
        TargetTracker(statuses[0].tokenizer, Wanted(statuses[0].model)),
        time.process_time(),
    )
    for _ in range(POLLS):
        await asyncio.gather(shards.first.refresh(), shards.refresh_others())
        tracker.observe(seen := shards.survey())
        assert len(seen) == SHARDS * INSTANCES_A_SHARD
    return round(1000 * (time.process_time() - started) / POLLS)


async def measure(cluster):
    async with cluster.console() as console:
        print(f"A front end's CPU ms for one poll of {SHARDS} shards:", await following_ms(console))
        print("Appends a second to one etcd member:", await appends_a_second(console))


def main():
    with tempfile.TemporaryDirectory() as folder:
        target, _ = build_pair(Path(folder))
        with Cluster(folder, target, ["lookup"]) as cluster:
            asyncio.run(measure(cluster))


if __name__ == "__main__":
    main()
