"""Starts the processes of a local cluster, restarts those that fail, and stops them all.

One loop does the work. At each turn it restarts the children that have failed, brings the state
file up to date, and carries out any order from `sdcp scale`. A write that fails is tried again at
the next turn, so a full disk stops nothing that already runs.
"""

import asyncio
import ctypes
import logging
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from sdcp.cluster import triton_server
from sdcp.cluster.child import Child, kill_group
from sdcp.cluster.console import Console
from sdcp.cluster.home import Home, ProcessId, RunState
from sdcp.cluster.plan import Launch, Plan, triton_repository
from sdcp.cluster.scaling import Order, close_order, open_order
from sdcp.cluster.start_notes import start_notes
from sdcp.errors import UserError
from sdcp.protocol.identity import Role

log = logging.getLogger(__name__)

_POLL_S = 0.25
_START_TIMEOUT_S = 2700  # vLLM may need most of this to load and compile a large model.
_STOP_TIMEOUT_S = 15
_PR_SET_CHILD_SUBREAPER = 36

Progress = Callable[[Sequence[str]], None]


async def supervise(home: Home, plan: Plan, on_progress: Progress) -> None:
    """Run until SIGINT or SIGTERM, or until its terminal closes, which sends SIGHUP.

    `on_progress` is told who is not ready yet.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that we can wait for Triton's stubs
    async with Console(plan.operator) as console:
        supervisor = _Supervisor(home, plan, console)
        work = asyncio.create_task(supervisor.run(on_progress))
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, work.cancel)
        # Without a terminal, SIGHUP asks for a reload, and the gateways follow their files anyway.
        loop.add_signal_handler(
            signal.SIGHUP, work.cancel if psutil.Process().terminal() else lambda: None
        )
        with suppress(asyncio.CancelledError):
            await work


class _Supervisor:
    def __init__(self, home: Home, plan: Plan, console: Console) -> None:
        self._home = home
        self._plan = plan
        self._console = console
        self._children: list[Child] = []
        self._changing: list[Child] = []
        """The children that are starting or draining. They are not restarted."""
        self._logged: set[str] = set()
        """The names that have a log in this run. One that is removed and added back keeps it."""
        self._waiting_for = [launch.member.name for launch in plan.launches]
        self._notes: list[str] = []
        self._process = ProcessId.of(os.getpid())
        self._write_failed = False

    async def run(self, on_progress: Progress) -> None:
        def report(waiting_for: Sequence[str]) -> None:
            self._waiting_for = list(waiting_for)
            self._write_state()
            on_progress(waiting_for)

        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            await self._start(self._plan.launches, report)
            members = [child.member for child in self._children]
            self._notes = await start_notes(self._console, self._plan.first_servers, members)
            report([])
            while True:
                try:
                    await self._turn()
                    if order := open_order(self._home):
                        close_order(self._home, order, await self._carry_out(order))
                except OSError as error:
                    log.warning("%s", error)
        finally:
            heartbeats.cancel()
            # Every part is built to survive a crash, so stopping is one: unfinished sessions stay
            # in etcd and resume at the next start.
            for child in self._children:
                child.reap()
            self._home.clear_state()

    async def _send_heartbeats(self) -> None:
        """This is a task of its own, because the main loop can wait for seconds on a gateway."""
        while True:
            await asyncio.sleep(_POLL_S)
            for child in self._children:
                child.send_heartbeats()

    async def _turn(self) -> None:
        await asyncio.sleep(_POLL_S)
        for child in self._children:
            if child not in self._changing:
                child.restart_if_failed()
        self._try_to_write_state()

    async def _start(self, launches: Sequence[Launch], report: Progress = lambda _: None) -> None:
        for name in {launch.member.name for launch in launches} - self._logged:
            self._home.log(name).write_bytes(b"")
            self._logged.add(name)
        self._changing = [Child(self._home, launch) for launch in launches]
        self._children += self._changing
        self._write_state()  # No process may run under a name that the file does not list.
        for child in self._changing:
            child.start()
        members = [child.member for child in self._changing]
        waiting = [member.name for member in members]
        deadline = time.monotonic() + _START_TIMEOUT_S
        while waiting:
            await self._turn()
            if dead := next((child for child in self._changing if child.failure()), None):
                raise dead.start_failure()
            if waiting := await self._console.not_ready(members):
                report(waiting)
            if waiting and time.monotonic() > deadline:
                raise UserError(f"{', '.join(waiting)} did not come up. See {self._home.logs}")
        self._changing = []

    async def _carry_out(self, order: Order) -> str:
        """Return why the order failed, or an empty string."""
        present = sum(child.member.role == order.role for child in self._children)
        try:
            if order.count > present:
                await self._start(self._plan.grow(order.role, present, order.count))
            else:
                await self._drain(order.role, range(order.count + 1, present + 1))
        except (UserError, OSError) as error:
            self._remove_changing()
            return str(error)
        return ""

    async def _drain(self, role: Role, numbers: range) -> None:
        """Drain these instances together, so that no session moves to one that is about to go."""
        names = [name for number in numbers for name in self._plan.names_of(role, number)]
        self._changing = [child for child in self._children if child.member.name in names]
        gateways = [child for child in self._changing if child.member.role == role]
        for gateway in gateways:  # Their Triton servers must run until they have finished.
            gateway.terminate()
        deadline = time.monotonic() + self._plan.operator.timing.drain_s + _STOP_TIMEOUT_S
        while not all(gateway.failure() for gateway in gateways) and time.monotonic() < deadline:
            await self._turn()
        self._remove_changing()

    def _remove_changing(self) -> None:
        for child in self._changing:
            child.reap()
            self._children.remove(child)
        self._changing = []
        self._try_to_write_state()

    def _write_state(self) -> None:
        members = [child.member for child in self._children]
        state = RunState(
            supervisor=self._process,
            members=members,
            waiting_for=self._waiting_for,
            notes=self._notes,
        )
        if state != self._home.read_state():
            self._home.write_state(state)

    def _try_to_write_state(self) -> None:
        try:
            self._write_state()
            self._write_failed = False
        except OSError as error:
            if not self._write_failed:
                log.warning("could not write the state file, and will keep trying: %s", error)
            self._write_failed = True


def stop_cluster(home: Home) -> bool:
    """Return whether anything was running."""
    state = home.read_state()
    supervisor = state.supervisor.find() if state else None
    if state and supervisor:
        with suppress(psutil.NoSuchProcess):
            supervisor.terminate()
            if not _wait_until_gone([state.supervisor]):
                supervisor.kill()
                _wait_until_gone([state.supervisor])
    return remove_orphans(home) or supervisor is not None


def remove_orphans(home: Home) -> bool:
    """Kill what a supervisor that was itself killed has left. Return whether there was any."""
    orphans = list(home.labelled_processes())
    members = state.members if (state := home.read_state()) else []
    # The processes of release 0.2.0 have no label, and are known only from the state file.
    orphans += [(m.name, m.process) for m in members if m.process and m.find()]
    for _, orphan in orphans:
        kill_group(orphan.pid)
        if process := orphan.find():  # A stub is not the leader of its group.
            with suppress(psutil.NoSuchProcess):
                process.kill()
    _wait_until_gone([orphan for _, orphan in orphans])
    for name in {name for name, _ in orphans} | {member.name for member in members}:
        triton_server.remove_shared_memory(triton_repository(home, name))
    home.clear_state()
    return bool(orphans)


def _wait_until_gone(processes: Sequence[ProcessId]) -> bool:
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    while any(process.find() for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S / 5)
    return True
