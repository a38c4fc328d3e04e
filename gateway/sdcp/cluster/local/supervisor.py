"""Starts the processes of a local cluster, restarts those that fail, and stops them all.

One loop does the work. At each turn it restarts the children that have failed, stops the old
versions whose last answers have ended, and carries out any order from `sdcp scale` or `sdcp model`.
"""

import asyncio
import ctypes
import logging
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.home import Home, ProcessId
from sdcp.cluster.local import control_file, triton_server
from sdcp.cluster.local.child import kill_group
from sdcp.cluster.local.model_lifecycle import ModelLifecycle
from sdcp.cluster.local.plan import Plan
from sdcp.cluster.local.process_manager import POLL_S, STOP_TIMEOUT_S, OnProgress, ProcessManager
from sdcp.cluster.local.saved_models import SavedModels
from sdcp.errors import UserError

log = logging.getLogger(__name__)

_PR_SET_CHILD_SUBREAPER = 36


async def supervise(home: Home, plan: Plan, saved: SavedModels, on_progress: OnProgress) -> None:
    """Run until SIGINT or SIGTERM, or until its terminal closes, which sends SIGHUP.

    `on_progress` gets the names of the processes that are not ready yet.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # We can then wait for Triton's stubs.
    async with AdminClient(plan.operator) as admin:
        work = asyncio.create_task(_run(home, plan, saved, admin, on_progress))
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, work.cancel)
        # Without a terminal, SIGHUP asks for a reload, and the gateways follow their files anyway.
        loop.add_signal_handler(
            signal.SIGHUP, work.cancel if psutil.Process().terminal() else lambda: None
        )
        with suppress(asyncio.CancelledError):
            await work


async def _run(
    home: Home, plan: Plan, saved: SavedModels, admin: AdminClient, on_progress: OnProgress
) -> None:
    processes = ProcessManager(home, admin, [launch.member.name for launch in plan.launches])
    models = ModelLifecycle(home, plan, saved, processes, admin)

    def report(waiting_for: Sequence[str]) -> None:
        processes.waiting_for = list(waiting_for)
        processes.write_state()
        on_progress(waiting_for)

    heartbeats = asyncio.create_task(processes.send_heartbeats())
    try:
        processes.notes = await models.start_cluster(report)
        report([])
        while True:
            try:
                await processes.turn()
                await models.stop_retired()
                if order := control_file.open_order(home):
                    await _carry_out(home, order, models, processes)
            except OSError as error:
                log.warning("%s", error)
    finally:
        heartbeats.cancel()
        # Every part is built to survive a crash, so stopping is one: unfinished sessions stay in
        # etcd and resume at the next start.
        processes.kill_all()
        home.state_file.unlink(missing_ok=True)


async def _carry_out(
    home: Home, order: control_file.Order, models: ModelLifecycle, processes: ProcessManager
) -> None:
    failure, notes = "", []
    try:
        match order:
            case control_file.Scale():
                await models.scale(order.model, order.role, order.count)
            case control_file.AddModel():
                notes = await models.add(order.add)
            case control_file.RemoveModel():
                await models.remove(order.remove)
    except (UserError, OSError) as error:
        failure = str(error)
    except Exception as error:  # No order may take the running models down.
        log.exception("an order failed")
        failure = f"The supervisor failed with {error!r}. See `sdcp logs supervisor`."
    while True:  # On a full disk, the order would stay open and be carried out again.
        with suppress(OSError):
            control_file.close_order(home, order, failure, notes)
            return
        await processes.turn()


def stop_cluster(home: Home) -> bool:
    """Stop the supervisor and all its processes. Return whether anything was running."""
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
    """Kill the processes that a dead supervisor has left. Return whether there were any."""
    orphans = list(home.labelled_processes())
    members = state.members if (state := home.read_state()) else []
    for _, orphan in orphans:
        kill_group(orphan.pid)
        if process := orphan.find():  # A stub is not the leader of its group.
            with suppress(psutil.NoSuchProcess):
                process.kill()
    _wait_until_gone([orphan for _, orphan in orphans])
    for name in {name for name, _ in orphans} | {member.name for member in members}:
        triton_server.remove_shared_memory(home.triton_repository(name))
    home.state_file.unlink(missing_ok=True)
    return bool(orphans)


def _wait_until_gone(processes: Sequence[ProcessId]) -> bool:
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while any(process.find() for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_S / 5)
    return True
