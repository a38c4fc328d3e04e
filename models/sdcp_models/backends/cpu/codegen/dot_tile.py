"""The inner loop of a matrix product on rounded activations, as LLVM IR.

It is tile.py's loop with a dot product in place of the multiply-add. Each 32-bit lane of a vector
holds two or four weights that follow one another in one column. A step multiplies them by as many
activations, and adds the products to the lane's sum.

A panel is a run of blocks, each 64 deep. After each block, its sums are added to float32 totals.
An int8 block ends with a bfloat16 scale for each column. Integer sums are exact, so int8 gives the
same totals whichever instructions compute them.

A wide tile has half the rows and two panels. It does as many products with fewer loads, and loads
are what bounds a prefill with AVX-512's VNNI.
"""

from functools import partial
from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils

from sdcp_models.backends.cpu.codegen import dots
from sdcp_models.backends.cpu.codegen.host import (
    ADDS_IN_16_BITS,
    HAS_BF16,
    HAS_VNNI,
    PANEL_COLUMNS,
    PREFETCHES_IN_STREAMS,
    TILE_ROWS,
)
from sdcp_models.backends.cpu.codegen.intrinsics import (
    F32,
    I32,
    I64,
    LINE_BYTES,
    emit_fma,
    emit_pointer,
    emit_prefetch,
    emit_splat,
    intrinsic,
)
from sdcp_models.backends.cpu.codegen.layout import Format
from sdcp_models.backends.cpu.codegen.rounding import (
    BFLOAT16_ROW_BYTES,
    BLOCK,
    BLOCK_START_AT,
    GROUP_STARTS_AT,
    INT8_ROW_BYTES,
    SCALE_AT,
)
from sdcp_models.backends.cpu.codegen.tile import (
    HALF,
    OPERANDS,
    SUMS,
    WORDS,
    Operands,
    emit_for_each_shape,
    emit_prefetched_bytes,
    emit_restore,
    emit_split,
    emit_weights_prefetch,
)

INT8_BLOCK_BYTES = (BLOCK + 2) * PANEL_COLUMNS
GROUP_STEPS = 4
"""The dot products in one turn of the inner loop. In int8 they cover a group of 16 activations."""

HAS_WIDE_TILES = HAS_VNNI and HALF == 16
WIDE_TILE_ROWS = TILE_ROWS // 2
LEAST_WIDE_TILES = 8
"""The fewest wide tiles that prefetch a whole panel, at one line for every eight that they read."""

_BLOCK_BYTES = {Format.INT8: INT8_BLOCK_BYTES}
if HAS_BF16:
    _BLOCK_BYTES[Format.BFLOAT16_PAIRS] = BLOCK * PANEL_COLUMNS * 2
    _BLOCK_BYTES[Format.BFLOAT12_PAIRS] = BLOCK * PANEL_COLUMNS * 3 // 2

Cells = dict[tuple[int, int], Any]
"""A tile's sums, as a pointer for each row and panel half. A second panel's halves are 2 and 3."""
_Block = tuple[Format, Operands, list[Any], list[Any]]
"""A block's format and operands, and its addresses in each panel and each row of activations."""


@intrinsic(types.void, types.int64, types.int64, OPERANDS)
def dot_tile(builder: Any, format: Any, rows: Any, packed: Any) -> None:
    """Compute sums[rows][PANEL_COLUMNS] = x @ panel, for `x` in the layout of rounding.py."""
    operands = Operands(*cgutils.unpack_tuple(builder, packed))
    emit_for_each_shape(builder, _BLOCK_BYTES, _emit_tile, format, rows, operands)


@intrinsic(types.void, types.int64, OPERANDS)
def wide_tile(builder: Any, rows: Any, packed: Any) -> None:
    """Compute sums[2][rows][PANEL_COLUMNS] from two int8 panels, for up to WIDE_TILE_ROWS rows."""
    operands = Operands(*cgutils.unpack_tuple(builder, packed))
    formats = [Format.INT8] if HAS_WIDE_TILES else []
    emit_tile = partial(_emit_tile, panels=2)
    shape = I64(int(Format.INT8)), rows
    emit_for_each_shape(builder, formats, emit_tile, *shape, operands, most_rows=WIDE_TILE_ROWS)


