"""Threads that run a program together, with no Python between its stages.

Each thread starts on its own contiguous share of a stage's tasks, which keeps its reads
sequential, and then takes what is left of the others'. A stage waits for tasks, never for
threads, so one that wakes late or loses its core delays the rest by at most the task it holds.
After a program the threads stay awake for a moment, and then sleep.
"""

import threading
import weakref
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdcp_models.backends.batch import Batch
from sdcp_models.backends.cpu.codegen.host import PANEL_COLUMNS
from sdcp_models.backends.cpu.codegen.intrinsics import (
    LINE_BYTES,
    Record,
    atomic_add,
    atomic_load,
    entry_point,
    kernel,
    pause,
    sched_yield,
    usleep,
)
from sdcp_models.backends.cpu.codegen.layout import Op, Program, round_up
from sdcp_models.backends.cpu.codegen.rounding import BLOCK, round_block
from sdcp_models.backends.cpu.kernels.attention import attend, copy_from_parent, store_kv
from sdcp_models.backends.cpu.kernels.dense import (
    SCRATCH_FLOATS,
    multiply,
    normalize,
    panels_per_task,
    select,
)

_SPINS = 200
_YIELDS = 2000
_NAP_US = 50
_LINGERING_YIELDS = 5000
"""The yields (a few milliseconds) before an idle thread sleeps, since waking one can be as slow."""
_SMALL_PROGRAM = 1 << 20
"""The number of multiplications below which waking a thread costs more than it saves."""


class Team:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._programs_begun = np.zeros(1, np.int64)
        self._scratch = np.zeros((threads, 0), np.uint8)
        self.reserve_scratch(SCRATCH_FLOATS)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(1, threads)]
        for thread, inbox in enumerate(self._inboxes, 1):
            threading.Thread(target=_serve, args=(inbox, thread), daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def reserve_scratch(self, floats: int) -> None:
        """Make sure that each thread has this much memory of its own."""
        size = round_up(4 * floats, LINE_BYTES) + LINE_BYTES
        if size > self._scratch.shape[1]:
            self._scratch = np.zeros((self.threads, size), np.uint8)

    def run(self, program: Program, batch: Batch, multiplications: int) -> None:
        """Run the program to its end. `multiplications` is a rough size of the work."""
        helpers = self._inboxes if multiplications >= _SMALL_PROGRAM else []
        # The counters are new, so that a thread that arrives after the end finds nothing to claim.
        counters = np.zeros((len(helpers) + 2, len(program) + LINE_BYTES // 8), np.int64)
        begun = self._programs_begun
        job = (program, *batch, counters, self._scratch, begun, int(begun[0]) + 1)
        for inbox in helpers:
            inbox.put(job)
        _work(*job, 0)


def _serve(inbox: SimpleQueue[Any], thread: int) -> None:
    while (job := inbox.get()) is not None:
        _work(*job, thread)


@kernel
def _task_count(stage: Record, batch: Batch, rows: int) -> int:
    if stage.op == Op.MULTIPLY:
        return stage.width // (PANEL_COLUMNS * panels_per_task(stage, rows)) if rows else 0
    if stage.op == Op.ROUND:
        return (stage.width + BLOCK - 1) // BLOCK if rows else 0
    if stage.op == Op.STORE_KV or stage.op == Op.ATTEND:
        return int(stage.kv_heads * len(batch.groups))
    return rows


@kernel
def _run_task(
    stage: Record, batch: Batch, rows: int, task: int, is_last: bool, scratch: int
) -> None:
    if stage.op == Op.MULTIPLY:
        multiply(stage, rows, task, is_last, scratch)
    elif stage.op == Op.ROUND:
        round_block(stage, rows, task)
    elif stage.op == Op.NORMALIZE:
        normalize(stage, rows, task)
    elif stage.op == Op.SELECT:
        select(stage, batch, task)
    else:
        kv_head, group = divmod(task, len(batch.groups))
        if stage.op == Op.STORE_KV:
            store_kv(stage, batch, batch.groups[group], kv_head, scratch)
        else:
            if batch.parent_pages[group] >= 0:
                copy_from_parent(stage, batch, group, kv_head)
            attend(stage, batch, batch.groups[group], kv_head, scratch)


@kernel
def _wait(counter: int, value: int) -> None:
    """Spin briefly, then offer the core to whoever needs it, which may be the awaited thread."""
    tries = 0
    while atomic_load(counter) < value:
        tries += 1
        if tries < _SPINS:
            pause()
        elif tries < _SPINS + _YIELDS:
            sched_yield()
        else:
            usleep(_NAP_US)


@kernel
def _run_stages(
    program: Program, batch: Batch, counters: NDArray[np.int64], scratch: int, thread: int
) -> None:
    """Claim and run tasks, stage by stage, as one of the team's threads.

    Each thread's share has a row of `counters`, with the tasks claimed in each stage. The last row
    counts the tasks that are done.
    """
    shares = len(counters) - 1
    base: Any = np.int64(counters.ctypes.data)
    done = base + shares * counters.strides[0]
    issued = 0
    for index in range(len(program)):
        stage = program[index]
        rows = len(batch.selected) if stage["selected"] else batch.rows
        tasks = _task_count(stage, batch, rows)
        if not stage["overlaps"]:
            _wait(done, issued)
        issued += tasks
        finished = 0
        for turn in range(shares):
            share = (thread + turn) % shares
            first, stop = tasks * share // shares, tasks * (share + 1) // shares
            claims = base + share * counters.strides[0] + 8 * index
            while first + atomic_load(claims) < stop:
                task = first + atomic_add(claims, 1)
                if task < stop:
                    _run_task(stage, batch, rows, task, task == stop - 1, scratch)
                    finished += 1
        if finished:
            atomic_add(done, finished)
    if thread == 0:
        _wait(done, issued)


@entry_point(nogil=True)
def _work(
    program: Any,
    rows: int,
    groups: Any,
    pages: Any,
    selected: Any,
    parent_pages: Any,
    counters: Any,
    scratch: Any,
    begun: Any,
    number: int,
    thread: int,
) -> None:
    own = np.int64(scratch.ctypes.data) + thread * scratch.strides[0]
    batch = Batch(rows, groups, pages, selected, parent_pages)
    # Counting here, outside the GIL, lets a lingering thread take its job without a wait.
    if thread == 0:
        atomic_add(np.int64(begun.ctypes.data), 1)
    _run_stages(program, batch, counters, own + -own % LINE_BYTES, thread)
    for _turn in range(_LINGERING_YIELDS if thread else 0):
        if atomic_load(np.int64(begun.ctypes.data)) > number:
            break
        sched_yield()
