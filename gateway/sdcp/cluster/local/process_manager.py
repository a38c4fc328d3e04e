"""The processes of a local cluster: started, restarted, drained, and listed in the state file.

A write of that file which fails is tried again at the next turn, so a full disk stops nothing that
already runs.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from typing import TypeVar

from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.home import Home, Member, ProcessId, RunState
from sdcp.cluster.local.child import Child
from sdcp.cluster.local.deployments import LocalInstance
from sdcp.cluster.local.logs import rotate_if_full
from sdcp.cluster.local.plan import Launch
from sdcp.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

POLL_S = 0.25
STOP_TIMEOUT_S = 15
_START_TIMEOUT_S = 2700  # vLLM may need most of this to load and compile a large model.

OnProgress = Callable[[Sequence[str]], None]


class ProcessManager:
    def __init__(self, home: Home, admin: AdminClient, waiting_for: list[str]) -> None:
        self.waiting_for = waiting_for
        self.notes: list[str] = []
        self._home = home
        self._admin = admin
        self._children: list[Child] = []
        self._changing: list[Child] = []
        """The processes that are starting or draining, and so are not restarted."""
        self._process = ProcessId.of(os.getpid())
        self._write_failed = False

    @property
    def members(self) -> list[Member]:
        return [child.member for child in self._children]

    def uris_of(self, instances: Sequence[LocalInstance]) -> set[str]:
        names = {instance.name for instance in instances}
        return {member.uri for member in self.members if member.name in names}

    async def send_heartbeats(self) -> None:
        """Send Triton's heartbeats. Run this as a task, as the main loop can wait for seconds."""
        while True:
            await asyncio.sleep(POLL_S)
            for child in self._children:
                child.send_heartbeats()

    async def turn(self, pause_s: float = POLL_S) -> None:
        """Run one supervision step: sleep, restart failed processes, rotate logs, save state."""
        await asyncio.sleep(pause_s)
        for child in self._children:
            if child not in self._changing:
                child.restart_if_failed()
                with suppress(OSError):  # The disk may be full, or the log deleted.
                    child.rotate_log()
        with suppress(OSError):
            rotate_if_full(self._home.log("supervisor"), nullcontext())
        self._try_to_write_state()

    async def while_turning(self, work: Awaitable[T]) -> T:
        """Await `work` and go on supervising, since it may be waiting for a failed process."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=POLL_S))[0]:
                await self.turn()
            return task.result()
        finally:
            task.cancel()

    def start(self, launches: Sequence[Launch]) -> None:
        new = [Child(self._home, launch) for launch in launches]
        self._children += new
        self._changing += new
        self.write_state()  # No process may run under a name that the file does not list.
        for child in new:
            child.start()

    async def await_ready(
        self, launches: Sequence[Launch], report: OnProgress = lambda _: None
    ) -> None:
        members = [launch.member for launch in launches]
        waiting = [member.name for member in members]
        deadline = time.monotonic() + _START_TIMEOUT_S
        while waiting:
            await self.turn()
            if dead := next((child for child in self._changing if child.failure()), None):
                raise dead.start_failure()
            if waiting := await self._admin.not_ready(members):
                report(waiting)
            if waiting and time.monotonic() > deadline:
                raise UserError(f"{', '.join(waiting)} did not come up. See {self._home.logs}")
        self._changing = [child for child in self._changing if child.member not in members]

    async def drain(self, names: Collection[str]) -> None:
        """Drain the named processes together, so that no session moves to one that is leaving."""
        self._changing = [child for child in self._children if child.member.name in names]
        gateways = [child for child in self._changing if child.member.role != "triton"]
        for gateway in gateways:  # Their Triton servers must run until they have finished.
            gateway.terminate()
        deadline = time.monotonic() + self._admin.config.timing.drain_s + STOP_TIMEOUT_S
        while not all(gateway.failure() for gateway in gateways) and time.monotonic() < deadline:
            await self.turn()
        self.remove(names)

    def remove(self, names: Collection[str]) -> None:
        for child in [child for child in self._children if child.member.name in names]:
            child.reap()
            self._children.remove(child)
        self._changing = []
        self._try_to_write_state()

    def kill_all(self) -> None:
        for child in self._children:
            child.reap()

    def write_state(self) -> None:
        state = RunState(
            supervisor=self._process,
            members=self.members,
            waiting_for=self.waiting_for,
            notes=self.notes,
        )
        if state != self._home.read_state():
            self._home.write_state(state)

    def _try_to_write_state(self) -> None:
        try:
            self.write_state()
            self._write_failed = False
        except OSError as error:
            if not self._write_failed:
                log.warning("could not write the state file, and will keep trying: %s", error)
            self._write_failed = True
