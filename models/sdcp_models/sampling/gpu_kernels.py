"""Sampling on a GPU. Each kernel takes one row of logits through all its steps, with no sort.

Top-k and top-p both keep the tokens down to some logit. The kernel finds that logit two bits at a
time, by counting or weighing the tokens at or above each candidate. A row's result does not depend
on the other rows, so a token has the same distribution with and without drafts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_WARPS = 16
# Nothing is specialised on these, so that `compile_now` covers every later launch.
_ANY_SIZE = ["stride", "width"]


def distributions(logits: Tensor, filters: Tensor) -> Tensor:
    """Return float32 probabilities. `filters` has each row's temperature, top-k and top-p."""
    probs = logits.new_empty(logits.shape)
    sizes = logits.stride(0), logits.shape[1]
    _distribution[(len(logits),)](logits, filters, probs, *sizes, _BLOCK, num_warps=_WARPS)
    return probs


def pick(weights: Tensor, draws: Tensor) -> Tensor:
    picked = weights.new_empty(len(weights), dtype=torch.long)
    sizes = weights.stride(0), weights.shape[1]
    _pick[(len(weights),)](weights, draws, picked, *sizes, _BLOCK, num_warps=_WARPS)
    return picked


def pick_with_noise(probs: Tensor, keys: Tensor) -> Tensor:
    picked = probs.new_empty(len(probs), dtype=torch.long)
    sizes = probs.stride(0), probs.shape[1]
    _pick_with_noise[(len(probs),)](probs, keys, picked, *sizes, _BLOCK // 4, num_warps=_WARPS)
    return picked


def compile_now(device: torch.device) -> None:
    """Compile every kernel, so that the first sampled request does not wait seconds for that."""
    ones = torch.ones(1, 3, device=device)
    probs = distributions(ones, ones)
    pick(probs, torch.zeros(1, dtype=torch.float64, device=device))
    pick_with_noise(probs, torch.zeros(1, dtype=torch.long, device=device))


@triton.jit
def _read(
    row: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    highest: tl.tensor,
    temperature: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a block's ranks (integers in the order of its logits), its weights and its mask."""
    ids = first + tl.arange(0, BLOCK)
    logits = tl.load(row + ids, ids < width, -float("inf"))
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))
    ranks = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ranks, tl.exp((logits - highest) / temperature), ids < width


@triton.jit
def _search(
    row: tl.tensor,
    width: tl.tensor,
    highest: tl.tensor,
    temperature: tl.tensor,
    goal: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Find the highest rank from which the tokens upwards reach the goal, in weight or number."""
    found = tl.full((), -(2**31), tl.int32)
    step = tl.full((), 2**30, tl.int32)
    for _ in range(16):
        low, middle, high = found + step, found + step + step, found + step + step + step
        from_low = tl.zeros((BLOCK,), tl.float32)
        from_middle = tl.zeros((BLOCK,), tl.float32)
        from_high = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, width, BLOCK):
            ranks, weights, inside = _read(row, first, width, highest, temperature, BLOCK)
            amounts = weights if BY_WEIGHT else inside.to(tl.float32)
            from_low += tl.where(ranks >= low, amounts, 0.0)
            from_middle += tl.where(ranks >= middle, amounts, 0.0)
            from_high += tl.where(ranks >= high, amounts, 0.0)
        found = tl.where(tl.sum(from_low) >= goal, low, found)
        found = tl.where(tl.sum(from_middle) >= goal, middle, found)
        found = tl.where(tl.sum(from_high) >= goal, high, found)
        step >>= 2
    return found


@triton.jit
def _around(
    row: tl.tensor,
    width: tl.tensor,
    highest: tl.tensor,
    temperature: tl.tensor,
    cut: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Count and weigh the tokens above a rank, count those at it, and weigh one of those."""
    above, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    tied, each = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        ranks, weights, inside = _read(row, first, width, highest, temperature, BLOCK)
        above += (inside & (ranks > cut)).to(tl.float32)
        mass += tl.where(ranks > cut, weights, 0.0)
        tied += (inside & (ranks == cut)).to(tl.float32)
        each = tl.where(ranks == cut, weights, each)
    return tl.sum(above), tl.sum(mass), tl.sum(tied), tl.max(each)


@triton.jit(do_not_specialize=_ANY_SIZE, do_not_specialize_on_alignment=["logits"])
def _distribution(
    logits: tl.tensor,
    filters: tl.tensor,
    probs: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64)
    row, columns = logits + line * stride, tl.arange(0, BLOCK)
    temperature = tl.load(filters + 3 * line)
    top_k, top_p = tl.load(filters + 3 * line + 1), tl.load(filters + 3 * line + 2)
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, width, BLOCK):
        ids = first + columns
        best = tl.maximum(best, tl.load(row + ids, ids < width, -float("inf")))
    highest = tl.max(best)

    # The tokens above the rank `cut` are kept, and the first `ties` of those at it.
    cut = tl.full((), -(2**31), tl.int32)
    if top_k < width:
        cut = _search(row, width, highest, temperature, top_k, False, BLOCK)
    above, mass, ties, each = _around(row, width, highest, temperature, cut, BLOCK)
    ties = tl.minimum(ties, top_k - above)
    if top_p < 1:
        goal = tl.maximum(top_p * (mass + ties * each), 1.0)  # The best token weighs 1.
        cut = tl.maximum(cut, _search(row, width, highest, temperature, goal, True, BLOCK))
        above, mass, ties, each = _around(row, width, highest, temperature, cut, BLOCK)
        needed = tl.maximum(tl.ceil((goal - mass) / tl.maximum(each, 1e-30)), 1.0)
        ties = tl.minimum(tl.minimum(ties, top_k - above), needed)

    total, earlier_ties = mass + ties * each, tl.zeros((), tl.int32)
    for first in range(0, width, BLOCK):
        ranks, weights, inside = _read(row, first, width, highest, temperature, BLOCK)
        tied = (ranks == cut).to(tl.int32)
        kept = (ranks > cut) | ((ranks == cut) & (earlier_ties + tl.cumsum(tied, 0) <= ties))
        tl.store(probs + line * width + first + columns, tl.where(kept, weights / total, 0), inside)
        earlier_ties += tl.sum(tied)


