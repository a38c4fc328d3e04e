"""What a running session costs a router, and whether 2,000 streams can be open at once.

The verifiers' model computes nothing and sleeps through each pass, so that a small machine can hold
that many. A router's cost is its CPU time under load, less its CPU time with no session.
"""

import asyncio
import resource
import shutil
import subprocess
import tempfile
import time
import tomllib
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from signal import SIGKILL

import tomli_w

from sdcp.cluster.certs import Authority
from sdcp.cluster.plan import triton_repository
from sdcp.roles.router.checks import OTHER_SHARES_EVERY
from sdcp.tuning import Timing
from tests.cluster.harness import Cluster, build_pair, eventually, free_port
from tests.compatibility.driving import NEW, OLD

VERIFIERS, PASS_S = 4, 8
CHECKED_STREAMS, MOST_STREAMS = 400, 2000
WINDOW_S = OTHER_SHARES_EVERY  # so that it holds one of each kind of check
_OPENED_A_SECOND = 50


def empty_the_models(cluster):
    instances = cluster.sdcp_json("status")["instances"]
    real = next(instance for instance in instances if instance["role"] == "verifier")
    digests = {name: real[name] for name in ("model", "tokenizer")}
    for number in range(1, VERIFIERS + 1):
        model = triton_repository(cluster.home, f"triton-target-{number}") / "target/1/model.py"
        shutil.copy(Path(__file__).with_name("empty_model.py"), model)
        with model.open("a") as source:
            source.write(f"\nINFO.update({digests})\nPASS_S = {PASS_S}\n")
        for name in (f"triton-target-{number}", f"verifier-{number}"):
            cluster.signal(name, SIGKILL)  # The supervisor restarts them.


@contextmanager
def another_router(cluster, version):
    """Its process id. Nobody calls it, but it follows etcd and checks sessions as any does."""
    name = f"router-{(port := free_port())}"
    config = tomllib.loads((cluster.home.run / "router-1.toml").read_text())
    del config["limits"]  # The release does not know them all, and a router needs none.
    config["uri"] = f"https://127.0.0.1:{port}"
    files = Authority(cluster.home.root / "certs/gateways").issue(name, "router", config["uri"])
    config["tls"] |= {"cert": str(files.cert), "key": str(files.key)}
    (file := cluster.home.run / f"{name}.toml").write_text(tomli_w.dumps(config))
    with subprocess.Popen(version.command("serve", "router", "--config", file)) as process:
        try:
            yield process.pid
        finally:
            process.terminate()


def cpu_ms(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e6


async def ms_a_second(pids):
    await asyncio.sleep(8)  # for new routers to start, and for the shares to settle
    before = list(map(cpu_ms, pids))
    await asyncio.sleep(WINDOW_S)
    return [(cpu_ms(pid) - ms) / WINDOW_S for pid, ms in zip(pids, before, strict=True)]


@asynccontextmanager
async def streams(cluster, count, tokens):
    """Their tasks, once all are open at once."""
    tasks = []

    async def all_open():
        assert not any(task.done() and task.result() for task in tasks), "one has already ended"
        return (await cluster.holdings())["sessions"] >= 3 * count  # front end, router, verifier

    try:
        for _ in range(count):
            tasks.append(asyncio.create_task(cluster.stream([1, 2], tokens)))
            await asyncio.sleep(1 / _OPENED_A_SECOND)
        await eventually(all_open)
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await cluster.idle()


async def router_costs(cluster):
    """Microseconds a second for each session."""
    own = cluster.member("router-1").process.pid
    with ExitStack() as released, ExitStack() as added:
        pair = [own, released.enter_context(another_router(cluster, OLD))]
        idle = await ms_a_second(pair)
        async with streams(cluster, CHECKED_STREAMS, 1000):
            busy = await ms_a_second(pair)
            released.close()
            four = [own, *(added.enter_context(another_router(cluster, NEW)) for _ in range(3))]
            busy += await ms_a_second(four)
        idle += await ms_a_second(four)
    alone, release, *shared = (
        round(1000 * (loaded - rest) / CHECKED_STREAMS, 1)
        for loaded, rest in zip(busy, idle, strict=True)
    )
    return {"release c9a8b0a": release, "one router": alone, "each of four": shared}


async def most_streams(cluster):
    started, tokens = time.monotonic(), 2 * MOST_STREAMS // _OPENED_A_SECOND // PASS_S
    async with streams(cluster, MOST_STREAMS, tokens) as tasks:
        answers = await asyncio.gather(*tasks)
    finished = sum(len(answer.tokens) == tokens and not answer.error for answer in answers)
    return {"open": MOST_STREAMS, "finished": finished, "s": round(time.monotonic() - started)}


async def measure(cluster):
    await asyncio.sleep(Timing().status_ttl_s)
    await cluster.healthy()
    print("A router's microseconds a second for a session:", await router_costs(cluster))
    print("Streams:", await most_streams(cluster))


def main():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    limits = {"sessions": 512, "batch_tokens": 1024, "requests": MOST_STREAMS + 1}
    with tempfile.TemporaryDirectory() as folder:
        target, _ = build_pair(Path(folder))
        # With the default wait, a front end would ask for each stream's output eight times a token.
        timing = {"output_wait_s": 2 * PASS_S}
        with Cluster(folder, target, [], timing, limits, verifiers=VERIFIERS) as cluster:
            empty_the_models(cluster)
            asyncio.run(measure(cluster))


if __name__ == "__main__":
    main()
