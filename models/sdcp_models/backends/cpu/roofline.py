"""Measures the two limits on a pass: how fast this CPU reads memory, and how fast it multiplies."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils

from sdcp_models.backends.cpu.codegen.dot_tile import GROUP_STEPS
from sdcp_models.backends.cpu.codegen.dots import emit_bfloat16_dot, emit_byte_dot, emit_short_dot
from sdcp_models.backends.cpu.codegen.host import ADDS_IN_16_BITS, HAS_BF16, TILE_ROWS
from sdcp_models.backends.cpu.codegen.intrinsics import (
    LINE_BYTES,
    emit_fma,
    emit_pointer,
    floats,
    intrinsic,
    lane_sum,
    load,
    prefetch,
    splat,
)
from sdcp_models.backends.cpu.codegen.layout import allocate
from sdcp_models.backends.cpu.codegen.tile import HALF, SUMS, WORDS
from sdcp_models.interface.precision import Precision

Action = Callable[[], object]

_CHAINS = 2 * TILE_ROWS
_STEPS = 20_000_000


def time_ms(action: Action) -> float:
    started = time.perf_counter()
    action()
    return 1e3 * (time.perf_counter() - started)


def fastest_read(size: int, pool: ThreadPoolExecutor, threads: int) -> Action:
    """Return an action that reads `size` bytes on all threads, in the fastest pattern found."""
    memory = allocate(size)
    memory.fill(1)
    read = numba.njit(nogil=True)(_read)
    share = size // threads // LINE_BYTES * LINE_BYTES

    def read_all(streams: int, ahead: int) -> None:
        starts = (memory.ctypes.data + thread * share for thread in range(threads))
        list(pool.map(lambda start: read(start, share, streams, ahead), starts))

    patterns = [partial(read_all, *choice) for choice in product((1, 2, 4, 16), (0, 2048, 8192))]
    rounds = [[time_ms(pattern) for pattern in patterns] for _ in range(5)]
    return patterns[int(np.median(rounds, axis=0).argmin())]


def _read(address: int, size: int, streams: int, ahead: int) -> float:
    """Add up `size` bytes, walking `streams` parts of them at once."""
    even = odd = splat(0)
    part = size // streams // (2 * LINE_BYTES) * (2 * LINE_BYTES)
    for offset in range(0, part, 2 * LINE_BYTES):
        for stream in range(streams):
            line = address + stream * part + offset
            if ahead:
                prefetch(line + ahead)
                prefetch(line + ahead + LINE_BYTES)
            even = even + load(floats(line), 0)
            odd = odd + load(floats(line + LINE_BYTES), 0)
    return float(lane_sum(even + odd))


def peak_multiplications(precision: Precision, pool: ThreadPoolExecutor, threads: int) -> float:
    """Measure multiply-adds a second, in a loop of nothing but this precision's instructions."""
    kind, per_lane = SUMS, 1
    emit_step: Callable[..., Any] = emit_fma
    if precision == Precision.INT8 and ADDS_IN_16_BITS:
        kind, emit_step, per_lane = WORDS, _emit_group, 4 * GROUP_STEPS
    elif precision == Precision.INT8:
        kind, emit_step, per_lane = WORDS, emit_byte_dot, 4
    elif precision == Precision.BF16 and HAS_BF16:
        per_lane, emit_step = 2, emit_bfloat16_dot

    @intrinsic(types.void, types.int64, types.int64)
    def loop(builder: Any, memory: Any, steps: Any) -> None:
        weights = builder.load(emit_pointer(builder, memory, 0, kind), align=1)
        ends = [emit_pointer(builder, memory, LINE_BYTES * (1 + i), kind) for i in range(_CHAINS)]
        sums = [cgutils.alloca_once_value(builder, builder.load(end, align=1)) for end in ends]
        with cgutils.for_range(builder, steps):
            # Each sum is its own next operand, so that the compiler can hoist nothing.
            for cell in sums:
                value = builder.load(cell)
                builder.store(emit_step(builder, value, weights, value), cell)
        for cell, end in zip(sums, ends, strict=True):
            builder.store(builder.load(cell), end, align=1)

    run = numba.njit(nogil=True)(lambda memory, steps: loop(memory, steps))
    memory = np.zeros((threads, LINE_BYTES * (1 + _CHAINS)), np.uint8)

    def run_all() -> None:
        list(pool.map(lambda own: run(own.ctypes.data, _STEPS), memory))

    best_s = min(time_ms(run_all) for _ in range(8)) / 1e3
    return threads * _STEPS * _CHAINS * HALF * per_lane / best_s


def _emit_group(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    """Emit int8 steps without VNNI. Their weights differ, or the compiler would merge them."""
    steps = [builder.add(weights, WORDS([step] * HALF)) for step in range(GROUP_STEPS)]
    return builder.add(sums, emit_short_dot(builder, x, steps, [x] * GROUP_STEPS))
