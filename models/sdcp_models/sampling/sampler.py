"""Turns the logits of a forward pass into tokens, on the device and for all rows at once.

A table with one entry for each row of logits says what to do with that row. Rows that use the same
method go through it together, so the number of tensor operations does not grow with the batch.
The results stay on the device until `collect` fetches those of several passes in one wait.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models.device_copies import download, upload
from sdcp_models.interface.messages import RUNNERS_UP, SamplingParams
from sdcp_models.sampling import acceptance, profiles
from sdcp_models.sampling.noise import perturbed

FLAT_ROW_CONFIDENCE = 0.4
"""Rule 2 accepts wherever p and q overlap, which they do even when neither has a favourite."""

NO_LOGPROBS = -1

_ROWS_AT_ONCE = 32
"""Sampling copies its rows of logits to float64, and this bounds the memory for that."""
_ROWS_AT_ONCE_IN_KERNELS = 128
"""A GPU's kernels give each row one multiprocessor, and their copies are float32."""


class Method(IntEnum):
    VERIFY_GREEDILY = 0
    VERIFY_BY_SAMPLING = 1
    VERIFY_WITH_NOISE = 2
    DRAFT_GREEDILY = 3
    DRAFT_BY_SAMPLING = 4
    DRAFT_WITH_NOISE = 5
    ACCEPT_ALL = 6


ROW = np.dtype(
    [
        ("method", "i8"),
        ("temperature", "f8"),
        ("top_k", "i8"),
        ("top_p", "f8"),
        ("logprobs", "i8"),  # how many alternatives to report, or NO_LOGPROBS
        ("draw", "f8"),  # the uniform that picks the row's token
        ("noise_key", "u8"),
        ("draft", "i8"),  # the drafted token that the row judges, or acceptance.NO_DRAFT
        ("accept_draw", "f8"),
        ("q_of_draft", "f8"),
        ("q_start", "i8"),  # where the row's entries start in RowTable.q_ids
        ("q_length", "i8"),
    ]
)
"""What to make of one row of logits. A method reads only the fields that it needs."""

Rows = NDArray[Any]
Indices = NDArray[np.int64]
Columns = dict[str, Tensor]
Results = dict[str, NDArray[Any]]
"""An array for each column that the methods return, with an entry for each row. Every row has a
`token`, and `usable`, which is false if its logits hold a NaN or an infinity. In a pass with
logits processors each also has `empty`, which is true if they left it no token.
"""

_NO_FILTER = SamplingParams()


def row_for(
    method: Method, params: SamplingParams | None, vocab: int, logprobs: int | None = None
) -> tuple[float, ...]:
    """A ROW with the fields that all the rows of one request have in common."""
    params = params or _NO_FILTER
    alternatives = NO_LOGPROBS if logprobs is None else min(logprobs, vocab)
    common = method, params.temperature, min(params.top_k, vocab), params.top_p, alternatives
    return (*common, 0, 0, acceptance.NO_DRAFT, 0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class RowTable:
    rows: Rows
    q_ids: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    q_probs: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))

    def part(self, indices: Indices) -> "RowTable":
        return RowTable(self.rows[indices], self.q_ids, self.q_probs)

    def column(self, name: str, device: torch.device) -> Tensor:
        values = self.rows[name].copy()
        if values.dtype == np.float64:
            return upload(values, torch.float64, device)
        # Torch has no unsigned arithmetic, so a noise key travels as the int64 with its bits.
        return upload(values.view(np.int64), torch.long, device)


class Decisions:
    """The results for one pass's rows, still on the device.

    Tokens come from `processed` if it is given, and logprobs always from the model's own logits.
    """

    def __init__(self, logits: Tensor, table: RowTable, processed: Tensor | None = None) -> None:
        raw, empty = logits, None
        if processed is not None:
            # An empty row is made flat, so that no method divides by zero.
            empty = processed.amax(1) == -torch.inf
            logits = processed.masked_fill_(empty[:, None], 0)
        self.count = len(table.rows)
        self.parts: list[tuple[Indices, Columns]] = []
        alternatives = int(table.rows["logprobs"].max(initial=NO_LOGPROBS))
        groups = 2 * table.rows["method"] + (table.rows["logprobs"] != NO_LOGPROBS)
        for group in np.unique(groups).tolist():
            method, with_logprobs = divmod(group, 2)
            alike = np.flatnonzero(groups == group)
            makes_no_copy = method == Method.VERIFY_GREEDILY and not with_logprobs
            samples = method in (Method.VERIFY_BY_SAMPLING, Method.VERIFY_WITH_NOISE)
            in_kernels = logits.is_cuda and samples and not with_logprobs
            step = _ROWS_AT_ONCE_IN_KERNELS if in_kernels else _ROWS_AT_ONCE
            step = len(alike) if makes_no_copy else step
            for first in range(0, len(alike), step):
                indices = alike[first : first + step]
                own_logits = _select(logits, indices)
                columns = _METHODS[method](own_logits, table.part(indices))
                if "usable" not in columns:
                    columns["usable"] = own_logits.amax(1).isfinite()
                if empty is not None:
                    columns["empty"] = _select(empty, indices)
                if with_logprobs:
                    columns["logprob_ids"], columns["logprob_values"] = profiles.log_probabilities(
                        _select(raw, indices), columns["token"], alternatives
                    )
                self.parts.append((indices, columns))

    def tokens(self, indices: Indices) -> Tensor:
        """The tokens of these rows, for a next pass that does not wait for the host to see them."""
        places = np.argsort(np.concatenate([indices for indices, _ in self.parts]))
        tokens = [columns["token"] for _, columns in self.parts]
        return _select(tokens[0] if len(tokens) == 1 else torch.cat(tokens), places[indices])