@intrinsic(types.void, types.int64, types.int64, types.int64)
def widen_panel(builder: Any, source: Any, target: Any, depth: Any) -> None:
    """Copy a panel of BFLOAT12_PAIRS as BFLOAT16_PAIRS."""
    with cgutils.for_range(builder, builder.udiv(depth, I64(2 * GROUP_STEPS))) as loop:
        done = builder.mul(loop.index, I64(GROUP_STEPS * PANEL_COLUMNS))
        narrow = builder.add(source, builder.mul(done, I64(3)))
        wide = builder.add(target, builder.mul(done, I64(4)))
        for step, half in product(range(GROUP_STEPS), (0, 1)):
            words = _emit_narrow_weights(builder, narrow, step, half)
            builder.store(words, emit_pointer(builder, wide, _offset_of(step, half), WORDS))


def _offset_of(step: int, half: int) -> int:
    return 4 * (2 * step + half) * HALF


def _emit_narrow_weights(builder: Any, group: Any, step: int, half: int) -> Any:
    return emit_restore(builder, builder.add(group, I64(half * 3 * 4 * HALF)), step)


def _emit_tile(
    builder: Any, format: Format, rows: int, operands: Operands, panels: int = 1
) -> None:
    is_int8 = format == Format.INT8
    block_bytes = _BLOCK_BYTES[format]
    row_bytes = INT8_ROW_BYTES if is_int8 else BFLOAT16_ROW_BYTES
    totals = {}
    for row, half in product(range(rows), range(2 * panels)):
        offset = 4 * ((half // 2 * rows + row) * PANEL_COLUMNS + half % 2 * HALF)
        totals[row, half] = emit_pointer(builder, operands.sums, offset, SUMS)
        builder.store(SUMS(None), totals[row, half])
    with cgutils.for_range(builder, builder.udiv(operands.depth, I64(BLOCK))) as loop:
        # A block's sums fill the registers. This fence costs nothing, and keeps LLVM from holding
        # the totals there too, which it would then spill to slots that straddle cache lines.
        builder.fence("seq_cst", "singlethread")
        first = builder.add(operands.panel, builder.mul(loop.index, I64(block_bytes)))
        weights = [first, builder.add(first, operands.panel_bytes)][:panels]
        block = builder.add(operands.x, builder.mul(loop.index, operands.x_stride))
        # The next block of activations is too far away for the hardware to see.
        for offset in range(0, rows * row_bytes, LINE_BYTES):
            emit_prefetch(builder, builder.add(builder.add(block, operands.x_stride), I64(offset)))
        x = [builder.add(block, I64(row * row_bytes)) for row in range(rows)]
        emit_block = _emit_int8_block if is_int8 else _emit_bfloat16_block
        emit_block(builder, (format, operands, weights, x), totals)


def _emit_bfloat16_block(builder: Any, block: _Block, totals: Cells) -> None:
    sums = {cell: cgutils.alloca_once_value(builder, SUMS(None)) for cell in totals}
    with cgutils.for_range(builder, I64(BLOCK // 2 // GROUP_STEPS)) as loop:
        _Group(builder, block, loop.index).add_steps(dots.emit_bfloat16_dot, sums)
    for cell, total in totals.items():
        builder.store(builder.fadd(builder.load(total), builder.load(sums[cell])), total)


def _emit_int8_block(builder: Any, block: _Block, totals: Cells) -> None:
    _, operands, weights, x = block
    sums = {}
    for row, half in totals:
        start = WORDS(None) if ADDS_IN_16_BITS else _broadcast(builder, x[row], BLOCK_START_AT)
        sums[row, half] = cgutils.alloca_once_value(builder, start)
    with cgutils.for_range(builder, I64(BLOCK // 4 // GROUP_STEPS)) as loop:
        group = _Group(builder, block, loop.index)
        if ADDS_IN_16_BITS:
            group.add_in_16_bits(sums)
        else:
            group.add_steps(dots.emit_byte_dot, sums)

    scales = []
    for own in weights:
        stored = builder.add(own, I64(BLOCK * PANEL_COLUMNS))
        # Prefetches in streams go by the share of the panel that is read, scales included.
        if len(weights) == 1 and not PREFETCHES_IN_STREAMS:
            emit_weights_prefetch(builder, operands, stored, 2 * PANEL_COLUMNS)
        words = builder.load(emit_pointer(builder, stored, 0, WORDS), align=1)
        scales += emit_split(builder, words)
    for row, own in enumerate(x):
        row_scale = _broadcast(builder, own, SCALE_AT, F32)
        for half, column_scales in enumerate(scales):
            total, scale = totals[row, half], builder.fmul(column_scales, row_scale)
            value = builder.sitofp(builder.load(sums[row, half]), SUMS)
            builder.store(emit_fma(builder, value, scale, builder.load(total)), total)


class _Group:
    """The code generator for one turn of a block's inner loop, which has GROUP_STEPS steps."""

    def __init__(self, builder: Any, block: _Block, index: Any) -> None:
        format, operands, weights, x = block
        self._builder, self._x, self._index = builder, x, index
        self._is_narrow = format == Format.BFLOAT12_PAIRS
        size_bytes = GROUP_STEPS * PANEL_COLUMNS * (3 if self._is_narrow else 4)
        self._weights = [builder.add(own, builder.mul(index, I64(size_bytes))) for own in weights]
        if len(weights) == 1:
            emit_weights_prefetch(builder, operands, self._weights[0], size_bytes)
        else:
            done = emit_prefetched_bytes(builder, operands, self._weights[0])
            address = builder.add(operands.ahead, done)
            emit_prefetch(builder, address)
            emit_prefetch(builder, builder.add(address, operands.panel_bytes))

    def add_steps(self, emit_dot: Any, sums: Cells) -> None:
        builder = self._builder
        for step in range(GROUP_STEPS):
            halves = [self._load_weights(step, half) for half in range(2 * len(self._weights))]
            for (row, half), cell in sums.items():
                x = self._load_x(row, step)
                builder.store(emit_dot(builder, builder.load(cell), halves[half], x), cell)

    def add_in_16_bits(self, sums: Cells) -> None:
        builder, steps = self._builder, range(GROUP_STEPS)
        halves = [[self._load_weights(step, half) for step in steps] for half in (0, 1)]
        for row, own in enumerate(self._x):
            starts = builder.add(own, builder.mul(self._index, I64(4)))
            start = _broadcast(builder, starts, GROUP_STARTS_AT)
            x = [self._load_x(row, step) for step in steps]
            for half in (0, 1):
                cell, value = sums[row, half], dots.emit_short_dot(builder, start, halves[half], x)
                builder.store(builder.add(builder.load(cell), value), cell)

    def _load_weights(self, step: int, half: int) -> Any:
        if self._is_narrow:
            return _emit_narrow_weights(self._builder, self._weights[0], step, half)
        panel, offset = self._weights[half // 2], _offset_of(step, half % 2)
        return self._builder.load(emit_pointer(self._builder, panel, offset, WORDS), align=1)

    def _load_x(self, row: int, step: int) -> Any:
        builder = self._builder
        group = builder.add(self._x[row], builder.mul(self._index, I64(4 * GROUP_STEPS)))
        return _broadcast(builder, group, 4 * step)


def _broadcast(builder: Any, address: Any, offset: int, kind: Any = I32) -> Any:
    return emit_splat(builder, builder.load(emit_pointer(builder, address, offset, kind)), HALF)
