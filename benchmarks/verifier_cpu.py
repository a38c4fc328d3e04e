"""A verifier's CPU time for one round.

The verifier runs in front of etcd and a Triton server whose model computes nothing, and every link
has TLS. This process plays the drafter of 64 greedy sessions, each of which proposes four tokens as
soon as it has its last verdict. In the second workload it also plays the front end, which follows
each session's output.

The figure is the CPU time of the whole verifier process, with Envoy's and gRPC's threads, divided
by the rounds played. To compare two checkouts, run this in each by turns: a machine's speed drifts.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL
from statistics import median

import psutil
import tomli_w

from benchmarks.played_sessions import DRAFTS, open_session, proposal_after
from sdcp.adapters.http_client import Http2Transport
from sdcp.cluster.admin.certs import Authority
from sdcp.cluster.local import triton_server
from sdcp.cluster.local.plan import child_environment
from sdcp.cluster.local.preflight import find_etcd
from sdcp.protocol.wire.problems import Problem
from sdcp.rpc.peers import VerifierClient
from tests.cluster.harness import eventually, free_port

SESSIONS = 64
PROMPT_TOKENS = 200
WARM_UP_ROUNDS = 3  # These rounds include the prefill, and are not measured.
ROUNDS = 50
ACCEPTED = (4, 2, 4, 0, 4)  # These counts a round accept 70% of drafts, as the default models do.
VOCAB, FAVOURITE = 64, 7  # These repeat empty_engine.py, which only Triton can import.
TIMEOUT_S = 60


# The servers


@contextmanager
def running(command, log, environment=None):
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env=child_environment() | (environment or {}),
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that Triton's Python process ends with it
        )
    try:
        yield process
    except Exception as error:
        error.add_note(f"{log.name} ends with: {log.read_text()[-2000:]}")
        raise
    finally:
        os.killpg(process.pid, SIGKILL)
        process.wait()


def certificate(folder, role, uri="https://127.0.0.1"):
    return Authority(folder / "certs").issue(f"{role}-{os.urandom(4).hex()}", role, uri)


def settings_of(tls):
    return {name: str(file) for name, file in tls}


@contextmanager
def etcd(folder):
    """Run etcd, and yield its address."""
    address, tls = f"127.0.0.1:{free_port()}", certificate(folder, "etcd")
    command = [find_etcd(), f"--data-dir={folder / 'etcd'}", "--client-cert-auth"]
    command += [f"--{use}-client-urls=https://{address}" for use in ("listen", "advertise")]
    command += [f"--listen-peer-urls=http://127.0.0.1:{free_port()}"]
    command += [f"--cert-file={tls.cert}", f"--key-file={tls.key}", f"--trusted-ca-file={tls.ca}"]
    with running(command, folder / "etcd.log"):
        yield address


@contextmanager
def triton(folder):
    """Run Triton with the real engine over an empty model, and yield its address."""
    repository, backends, port = folder / "models", folder / "backends", free_port()
    shutil.copytree(Path(__file__).parents[1] / "triton_repo/target", repository / "target")
    shutil.copy(Path(__file__).with_name("empty_engine.py"), repository / "target/1/model.py")
    triton_server.write_backends(backends)
    command = triton_server.command(repository, backends, port, certificate(folder, "triton"))
    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}
    try:
        with running(command, folder / "triton.log", triton_server.environment() | path):
            yield f"127.0.0.1:{port}"
    finally:
        triton_server.remove_shared_memory(repository)


@contextmanager
def verifier(folder, etcd_address, triton_address):
    uri, client = f"https://127.0.0.1:{free_port()}", settings_of(certificate(folder, "client"))
    settings = {
        "uri": uri,
        "tls": settings_of(certificate(folder, "verifier", uri)),
        "routers": [uri],  # A verifier needs a router to report to, and ignores refusals.
        "etcd": {"endpoints": [etcd_address], "tls": client},
        "triton": {"address": triton_address, "tls": client},
        # Above half its load, a verifier would lower m_cap and so shorten the drafts.
        "limits": {"sessions": 4 * SESSIONS},
    }
    file = folder / "verifier.toml"
    file.write_text(tomli_w.dumps(settings))
    command = [sys.executable, "-P", "-m", "sdcp", "serve", "verifier", "--config", file]
    with running(command, file.with_suffix(".log"), {"SDCP_HOME": str(folder)}) as process:
        yield Workload(folder, uri, psutil.Process(process.pid))


# The workload


class Workload:
    """The router, the drafter and the front end of one verifier."""

    def __init__(self, folder, uri, process):
        def client(role):
            tls = certificate(folder, role, f"https://{role}.invalid")
            return VerifierClient(Http2Transport(tls), uri, TIMEOUT_S)

        self.process = process
        self._router, self._drafter, self._reader = map(client, ("router", "drafter", "frontend"))

    async def wait_until_ready(self):
        async def verifies():
            with suppress(Problem):
                state = await self._play(await self._open(), 1)
                return await self._router.cancel(state.session)

        await eventually(verifies, within_s=180)

    async def cpu_ms_a_round(self, with_readers):
        states = await asyncio.gather(*(self._open() for _ in range(SESSIONS)))
        readers = [asyncio.create_task(self._read(s.session)) for s in states if with_readers]
        states = await asyncio.gather(*(self._play(state, WARM_UP_ROUNDS) for state in states))
        before_s = self._cpu_s()
        await asyncio.gather(*(self._play(state, ROUNDS) for state in states))
        spent_s = self._cpu_s() - before_s
        await asyncio.gather(*(self._router.cancel(state.session) for state in states), *readers)
        return 1000 * spent_s / (SESSIONS * ROUNDS)

    def _cpu_s(self):
        times = self.process.cpu_times()
        return times.user + times.system

    async def _open(self):
        prompt = random.choices(range(1, VOCAB), k=PROMPT_TOKENS)
        return await open_session(self._router, prompt, max_new=4096, stop=[0], low_rounds=3)

    async def _play(self, state, rounds):
        """Play the rounds, and return the last verdict, from which the session can go on."""
        for _ in range(rounds):
            accepted = ACCEPTED[state.round % len(ACCEPTED)]
            tokens = [FAVOURITE] * accepted + [FAVOURITE + 1] * (DRAFTS - accepted)
            state = await self._drafter.propose(proposal_after(state, tokens), 0)
            assert state.emitted == [FAVOURITE] * (accepted + 1)
        return state

    async def _read(self, session):
        received = 0
        while not (output := await self._reader.output(session, received + 1, 0)).final:
            received += len(output.tokens)


async def measure(workload, runs):
    await workload.wait_until_ready()
    report = {}
    for title, with_readers in (("without readers", False), ("with readers", True)):
        times = [await workload.cpu_ms_a_round(with_readers) for _ in range(runs)]
        report[f"a verifier's CPU time a round, {title}"] = {
            "median, ms": round(median(times), 3),
            "each run, ms": " ".join(f"{ms:.3f}" for ms in times),
        }
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    with (
        tempfile.TemporaryDirectory() as name,
        etcd(folder := Path(name)) as store,
        triton(folder) as model,
        verifier(folder, store, model) as workload,
    ):
        print(json.dumps(asyncio.run(measure(workload, runs)), indent=2))


if __name__ == "__main__":
    main()
