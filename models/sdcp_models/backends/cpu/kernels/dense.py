"""Kernels for everything but attention. Each call is one task of a stage."""

import math

from sdcp_models.backends.batch import Batch
from sdcp_models.backends.cpu.codegen.dot_tile import (
    HAS_WIDE_TILES,
    LEAST_WIDE_TILES,
    WIDE_TILE_ROWS,
    dot_tile,
    wide_tile,
    widen_panel,
)
from sdcp_models.backends.cpu.codegen.host import PANEL_COLUMNS, PREFETCHES_IN_STREAMS, TILE_ROWS
from sdcp_models.backends.cpu.codegen.intrinsics import (
    LANES,
    LINE_BYTES,
    Record,
    exp,
    floats,
    fma,
    kernel,
    lane_sum,
    load,
    splat,
    store,
)
from sdcp_models.backends.cpu.codegen.layout import Format, Output, at
from sdcp_models.backends.cpu.codegen.rounding import bfloat16_at, row_bytes
from sdcp_models.backends.cpu.codegen.tile import Operands, multiply_tile

_PREFETCH_BYTES = 8192
_LEAST_TILES_TO_WIDEN, _MOST_DEPTH_TO_WIDEN = 3, 1 << 15
_SUMS_FLOATS = TILE_ROWS * PANEL_COLUMNS
SCRATCH_FLOATS = _SUMS_FLOATS + _MOST_DEPTH_TO_WIDEN * PANEL_COLUMNS // 2
"""The scratch memory that `multiply` needs: a tile's sums, and then a panel of bfloat16."""


@kernel
def panels_per_task(stage: Record, rows: int) -> int:
    suits = stage.format == Format.INT8 and stage.width % (2 * PANEL_COLUMNS) == 0
    return 2 if HAS_WIDE_TILES and suits and rows >= LEAST_WIDE_TILES * WIDE_TILE_ROWS else 1


@kernel
def multiply(stage: Record, rows: int, task: int, is_last: bool, scratch: int) -> None:
    """Compute one or two panels of a matrix product's columns, for all rows.

    Each tile prefetches a share of the next task's weights, so that memory is read all the time,
    and not only while the first tile runs. Without PREFETCHES_IN_STREAMS, a single tile prefetches
    just ahead of itself. `is_last` says that the next task's weights are another thread's to read.
    """
    panels, panel_bytes = panels_per_task(stage, rows), stage.panel_bytes
    panel = task * panels
    weights = stage.weights + panel * panel_bytes
    tiles = (rows * panels + TILE_ROWS - 1) // TILE_ROWS
    ahead = weights if is_last else weights + panels * panel_bytes
    if tiles == 1 and not PREFETCHES_IN_STREAMS:
        ahead = weights + _PREFETCH_BYTES
    step, format = (LINE_BYTES + tiles - 1) // tiles, stage.format
    suits = tiles >= _LEAST_TILES_TO_WIDEN and stage.depth <= _MOST_DEPTH_TO_WIDEN
    if format == Format.BFLOAT12_PAIRS and suits:
        # Restoring the weights once is quicker than doing so in every tile.
        widened = scratch + 4 * _SUMS_FLOATS
        widen_panel(weights, widened, stage.depth)
        weights, format, step = widened, Format.BFLOAT16_PAIRS.value, (3 * step + 3) // 4
    is_paired = stage.format == Format.BFLOAT16_PAIRS or stage.format == Format.BFLOAT12_PAIRS
    is_rounded = is_paired or stage.format == Format.INT8
    size = row_bytes(stage.format) if is_rounded else LINE_BYTES
    for tile in range(tiles):
        first = rows * tile // tiles
        count = rows * (tile + 1) // tiles - first
        x, done = stage.source + first * size, panel_bytes * tile // tiles
        operands = Operands(
            weights, panel_bytes, stage.depth, x, rows * size, scratch, ahead, done, step
        )
        if panels == 2:
            wide_tile(count, operands)
        elif is_rounded:
            dot_tile(format, count, operands)
        else:
            multiply_tile(stage.format, count, operands)
        if stage.outlier_starts:
            _correct_outliers(stage, rows, first, count, panel, scratch)
        for i in range(panels):
            sums = scratch + 4 * i * count * PANEL_COLUMNS
            _write_tile(stage, rows, first, count, (panel + i) * PANEL_COLUMNS, sums)


@kernel
def _correct_outliers(
    stage: Record, rows: int, first: int, count: int, panel: int, sums: int
) -> None:
    """Correct a panel's sums for the outlier weights that the 12-bit format cannot hold."""
    starts, outliers = floats(stage.outlier_starts), floats(stage.outliers)
    totals = floats(sums)
    for entry in range(4 * int(starts[panel]), 4 * int(starts[panel + 1]), 4):
        column, k = int(outliers[entry]), int(outliers[entry + 1])
        held, weight = outliers[entry + 2], outliers[entry + 3]
        for i in range(count):
            x, cell = _activation(stage, rows, first + i, k), i * PANEL_COLUMNS + column
            totals[cell] = totals[cell] - x * held + x * weight


@kernel
def _activation(stage: Record, rows: int, row: int, k: int) -> float:
    if stage.format == Format.BFLOAT12_PAIRS:
        return bfloat16_at(stage.source, rows, row, k)
    value: float = floats(stage.source)[at(rows, row, k)]
    return value


@kernel
def _write_tile(stage: Record, rows: int, first: int, count: int, start: int, sums: int) -> None:
    target = floats(stage.target)
    for offset in range(0, PANEL_COLUMNS, LANES):
        column = start + offset
        for i in range(count):
            value = load(floats(sums), i * PANEL_COLUMNS + offset)
            if stage.scale:
                value = value * load(floats(stage.scale), column)
            if stage.bias:
                value = value + load(floats(stage.bias), column)
            index = at(rows, first + i, column)
            if stage.output == Output.ADD:
                value = value + load(target, index)
            elif stage.output == Output.GATE:
                gate = load(target, index)
                value = value * (gate / (splat(1) + exp(splat(0) - gate)))
            elif stage.output == Output.ROW_MAJOR:
                index = (first + i) * stage.width + column
            store(target, index, value)


@kernel
def normalize(stage: Record, rows: int, row: int) -> None:
    source = floats(stage.source)
    squares = splat(0)
    for block in range(stage.width // LANES):
        value = load(source, (block * rows + row) * LANES)
        squares = fma(value, value, squares)
    factor = splat(1 / math.sqrt(lane_sum(squares) / stage.width + stage.epsilon))
    for block in range(stage.width // LANES):
        index = (block * rows + row) * LANES
        weight = load(floats(stage.weights), block * LANES)
        store(floats(stage.target), index, load(source, index) * factor * weight)


@kernel
def select(stage: Record, batch: Batch, row: int) -> None:
    """Copy one of the rows that need logits into a buffer that holds only such rows."""
    for column in range(0, stage.width, LANES):
        value = load(floats(stage.source), at(batch.rows, batch.selected[row], column))
        store(floats(stage.target), at(len(batch.selected), row, column), value)
