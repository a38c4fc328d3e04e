"""What the watchdog takes for a hang, and which processes `sdcp down` takes for its own."""

import json
import os
import subprocess
from itertools import count

import pytest

from sdcp.cluster.home import Home, ProcessId
from sdcp.cluster.local import triton_server
from sdcp.cluster.local.supervisor import stop_cluster
from sdcp.cluster.local.watchdog import Watchdog
from sdcp.cluster.settings.config import Triton
from sdcp.runtime.tuning import Timing


async def verdict(monkeypatch, silent_tries, busy=False, loaded=True, gateway_ready=False):
    """With the default timing, each try stands for 3 s."""
    tries, cpu_s = count(), count()

    class Scripted(Watchdog):
        async def _gateway_has_model(self):
            return gateway_ready

        async def _model_answers(self):
            return next(tries) >= silent_tries

    monkeypatch.setattr(triton_server, "has_loaded", lambda _: loaded)
    monkeypatch.setattr(triton_server, "model_cpu_s", lambda _: next(cpu_s) if busy else 0)
    return await Scripted(Triton(address="127.0.0.1:1"), "target", "", Timing())._find_hang(0)


@pytest.mark.parametrize(
    "situation",
    [
        pytest.param({"silent_tries": 0}, id="the gateway has a fault of its own"),
        pytest.param({"silent_tries": 1}, id="a short pause"),
        pytest.param({"silent_tries": 19, "busy": True}, id="a long pass"),
        pytest.param({"silent_tries": 999, "loaded": False}, id="loading"),
        pytest.param({"silent_tries": 999, "gateway_ready": True}, id="the gateway expects it"),
    ],
)
async def test_what_is_not_a_hang(monkeypatch, situation):
    assert await verdict(monkeypatch, **situation) is None


async def test_an_idle_model_has_hung_sooner_than_a_busy_one(monkeypatch):
    assert "no CPU time for 6 s" in await verdict(monkeypatch, 999)
    assert "busy but gave no answer for 60 s" in await verdict(monkeypatch, 999, busy=True)


@pytest.fixture
def start():
    processes = []

    def start(label):
        command = ["sleep", "600"]
        processes.append(subprocess.Popen(command, env=os.environ | label, start_new_session=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def test_down_needs_no_state_file_and_spares_another_home(tmp_path, start):
    home, other = Home(tmp_path), Home(tmp_path / "run/other")
    ours, theirs = (start(owner.process_label("etcd-1")) for owner in (home, other))
    home.run.mkdir()
    (home.run / "state.json").write_text("")
    assert stop_cluster(home)
    assert (ours.poll(), theirs.poll()) == (-9, None)
    assert not stop_cluster(home)


def test_down_ends_the_supervisor_of_a_state_file_without_the_optional_members(tmp_path, start):
    home, supervisor = Home(tmp_path), start({})
    member = {"name": "etcd-1", "role": "etcd", "uri": "", "cert": "", "key": ""}
    state = {"version": 1, "members": [member], "waiting_for": []}
    state["supervisor"] = ProcessId.of(supervisor.pid).model_dump()
    home.run.mkdir()
    (home.run / "state.json").write_text(json.dumps(state))
    assert stop_cluster(home)
    assert supervisor.poll() == -15
