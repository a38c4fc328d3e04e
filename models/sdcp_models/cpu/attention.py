"""Causal attention over the paged KV pool. A task is one KV head of one group of rows.

A page holds, for each layer and KV head, keys as `[head_width][16 tokens]` and then values as
`[head_width / 16][16 tokens][16]`. Both products are then a broadcast times a whole vector.
"""

import math

from sdcp_models.batch import Batch
from sdcp_models.cpu.intrinsics import (
    LANES,
    LINE_BYTES,
    Record,
    exp,
    floats,
    fma,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    prefetch,
    splat,
    store,
)
from sdcp_models.cpu.layout import at
from sdcp_models.pages import PAGE_TOKENS

assert PAGE_TOKENS == LANES, "a page's scores are one vector"

QUERIES = 4
"""Queries that share each read of a key or a value."""


def scratch_floats(head_width: int, pages: int) -> int:
    """Room for `attend`'s queries, sums and scores."""
    return QUERIES * (2 * head_width + pages * PAGE_TOKENS)


@kernel
def _keys_address(stage: Record, batch: Batch, group: Record, kv_head: int, page: int) -> int:
    in_page = kv_head * 2 * stage.head_width * LINE_BYTES
    return int(stage.pool + batch.pages[group.first_page + page] * stage.page_bytes + in_page)


@kernel
def _read_head(stage: Record, rows: int, row: int, head: int, position: int, out: int) -> None:
    """Copy one head of the source to `out`, with rotary position embedding if the stage has it."""
    width = stage.head_width
    copy = floats(out)
    for i in range(0, width, LANES):
        store(copy, i, load(floats(stage.source), at(rows, row, head * width + i)))
    if stage.rotary:
        half = width // 2
        cos_sin = floats(stage.rotary + 4 * position * width)
        for i in range(half):
            a, b, cos, sin = copy[i], copy[half + i], cos_sin[i], cos_sin[half + i]
            copy[i], copy[half + i] = a * cos - b * sin, b * cos + a * sin


