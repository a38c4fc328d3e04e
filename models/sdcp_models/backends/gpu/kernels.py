"""The row-wise kernels between a decoder's matrix products. All arithmetic is float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_BLOCK = 1024


def multiply(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weight.T + bias`, with the sums left in float32."""
    if rows.is_cpu or rows.dtype == torch.float32:
        product = rows.float() @ weight.float().T
    else:
        product = torch.mm(rows, weight.T, out_dtype=torch.float32)
    return product if bias is None else product.add_(bias)


def normalize(hidden: Tensor, change: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Add `change` to `hidden` in place, and return its RMS norm in the weights' type."""
    rows, width = hidden.shape
    target = torch.empty_like(hidden, dtype=weight.dtype)
    block = triton.next_power_of_2(width)
    _normalize[(rows,)](hidden, change, weight, target, epsilon, width, block, num_warps=8)
    return target


def gate(both: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the SiLU of each row's first half, times its second half."""
    rows, width = len(both), both.shape[1] // 2
    target = both.new_empty(rows, width, dtype=dtype)
    _gate[rows, triton.cdiv(width, _GATE_BLOCK)](both, target, width, _GATE_BLOCK)
    return target


@triton.jit
def _normalize(
    hidden: tl.tensor,
    change: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0) * WIDTH + columns
    x = tl.load(hidden + at, inside, 0.0)
    if change is not None:
        x += tl.load(change + at, inside, 0.0)
        tl.store(hidden + at, x, inside)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(target + at, x * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def _gate(both: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = tl.load(both + 2 * row * WIDTH + columns, inside, 0.0)
    values = tl.load(both + (2 * row + 1) * WIDTH + columns, inside, 0.0)
    tl.store(target + row * WIDTH + columns, gates * tl.sigmoid(gates) * values, inside)
