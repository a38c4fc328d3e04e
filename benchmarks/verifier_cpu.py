"""A verifier's CPU time for one round, in this checkout and in the earlier release.

Each release runs its own verifier in front of its own Triton server, whose model computes
nothing. They share one etcd, and every link has TLS. This process plays the drafter of 64 greedy
sessions, each of which proposes four tokens as soon as it has its last verdict. In the second
workload it also plays the front end, which follows each session's output.

The figure is the CPU time of the whole verifier process, with Envoy's and gRPC's threads, divided
by the rounds played. The releases take turns, so that a drift in the machine's speed affects both.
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
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from signal import SIGKILL
from statistics import median

import psutil
import tomli_w

from sdcp.adapters.http_client import Http2Transport
from sdcp.cluster.admin.certs import Authority
from sdcp.cluster.local import triton_server
from sdcp.cluster.local.plan import child_environment
from sdcp.cluster.local.preflight import find_etcd
from sdcp.protocol.wire.messages import Assignment, Contract, Proposal, SessionOpen, Status
from sdcp.protocol.wire.problems import Problem
from sdcp.roles.commit_log import CommitLogs
from sdcp.rpc.peers import VerifierClient
from tests.cluster.harness import eventually, free_port
from tests.compatibility.release import CHECKOUT, COMMIT, RELEASE, release_python

SESSIONS = 64
DRAFTS = 4
PROMPT_TOKENS = 200
WARM_UP_ROUNDS = 3  # they include the prefill, and are not measured
ROUNDS = 50
ACCEPTED = (4, 2, 4, 0, 4)  # by round, which makes 70% of the drafts, as with the default models
VOCAB, FAVOURITE = 64, 7  # as in empty_engine.py, which only Triton can import

DRAFTER = "https://drafter.invalid"
STATUS = Status(instance=DRAFTER, role=1, load=0, queue=0, ttl_ms=1000)
CONTRACT = Contract(
    target=bytes(32),
    tokenizer=bytes(32),
    rule=1,
    m_max=DRAFTS,
    max_new=4096,
    stop=[0],
    low_rounds=3,
    fallback=[5],
)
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
    """Yields its address."""
    address, tls = f"127.0.0.1:{free_port()}", certificate(folder, "etcd")
    command = [find_etcd(), f"--data-dir={folder / 'etcd'}", "--client-cert-auth"]
    command += [f"--{use}-client-urls=https://{address}" for use in ("listen", "advertise")]
    command += [f"--listen-peer-urls=http://127.0.0.1:{free_port()}"]
    command += [f"--cert-file={tls.cert}", f"--key-file={tls.key}", f"--trusted-ca-file={tls.ca}"]
    with running(command, folder / "etcd.log"):
        yield address


@contextmanager
def triton(folder, name, python, sources):
    """Yields the address of a server that runs the engine of `sources`."""
    repository, backends, port = folder / name, folder / f"{name}-backends", free_port()
    shutil.copytree(sources / "triton_repo/target", repository / "target")
    shutil.copy(Path(__file__).with_name("empty_engine.py"), repository / "target/1/model.py")
    triton_server.write_backends(backends)
    command = triton_server.command(repository, backends, port, certificate(folder, "triton"))
    path = {"PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()])}
    try:
        with running(command, folder / f"triton-{name}.log", triton_server.environment() | path):
            yield f"127.0.0.1:{port}"
    finally:
        triton_server.remove_shared_memory(repository)


@contextmanager
def verifier(folder, name, python, etcd_address, triton_address):
    uri, client = f"https://127.0.0.1:{free_port()}", settings_of(certificate(folder, "client"))
    settings = {
        "uri": uri,
        "tls": settings_of(certificate(folder, "verifier", uri)),
        "routers": [uri],  # it needs one to report to, and it ignores the refusals
        "etcd": {"endpoints": [etcd_address], "tls": client},
        "triton": {"address": triton_address, "tls": client},
        # Above half its load, a verifier would lower m_cap and so shorten the drafts.
        "limits": {"sessions": 4 * SESSIONS},
    }
    file = folder / f"verifier-{name}.toml"
    file.write_text(tomli_w.dumps(settings))
    command = [python, "-P", "-m", "sdcp", "serve", "verifier", "--config", file]
    with running(command, file.with_suffix(".log"), {"SDCP_HOME": str(folder)}) as process:
        yield Workload(folder, uri, psutil.Process(process.pid))


# The workload


class Workload:
    """Plays the router, the drafter and the front end to one verifier."""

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
        session, prompt = os.urandom(16), random.choices(range(1, VOCAB), k=PROMPT_TOKENS)
        terms = {"session": session, "epoch": 1, "contract": CONTRACT, "prompt": prompt}
        log = CommitLogs(None, "local").reference(session)
        state = await self._router.open(SessionOpen(**terms, commit_log=log))
        peers = {"verifier": self._router.uri, "drafter": DRAFTER}
        position = {"round": 0, "committed": 0, "digest": state.digest}
        return await self._router.assign(Assignment(**terms, **peers, **position, m_init=DRAFTS))

    async def _play(self, state, rounds):
        """Returns the last verdict, from which the session can go on."""
        for _ in range(rounds):
            accepted = ACCEPTED[state.round % len(ACCEPTED)]
            proposal = Proposal(
                session=state.session,
                epoch=1,
                round=state.round + 1,
                drafter=DRAFTER,
                base=state.committed,
                base_digest=state.digest,
                tokens=[FAVOURITE] * accepted + [FAVOURITE + 1] * (DRAFTS - accepted),
                status=STATUS,
            )
            state = await self._drafter.propose(proposal, 0)
            assert state.emitted == [FAVOURITE] * (accepted + 1)
        return state

    async def _read(self, session):
        received = 0
        while not (output := await self._reader.output(session, received + 1, 0)).final:
            received += len(output.tokens)


async def compare(ours, release, runs):
    for workload in (ours, release):
        await workload.wait_until_ready()
    report = {}
    for title, with_readers in (("without readers", False), ("with readers", True)):
        times = {ours: [], release: []}
        for run in range(runs):
            for workload in (ours, release) if run % 2 else (release, ours):
                times[workload].append(await workload.cpu_ms_a_round(with_readers))
        ratios = [new / old for new, old in zip(times[ours], times[release], strict=True)]
        report[f"a verifier's CPU time a round, {title}"] = {
            "this checkout, ms": round(median(times[ours]), 3),
            f"{COMMIT}, ms": round(median(times[release]), 3),
            "ratio": round(median(ratios), 2),
            "ratio of each run": " ".join(f"{ratio:.2f}" for ratio in ratios),
        }
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    releases = {"checkout": (Path(sys.executable), CHECKOUT), COMMIT: (release_python(), RELEASE)}
    with ExitStack() as stack:
        start = stack.enter_context
        folder = Path(start(tempfile.TemporaryDirectory()))
        store, workloads = start(etcd(folder)), []
        for name, (python, sources) in releases.items():
            model = start(triton(folder, name, python, sources))
            workloads.append(start(verifier(folder, name, python, store, model)))
        print(json.dumps(asyncio.run(compare(*workloads, runs)), indent=2))


if __name__ == "__main__":
    main()
