"""The memory that Python and the kernels share: stages and activations.

Activations are *blocked*: `[columns / 16][rows][16]` float32. A matrix product then finds any run
of rows at fixed offsets from one pointer, and two threads never write to the same cache line.
"""

import mmap
from contextlib import suppress
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdcp_models.backends.cpu.codegen.intrinsics import LANES, kernel

Floats = NDArray[np.float32]

HUGE_PAGE_BYTES = 2 << 20
GROUP_ROWS = 24
"""The most rows in a group, the unit of work for attention."""
MAX_PASS_ROWS = 240


class Op(IntEnum):
    MULTIPLY = 0
    NORMALIZE = 1
    SELECT = 2
    STORE_KV = 3
    ATTEND = 4
    ROUND = 5


class Format(IntEnum):
    BFLOAT16 = 0
    FLOAT16 = 1
    FLOAT32 = 2
    INT8 = 3
    BFLOAT12 = 4
    BFLOAT16_PAIRS = 5
    BFLOAT12_PAIRS = 6


class Output(IntEnum):
    """The ways in which a matrix product writes to its target buffer."""

    STORE = 0
    ADD = 1
    GATE = 2  # target = silu(target) * product
    ROW_MAJOR = 3


STAGE = np.dtype(
    [
        ("op", "i8"),
        ("overlaps", "i8"),  # The stage may start before the previous one has finished.
        ("selected", "i8"),  # The stage works only on the rows that need logits.
        ("source", "i8"),
        ("target", "i8"),
        ("width", "i8"),  # the target's columns
        ("weights", "i8"),
        ("format", "i8"),  # the format of the weights, or of the KV
        # MULTIPLY uses these fields.
        ("depth", "i8"),
        ("panel_bytes", "i8"),
        ("scale", "i8"),
        ("outliers", "i8"),
        ("outlier_starts", "i8"),
        ("bias", "i8"),
        ("output", "i8"),
        # NORMALIZE uses this field, as does attention that normalises its heads.
        ("epsilon", "f8"),
        # STORE_KV and ATTEND use these fields.
        ("values", "i8"),
        ("rotary", "i8"),
        ("pool", "i8"),
        ("page_bytes", "i8"),
        ("heads", "i8"),
        ("kv_heads", "i8"),
        ("head_width", "i8"),
        ("window", "i8"),
        ("scaling", "f8"),
    ]
)
"""The record of a stage, which is one step of a kernel program. Its buffers are byte addresses, or
0 for none, and whoever builds the program keeps them alive.
"""

Stage = dict[str, Any]
Program = NDArray[np.void]


def program(*stages: Stage) -> Program:
    """Build a table of stages from their non-zero fields. An array stands for its address."""
    table = np.zeros(len(stages), STAGE)
    for record, fields in zip(table, stages, strict=True):
        for name, value in fields.items():
            record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value or 0
    return table


@kernel
def at(rows: int, row: int, column: int) -> int:
    """Return the index of an element in blocked activations that have `rows` rows."""
    return (column // LANES * rows + row) * LANES + column % LANES


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def to_blocked(matrix: Floats) -> Floats:
    """Convert `[rows][columns]` to blocked activations, padded with zero columns."""
    rows, columns = matrix.shape
    if columns % LANES:
        matrix = np.pad(matrix, ((0, 0), (0, -columns % LANES)))
    return np.ascontiguousarray(matrix.reshape(rows, -1, LANES).swapaxes(0, 1), np.float32)


def from_blocked(blocked: Floats) -> Floats:
    return blocked.swapaxes(0, 1).reshape(blocked.shape[1], -1)


def allocate(size_bytes: int) -> NDArray[np.uint8]:
    """Allocate zeroed memory on huge pages, which takes up no space until it is touched."""
    mapping = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    # Not every Linux kernel has transparent huge pages.
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE_BYTES
    return memory[start : start + size_bytes]