def collect(passes: Sequence[Decisions], device: torch.device) -> list[Results]:
    """Fetch each pass's results. This is the only place where the host waits for the device."""
    tensors = [tensor for one in passes for _, columns in one.parts for tensor in columns.values()]
    arrays = iter(download(tensors, device))
    collected = []
    for one in passes:
        results: Results = {}
        for indices, columns in one.parts:
            for name, values in zip(columns, arrays, strict=False):
                if name not in results:
                    results[name] = np.zeros((one.count, *values.shape[1:]), values.dtype)
                results[name][indices] = values
        collected.append(results)
    return collected


def _select(tensor: Tensor, indices: Indices) -> Tensor:
    if (np.diff(indices) == 1).all():
        return tensor[int(indices[0]) : int(indices[-1]) + 1]
    return tensor.index_select(0, upload(indices, torch.long, tensor.device))


# The target's methods. `stands` says whether the row's drafted token is accepted.


def _verify_greedily(logits: Tensor, table: RowTable) -> Columns:
    highest, best = profiles.argmax(logits)
    stands, tokens = acceptance.greedy(best, table.column("draft", logits.device))
    return {"stands": stands, "token": tokens, "usable": highest.isfinite()}


def _verify_by_sampling(logits: Tensor, table: RowTable) -> Columns:
    device, vocab = logits.device, logits.shape[1]
    starts, lengths = table.rows["q_start"], table.rows["q_length"]
    row_of_entry = np.repeat(np.arange(len(lengths)), lengths)
    entries = np.arange(len(row_of_entry)) + (starts - (lengths.cumsum() - lengths))[row_of_entry]
    q = acceptance.Proposed(
        places=upload(row_of_entry * vocab + table.q_ids[entries], torch.long, device),
        probs=upload(table.q_probs[entries], torch.float64, device),
        of_draft=table.column("q_of_draft", device),
    )
    stands, tokens = acceptance.speculative_sampling(
        profiles.distributions(logits, table.rows),
        q,
        *(table.column(name, device) for name in ("draft", "accept_draw", "draw")),
    )
    return {"stands": stands, "token": tokens}


def _verify_with_noise(logits: Tensor, table: RowTable) -> Columns:
    stands, tokens = acceptance.shared_noise(
        profiles.distributions(logits, table.rows),
        *(table.column(name, logits.device) for name in ("draft", "noise_key")),
    )
    return {"stands": stands, "token": tokens}


def _accept_all(logits: Tensor, table: RowTable) -> Columns:
    draft = table.column("draft", logits.device)
    return {"stands": draft != acceptance.NO_DRAFT, "token": draft.clamp(min=0)}


# The drafter's methods. `confidence` estimates the chance that the token will be accepted.


def _draft_greedily(logits: Tensor, _: RowTable) -> Columns:
    return _with_runners_up(*profiles.most_probable(logits, 1 + RUNNERS_UP))


def _draft_by_sampling(logits: Tensor, table: RowTable) -> Columns:
    ids, exact = profiles.published_rows(logits, table.rows)
    # Rule 2 is exact only if the token is drawn from the very row that the verifier receives.
    probs = exact.float()
    picked = profiles.pick(probs, table.column("draw", logits.device))
    return {
        "token": ids.gather(1, picked[:, None])[:, 0],
        "confidence": FLAT_ROW_CONFIDENCE + (1 - FLAT_ROW_CONFIDENCE) * exact.amax(1),
        "q_ids": ids.int(),
        "q_probs": probs,
    }


def _draft_with_noise(logits: Tensor, table: RowTable) -> Columns:
    ids, probs = profiles.published_rows(logits, table.rows)
    keys = table.column("noise_key", logits.device)
    best, confidences = profiles.most_probable(perturbed(probs, ids, keys), 1 + RUNNERS_UP)
    return _with_runners_up(ids.gather(1, best), confidences)


def _with_runners_up(tokens: Tensor, confidences: Tensor) -> Columns:
    confidences = confidences.double()
    return {
        "token": tokens[:, 0],
        "confidence": confidences[:, 0],
        "runners_up": tokens[:, 1:],
        "runner_up_confidences": confidences[:, 1:],
    }


_METHODS: dict[int, Callable[[Tensor, RowTable], Columns]] = {
    Method.VERIFY_GREEDILY: _verify_greedily,
    Method.VERIFY_BY_SAMPLING: _verify_by_sampling,
    Method.VERIFY_WITH_NOISE: _verify_with_noise,
    Method.DRAFT_GREEDILY: _draft_greedily,
    Method.DRAFT_BY_SAMPLING: _draft_by_sampling,
    Method.DRAFT_WITH_NOISE: _draft_with_noise,
    Method.ACCEPT_ALL: _accept_all,
}
