"""What a round costs each part of a busy cluster: the inputs of the capacity model."""

import asyncio
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.cluster.harness import Cluster, build_pair

STREAMS = 32
REPEATS = 3
TOKENS = 120  # This is less than a prefill chunk, so no KV page is published.
FOLDED_WITHIN_S = 1.5


def counters(cluster):
    spent = Counter()
    for member in cluster.members():
        if member.role != "triton":
            times = psutil.Process(member.process.pid).cpu_times()
            spent[f"{member.role}, CPU ms"] += 1000 * (times.user + times.system)
    spent["all links, KB"] = psutil.net_io_counters(pernic=True)["lo"].bytes_sent / 1000
    return spent


async def stored_kb(cluster):
    async with cluster.console() as console:
        entries, _ = await console.logs.store.scan("/")
    return sum(len(entry.key) + len(entry.value) for entry in entries) / 1000


async def a_round(cluster, streams, temperature):
    stored = await stored_kb(cluster)  # Read first, or the counters would count its traffic.
    before, started, rounds = counters(cluster), time.monotonic(), 0
    for _ in range(REPEATS):
        answers = await asyncio.gather(
            *(cluster.stream([1, 2 + i], TOKENS, temperature=temperature) for i in range(streams))
        )
        rounds += sum(answer.usage["sdcp"]["rounds"] for answer in answers)
    seconds = time.monotonic() - started
    await asyncio.sleep(FOLDED_WITHIN_S)
    spent = counters(cluster) - before
    spent["etcd keys and values, KB"] = await stored_kb(cluster) - stored
    return {name: round(total / rounds, 2) for name, total in spent.items()} | {
        "tokens": round(REPEATS * streams * TOKENS / rounds, 2),
        "rounds a second": round(rounds / seconds),
    }


async def measure(cluster):
    await a_round(cluster, STREAMS, 1)  # This run only warms up.
    return {
        f"a round under rule {rule}, {streams} at once": await a_round(cluster, streams, rule - 1)
        for rule, streams in ((1, STREAMS), (2, STREAMS), (2, 1))
    }


async def answer_bytes(cluster):
    """Measure what an answer of 256 tokens leaves in etcd, with a drafter and without."""
    left = {}
    for speculate in (True, False):
        before = await stored_kb(cluster)
        await cluster.stream(list(range(32)), 256, speculate=speculate)
        await asyncio.sleep(FOLDED_WITHIN_S)
        left["drafted" if speculate else "alone"] = round(
            1000 * (await stored_kb(cluster) - before)
        )
    return left


def main():
    with tempfile.TemporaryDirectory() as folder:
        target, draft = build_pair(Path(folder))
        with Cluster(folder, target, [draft]) as cluster:
            print(json.dumps(asyncio.run(measure(cluster)), indent=2))
            print("Bytes of a finished answer:", asyncio.run(answer_bytes(cluster)))


if __name__ == "__main__":
    main()
