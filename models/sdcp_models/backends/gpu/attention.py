"""Paged, ragged attention, for any mix of prefill, verification and drafting.

A layer's part of a page is `[kv_heads][keys, values][16][head_width]`. Every launch's grid depends
only on the number of rows, and all else is read from the tables, so a CUDA graph can hold it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdcp_models.backends.gpu.tables import Tables
from sdcp_models.backends.transformers_model import AttentionLayer
from sdcp_models.kv.pages import PAGE_TOKENS

_TILE_LANES = 64
"""The (row, query head) pairs in an attention tile. Heads that share keys share a tile."""
_MOST_SPLITS = 16
_PAGE = tl.constexpr(PAGE_TOKENS)
_NO_SCORE = tl.constexpr(-1e30)  # A finite score gives no NaN in a split that sees no key.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Rotation(NamedTuple):
    """The RoPE table and RMS norms that a layer applies to its projected queries and keys."""

    table: Tensor | None = None
    norms: Tensor | None = None
    """The weights of the queries' RMS norm, and then of the keys'."""
    epsilon: float = 0.0


def group_rows(layers: list[AttentionLayer]) -> int:
    return max(1, min(_TILE_LANES * layer.kv_heads // layer.heads for layer in layers))


def attend(
    layer: AttentionLayer, projected: Tensor, pool: Tensor, tables: Tables, rotation: Rotation
) -> Tensor:
    """Store the rows' keys and values in `pool`, and return `[rows][heads * head_width]`.

    A row of `projected` is its queries, keys and values, end to end.
    """
    rows, heads, kv_heads, width = len(projected), layer.heads, layer.kv_heads, layer.head_width
    block = max(16, triton.next_power_of_2(width))
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "WIDTH": width, "BLOCK": block}
    queries = pool.new_empty(rows, heads * width)
    _store[rows, heads + 2 * kv_heads](
        projected, queries, pool, pool.stride(0), tables.positions, tables.row_pages, *rotation,
        **shape, num_warps=1,
    )  # fmt: skip

    # A few rows would leave most multiprocessors idle, so their keys are shared out.
    splits = _MOST_SPLITS if rows <= 16 else 4 if rows <= 128 else 2
    sums = pool.new_empty(rows, heads, splits, width, dtype=torch.float32)
    scales = pool.new_empty(rows, heads, splits, 2, dtype=torch.float32)
    _attend[rows, kv_heads, splits](
        queries, pool, pool.stride(0), tables.groups, tables.pages, sums, scales, layer.scaling,
        **shape,
        WINDOW=layer.window,
        LANES=max(_TILE_LANES, triton.next_power_of_2(heads // kv_heads)),
        KEYS=max(16, min(64, (16 << 10) // (block * pool.element_size()))),
        num_stages=2,
    )  # fmt: skip
    _merge[rows, heads](
        sums, scales, queries, tables.row_pages, splits, width, block, _MOST_SPLITS, num_warps=2
    )
    return queries


@triton.jit
def _store(
    projected: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    page_stride: tl.tensor,
    positions: tl.tensor,
    row_pages: tl.tensor,
    rotary: tl.tensor,
    norms: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    page, position = tl.load(row_pages + row), tl.load(positions + row)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source = projected + (row * (HEADS + 2 * KV_HEADS) + head) * WIDTH
    x = tl.load(source + columns, inside, 0.0).to(tl.float32)
    if rotary is not None:  # noqa: SIM102  (this test is made when compiling, the next when running)
        if head < HEADS + KV_HEADS:
            half: tl.constexpr = WIDTH // 2
            others = (columns + half) % WIDTH
            partner = tl.load(source + others, inside, 0.0).to(tl.float32)
            if norms is not None:
                weights = norms + tl.where(head < HEADS, 0, WIDTH)
                scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
                x *= scale * tl.load(weights + columns, inside).to(tl.float32)
                partner *= scale * tl.load(weights + others, inside).to(tl.float32)
            angles = rotary + position * WIDTH + columns % half
            turned = tl.where(columns < half, -partner, partner)
            x = x * tl.load(angles) + turned * tl.load(angles + half)
    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * WIDTH + columns, x, inside)
    elif page >= 0:
        part = (head - HEADS) % KV_HEADS * 2 + (head - HEADS) // KV_HEADS
        slot = page * page_stride + (part * _PAGE + position % _PAGE) * WIDTH
        tl.store(pool + slot + columns, x, inside)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # The interpreter holds bf16 as integers.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:  # noqa: RET505  (both branches would be compiled)
        return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _attend(
    queries: tl.tensor,
    pool: tl.tensor,
    page_stride: tl.tensor,
    groups: tl.tensor,
    pages: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    scaling: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Compute attention for one group of rows and one KV head, over one split of the keys."""
    group, kv_head = groups + 4 * tl.program_id(0), tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    rows = tl.load(group + 1).to(tl.int32)
    if rows == 0:
        return
    start = tl.load(group + 2).to(tl.int32)
    own_pages = pages + tl.load(group + 3)

    sharing: tl.constexpr = HEADS // KV_HEADS
    lanes, columns = tl.arange(0, LANES), tl.arange(0, BLOCK)
    live, inside = lanes // sharing < rows, (columns < WIDTH)[None, :]
    positions = (start + lanes // sharing)[:, None]
    heads = (tl.load(group) + lanes // sharing) * HEADS + kv_head * sharing + lanes % sharing
    q = tl.load(queries + heads[:, None] * WIDTH + columns[None, :], live[:, None] & inside, 0.0)

    highest = tl.full([LANES], _NO_SCORE, tl.float32)
    total = tl.full([LANES], 0.0, tl.float32)
    mixed = tl.full([LANES, BLOCK], 0.0, tl.float32)
    begin, end = split * KEYS, start + rows
    if WINDOW > 0:
        begin += tl.maximum(start + 1 - WINDOW, 0) // KEYS * KEYS
    for first in range(begin, end, splits * KEYS):
        places = first + tl.arange(0, KEYS)
        # Past the end lies whatever an earlier session left, NaN included.
        written = places < end
        slots = tl.load(own_pages + places // _PAGE, written, 0) * page_stride
        slots += (2 * kv_head * _PAGE + places % _PAGE) * WIDTH
        keys = pool + slots[:, None] + columns[None, :]
        k = tl.load(keys, written[:, None] & inside, 0.0)
        v = tl.load(keys + _PAGE * WIDTH, written[:, None] & inside, 0.0)
        visible = places[None, :] <= positions
        if WINDOW > 0:
            visible &= places[None, :] > positions - WINDOW
        scores = tl.where(visible, _dot(q, tl.trans(k)) * scaling, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + _dot(weights.to(v.dtype), v)
        highest = higher

    parts = heads * splits + split
    tl.store(sums + parts[:, None] * WIDTH + columns[None, :], mixed, live[:, None] & inside)
    tl.store(scales + 2 * parts, highest, live)
    tl.store(scales + 2 * parts + 1, total, live)


@triton.jit(do_not_specialize=["splits"])  # No new size of pass has to wait for the compiler.
def _merge(
    sums: tl.tensor,
    scales: tl.tensor,
    target: tl.tensor,
    row_pages: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if tl.load(row_pages + row) < 0:  # The row is padding, which no group has written.
        return
    head = row * tl.num_programs(1) + tl.program_id(1)
    columns, used = tl.arange(0, BLOCK), tl.arange(0, SPLITS) < splits
    parts, inside = head * splits + tl.arange(0, SPLITS), columns < WIDTH
    highest = tl.load(scales + 2 * parts, used, _NO_SCORE)
    weights = tl.exp(highest - tl.max(highest))
    total = tl.sum(weights * tl.load(scales + 2 * parts + 1, used, 0.0))
    at = parts[:, None] * WIDTH + columns[None, :]
    mixed = tl.load(sums + at, used[:, None] & inside[None, :], 0.0)
    tl.store(target + head * WIDTH + columns, tl.sum(weights[:, None] * mixed, 0) / total, inside)
