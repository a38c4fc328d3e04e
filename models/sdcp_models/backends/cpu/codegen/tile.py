"""The inner loop of a float32 matrix product, as LLVM IR: a few rows times one panel of weights.

A panel is `[depth][PANEL_COLUMNS]`, so a thread reads weights as one sequential stream. Each step
widens one line of it to float32 and adds its product with one broadcast element of each row. Every
sum runs in depth order, whatever the rows, so results do not depend on the batch.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sdcp_models.backends.cpu.codegen.host import (
    CONVERTS_HALVES,
    PANEL_COLUMNS,
    PREFETCHES_IN_STREAMS,
    TILE_ROWS,
)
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
)
from sdcp_models.backends.cpu.codegen.layout import Format

ELEMENT_BITS = {
    Format.BFLOAT12: 12,
    Format.BFLOAT16: 16,
    Format.FLOAT16: 16,
    Format.FLOAT32: 32,
}

# These constants define the 12-bit format of weights/narrow_matrix.py.
KEPT_BITS = 0x87FF
SHARED_BITS = 0x3800
FOURTH_WEIGHT = ((0, 4, 0x0780), (1, 8, 0x0078), (2, 11, 0x0007), (2, -1, 0x8000))
"""The pieces in which every fourth 12-bit weight is stored, as (word, left shift, mask)."""

_BLOCKS_AHEAD = 3
_UNROLL = 4
HALF = PANEL_COLUMNS // 2
SUMS = ir.VectorType(F32, HALF)
WORDS = ir.VectorType(I32, HALF)


class Operands(NamedTuple):
    """A tile's byte addresses and sizes. Inside an intrinsic, they are LLVM values."""

    panel: Any
    panel_bytes: Any
    depth: Any
    x: Any
    x_stride: Any
    """The distance in bytes from one block of activations to the next."""
    sums: Any
    """The address of the tile's result, which must be aligned to a cache line."""
    ahead: Any
    """The start of a panel's worth of memory that this panel's tiles prefetch between them."""
    ahead_done: Any
    """The bytes from `ahead` on that the earlier tiles have prefetched."""
    ahead_step: Any
    """The bytes that this tile prefetches for each cache line of weights that it reads."""


OPERANDS = types.NamedUniTuple(types.int64, len(Operands._fields), Operands)


@intrinsic(types.void, types.int64, types.int64, OPERANDS)
def multiply_tile(builder: Any, format: Any, rows: Any, packed: Any) -> None:
    """Compute sums[rows][PANEL_COLUMNS] = x @ panel, for 1 to TILE_ROWS rows of blocked `x`."""
    operands = Operands(*cgutils.unpack_tuple(builder, packed))
    emit_for_each_shape(builder, ELEMENT_BITS, _emit_tile, format, rows, operands)


def emit_prefetched_bytes(builder: Any, operands: Operands, weights: Any) -> Any:
    """Compute how many bytes from `ahead` on are prefetched when a tile reads at `weights`."""
    lines_read = builder.udiv(builder.sub(weights, operands.panel), I64(LINE_BYTES))
    return builder.add(operands.ahead_done, builder.mul(lines_read, operands.ahead_step))


