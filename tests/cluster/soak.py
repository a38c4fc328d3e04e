"""`make soak`: many sessions, some abandoned, after which nothing may be left behind."""

import argparse
import asyncio
import json
import random
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from rich.progress import track

from sdcp.frontend.sessions.contracts import default_contract
from sdcp.protocol.extensions.resources import SessionRequest
from sdcp.protocol.wire.messages import ContractSampling
from tests.cluster.harness import Cluster, build_pair, eventually

TIMING = {"linger_s": 2, "abandon_s": 5, "retention_s": 3, "compact_s": 2, "lease_s": 5}
AT_ONCE = 16
WARM_UP_SHARE = 0.2
MEMORY_TOLERANCE = 1.05


async def one_session(cluster, console, rng):
    prompt, chance = rng.choices(range(256), k=rng.randint(1, 60)), rng.random()
    options = rng.choice([{}, {"temperature": 1}, {"speculate": False}])
    if chance < 0.02:
        await leave_a_session_that_cannot_finish(console, rng, prompt)
    elif chance < 0.1:
        with suppress(TimeoutError):  # the client hangs up
            await asyncio.wait_for(cluster.stream(prompt, 1000, **options), rng.uniform(0, 0.5))
    else:
        assert len((await cluster.stream(prompt, 8, **options)).tokens) == 8


async def leave_a_session_that_cannot_finish(console, rng, prompt):
    """No drafter is permitted, nor self-decoding, and nobody will read it or cancel it."""
    status = next(status for status in await console.routers.instances() if status.role == 2)
    contract = default_contract(status.model, status.tokenizer, 8, [], ContractSampling(), True)
    contract = contract.model_copy(update={"drafters": [bytes(32)], "self_load": None})
    request = SessionRequest(session=rng.randbytes(16), contract=contract, prompt=prompt)
    await console.routers.create(request)


async def serve(cluster, console, rng, sessions):
    queue = iter(track(range(sessions), "Serving"))

    async def client():
        for _ in queue:
            await one_session(cluster, console, rng)

    await asyncio.gather(*(client() for _ in range(AT_ONCE)))


async def level_once_settled(cluster, console):
    async def keys():
        return (await console.logs.store.scan("/"))[0]

    async def only_statuses_are_stored():
        lasting = re.compile("/(instances|routers|secrets)/|/catalogue$")
        return all(lasting.search(entry.key) for entry in await keys())

    await cluster.idle()
    await eventually(only_statuses_are_stored)
    memory_mb = {}
    for member in cluster.members():
        process = psutil.Process(member.process.pid)
        resident = sum(p.memory_info().rss for p in [process, *process.children()])
        memory_mb[member.name] = round(resident / 1e6, 1)
    return await cluster.holdings() | {"etcd_keys": len(await keys()), "memory_mb": memory_mb}


async def run(folder, target, draft, sessions):
    """The idle level is taken after a warm-up, once each allocator has seen the load."""
    rng = random.Random(0)
    with Cluster(folder, target, [draft], timing=TIMING, target_kv_mb=4, draft_kv_mb=4) as cluster:
        async with cluster.console() as console:
            await serve(cluster, console, rng, round(WARM_UP_SHARE * sessions))
            idle = await level_once_settled(cluster, console)
            await serve(cluster, console, rng, sessions)
            return {"idle": idle, "after": await level_once_settled(cluster, console)}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.soak", description=__doc__)
    parser.add_argument("--sessions", type=int, default=5000)
    sessions = parser.parse_args().sessions
    with tempfile.TemporaryDirectory() as folder:
        report = asyncio.run(run(folder, *build_pair(Path(folder)), sessions))
    print(json.dumps(report, indent=2))
    idle, after = (sum(report[moment]["memory_mb"].values()) for moment in ("idle", "after"))
    assert after <= MEMORY_TOLERANCE * idle, f"memory grew from {idle:.0f} to {after:.0f} MB"


if __name__ == "__main__":
    main()
