"""The inner loop of attention, as LLVM IR: a few queries times runs of 16 keys or values."""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sdcp_models.backends.cpu.codegen.host import PANEL_COLUMNS
from sdcp_models.backends.cpu.codegen.intrinsics import (
    F32,
    I16,
    I32,
    I64,
    LANES,
    LINE_BYTES,
    emit_fma,
    emit_pointer,
    emit_prefetch,
    emit_splat,
    intrinsic,
    kernel,
)
from sdcp_models.backends.cpu.codegen.layout import Format
from sdcp_models.backends.cpu.codegen.tile import ELEMENT_BITS, emit_for_each_shape

RUNS = PANEL_COLUMNS // LANES
"""The runs in a tile, a run being one page's vectors for 16 of a head's dimensions. AVX-512 takes
two, so each load of a factor serves two products. Elsewhere a pair's second address is unused.
"""

_VECTOR, _BITS, _HALVES = (ir.VectorType(element, LANES) for element in (F32, I32, I16))
_ONE, _PAIR = types.int64, types.UniTuple(types.int64, 2)


@kernel
def vector_bytes(format: int) -> int:
    return LINE_BYTES if format == Format.FLOAT32 else LINE_BYTES // 2


@intrinsic(types.void, _ONE, _ONE, _PAIR, _ONE, _PAIR, _ONE, _PAIR)
def accumulate(
    builder: Any, format: Any, rows: Any, runs: Any, count: Any, ahead: Any, factors: Any, sums: Any
) -> None:
    """Add factors[rows][:count] @ runs[count][16] to sums[rows][16], for 1 to TILE_ROWS rows.

    As many vectors are prefetched from `ahead`. `runs`, `ahead` and `sums` are pairs of
    addresses, one for each run. A caller with one run left gives it twice, and it is added once.
    """
    pairs = (cgutils.unpack_tuple(builder, pair)[:RUNS] for pair in (runs, ahead, sums))
    formats = Format.FLOAT32, Format.BFLOAT16
    emit_for_each_shape(builder, formats, _emit_tile, format, rows, count, factors, *pairs)


def _emit_tile(builder: Any, format: Format, rows: int, *args: Any) -> None:
    count, factors, vectors, ahead, out = args
    totals = {
        (row, run): emit_pointer(builder, out[run], row * LINE_BYTES, _VECTOR)
        for row, run in product(range(rows), range(RUNS))
    }
    sums = {
        cell: cgutils.alloca_once_value(builder, builder.load(total, align=4))
        for cell, total in totals.items()
    }
    with cgutils.for_range(builder, count) as loop:
        offset = builder.mul(loop.index, I64(LANES * ELEMENT_BITS[format] // 8))
        for address in ahead:
            emit_prefetch(builder, builder.add(address, offset))
        loaded = [_emit_load(builder, format, builder.add(run, offset)) for run in vectors]
        column = builder.add(factors, builder.mul(loop.index, I64(4)))
        for (row, run), cell in sums.items():
            factor = emit_splat(
                builder, builder.load(emit_pointer(builder, column, row * LINE_BYTES, F32))
            )
            builder.store(emit_fma(builder, factor, loaded[run], builder.load(cell)), cell)
    for cell, total in totals.items():
        builder.store(builder.load(sums[cell]), total, align=4)


def _emit_load(builder: Any, format: Format, address: Any) -> Any:
    if format == Format.FLOAT32:
        return builder.load(emit_pointer(builder, address, 0, _VECTOR), align=4)
    bits = builder.zext(builder.load(emit_pointer(builder, address, 0, _HALVES), align=2), _BITS)
    return builder.bitcast(builder.shl(bits, _BITS([16] * LANES)), _VECTOR)
