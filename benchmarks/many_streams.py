"""What a session costs a router, how routers share that, and whether 2,000 streams can be open.

The verifiers' model computes nothing. A router's cost is its CPU time under load, less its CPU time
with no session.
"""

import asyncio
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from signal import SIGKILL

import tomli_w

from sdcp.cluster.admin.certs import Authority
from sdcp.roles.router.running.checks import OTHER_SHARES_EVERY
from sdcp.runtime.tuning import Timing
from tests.cluster.harness import Cluster, build_pair, free_port

VERIFIERS, SLOW_PASS_S, RETENTION_S = 4, 8, 5
SHORT_ANSWERS, MOST_STREAMS = 1500, 2000
WINDOW_S = OTHER_SHARES_EVERY  # A window this long holds one of each kind of check.


def empty_the_models(cluster, pass_s):
    instances = cluster.sdcp_json("status")["instances"]
    real = next(instance for instance in instances if instance["role"] == "verifier")
    digests = {name: real[name] for name in ("model", "tokenizer")}
    for number in range(1, VERIFIERS + 1):
        model = cluster.home.triton_repository(f"triton-target-{number}") / "target/1/model.py"
        shutil.copy(Path(__file__).with_name("empty_model.py"), model)
        with model.open("a") as source:
            source.write(f"\nINFO.update({digests})\nPASS_S = {pass_s}\n")
        for name in (f"triton-target-{number}", f"verifier-{number}"):
            cluster.signal(name, SIGKILL)  # The supervisor restarts them.


@contextmanager
def another_router(cluster):
    """Run a router that follows etcd and checks sessions but gets no calls, and yield its pid."""
    name = f"router-{(port := free_port())}"
    config = tomllib.loads((cluster.home.run / "router-1.toml").read_text())
    config["uri"] = f"https://127.0.0.1:{port}"
    files = Authority(cluster.home.root / "certs/gateways").issue(name, "router", config["uri"])
    config["tls"] |= {"cert": str(files.cert), "key": str(files.key)}
    (file := cluster.home.run / f"{name}.toml").write_text(tomli_w.dumps(config))
    command = [sys.executable, "-m", "sdcp", "serve", "router", "--config", file]
    with subprocess.Popen(command) as process:
        try:
            yield process.pid
        finally:
            process.terminate()


def cpu_ms(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e6


async def ms_a_second(pids, window_s=WINDOW_S):
    await asyncio.sleep(5)  # New routers must start, and the shares must settle.
    before = list(map(cpu_ms, pids))
    await asyncio.sleep(window_s)
    return [(cpu_ms(pid) - ms) / window_s for pid, ms in zip(pids, before, strict=True)]


async def open_streams(cluster, count, tokens, a_second):
    started, tasks = time.monotonic(), []
    for number in range(1, count + 1):
        tasks.append(asyncio.create_task(cluster.stream([1, 2], tokens)))
        await asyncio.sleep(started + number / a_second - time.monotonic())
    return tasks


async def running_cost(cluster):
    """Measure a router's microseconds a second for a session, while the model sleeps."""
    own = cluster.member("router-1").process.pid
    with ExitStack() as added:
        idle = await ms_a_second([own])
        tasks = await open_streams(cluster, MOST_STREAMS, 1000, a_second=100)
        busy = await ms_a_second([own])
        four = [own, *(added.enter_context(another_router(cluster)) for _ in range(3))]
        busy += await ms_a_second(four)
        assert not any(task.done() for task in tasks)
        for task in tasks:
            task.cancel()
            await asyncio.sleep(0.005)
        await cluster.idle()
        await asyncio.sleep(RETENTION_S)
        idle += await ms_a_second(four)
    alone, *shared = (
        round(1000 * (loaded - rest) / MOST_STREAMS, 2)
        for loaded, rest in zip(busy, idle, strict=True)
    )
    return {"one router": alone, "each of four": shared}


async def lifetime_cost(cluster):
    """Measure each router's milliseconds for a short answer, from creation to deletion."""
    pids = [router.process.pid for router in cluster.members("router")]
    idle = await ms_a_second(pids, 10)
    before, started = list(map(cpu_ms, pids)), time.monotonic()
    answers = await asyncio.gather(*await open_streams(cluster, SHORT_ANSWERS, 4, a_second=60))
    assert all(len(answer.tokens) == 4 for answer in answers)
    async with cluster.console() as console:
        await asyncio.sleep(RETENTION_S + 3)
        assert not await console.logs.sessions()
    seconds = time.monotonic() - started
    spent = (
        cpu_ms(pid) - ms - rest * seconds for pid, ms, rest in zip(pids, before, idle, strict=True)
    )
    return [round(ms / SHORT_ANSWERS, 2) for ms in spent]


async def most_streams(cluster, tokens=256):
    started = time.monotonic()
    answers = await asyncio.gather(*await open_streams(cluster, MOST_STREAMS, tokens, a_second=500))
    changes = [(a.arrivals[0], 1) for a in answers] + [(a.arrivals[-1], -1) for a in answers]
    async with cluster.console() as console:
        moved = sum(location.epoch > 1 for location in await console.routers.sessions())
    return {
        "most between their first and last token": max(accumulate(n for _, n in sorted(changes))),
        "finished": sum(len(answer.tokens) == tokens and not answer.error for answer in answers),
        "failed over": moved,
        "s": round(time.monotonic() - started),
    }


def measure(what, work, drafts=(), pass_s=0, timing=None, routers=1):
    async def run():
        await asyncio.sleep(Timing().status_ttl_s)
        await cluster.healthy()
        print(f"{what}:", await work(cluster), flush=True)

    limits = {"sessions": 1024, "batch_tokens": 2048, "requests": MOST_STREAMS + 1}
    sizes = {"verifiers": VERIFIERS, "routers": routers}
    with tempfile.TemporaryDirectory() as folder:
        target, _ = build_pair(Path(folder))
        with Cluster(folder, target, drafts, timing, limits, **sizes) as cluster:
            empty_the_models(cluster, pass_s)
            asyncio.run(run())


def main():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    timing = {"retention_s": RETENTION_S}
    # With the default wait, a front end would ask for each stream's output eight times a token.
    slow = {"pass_s": SLOW_PASS_S, "timing": timing | {"output_wait_s": 2 * SLOW_PASS_S}}
    measure("A router's microseconds a second for a session", running_cost, **slow)
    for routers in (1, 4):
        what = "Each router's milliseconds for a short answer"
        measure(what, lifetime_cost, ["lookup"], timing=timing, routers=routers)
    measure("Streams", most_streams)


if __name__ == "__main__":
    main()
