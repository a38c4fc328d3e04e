"""Sampling profiles (section 4.1 of the spec), applied to rows of float32 logits.

Only on a CPU does anything here branch on a tensor's values, so a GPU is never waited for. The
steps that cover a whole row have kernels of their own there, in `gpu_kernels`.
"""

from importlib import import_module
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models.device_copies import upload

PUBLISHED_TOKENS = 32
"""The top tokens that a drafter keeps in a q row before sampling. Any q is valid under rule 2."""

LEAST_LOGPROB = -9999.0
"""The log probability that stands for minus infinity, which JSON cannot carry."""

_USUAL_NUCLEUS = 256


Filters = NDArray[Any]
"""A structured array with a `temperature`, a `top_k` and a `top_p` for each row of logits."""


def kernels_for(tensor: Tensor) -> Any:
    """Return the module of GPU kernels, or None if the tensor is not on a GPU."""
    return import_module("sdcp_models.sampling.gpu_kernels") if tensor.is_cuda else None


def _filter_table(filters: Filters, vocab: int) -> NDArray[np.float64]:
    """Return each row's temperature, top-k and top-p, with the special value 0 spelt out."""
    temperature, top_k = filters["temperature"], filters["top_k"]
    # A top-k of 0 keeps every token, and a temperature of 0 keeps only the best.
    counts = np.where(temperature > 0, np.where(top_k > 0, top_k.clip(max=vocab), vocab), 1)
    return np.stack([np.where(temperature > 0, temperature, 1), counts, filters["top_p"]], 1)


class _Filtered:
    """Rows of logits, each with its own temperature, top-k and top-p, applied in that order."""

    def __init__(self, logits: Tensor, filters: Filters) -> None:
        vocab = logits.shape[1]
        _, counts, top_p = table = _filter_table(filters, vocab).T
        self.largest_top_k = int(counts.max(where=counts < vocab, initial=0))
        self.has_top_p = bool((top_p < 1).any())
        columns = upload(table, torch.float64, logits.device)[..., None]
        self._temperature, self._top_k, self._top_p = columns.unbind()
        self._logits = logits
        self._highest = logits.amax(1, keepdim=True)

    def weights(self, logits: Tensor) -> Tensor:
        return logits.double().sub_(self._highest).div_(self._temperature).exp_()

    def kept(self, ranked: Tensor) -> Tensor:
        """Count the tokens that each row keeps, given at least its top-k logits, best first."""
        top_k, listed, vocab = self._top_k.long(), ranked.shape[1], self._logits.shape[1]
        if not self.has_top_p:
            return top_k
        mass = self.weights(ranked).cumsum(1)
        total = mass.gather(1, top_k.clamp(max=listed) - 1)
        if listed < vocab:
            total = total.where(top_k < vocab, self.weights(self._logits).sum(1, keepdim=True))
        nucleus = (mass < self._top_p * total).sum(1, keepdim=True) + 1
        return top_k.where(self._top_p == 1, nucleus.minimum(top_k))


def distributions(logits: Tensor, filters: Filters) -> Tensor:
    """Return the probabilities that each row's filters define: float64, or float32 on a GPU."""
    if kernels := kernels_for(logits):
        table = upload(_filter_table(filters, logits.shape[1]), torch.float32, logits.device)
        return cast(Tensor, kernels.distributions(logits, table))
    rows = _Filtered(logits, filters)
    weights = rows.weights(logits)
    if rows.has_top_p or rows.largest_top_k:
        kept, least = _cut(logits, rows)
        above, tied = logits > least, logits == least
        weights *= above | (tied & (tied.cumsum(1) <= kept - above.sum(1, keepdim=True)))
    return weights.div_(weights.sum(1, keepdim=True))


def _cut(logits: Tensor, rows: _Filtered) -> tuple[Tensor, Tensor]:
    """Return how many tokens each row keeps, and the lowest logit among those."""
    vocab = logits.shape[1]
    guess = _USUAL_NUCLEUS if rows.has_top_p else 0
    for count in (min(vocab, max(guess, rows.largest_top_k)), vocab):
        ranked = logits.topk(count).values
        kept = rows.kept(ranked)
        if (kept != count + 1).all():
            break
    return kept, ranked.gather(1, kept.clamp(max=count) - 1).where(kept <= count, -torch.inf)


def published_rows(logits: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
    """Return a drafter's q rows: the ids of the best tokens, ascending, and their probabilities."""
    rows = _Filtered(logits, filters)
    ids = _best(logits, max(PUBLISHED_TOKENS, rows.largest_top_k if rows.has_top_p else 0))
    kept = rows.kept(logits.gather(1, ids))
    ids, ranks = ids[:, :PUBLISHED_TOKENS].sort(1)
    weights = rows.weights(logits.gather(1, ids)) * (ranks < kept)
    return ids, weights / weights.sum(1, keepdim=True)


def pick(weights: Tensor, draws: Tensor) -> Tensor:
    """Return each row's first column whose cumulative weight exceeds its draw times the total."""
    if kernels := kernels_for(weights):
        return cast(Tensor, kernels.pick(weights, draws))
    mass = weights.double().cumsum(1)
    return (mass > draws[:, None] * mass.amax(1, keepdim=True)).max(1).indices


def argmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's highest logit, and the lowest id that has it. A NaN counts as highest."""
    if not logits.is_cpu:
        highest, tokens = logits.max(1)
        return highest, tokens
    # On a CPU NumPy's is vectorised, and several times as fast as torch's.
    tokens = torch.from_numpy(logits.numpy().argmax(1))
    return logits.gather(1, tokens[:, None])[:, 0], tokens


def most_probable(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's best `count` tokens, the greedy one first, and their probabilities.

    For a few tokens, this is quicker on a CPU than `topk`.
    """
    highest, best = argmax(logits)
    weights = (logits - highest[:, None]).exp_()
    total, ranked = weights.sum(1, keepdim=True), [(torch.ones_like(highest), best)]
    while len(ranked) < count:
        ranked.append(argmax(weights.scatter_(1, ranked[-1][1][:, None], 0)))
    shares, tokens = (torch.stack(column, 1) for column in zip(*ranked, strict=True))
    return tokens, shares / total


def log_probabilities(logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
    """Return the ids and log probabilities of each row's token, and then of its best tokens."""
    ids = torch.cat([tokens[:, None], _best(logits, alternatives)], 1)
    values = logits.double().log_softmax(1).gather(1, ids)
    return ids, values.clamp(min=LEAST_LOGPROB).float()


def _best(logits: Tensor, count: int) -> Tensor:
    """Return each row's first `count` ids, by logit descending and then id ascending."""
    # topk breaks ties as it likes, so it gets integers in that order. Adding 0 turns -0 into 0.
    bits = (logits + 0).view(torch.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (ordered.long() << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(min(count, logits.shape[1])).indices
