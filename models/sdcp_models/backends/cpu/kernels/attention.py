"""Causal attention over the paged KV pool. A task is one KV head of one group of rows.

A page holds, for each layer and KV head, keys as `[head_width][16 tokens]` and then values as
`[head_width / 16][16 tokens][16]`, in float32 or bfloat16. Both products are then a broadcast times
a whole vector. Queries go in tiles that fill the registers, and share each read of the pool. Every
sum runs in the order of its positions, so a result does not depend on the query's tile.
"""

import math

from sdcp_models.backends.batch import Batch
from sdcp_models.backends.cpu.codegen.attention_tile import RUNS, accumulate, vector_bytes
from sdcp_models.backends.cpu.codegen.host import TILE_ROWS
from sdcp_models.backends.cpu.codegen.intrinsics import (
    LANES,
    LINE_BYTES,
    Record,
    exp,
    floats,
    fma,
    int16s,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_bfloat16,
)
from sdcp_models.backends.cpu.codegen.layout import Format, at
from sdcp_models.kv.pages import PAGE_TOKENS

assert PAGE_TOKENS == LANES, "a page's scores are one vector"

_TILE_BYTES = TILE_ROWS * LINE_BYTES
"""The size of one block of an attention tile's queries, scores or sums, for TILE_ROWS rows."""


def scratch_floats(head_width: int, pages: int) -> int:
    """Count the floats that one thread needs for `attend`'s queries, sums and scores."""
    return TILE_ROWS * (2 * head_width + pages * PAGE_TOKENS)


@kernel
def _keys_address(stage: Record, batch: Batch, group: Record, kv_head: int, page: int) -> int:
    in_page = kv_head * 2 * stage.head_width * vector_bytes(stage.format)
    return int(stage.pool + batch.pages[group.first_page + page] * stage.page_bytes + in_page)


@kernel
def _read_head(stage: Record, rows: int, row: int, head: int, position: int, out: int) -> None:
    """Copy one head of the source to `out`. The stage may normalise it, and embed its position."""
    width, copy, squares = stage.head_width, floats(out), splat(0)
    for i in range(0, width, LANES):
        value = load(floats(stage.source), at(rows, row, head * width + i))
        squares = fma(value, value, squares)
        store(copy, i, value)
    if stage.weights:
        factor = splat(1 / math.sqrt(lane_sum(squares) / width + stage.epsilon))
        for i in range(0, width, LANES):
            store(copy, i, load(copy, i) * factor * load(floats(stage.weights), i))
    if stage.rotary:
        half = width // 2
        cos_sin = floats(stage.rotary + 4 * position * width)
        for i in range(half):
            a, b, cos, sin = copy[i], copy[half + i], cos_sin[i], cos_sin[half + i]
            copy[i], copy[half + i] = a * cos - b * sin, b * cos + a * sin