@triton.jit(do_not_specialize=_ANY_SIZE)
def _pick(
    weights: tl.tensor,
    draws: tl.tensor,
    picked: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Pick each row's token by its draw. Sums are float64, so that rare tokens keep their share."""
    line = tl.program_id(0).to(tl.int64)
    row, columns = weights + line * stride, tl.arange(0, BLOCK)
    total = tl.zeros((), tl.float64)
    for first in range(0, width, BLOCK):
        total += tl.sum(tl.load(row + first + columns, first + columns < width, 0).to(tl.float64))
    goal = tl.load(draws + line) * total

    # Find the last block that has any weight and starts at or below the goal.
    start, before, mass = tl.zeros((), tl.int32), tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    for first in range(0, width, BLOCK):
        own = tl.sum(tl.load(row + first + columns, first + columns < width, 0).to(tl.float64))
        is_reached = (own > 0) & (mass <= goal)
        start, before = tl.where(is_reached, first, start), tl.where(is_reached, mass, before)
        mass += own

    block = tl.load(row + start + columns, start + columns < width, 0).to(tl.float64)
    exceeds = (block > 0) & (before + tl.cumsum(block, 0) > goal)
    # If rounding leaves the goal past the block's end, its last possible token is taken.
    last = tl.max(tl.where(block > 0, columns, 0))
    tl.store(picked + line, start + tl.min(tl.where(exceeds, columns, last)))


@triton.jit(do_not_specialize=_ANY_SIZE)
def _pick_with_noise(
    probs: tl.tensor,
    keys: tl.tensor,
    picked: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Pick each row's token with the largest log p plus Gumbel noise, as `noise` computes it."""
    line = tl.program_id(0).to(tl.int64)
    key = tl.load(keys + line).to(tl.uint64, bitcast=True)
    best, best_ids = tl.full((BLOCK,), -float("inf"), tl.float64), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, width, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        p = tl.load(probs + line * stride + ids, ids < width, 0)
        if tl.max(p) > 0:  # The noise is costly, and top-k or top-p leaves few tokens that need it.
            bits = (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + key
            bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
            bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
            uniform = (((bits ^ (bits >> 31)) >> 12).to(tl.float64) + 0.5) / 2**52
            noisy = tl.log(tl.where(p > 0, p, 1).to(tl.float64)) - tl.log(-tl.log(uniform))
            wins = (p > 0) & (noisy > best)
            best, best_ids = tl.where(wins, noisy, best), tl.where(wins, ids, best_ids)
    tl.store(picked + line, tl.min(tl.where(best == tl.max(best), best_ids, width - 1)))
