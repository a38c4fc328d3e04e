"""`make overhead`: what a round costs with an empty model, beside its bare calls."""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL
from statistics import median

from benchmarks.played_sessions import DRAFTER, open_session, proposal_after
from sdcp.adapters.http_client import Http2Transport
from sdcp.cluster.admin.certs import Authority
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import Problem
from sdcp.rpc.peers import VerifierClient
from sdcp.runtime.ports import Request
from tests.cluster.harness import Cluster, build_pair, eventually, free_port

RUNS = 3
ROUNDS = 300
CALLERS = 32
DRAFT = [2, 3, 4, 5]


class Bench:
    def __init__(self, cluster, bare_uri):
        authority = Authority(cluster.home.root / "certs/gateways")
        verifier = cluster.member("verifier-1").uri
        router = Http2Transport(authority.issue("bench-router", "router", "https://router.invalid"))
        self._transport = Http2Transport(authority.issue("bench-drafter", "drafter", DRAFTER))
        self._as_router = VerifierClient(router, verifier, 10)
        self._as_drafter = VerifierClient(self._transport, verifier, 10)
        self._bare_uri = bare_uri

    async def session(self):
        """Open a session, and return a function that plays its next round."""
        state = await open_session(self._as_router, [1], max_new=10**5, stop=[], low_rounds=10**6)

        async def play():
            nonlocal state
            state = await self._as_drafter.propose(proposal_after(state, DRAFT), 0)

        self._body = codec.encode(proposal_after(state, DRAFT))
        return play

    async def bare_round(self):
        response = await self._transport.send(
            self._bare_uri, Request("POST", "", body=self._body), 10
        )
        assert response.status == 200


async def median_ms(*plays):
    """Call the functions in turn, and return the median time of each."""
    times = [[] for _ in plays]
    for _ in range(ROUNDS):
        for play, own in zip(plays, times, strict=True):
            started = time.perf_counter()
            await play()
            own.append(1000 * (time.perf_counter() - started))
    return map(median, times)


async def rate(plays):
    async def repeat(play):
        for _ in range(ROUNDS // 3):
            await play()

    started = time.perf_counter()
    await asyncio.gather(*map(repeat, plays))
    return len(plays) * (ROUNDS // 3) / (time.perf_counter() - started)


async def measure(bench):
    async def both_answer():
        with suppress(Problem):
            play = await bench.session()
            await bench.bare_round()
            return play

    old = await eventually(both_answer)
    for _ in range(8000):
        await old()
    sessions = [await bench.session() for _ in range(CALLERS)]
    runs = []
    for _ in range(RUNS):
        early, late, bare = await median_ms(await bench.session(), old, bench.bare_round)
        ours_rate, bare_rate = await rate(sessions), await rate([bench.bare_round] * CALLERS)
        runs.append(
            {
                "round, ms": early,
                "bare calls, ms": bare,
                "round / bare": early / bare,
                "round after token 8,000 / near token 100": late / early,
                f"rounds a second, {CALLERS} callers": ours_rate,
                f"bare a second, {CALLERS} callers": bare_rate,
                "rate / bare": ours_rate / bare_rate,
            }
        )
    return {name: round(median(run[name] for run in runs), 2) for name in runs[0]}


def main():
    with tempfile.TemporaryDirectory() as folder:
        target, _ = build_pair(Path(folder))
        with Cluster(folder, target, [], limits={"back_off": True, "sessions": 256}) as cluster:
            model = cluster.home.triton_repository("triton-target-1") / "target/1/model.py"
            shutil.copy(Path(__file__).with_name("empty_model.py"), model)
            for name in ("triton-target-1", "verifier-1"):  # the supervisor restarts them
                cluster.signal(name, SIGKILL)
            port = free_port()
            arguments = [cluster.home.run / "verifier-1.toml", str(port)]
            bare = subprocess.Popen([sys.executable, "-m", "benchmarks.bare_server", *arguments])
            try:
                report = asyncio.run(measure(Bench(cluster, f"https://127.0.0.1:{port}")))
            finally:
                bare.kill()
                bare.wait()
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