@kernel
def store_kv(stage: Record, batch: Batch, group: Record, kv_head: int, scratch: int) -> None:
    width, rounded = stage.head_width, scratch + 4 * stage.head_width
    for i in range(group.rows):
        row, position = group.row + i, group.position + i
        slot = position % PAGE_TOKENS
        page = _keys_address(stage, batch, group, kv_head, position // PAGE_TOKENS)
        _read_head(stage, batch.rows, row, kv_head, position, scratch)
        for d in range(0, width, LANES):
            value = load(floats(stage.values), at(batch.rows, row, kv_head * width + d))
            values = page + (width + d + slot) * vector_bytes(stage.format)
            if stage.format == Format.FLOAT32:
                store(floats(values), 0, value)
                for lane in range(LANES):
                    floats(page)[(d + lane) * PAGE_TOKENS + slot] = floats(scratch)[d + lane]
            else:
                store_bfloat16(values, value)
                store_bfloat16(rounded, load(floats(scratch), d))
                for lane in range(LANES):
                    int16s(page)[(d + lane) * PAGE_TOKENS + slot] = int16s(rounded)[lane]


@kernel
def copy_from_parent(stage: Record, batch: Batch, index: int, kv_head: int) -> None:
    """Fill the last page of group `index`, which is a branch, up to the branch's own position."""
    group = batch.groups[index]
    page, slots = divmod(group.position, PAGE_TOKENS)
    address = _keys_address(stage, batch, group, kv_head, page)
    distance = batch.parent_pages[index] - batch.pages[group.first_page + page]
    own, parent = int16s(address), int16s(address + distance * stage.page_bytes)
    vector = vector_bytes(stage.format) // 2  # Either format is copied in 16-bit words.
    values = stage.head_width * vector
    for first in range(0, values, vector):
        for word in range(first, first + slots * vector // LANES):
            own[word] = parent[word]
    for first in range(values, 2 * values, PAGE_TOKENS * vector):
        for word in range(first, first + slots * vector):
            own[word] = parent[word]


@kernel
def attend(stage: Record, batch: Batch, group: Record, kv_head: int, scratch: int) -> None:
    width, sharing = stage.head_width, stage.heads // stage.kv_heads
    sums = scratch + 4 * TILE_ROWS * width
    scores = sums + 4 * TILE_ROWS * width
    queries = group.rows * sharing
    tiles = (queries + TILE_ROWS - 1) // TILE_ROWS
    for tile in range(tiles):
        first = queries * tile // tiles
        count = queries * (tile + 1) // tiles - first
        start = _first_visible(stage, group.position + first // sharing)
        stop = group.position + (first + count - 1) // sharing + 1
        for j in range(count):
            i, shared = divmod(first + j, sharing)
            head = kv_head * sharing + shared
            _read_head(stage, batch.rows, group.row + i, head, group.position + i, sums)
            for d in range(0, width, LANES):
                store(floats(scratch), at(TILE_ROWS, j, d), load(floats(sums), d))
        _score(stage, batch, group, kv_head, count, start, stop, scratch, scores)
        for j in range(count):
            position = group.position + (first + j) // sharing
            _softmax(stage, scores + j * LINE_BYTES, start, stop, position)
        _mix_values(stage, batch, group, kv_head, count, start, stop, scores, sums)
        for j in range(count):
            i, shared = divmod(first + j, sharing)
            column = (kv_head * sharing + shared) * width
            for d in range(0, width, LANES):
                value = load(floats(sums), at(TILE_ROWS, j, d))
                store(floats(stage.target), at(batch.rows, group.row + i, column + d), value)


@kernel
def _first_visible(stage: Record, position: int) -> int:
    return max(0, position + 1 - stage.window) if stage.window else 0


@kernel
def _score(
    stage: Record,
    batch: Batch,
    group: Record,
    kv_head: int,
    count: int,
    start: int,
    stop: int,
    queries: int,
    scores: int,
) -> None:
    """Compute scores[page][query][token], for the pages of positions `start` up to `stop`."""
    last, block_bytes = (stop - 1) // PAGE_TOKENS, LANES * vector_bytes(stage.format)
    for page in range(start // PAGE_TOKENS, last + 1, RUNS):
        other = min(page + RUNS - 1, last)
        keys = (
            _keys_address(stage, batch, group, kv_head, page),
            _keys_address(stage, batch, group, kv_head, other),
        )
        ahead = (
            _keys_address(stage, batch, group, kv_head, min(page + RUNS, last)),
            _keys_address(stage, batch, group, kv_head, min(other + RUNS, last)),
        )
        out = scores + page * _TILE_BYTES, scores + other * _TILE_BYTES
        for j in range(count):
            store(floats(out[0]), j * LANES, splat(0))
            store(floats(out[1]), j * LANES, splat(0))
        for block in range(stage.head_width // LANES):
            offset, factors = block * block_bytes, queries + block * _TILE_BYTES
            now, later = _moved(keys, offset), _moved(ahead, offset)
            accumulate(stage.format, count, now, LANES, later, factors, out)


@kernel
def _moved(addresses: tuple[int, int], offset: int) -> tuple[int, int]:
    return addresses[0] + offset, addresses[1] + offset


@kernel
def _softmax(stage: Record, scores: int, start: int, stop: int, position: int) -> None:
    """Turn one query's scores into weights, which are exactly 0 where it may not look."""
    row, stride = floats(scores), TILE_ROWS * LANES
    first_page, end_page = start // PAGE_TOKENS, (stop - 1) // PAGE_TOKENS + 1
    for hidden in range(first_page * PAGE_TOKENS, _first_visible(stage, position)):
        row[at(TILE_ROWS, 0, hidden)] = -math.inf
    for hidden in range(position + 1, end_page * PAGE_TOKENS):
        row[at(TILE_ROWS, 0, hidden)] = -math.inf
    scaling, peaks, totals = splat(stage.scaling), splat(-math.inf), splat(0)
    for page in range(first_page, end_page):
        peaks = maximum(peaks, load(row, page * stride) * scaling)
    peak = splat(lane_max(peaks))
    for page in range(first_page, end_page):
        weights = exp(load(row, page * stride) * scaling - peak)
        store(row, page * stride, weights)
        totals = totals + weights
    factor = splat(1 / lane_sum(totals))
    for page in range(first_page, end_page):
        store(row, page * stride, load(row, page * stride) * factor)


@kernel
def _mix_values(
    stage: Record,
    batch: Batch,
    group: Record,
    kv_head: int,
    count: int,
    start: int,
    stop: int,
    weights: int,
    sums: int,
) -> None:
    """Sum the weighted values into sums[head_width / 16][query][16].

    Slots from `stop` on are not read, since they may hold another session's NaN.
    """
    for index in range(0, TILE_ROWS * stage.head_width, LANES):
        store(floats(sums), index, splat(0))
    last, blocks = (stop - 1) // PAGE_TOKENS, stage.head_width // LANES
    block_bytes = LANES * vector_bytes(stage.format)
    for page in range(start // PAGE_TOKENS, last + 1):
        keys = _keys_address(stage, batch, group, kv_head, page)
        ahead = _keys_address(stage, batch, group, kv_head, min(page + 1, last))
        slots, factors = min(PAGE_TOKENS, stop - page * PAGE_TOKENS), weights + page * _TILE_BYTES
        for block in range(0, blocks, RUNS):
            other = min(block + RUNS - 1, blocks - 1)
            offsets = (blocks + block) * block_bytes, (blocks + other) * block_bytes
            now, later = _moved(offsets, keys), _moved(offsets, ahead)
            out = sums + block * _TILE_BYTES, sums + other * _TILE_BYTES
            accumulate(stage.format, count, now, slots, later, factors, out)
