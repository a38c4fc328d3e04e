"""Starts the processes of a local cluster, restarts those that die, and stops them all."""

import asyncio
import ctypes
import logging
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from sdcp.cluster import triton_server
from sdcp.cluster.child import Child, kill_group
from sdcp.cluster.console import Console
from sdcp.cluster.home import Home, Member, ProcessId, RunState
from sdcp.cluster.plan import Launch, Plan, triton_repository
from sdcp.cluster.scaling import Order, close_order, open_order
from sdcp.errors import UserError
from sdcp.protocol.identity import Role

log = logging.getLogger(__name__)

_POLL_S = 0.25
_START_TIMEOUT_S = 900
_STOP_TIMEOUT_S = 15
_PR_SET_CHILD_SUBREAPER = 36

Progress = Callable[[Sequence[str]], None]


async def supervise(home: Home, plan: Plan, on_progress: Progress) -> None:
    """Run until SIGINT, SIGTERM or SIGHUP. `on_progress` is told who is not ready yet."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that we can wait for Triton's stubs
    async with Console(plan.operator) as console:
        supervisor = _Supervisor(home, plan, console)
        work = asyncio.create_task(supervisor.run(on_progress))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, work.cancel)
        with suppress(asyncio.CancelledError):
            await work


class _Supervisor:
    def __init__(self, home: Home, plan: Plan, console: Console) -> None:
        self._home = home
        self._plan = plan
        self._console = console
        self._children: list[Child] = []
        self._changing: list[Child] = []  # starting or draining, and so not to be restarted
        self._logged: set[str] = set()  # one that is scaled away and back adds to its log
        self._waiting_for = [launch.member.name for launch in plan.launches]

    async def run(self, on_progress: Progress) -> None:
        def report(waiting_for: Sequence[str]) -> None:
            self._waiting_for = list(waiting_for)
            self._write_state()
            on_progress(waiting_for)

        try:
            await self._start(self._plan.launches, report)
            while True:
                try:
                    await self._tend()
                    if order := open_order(self._home):
                        close_order(self._home, order, await self._carry_out(order))
                except OSError as error:  # a full disk must not stop what already runs
                    log.warning("%s", error)
        finally:
            # Every part is built to survive a crash, so stopping is one: unfinished sessions stay
            # in etcd and resume at the next start.
            for child in self._children:
                child.reap()
            self._home.clear_state()

    async def _tend(self) -> None:
        await asyncio.sleep(_POLL_S)
        if [c for c in self._children if c not in self._changing and c.keep_running()]:
            self._write_state()

    async def _start(self, launches: Sequence[Launch], report: Progress = lambda _: None) -> None:
        for name in {launch.member.name for launch in launches} - self._logged:
            self._home.log(name).write_bytes(b"")
            self._logged.add(name)
        self._changing = [Child(self._home, launch) for launch in launches]
        self._children += self._changing
        for child in self._changing:
            child.start()
            self._write_state()
        members = [child.member for child in self._changing]
        waiting = [member.name for member in members]
        deadline = time.monotonic() + _START_TIMEOUT_S
        while waiting:
            await self._tend()
            if dead := next((child for child in self._changing if child.has_died()), None):
                raise dead.start_failure()
            report(waiting := await self._console.not_ready(members))
            if waiting and time.monotonic() > deadline:
                raise UserError(f"{', '.join(waiting)} did not come up. See {self._home.logs}")
        self._changing = []

    async def _carry_out(self, order: Order) -> str:
        """Returns why it failed, if it did."""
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
        """All at once, so that no session moves to one that is about to go."""
        names = [name for number in numbers for name in self._plan.names_of(role, number)]
        self._changing = [child for child in self._children if child.member.name in names]
        gateways = [child for child in self._changing if child.member.role == role]
        for gateway in gateways:  # its Triton serves it to the end
            gateway.terminate()
        deadline = time.monotonic() + self._plan.operator.timing.drain_s + _STOP_TIMEOUT_S
        while not all(gateway.has_died() for gateway in gateways) and time.monotonic() < deadline:
            await self._tend()
        self._remove_changing()

    def _remove_changing(self) -> None:
        for child in self._changing:
            child.reap()
            self._children.remove(child)
        self._changing = []
        self._write_state()

    def _write_state(self) -> None:
        members = [child.member for child in self._children]
        me = ProcessId.of(os.getpid())
        self._home.write_state(
            RunState(supervisor=me, members=members, waiting_for=self._waiting_for)
        )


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
        kill_group(orphan.pid)
    _wait_until_gone(orphans)
    for member in members:
        triton_server.remove_shared_memory(triton_repository(home, member.name))
    home.clear_state()
    return len(orphans)


def _wait_until_gone(processes: Sequence[ProcessId]) -> bool:
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    while any(process.find() for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S / 5)
    return True
