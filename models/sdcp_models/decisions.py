"""Turns a pass's logits into tokens where they lie, for all its sessions at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models import acceptance, sampling
from sdcp_models.noise import perturbed, signed
from sdcp_models.sampling import Profile
from sdcp_models.transfers import download, upload

FLAT_ROW_CONFIDENCE = 0.4
"""Rule 2 accepts wherever p and q overlap, which they do even when neither has a favourite."""

_ROWS_AT_ONCE = 32
"""Bounds the float64 copies of the logits."""

Columns = dict[str, Tensor]
Method = Callable[[Tensor, Sequence["Question"]], Columns]


@dataclass(frozen=True, slots=True)
class Question:
    """What to make of one row of logits. A method reads only the fields that it needs."""

    method: Method
    profile: Profile
    draw: float = 0
    noise_key: int = 0
    draft: int = acceptance.NO_DRAFT
    accept_draw: float = 0
    q_ids: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    q_probs: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    logprobs: int | None = None


Answer = dict[str, Any]
"""A row of each of the method's columns: `token` and `usable` at least."""


class Decisions:
    """The answers to one pass's questions, still on the device."""

    def __init__(self, logits: Tensor, questions: Sequence[Question]) -> None:
        self.rows = len(questions)
        self.parts: list[tuple[list[int], Columns]] = []
        self._device = logits.device
        alike = defaultdict(list)
        for row, question in enumerate(questions):
            alike[question.method, question.logprobs].append(row)
        for rows in alike.values():
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[first : first + _ROWS_AT_ONCE]
                columns = _answer(self._select(logits, some), [questions[row] for row in some])
                self.parts.append((some, columns))

    def tokens(self, rows: Sequence[int]) -> Tensor:
        order = [row for some, _ in self.parts for row in some]
        places = {row: place for place, row in enumerate(order)}
        tokens = torch.cat([columns["token"] for _, columns in self.parts])
        return self._select(tokens, [places[row] for row in rows])

    def _select(self, tensor: Tensor, rows: list[int]) -> Tensor:
        if rows == list(range(rows[0], rows[-1] + 1)):
            return tensor[rows[0] : rows[-1] + 1]
        return tensor.index_select(0, upload(rows, torch.long, self._device))


def collect(passes: Sequence[Decisions], device: torch.device) -> list[Answer]:
    """The answers of all the passes, in order. This is where the host waits for the device."""
    tensors = [t for one in passes for _, columns in one.parts for t in columns.values()]
    arrays = iter(download(tensors, device))
    answers: list[Answer] = []
    for one in passes:
        found = {}
        for rows, columns in one.parts:
            for row, *values in zip(rows, *islice(arrays, len(columns)), strict=True):
                found[row] = dict(zip(columns, values, strict=True))
        answers += [found[row] for row in range(one.rows)]
    return answers


def _answer(logits: Tensor, questions: Sequence[Question]) -> Columns:
    columns = questions[0].method(logits, questions)
    columns["usable"] = logits.amax(1).isfinite()
    if (alternatives := questions[0].logprobs) is not None:
        ids, values = sampling.log_probabilities(logits, columns["token"], alternatives)
        columns |= {"logprob_ids": ids, "logprob_values": values}
    return columns


# The target's methods


def verify_greedily(logits: Tensor, questions: Sequence[Question]) -> Columns:
    stands, tokens = acceptance.greedy(logits, _drafts(logits, questions))
    return {"stands": stands, "token": tokens}


def verify_by_sampling(logits: Tensor, questions: Sequence[Question]) -> Columns:
    device, vocab = logits.device, logits.shape[1]
    places = np.concatenate([row * vocab + q.q_ids for row, q in enumerate(questions)])
    probs = np.concatenate([q.q_probs for q in questions])
    scalars = [(q.q_probs[q.q_ids == q.draft].sum(), q.accept_draw, q.draw) for q in questions]
    of_draft, accept_draws, token_draws = upload(scalars, torch.float64, device).T
    proposed = acceptance.Proposed(
        upload(places, torch.long, device), upload(probs, torch.float64, device), of_draft
    )
    p = sampling.distributions(logits, [q.profile for q in questions])
    stands, tokens = acceptance.speculative_sampling(
        p, proposed, _drafts(logits, questions), accept_draws, token_draws
    )
    return {"stands": stands, "token": tokens}


def verify_with_noise(logits: Tensor, questions: Sequence[Question]) -> Columns:
    p = sampling.distributions(logits, [q.profile for q in questions])
    stands, tokens = acceptance.shared_noise(
        p, _drafts(logits, questions), _noise_keys(logits, questions)
    )
    return {"stands": stands, "token": tokens}


# The drafter's methods


def draft_greedily(logits: Tensor, _: Sequence[Question]) -> Columns:
    tokens, confidences = sampling.most_probable(logits)
    return {"token": tokens, "confidence": confidences}


def draft_by_sampling(logits: Tensor, questions: Sequence[Question]) -> Columns:
    ids, exact = sampling.published_rows(logits, [q.profile for q in questions])
    probs = exact.float()  # the token must come from the row as it travels
    picked = sampling.pick(probs, upload([q.draw for q in questions], torch.float64, ids.device))
    return {
        "token": ids.gather(1, picked[:, None])[:, 0],
        "confidence": FLAT_ROW_CONFIDENCE + (1 - FLAT_ROW_CONFIDENCE) * exact.amax(1),
        "q_ids": ids.int(),
        "q_probs": probs,
    }


def draft_with_noise(logits: Tensor, questions: Sequence[Question]) -> Columns:
    ids, probs = sampling.published_rows(logits, [q.profile for q in questions])
    best, confidences = sampling.most_probable(
        perturbed(probs, ids, _noise_keys(logits, questions))
    )
    return {"token": ids.gather(1, best[:, None])[:, 0], "confidence": confidences}


def _drafts(logits: Tensor, questions: Sequence[Question]) -> Tensor:
    return upload([q.draft for q in questions], torch.long, logits.device)


def _noise_keys(logits: Tensor, questions: Sequence[Question]) -> Tensor:
    return upload([signed(q.noise_key) for q in questions], torch.long, logits.device)
