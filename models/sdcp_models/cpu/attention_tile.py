"""The inner loop of attention, as LLVM IR: a few queries times 16 vectors of keys or of values."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sdcp_models.cpu.intrinsics import (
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
from sdcp_models.cpu.layout import Format
from sdcp_models.cpu.tile import ELEMENT_BITS, emit_for_each_shape

_VECTOR, _BITS, _HALVES = (ir.VectorType(element, LANES) for element in (F32, I32, I16))


@kernel
def vector_bytes(format: int) -> int:
    return LINE_BYTES if format == Format.FLOAT32 else LINE_BYTES // 2


@intrinsic
def accumulate(
    _: Any, format: Any, rows: Any, vectors: Any, count: Any, ahead: Any, factors: Any, sums: Any
) -> Any:
    """sums[rows][16] += factors[rows][:count] @ vectors[count][16], for 1 to TILE_ROWS rows.

    As many vectors are prefetched from the address `ahead`.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        emit_for_each_shape(builder, (Format.FLOAT32, Format.BFLOAT16), _emit_tile, *args)

    return types.void(*[types.int64] * 7), emit


def _emit_tile(builder: Any, format: Format, rows: int, *args: Any) -> None:
    vectors, count, ahead, factors, out = args
    totals = [emit_pointer(builder, out, row * LINE_BYTES, _VECTOR) for row in range(rows)]
    sums = [cgutils.alloca_once_value(builder, builder.load(total, align=4)) for total in totals]
    with cgutils.for_range(builder, count) as loop:
        offset = builder.mul(loop.index, I64(LANES * ELEMENT_BITS[format] // 8))
        emit_prefetch(builder, builder.add(ahead, offset))
        vector = _emit_load(builder, format, builder.add(vectors, offset))
        column = builder.add(factors, builder.mul(loop.index, I64(4)))
        for row, cell in enumerate(sums):
            factor = emit_splat(
                builder, builder.load(emit_pointer(builder, column, row * LINE_BYTES, F32))
            )
            builder.store(emit_fma(builder, factor, vector, builder.load(cell)), cell)
    for cell, total in zip(sums, totals, strict=True):
        builder.store(builder.load(cell), total, align=4)


def _emit_load(builder: Any, format: Format, address: Any) -> Any:
    if format == Format.FLOAT32:
        return builder.load(emit_pointer(builder, address, 0, _VECTOR), align=4)
    bits = builder.zext(builder.load(emit_pointer(builder, address, 0, _HALVES), align=2), _BITS)
    return builder.bitcast(builder.shl(bits, _BITS([16] * LANES)), _VECTOR)
