"""The local supervisor, when a model pauses, hangs or raises, the disk is full, or it is killed."""

import asyncio
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL

import aiohttp
import psutil
import pytest

from tests import tiny_models
from tests.cluster.harness import Cluster, eventually

PROMPT, TRITON = [3, 1, 4], "triton-target-1"


@pytest.fixture(scope="module")
def lone_cluster(tmp_path_factory, llama):
    """It has one verifier, so that an answer must wait for its model to come back."""
    with Cluster(tmp_path_factory.mktemp("lone"), llama[0], [], drafters=0) as cluster:
        yield cluster


@pytest.fixture
async def lone(lone_cluster):
    await lone_cluster.healthy()
    return lone_cluster


def stub_of(cluster):
    (stub,) = cluster.member(TRITON).find().children()
    return stub


def status_of(cluster):
    return {instance["name"]: instance for instance in cluster.sdcp_json("status")["instances"]}


def supervisor_log(cluster):
    return cluster.home.log("supervisor").read_text()


@contextmanager
def full_disk(cluster):
    """Every write of the state fails, since it begins with a file whose place a folder now has."""
    (targets := cluster.home.run / "prometheus-targets.json").unlink()
    targets.mkdir()
    try:
        yield
    finally:
        targets.rmdir()


async def restart_unrecorded(cluster, name):
    """Kill a member while the disk is full, and return the pid of its successor."""
    old = cluster.signal(name, SIGKILL)

    async def replaced():
        return (process := cluster.member(name).find()) and process.pid != old and process.pid

    pid = await eventually(replaced)
    assert pid not in [member.process.pid for member in cluster.home.read_state().members]
    return pid


async def test_a_pause_of_tritons_python_process_restarts_nothing(lone):
    before, stub = lone.members(), stub_of(lone)

    async def pause(_):
        stub.suspend()
        await asyncio.sleep(3)
        stub.resume()

    answer = await lone.stream(PROMPT, 500, pause)
    assert (answer.error, len(answer.tokens)) == (None, 500)
    tiny_models.assert_greedy(lone.target, PROMPT, answer.tokens)
    assert (lone.members(), stub_of(lone)) == (before, stub)


async def test_a_python_process_that_stays_paused_is_reported_and_restarted(lone):
    restarts, stub = lone.member(TRITON).restarts, stub_of(lone)

    async def reported():
        async with lone.console() as console:
            status = {i["name"]: i for i in (await console.describe(lone.members()))["instances"]}
        return (status[TRITON]["up"], status["verifier-1"]["model_up"]) == (False, False)

    async def unready(url):
        async with aiohttp.request("GET", url) as response:
            return response.status == 503

    async def hang(_):
        stub.suspend()
        assert not (await asyncio.to_thread(status_of, lone))[TRITON]["up"]
        await asyncio.gather(
            eventually(reported, 180),
            eventually(lambda: unready(f"http://{lone.member('verifier-1').metrics}/ready"), 180),
            eventually(lambda: unready(f"{lone.api}/health"), 180),
        )

    answer = await lone.stream(PROMPT, 500, hang)
    assert (answer.error, len(answer.tokens)) == (None, 500)
    tiny_models.assert_greedy(lone.target, PROMPT, answer.tokens)
    assert (lone.member(TRITON).restarts, stub.is_running()) == (restarts + 1, False)
    assert f"{TRITON} hung: its model gave no answer and used no CPU" in supervisor_log(lone)


async def test_a_request_that_makes_the_engine_raise_ends_alone_and_restarts_nothing(lone):
    with (lone.home.triton_repository(TRITON) / "target/1/model.py").open("a") as model:
        model.write(Path(__file__).with_name("poison.py").read_text())
    await lone.restart(TRITON)
    before, poisoned = lone.members(), []

    async def send_the_poison(_):
        poisoned.append(await lone.stream([66] * 6, 10))

    for answer in await asyncio.gather(
        lone.stream(PROMPT, 500, send_the_poison), lone.stream(PROMPT, 500)
    ):
        assert (answer.error, len(answer.tokens)) == (None, 500)
        tiny_models.assert_greedy(lone.target, PROMPT, answer.tokens)
    assert "this request made it fail 4 times" in poisoned[0].error["message"]
    assert lone.members() == before
    assert (
        "stopped answering" not in lone.home.log("verifier-1").read_text().split("poisoned", 1)[1]
    )
    assert "RuntimeError: this pass is poisoned" in lone.home.log(TRITON).read_text()
    lone.home.log(TRITON).write_text("")  # The harness allows no other traceback in a log.


async def test_status_is_true_while_the_disk_is_full_and_the_file_catches_up(lone):
    with full_disk(lone):
        pid = await restart_unrecorded(lone, "cache-1")
        await lone.healthy()
        cache = status_of(lone)["cache-1"]
        assert (cache["pid"], cache["up"]) == (pid, True)

    async def recorded():
        return lone.home.read_state().members == lone.members()

    await eventually(recorded)
    assert lone.member("cache-1").restarts == 1
    assert "cache-1 was ended by SIGKILL; restarting it" in supervisor_log(lone)


async def test_without_a_supervisor_status_is_true_and_down_ends_every_process(lone):
    """This ends the cluster, so it must be the last test here."""
    with full_disk(lone):
        pid = await restart_unrecorded(lone, "router-1")
        supervisor, *processes = lone.processes()
        supervisor.kill()
    try:
        stub_of(lone).suspend()  # A stub that runs would exit by itself without its server.
        lone.signal(TRITON, SIGKILL)
        status = status_of(lone)
        assert (status["router-1"]["pid"], status["etcd-1"]["up"]) == (pid, True)
        assert (status[TRITON]["pid"], status[TRITON]["up"]) == (None, False)
        assert "supervisor has died" in lone.sdcp("status").stderr
        assert "supervisor has died" in lone.sdcp("scale", "verifier", 2, succeeds=False).stderr

        assert "Stopped" in lone.sdcp("down").stdout
        assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        assert "No cluster is running" in lone.sdcp("status", succeeds=False).stderr
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
