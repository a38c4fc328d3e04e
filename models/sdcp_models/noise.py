"""The shared Gumbel noise of rule 65280, which docs/protocol.md defines."""

import numpy as np
from numpy.typing import NDArray

from sdcp_models.sampling import Distribution


def gumbel(key: int, ids: NDArray[np.int64]) -> NDArray[np.float64]:
    """Token t takes output t + 1 of SplitMix64 seeded with `key`, so any subset costs its size."""
    bits = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    return np.asarray(-np.log(-np.log(uniform)))


def perturbed(distribution: Distribution, key: int) -> NDArray[np.float64]:
    """log p + g for each of the distribution's tokens. The largest is a sample from it."""
    with np.errstate(divide="ignore"):
        return np.add(np.log(distribution.probs), gumbel(key, distribution.ids))


def noisy_pick(distribution: Distribution, key: int) -> int:
    return int(distribution.ids[perturbed(distribution, key).argmax()])
