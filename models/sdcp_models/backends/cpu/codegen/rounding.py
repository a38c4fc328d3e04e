"""Rounds the inputs of a matrix product for the CPU's 8-bit and bfloat16 dot products.

A row is rounded in blocks of 64 values, by itself, so its result never depends on other rows.

For int8, each block has a scale of its own. A few activations of a language model are hundreds of
times larger than the rest, and would leave their neighbours almost no bits. So each block is first
multiplied by a Hadamard matrix, which spreads every value evenly over it. The weights' blocks get
the same rotation, and a dot product of two rotated blocks is that of the originals, times 64.

The integer instructions need one unsigned operand, so 128 is added to each weight. Each sum starts
from the value that takes this out again. Without VNNI they add in 16 bits: the products of a pair
of neighbours, and then those of every other pair in a group of 16. Scales are chosen so that no
sum can overflow. That is done on every CPU, so that all compute the same logits.

Rounded activations are `[blocks][rows]` of `row_bytes`: the values, and for int8 then the scale as
float32, the block's start as int32, and each group's two starts as int16.
"""

import math

import numpy as np
from numpy.typing import NDArray

from sdcp_models.backends.cpu.codegen.intrinsics import (
    LANES,
    Record,
    Vector,
    entry_point,
    floats,
    fma,
    hadamard,
    int16s,
    int32s,
    kernel,
    lane,
    lane_max,
    load,
    maximum,
    splat,
    store_bfloat16,
    store_low_bytes,
    swap,
)
from sdcp_models.backends.cpu.codegen.layout import Floats, Format, at

BLOCK = 4 * LANES
WEIGHT_OFFSET = 128

SCALE_AT, BLOCK_START_AT, GROUP_STARTS_AT, INT8_ROW_BYTES = BLOCK, BLOCK + 4, BLOCK + 8, BLOCK + 24
BFLOAT16_ROW_BYTES = BLOCK * 2

# This bounds each integer, and also the sum of a pair of activations. Rounding adds at most 1 to
# that sum, and 255 * 128 is below 2**15.
_LARGEST_INTEGER = 127
# A dot product is at most the product of its vectors' lengths. Rounding adds at most 1.42 to the
# length of eight values, and 161.42 * 202.42 is below 2**15.
_LONGEST_ACTIVATIONS, _LONGEST_WEIGHTS = 160, 201

# Adding this to a small float32 rounds it, and leaves the integer in the low bits.
_ROUNDER = 1.5 * 2**23
_SMALLEST_SCALE = 1e-30

Block = tuple[Vector, Vector, Vector, Vector]


@kernel
def row_bytes(format: int) -> int:
    return INT8_ROW_BYTES if format == Format.INT8 else BFLOAT16_ROW_BYTES


@kernel
def bfloat16_at(rounded: int, rows: int, row: int, column: int) -> float:
    bits = int16s(rounded)[(column // BLOCK * rows + row) * BLOCK + column % BLOCK]
    return np.int32(bits << 16).view(np.float32)  # type: ignore[return-value]


@kernel
def round_block(stage: Record, rows: int, index: int) -> None:
    """Round one block of every row, since these lie together in both the source and the target."""
    first = index * BLOCK
    for row in range(rows):
        block = (
            _load_or_zero(stage, rows, row, first),
            _load_or_zero(stage, rows, row, first + LANES),
            _load_or_zero(stage, rows, row, first + 2 * LANES),
            _load_or_zero(stage, rows, row, first + 3 * LANES),
        )
        target = stage.target + (index * rows + row) * row_bytes(stage.format)
        if stage.format == Format.INT8:
            _store_integers(_rotate(block), target)
        else:
            for part in range(4):
                store_bfloat16(target + 2 * LANES * part, block[part])


@kernel
def _load_or_zero(stage: Record, rows: int, row: int, column: int) -> Vector:
    return load(floats(stage.source), at(rows, row, column)) if column < stage.width else splat(0)


@kernel
def _rotate(block: Block) -> Block:
    a, b, c, d = hadamard(block[0]), hadamard(block[1]), hadamard(block[2]), hadamard(block[3])
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@kernel
def _scale_of(block: Block, longest: int, bounds_pairs: bool) -> float:
    """Return the least scale at which no 16-bit sum over a rotated block can overflow.

    If such a block holds a NaN it holds nothing else, so its scale is NaN too.
    """
    peaks = splat(0)
    for values in block:
        peaks = maximum(peaks, _magnitudes(values))
        if bounds_pairs:
            peaks = maximum(peaks, _magnitudes(values + swap(values, 1)))
    least = lane_max(peaks) / _LARGEST_INTEGER
    # Dividing first keeps the squares of very large and very small values in range.
    factor, squares = splat(1 / max(least, _SMALLEST_SCALE)), splat(0)
    for values in block:
        squares = maximum(squares, _short_sums(values * factor * (values * factor)))
    return float(least * max(1, math.sqrt(lane_max(squares)) / longest))


@kernel
def _magnitudes(values: Vector) -> Vector:
    return maximum(values, splat(0) - values)


@kernel
def _short_sums(group: Vector) -> Vector:
    """Give each lane the total of the eight lanes that share a 16-bit sum with it."""
    group = group + swap(group, 1)
    group = group + swap(group, 4)
    return group + swap(group, 8)


@kernel
def _store_integers(block: Block, target: int) -> None:
    scale = _scale_of(block, _LONGEST_ACTIVATIONS, True)
    factor, block_start = splat(1 / max(scale, _SMALLEST_SCALE)), 0
    for group in range(4):
        rounded = fma(block[group], factor, splat(_ROUNDER))
        store_low_bytes(target + LANES * group, rounded)
        sums = _short_sums(rounded - splat(_ROUNDER))
        for half in range(2):
            start = -WEIGHT_OFFSET * int(lane(sums, 2 * half))
            int16s(target + GROUP_STARTS_AT)[2 * group + half] = start
            block_start += start
    floats(target + SCALE_AT)[0] = scale
    int32s(target + BLOCK_START_AT)[0] = block_start


@entry_point(nogil=True, error_model="numpy")
def round_weights(weights: Floats, words: NDArray[np.uint32], scales: NDArray[np.uint16]) -> None:
    """Round contiguous `[columns][blocks][64]` weights into one panel's words and scales.

    `words` is `[blocks][steps][columns]`, and `scales` is `[blocks][columns / 2][2]` bfloat16.
    """
    integers, bits = np.empty(BLOCK, np.uint8), np.empty(1, np.uint32)
    as_words, as_float = integers.view(words.dtype), bits.view(np.float32)
    for index in range(weights.shape[1]):
        for column in range(len(weights)):
            source = floats(np.int64(weights[column, index].ctypes.data))
            low = load(source, 0), load(source, LANES)
            block = _rotate((low[0], low[1], load(source, 2 * LANES), load(source, 3 * LANES)))
            # The scale is rounded up to bfloat16, so that the weights stay within their bounds.
            as_float[0] = _scale_of(block, _LONGEST_WEIGHTS, False) / BLOCK
            bits[0] = (bits[0] + 0xFFFF) & 0xFFFF0000
            scales[index, column % scales.shape[1], column // scales.shape[1]] = bits[0] >> 16
            factor = splat(1 / max(BLOCK * as_float[0], _SMALLEST_SCALE))
            for part in range(4):
                rounded = fma(block[part], factor, splat(_ROUNDER + WEIGHT_OFFSET))
                store_low_bytes(np.int64(integers.ctypes.data) + LANES * part, rounded)
            for step in range(len(as_words)):
                words[index, step, column] = as_words[step]
