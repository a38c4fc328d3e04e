"""Starts the processes of a local cluster, restarts those that die, and stops them all."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from sdcp.cluster import triton_server
from sdcp.cluster.console import Console
from sdcp.cluster.home import Home, Member, ProcessId, RunState
from sdcp.cluster.plan import Launch, Plan, child_environment, triton_repository
from sdcp.errors import UserError

log = logging.getLogger(__name__)

_POLL_S = 0.25
_START_TIMEOUT_S = 900
_STEADY_AFTER_S = 2
_MOST_RESTART_PAUSE_S = 10
_STOP_TIMEOUT_S = 15
_PR_SET_CHILD_SUBREAPER = 36


class _Child:
    def __init__(self, home: Home, launch: Launch) -> None:
        self.member = launch.member
        self._home = home
        self._launch = launch
        self._log = home.log(self.member.name)
        self._log.write_bytes(b"")
        self._pause_s = 0.0
        self._restart_at: float | None = None

    def start(self) -> None:
        with self._log.open("ab") as output:
            # In a group of its own: Ctrl-C reaches only us, and Triton's stub dies with it.
            self._process = subprocess.Popen(
                self._launch.command,
                env=child_environment() | self._launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.member.process = ProcessId.of(self._process.pid)
        self._started_at = time.monotonic()
        self._restart_at = None
        self._stubs: list[ProcessId] = []

    def has_died(self) -> bool:
        if self._process.poll() is not None:
            return True
        if self.member.role != "triton":
            return False
        # The server outlives the process that holds its model, and then serves only errors.
        with suppress(psutil.NoSuchProcess):
            # Looked up once: listing a process's children reads the whole process table.
            self._stubs = self._stubs or triton_server.model_processes(self._process.pid)
        return bool(self._stubs) and not any(stub.find() for stub in self._stubs)

    def keep_running(self) -> bool:
        """Returns whether its process changed."""
        now = time.monotonic()
        if self._restart_at is None and self.has_died():
            self.reap()
            log.warning("%s %s; restarting it", self.member.name, self._ending())
            flapping = now - self._started_at < _STEADY_AFTER_S
            self._pause_s = min(2 * self._pause_s + 0.2, _MOST_RESTART_PAUSE_S) if flapping else 0
            self._restart_at = now + self._pause_s
        if self._restart_at is None or now < self._restart_at:
            return False
        self.member.restarts += 1
        self.start()
        return True

    def reap(self) -> None:
        if self.member.process is not None:
            self.member.process = None
            _kill_group(self._process.pid)
            self._process.wait()
            with suppress(ChildProcessError):
                while True:
                    os.waitpid(-self._process.pid, 0)
            triton_server.remove_shared_memory(triton_repository(self._home, self.member.name))

    def start_failure(self) -> UserError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)  # Triton reports the cause after its stub has gone
        self.reap()
        text = self._log.read_text(encoding="utf-8", errors="replace").strip()
        cause = triton_server.load_failure(text) or text.rpartition("\n")[2][:400]
        if self._process.returncode == -signal.SIGKILL and not triton_server.load_failure(text):
            cause = "Memory may have run out: try a smaller model or fewer instances."
        name = self.member.name
        return UserError(f"{name} {self._ending()} while starting. {cause}\nIts log is {self._log}")

    def _ending(self) -> str:
        code = self._process.returncode
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


async def supervise(home: Home, plan: Plan, on_progress: Callable[[Sequence[str]], None]) -> None:
    """Run until SIGINT, SIGTERM or SIGHUP. `on_progress` is told who is not ready yet."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that we can wait for Triton's stubs
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    children = [_Child(home, launch) for launch in plan.launches]
    members = [child.member for child in children]
    state = RunState(
        supervisor=ProcessId.of(os.getpid()),
        members=members,
        waiting_for=[member.name for member in members],
    )
    try:
        for child in children:
            child.start()
            home.write_state(state)
        deadline = time.monotonic() + _START_TIMEOUT_S
        async with Console(plan.operator) as console:
            while state.waiting_for and not stop.is_set():
                await asyncio.sleep(_POLL_S)
                if dead := next((child for child in children if child.has_died()), None):
                    raise dead.start_failure()
                if time.monotonic() > deadline:
                    waiting = ", ".join(state.waiting_for)
                    raise UserError(f"{waiting} did not come up. The logs are in {home.logs}")
                state.waiting_for = await console.not_ready(members)
                home.write_state(state)
                on_progress(state.waiting_for)
        while not stop.is_set():
            if any([child.keep_running() for child in children]):  # noqa: C419
                home.write_state(state)
            await asyncio.sleep(_POLL_S)
    finally:
        # Every part is built to survive a crash, so stopping is one: unfinished sessions stay
        # in etcd and resume at the next start.
        for child in children:
            child.reap()
        home.clear_state()


def stop_cluster(home: Home) -> bool:
    """Returns whether anything was running."""
    if (state := home.read_state()) is None:
        return False
    if supervisor := state.supervisor.find():
        supervisor.terminate()
        if not _wait_until_gone([state.supervisor]):
            supervisor.kill()
    # A supervisor that was killed has left its children.
    orphans = remove_orphans(home, (home.read_state() or state).members)
    return bool(supervisor or orphans)


def remove_orphans(home: Home, members: Sequence[Member]) -> int:
    orphans = [m.process for m in members if m.process and m.process.find()]
    for orphan in orphans:
        _kill_group(orphan.pid)
    _wait_until_gone(orphans)
    for member in members:
        triton_server.remove_shared_memory(triton_repository(home, member.name))
    home.clear_state()
    return len(orphans)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _wait_until_gone(processes: Sequence[ProcessId]) -> bool:
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    while any(process.find() for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S / 5)
    return True
