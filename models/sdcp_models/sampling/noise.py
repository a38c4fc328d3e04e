"""The shared Gumbel noise of rule 65280, which docs/protocol.md defines."""

import torch
from torch import Tensor


def signed(value: int) -> int:
    """Return the int64 with a uint64's bits, since torch has no unsigned arithmetic."""
    return value - (value >> 63 << 64)


def gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    """Return each row's noise for these tokens. Token t takes output t + 1 of SplitMix64 from the
    row's key, so a few tokens' noise can be computed without the others'.
    """
    bits = (ids + 1) * signed(0x9E3779B97F4A7C15) + keys[:, None]
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(signed(factor))
    bits ^= _shifted(bits, 31)
    uniform = _shifted(bits, 12).double().add_(0.5).div_(2**52)
    return uniform.log_().neg_().log_().neg_()


def perturbed(probs: Tensor, ids: Tensor, keys: Tensor) -> Tensor:
    """Return log p plus Gumbel noise for each token. A row's largest is a sample from its p."""
    return gumbel(keys, ids).add_(torch.log(probs))


def _shifted(bits: Tensor, count: int) -> Tensor:
    """Shift to the right and fill with zeros, as for an unsigned integer."""
    return (bits >> count).bitwise_and_((1 << 64 - count) - 1)
