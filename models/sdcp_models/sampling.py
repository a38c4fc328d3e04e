"""Sampling profiles (section 4.1 of the draft), applied to one row of logits."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

Logits = NDArray[np.float32]

PUBLISHED_TOKENS = 32
"""A drafter cuts its row to this many tokens before sampling. Any q is valid under rule 2."""

LEAST_LOGPROB = -9999.0
"""JSON has no minus infinity."""


class Profile(BaseModel):
    """Temperature, top-k and top-p, applied in that order."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0


@dataclass(frozen=True, slots=True)
class Distribution:
    """Probabilities that sum to 1, over ascending token ids. Any other token has none."""

    ids: NDArray[np.int64]
    probs: NDArray[np.float64]

    @classmethod
    def from_weights(
        cls, ids: NDArray[np.integer[Any]], weights: NDArray[np.floating[Any]]
    ) -> Self:
        order = np.argsort(ids, kind="stable")
        probs = weights[order].astype(np.float64)
        return cls(ids[order].astype(np.int64), probs / probs.sum())

    def probability(self, token: int) -> float:
        index = int(np.searchsorted(self.ids, token))
        found = index < len(self.ids) and self.ids[index] == token
        return float(self.probs[index]) if found else 0.0

    def pick(self, draw: float) -> int:
        """The first token whose cumulative mass exceeds `draw`, in [0, 1), times the total."""
        mass = np.cumsum(self.probs)
        return int(self.ids[np.searchsorted(mass, draw * mass[-1], side="right")])


def apply_profile(logits: Logits, profile: Profile, limit: int | None = None) -> Distribution:
    """The distribution that `profile` defines, cut to its `limit` most probable tokens."""
    if profile.temperature == 0:
        return Distribution(np.array([logits.argmax()], np.int64), np.ones(1))
    size = len(logits)
    count = min(profile.top_k or size, size)
    limit = min(limit or count, count)
    if profile.top_p < 1:
        ids = _nucleus(logits, profile, count, limit)
    elif limit < size:
        ids = _best(logits, limit)
    else:
        weights = _weights(logits, profile.temperature)
        return Distribution(np.arange(size), weights / weights.sum())
    return Distribution.from_weights(ids, _weights(logits[ids], profile.temperature))


def published_row(
    logits: Logits, profile: Profile
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """A drafter's q row as it travels: ascending ids, and probabilities above zero."""
    row = apply_profile(logits, profile, PUBLISHED_TOKENS)
    probs = row.probs.astype(np.float32)
    return row.ids[probs > 0].astype(np.int32), probs[probs > 0]


def log_probabilities(logits: Logits, token: int, alternatives: int) -> dict[str, Any]:
    """Of the token and then of the best tokens, before any profile."""
    best = _best(logits, min(alternatives, len(logits))).tolist() if alternatives else []
    ids = [token, *best]
    values = logits[ids].astype(np.float64) - logits.max() - np.log(_weights(logits, 1).sum())
    return {"ids": ids, "values": values.clip(min=LEAST_LOGPROB).astype(np.float32).tolist()}


def most_probable(logits: NDArray[np.floating[Any]]) -> tuple[int, float]:
    """The greedy token and its softmax probability."""
    token = int(logits.argmax())
    return token, 1 / float(np.exp(logits - logits[token]).sum())


def _weights(logits: Logits, temperature: float) -> NDArray[np.float64]:
    scaled = logits.astype(np.float64)
    scaled -= logits.max()
    scaled /= temperature
    return np.exp(scaled, out=scaled)


def _best(logits: Logits, count: int) -> NDArray[np.int64]:
    """The first `count` ids, by logit descending and then id ascending."""
    # Among the maxima of disjoint groups, the count-th best is no better than it is among all.
    groups = min(4 * count, len(logits))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    threshold = np.partition(maxima, -count)[-count]
    ids = np.flatnonzero(logits >= threshold)
    return ids.take(np.argsort(-logits[ids], kind="stable")[:count])


def _nucleus(logits: Logits, profile: Profile, count: int, limit: int) -> NDArray[np.int64]:
    """The fewest of the best `count` tokens that hold top-p of their mass; `limit` at most."""
    kept = logits if count == len(logits) else logits[_best(logits, count)]
    needed = profile.top_p * _weights(kept, profile.temperature).sum()
    # A nucleus is nearly always small, so order only as many tokens as it takes.
    tried = min(PUBLISHED_TOKENS, limit)
    while True:
        ids = _best(logits, tried)
        mass = np.cumsum(_weights(logits[ids], profile.temperature))
        if mass[-1] >= needed or tried == limit:
            return ids[: np.searchsorted(mass, needed) + 1]
        tried = min(tried * 8, limit)
