"""The inner loop of every matrix product, as LLVM IR: a few rows times one panel of weights.

A panel is `[depth][PANEL_COLUMNS]`, so a thread reads weights as one sequential stream. Each step
widens one line of it to float32 and adds its product with one broadcast element of each row. For
exact weights every sum runs in depth order, whatever the rows: results do not depend on the batch.
"""

from typing import Any

from llvmlite import ir
from numba import types

from sdcp_models.cpu.host import CONVERTS_HALVES, PANEL_COLUMNS, TILE_ROWS
from sdcp_models.cpu.intrinsics import (
    F32,
    I8,
    I32,
    I64,
    LANES,
    LINE_BYTES,
    emit_fma,
    emit_prefetch,
    emit_splat,
    intrinsic,
)
from sdcp_models.cpu.layout import Format

ELEMENT_BITS = {
    Format.BFLOAT12: 12,
    Format.BFLOAT16: 16,
    Format.FLOAT16: 16,
    Format.FLOAT32: 32,
    Format.INT8: 8,
}

# The 12-bit format of narrow.py.
KEPT_BITS = 0x87FF
SHARED_BITS = 0x3800
FOURTH_WEIGHT = ((0, 4, 0x0780), (1, 8, 0x0078), (2, 11, 0x0007), (2, -1, 0x8000))
"""Its pieces: the word that holds one, how far to the left it lies there, and its own bits."""

_PREFETCH_BYTES = 8192
_UNROLL = 4
_HALF = PANEL_COLUMNS // 2
_SUMS = ir.VectorType(F32, _HALF)
_WORDS = ir.VectorType(I32, _HALF)