def emit_weights_prefetch(builder: Any, operands: Operands, weights: Any, size_bytes: int) -> None:
    """Emit one prefetch for each cache line of the `size_bytes` that are read at `weights`.

    With PREFETCHES_IN_STREAMS, the memory at `ahead` is cut into a part for each prefetch.
    """
    lines = -(-size_bytes // LINE_BYTES)
    offset, stride = emit_prefetched_bytes(builder, operands, weights), operands.ahead_step
    if PREFETCHES_IN_STREAMS:
        offset, stride = (builder.udiv(size, I64(lines)) for size in (offset, operands.panel_bytes))
    address = builder.add(operands.ahead, offset)
    for _ in range(lines):
        emit_prefetch(builder, address)
        address = builder.add(address, stride)


def emit_for_each_shape(
    builder: Any,
    formats: Iterable[Format],
    emit_tile: Callable[..., None],
    *args: Any,
    most_rows: int = TILE_ROWS,
) -> None:
    """Emit a loop for each format and number of rows. The first two of `args` choose one."""
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(args[0], I64(TILE_ROWS)), args[1]), done)
    for format in formats:
        for rows in range(1, most_rows + 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(I64(format * TILE_ROWS + rows), builder.block)
            emit_tile(builder, format, rows, *args[2:])
            builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(builder: Any, format: Format, rows: int, operands: Operands) -> None:
    panel, _, depth, x, x_stride, out, *_ = operands
    step_bytes = PANEL_COLUMNS * ELEMENT_BITS[format] // 8
    cells = [(row, half) for row in range(rows) for half in (0, 1)]

    entry, loop = builder.block, builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    k = builder.phi(I64)
    carried = {cell: builder.phi(SUMS) for cell in cells}
    sums = dict(carried)

    weights = builder.add(panel, builder.mul(k, I64(step_bytes)))
    block = builder.add(x, builder.mul(builder.udiv(k, I64(LANES)), x_stride))
    lane = builder.urem(k, I64(LANES))
    elements = builder.add(block, builder.mul(lane, I64(4)))
    emit_weights_prefetch(builder, operands, weights, _UNROLL * step_bytes)
    later = builder.add(block, builder.mul(x_stride, I64(_BLOCKS_AHEAD)))
    _emit_block_prefetch(builder, rows, later, lane)
    for step in range(_UNROLL):
        if format == Format.BFLOAT12:
            halves = emit_split(builder, emit_restore(builder, weights, step))
        else:
            halves = _emit_widen(builder, format, weights, step * step_bytes)
        for row in range(rows):
            element = builder.load(
                emit_pointer(builder, elements, row * LINE_BYTES + 4 * step, F32)
            )
            broadcast = emit_splat(builder, element, HALF)
            for half in (0, 1):
                sums[row, half] = emit_fma(builder, broadcast, halves[half], sums[row, half])

    next_k = builder.add(k, I64(_UNROLL))
    k.add_incoming(I64(0), entry)
    k.add_incoming(next_k, loop)
    for cell, phi in carried.items():
        phi.add_incoming(SUMS(None), entry)
        phi.add_incoming(sums[cell], loop)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", next_k, depth), loop, after)

    builder.position_at_end(after)
    for (row, half), total in sums.items():
        offset = 4 * (row * PANEL_COLUMNS + half * HALF)
        builder.store(total, emit_pointer(builder, out, offset, SUMS), align=4)


def _emit_block_prefetch(builder: Any, rows: int, block: Any, lane: Any) -> None:
    """Fetch a share of a later block of activations, which is too far for the hardware to see."""
    lines = -(-rows * _UNROLL // LANES)
    share = builder.add(block, builder.mul(lane, I64(lines * LINE_BYTES // _UNROLL)))
    for line in range(lines):
        emit_prefetch(builder, builder.add(share, I64(line * LINE_BYTES)))


def _emit_widen(builder: Any, format: Format, address: Any, offset: int) -> list[Any]:
    """Load a panel's weights at one depth as two float32 vectors."""

    def halves(element: Any) -> list[Any]:
        kind, size = ir.VectorType(element, HALF), HALF * ELEMENT_BITS[format] // 8
        return [
            builder.load(emit_pointer(builder, address, offset + start, kind), align=1)
            for start in (0, size)
        ]

    if format == Format.BFLOAT16:
        words = builder.load(emit_pointer(builder, address, offset, WORDS), align=1)
        return emit_split(builder, words)
    if format == Format.FLOAT32:
        return halves(F32)
    if CONVERTS_HALVES:
        return [builder.fpext(half, SUMS) for half in halves(ir.HalfType())]
    return [_emit_half_to_float(builder, half) for half in halves(I16)]


def emit_split(builder: Any, words: Any) -> list[Any]:
    """Widen the two bfloat16 in each 32-bit word to two float32 vectors, by a shift and a mask."""
    low, high = builder.shl(words, _words(16)), builder.and_(words, _words(0xFFFF0000))
    return [builder.bitcast(low, SUMS), builder.bitcast(high, SUMS)]


def emit_restore(builder: Any, address: Any, step: int) -> Any:
    """Unpack the 12-bit weights at one of four consecutive depths to pairs of bfloat16."""

    def stored(word: int) -> Any:
        return builder.load(emit_pointer(builder, address, word * 4 * HALF, WORDS), align=1)

    def both_halves(bits: int) -> Any:
        return _words(bits * 0x10001)

    restored = both_halves(SHARED_BITS)
    for word, shift, mask in FOURTH_WEIGHT if step == 3 else [(step, 0, KEPT_BITS)]:
        moved = (builder.lshr if shift > 0 else builder.shl)(stored(word), _words(abs(shift)))
        restored = builder.or_(restored, builder.and_(moved, both_halves(mask)))
    return restored


def _emit_half_to_float(builder: Any, bits: Any) -> Any:
    """Widen float16 by moving its fields and correcting its exponent. Finite values are exact."""
    fields = builder.and_(builder.shl(builder.sext(bits, WORDS), _words(13)), _words(0x8FFFE000))
    return builder.fmul(builder.bitcast(fields, SUMS), SUMS([2.0**112] * HALF))


def _words(value: int) -> Any:
    return WORDS([value] * HALF)