@kernel
def store_kv(stage: Record, batch: Batch, group: Record, kv_head: int, scratch: int) -> None:
    width = stage.head_width
    for i in range(group.rows):
        row, position = group.row + i, group.position + i
        slot = position % PAGE_TOKENS
        page = floats(_keys_address(stage, batch, group, kv_head, position // PAGE_TOKENS))
        _read_head(stage, batch.rows, row, kv_head, position, scratch)
        for d in range(width):
            page[d * PAGE_TOKENS + slot] = floats(scratch)[d]
        for d in range(0, width, LANES):
            value = load(floats(stage.values), at(batch.rows, row, kv_head * width + d))
            store(page, (width + d) * PAGE_TOKENS + slot * LANES, value)


@kernel
def attend(stage: Record, batch: Batch, group: Record, kv_head: int, scratch: int) -> None:
    width = stage.head_width
    sharing = stage.heads // stage.kv_heads
    sums = scratch + 4 * QUERIES * width
    scores = sums + 4 * QUERIES * width
    for first in range(0, group.rows * sharing, QUERIES):
        count = min(QUERIES, group.rows * sharing - first)
        start = _first_visible(stage, group.position + first // sharing)
        stop = group.position + (first + count - 1) // sharing + 1
        for j in range(QUERIES):
            # Spare places repeat the last query: stale scratch could hold slow denormals.
            i, shared = divmod(first + min(j, count - 1), sharing)
            head, query = kv_head * sharing + shared, scratch + 4 * j * width
            _read_head(stage, batch.rows, group.row + i, head, group.position + i, query)
        _score(stage, batch, group, kv_head, start, stop, scratch, scores)
        for j in range(QUERIES):
            position = group.position + (first + min(j, count - 1)) // sharing
            own_scores = scores + j * LINE_BYTES
            _softmax(own_scores, start, stop, _first_visible(stage, position), position)
        _mix_values(stage, batch, group, kv_head, start, stop, scores, sums)
        for j in range(count):
            i, shared = divmod(first + j, sharing)
            column = (kv_head * sharing + shared) * width
            for d in range(0, width, LANES):
                value = load(floats(sums), QUERIES * d + j * LANES)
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
    start: int,
    stop: int,
    queries: int,
    scores: int,
) -> None:
    """scores[page][query][token], for the pages of positions `start` up to `stop`."""
    width, q, out = stage.head_width, floats(queries), floats(scores)
    scaling = splat(stage.scaling)
    last = (stop - 1) // PAGE_TOKENS
    for page in range(start // PAGE_TOKENS, last + 1):
        keys = _keys_address(stage, batch, group, kv_head, page)
        next_keys = _keys_address(stage, batch, group, kv_head, min(page + 1, last))
        s0 = s1 = s2 = s3 = splat(0)
        for d in range(width):
            prefetch(next_keys + d * LINE_BYTES)
            key = load(floats(keys), d * PAGE_TOKENS)
            s0 = fma(splat(q[d]), key, s0)
            s1 = fma(splat(q[width + d]), key, s1)
            s2 = fma(splat(q[2 * width + d]), key, s2)
            s3 = fma(splat(q[3 * width + d]), key, s3)
        index = page * QUERIES * LANES
        store(out, index, s0 * scaling)
        store(out, index + LANES, s1 * scaling)
        store(out, index + 2 * LANES, s2 * scaling)
        store(out, index + 3 * LANES, s3 * scaling)


@kernel
def _softmax(scores: int, start: int, stop: int, first_visible: int, last_visible: int) -> None:
    """Turn one query's scores into weights, which are exactly 0 where it may not look."""
    row, stride = floats(scores), QUERIES * LANES
    first_page, end_page = start // PAGE_TOKENS, (stop - 1) // PAGE_TOKENS + 1
    for position in range(first_page * PAGE_TOKENS, first_visible):
        row[at(QUERIES, 0, position)] = -math.inf
    for position in range(last_visible + 1, end_page * PAGE_TOKENS):
        row[at(QUERIES, 0, position)] = -math.inf
    peaks, totals = splat(-math.inf), splat(0)
    for page in range(first_page, end_page):
        peaks = maximum(peaks, load(row, page * stride))
    peak = splat(lane_max(peaks))
    for page in range(first_page, end_page):
        weights = exp(load(row, page * stride) - peak)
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
    start: int,
    stop: int,
    weights: int,
    sums: int,
) -> None:
    """sums[head_width / 16][query][16]. Slots from `stop` on may hold another session's NaN."""
    width, out = stage.head_width, floats(sums)
    for index in range(0, QUERIES * width, LANES):
        store(out, index, splat(0))
    last = (stop - 1) // PAGE_TOKENS
    for page in range(start // PAGE_TOKENS, last + 1):
        values = _keys_address(stage, batch, group, kv_head, page) + width * LINE_BYTES
        next_keys = _keys_address(stage, batch, group, kv_head, min(page + 1, last))
        w = floats(weights + page * QUERIES * LINE_BYTES)
        for d in range(0, width, LANES):
            index = QUERIES * d
            s0, s1 = load(out, index), load(out, index + LANES)
            s2, s3 = load(out, index + 2 * LANES), load(out, index + 3 * LANES)
            for slot in range(min(PAGE_TOKENS, stop - page * PAGE_TOKENS)):
                prefetch(next_keys + (width + d + slot) * LINE_BYTES)
                value = load(floats(values), (d + slot) * LANES)
                s0 = fma(splat(w[slot]), value, s0)
                s1 = fma(splat(w[LANES + slot]), value, s1)
                s2 = fma(splat(w[2 * LANES + slot]), value, s2)
                s3 = fma(splat(w[3 * LANES + slot]), value, s3)
            store(out, index, s0)
            store(out, index + LANES, s1)
            store(out, index + 2 * LANES, s2)
            store(out, index + 3 * LANES, s3)