@intrinsic
def multiply_tile(
    _: Any, format: Any, rows: Any, panel: Any, depth: Any, x: Any, x_stride: Any, sums: Any
) -> Any:
    """sums[rows][PANEL_COLUMNS] = x @ panel, for 1 to TILE_ROWS rows of blocked activations.

    `panel`, `x` and `sums` are addresses, and `x_stride` is the bytes from block to block.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(args[0], I64(TILE_ROWS)), args[1]), done)
        for format in Format:
            for rows in range(1, TILE_ROWS + 1):
                builder.position_at_end(builder.append_basic_block())
                switch.add_case(I64(format * TILE_ROWS + rows), builder.block)
                _emit_tile(builder, format, rows, *args[2:])
                builder.branch(done)
        builder.position_at_end(done)

    return types.void(*[types.int64] * 7), emit


def _emit_tile(
    builder: Any, format: Format, rows: int, panel: Any, depth: Any, x: Any, x_stride: Any, out: Any
) -> None:
    step_bytes = PANEL_COLUMNS * ELEMENT_BITS[format] // 8
    # One row of int8 would wait on the adder's latency, not on memory, without separate sums.
    chains = 2 if format == Format.INT8 and 4 * rows <= TILE_ROWS else 1
    cells = [(c, row, half) for c in range(chains) for row in range(rows) for half in (0, 1)]

    entry, loop = builder.block, builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    k = builder.phi(I64)
    carried = {cell: builder.phi(_SUMS) for cell in cells}
    sums = dict(carried)

    weights = builder.add(panel, builder.mul(k, I64(step_bytes)))
    block = builder.add(x, builder.mul(builder.udiv(k, I64(LANES)), x_stride))
    lane = builder.urem(k, I64(LANES))
    elements = builder.add(block, builder.mul(lane, I64(4)))
    for offset in range(0, _UNROLL * step_bytes, LINE_BYTES):
        emit_prefetch(builder, builder.add(weights, I64(_PREFETCH_BYTES + offset)))
    _emit_next_block_prefetch(builder, rows, builder.add(block, x_stride), lane)
    for step in range(_UNROLL):
        if format == Format.BFLOAT12:
            halves = _emit_split(builder, _emit_restore(builder, weights, step))
        else:
            halves = _emit_widen(builder, format, weights, step * step_bytes)
        for row in range(rows):
            element = builder.load(_pointer(builder, elements, row * LINE_BYTES + 4 * step, F32))
            broadcast = emit_splat(builder, element, _HALF)
            for half in (0, 1):
                cell = step % chains, row, half
                sums[cell] = emit_fma(builder, broadcast, halves[half], sums[cell])

    next_k = builder.add(k, I64(_UNROLL))
    k.add_incoming(I64(0), entry)
    k.add_incoming(next_k, loop)
    for cell, phi in carried.items():
        phi.add_incoming(_SUMS(None), entry)
        phi.add_incoming(sums[cell], loop)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", next_k, depth), loop, after)

    builder.position_at_end(after)
    for row in range(rows):
        for half in (0, 1):
            total = sums[0, row, half]
            for chain in range(1, chains):
                total = builder.fadd(total, sums[chain, row, half])
            offset = 4 * (row * PANEL_COLUMNS + half * _HALF)
            builder.store(total, _pointer(builder, out, offset, _SUMS), align=4)


def _emit_next_block_prefetch(builder: Any, rows: int, block: Any, lane: Any) -> None:
    """Fetch a share of the next block of activations, which is too far for the hardware to see."""
    lines = rows * _UNROLL // LANES
    share = builder.add(block, builder.mul(lane, I64(lines * LINE_BYTES // _UNROLL)))
    for line in range(lines):
        emit_prefetch(builder, builder.add(share, I64(line * LINE_BYTES)))


def _emit_widen(builder: Any, format: Format, address: Any, offset: int) -> list[Any]:
    """One step of a panel as two float32 vectors."""

    def halves(element: Any) -> list[Any]:
        kind, size = ir.VectorType(element, _HALF), _HALF * ELEMENT_BITS[format] // 8
        return [
            builder.load(_pointer(builder, address, offset + start, kind), align=1)
            for start in (0, size)
        ]

    if format == Format.BFLOAT16:
        words = builder.load(_pointer(builder, address, offset, _WORDS), align=1)
        return _emit_split(builder, words)
    if format == Format.INT8:
        return [builder.sitofp(half, _SUMS) for half in halves(I8)]
    if format == Format.FLOAT32:
        return halves(F32)
    if CONVERTS_HALVES:
        return [builder.fpext(half, _SUMS) for half in halves(ir.HalfType())]
    return [_emit_half_to_float(builder, half) for half in halves(ir.IntType(16))]


def _emit_split(builder: Any, words: Any) -> list[Any]:
    """Each word holds a bfloat16 column of either half, so widening is one shift or one mask."""
    low, high = builder.shl(words, _words(16)), builder.and_(words, _words(0xFFFF0000))
    return [builder.bitcast(low, _SUMS), builder.bitcast(high, _SUMS)]


def _emit_restore(builder: Any, address: Any, step: int) -> Any:
    """One of four steps of 12-bit weights, as bfloat16 words."""

    def stored(word: int) -> Any:
        return builder.load(_pointer(builder, address, word * 4 * _HALF, _WORDS), align=1)

    def both_halves(bits: int) -> Any:
        return _words(bits * 0x10001)

    restored = both_halves(SHARED_BITS)
    for word, shift, mask in FOURTH_WEIGHT if step == 3 else [(step, 0, KEPT_BITS)]:
        moved = (builder.lshr if shift > 0 else builder.shl)(stored(word), _words(abs(shift)))
        restored = builder.or_(restored, builder.and_(moved, both_halves(mask)))
    return restored


def _emit_half_to_float(builder: Any, bits: Any) -> Any:
    """Move the fields into place, then correct the exponent's bias. Exact for finite values."""
    fields = builder.and_(builder.shl(builder.sext(bits, _WORDS), _words(13)), _words(0x8FFFE000))
    return builder.fmul(builder.bitcast(fields, _SUMS), _SUMS([2.0**112] * _HALF))


def _words(value: int) -> Any:
    return _WORDS([value] * _HALF)


def _pointer(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    byte = builder.gep(builder.inttoptr(address, I8.as_pointer()), [I64(offset)])
    return builder.bitcast(byte, kind.as_pointer())
