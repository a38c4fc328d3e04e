"""A batch's sampling settings as arrays with an entry per row of logits, ready for the device."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models.device_copies import upload
from sdcp_models.interface.messages import SAMPLING, SHARED_NOISE, SamplingParams
from sdcp_models.sampling.acceptance import NO_DRAFT, Proposed
from sdcp_models.sampling.rows import Batch, DraftRows, VerifyRows

NO_LOGPROBS = -1

Indices = NDArray[np.int64]
_Probs = NDArray[np.float64]

_ROW = np.dtype(
    [
        ("rule", "i8"),
        ("drafts", "i8"),  # 1 for a drafter's row, and 0 for the target's
        ("processed", "i8"),  # 1 if the row has logits processors
        ("temperature", "f8"),
        ("top_k", "i8"),
        ("top_p", "f8"),
        ("logprobs", "i8"),  # how many alternatives to report, or NO_LOGPROBS
        ("draw", "f8"),  # the uniform that picks the row's token
        ("noise_key", "u8"),
        ("draft", "i8"),  # the drafted token that the row judges, or NO_DRAFT
        ("accept_draw", "f8"),
        ("q_of_draft", "f8"),
        ("q_start", "i8"),  # where the row's entries start in RowTable.q_ids
        ("q_length", "i8"),
    ]
)
_NO_FILTER = SamplingParams()


@dataclass(frozen=True, slots=True)
class RowTable:
    rows: NDArray[Any]
    device: torch.device
    q_ids: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    q_probs: _Probs = field(default_factory=lambda: np.zeros(0))

    def part(self, indices: Indices) -> "RowTable":
        return RowTable(self.rows[indices], self.device, self.q_ids, self.q_probs)

    def column(self, name: str) -> Tensor:
        values = self.rows[name].copy()
        if values.dtype == np.float64:
            return upload(values, torch.float64, self.device)
        # Torch has no unsigned arithmetic, so a noise key travels as the int64 with its bits.
        return upload(values.view(np.int64), torch.long, self.device)

    def proposed(self, vocab: int) -> Proposed:
        """Copy the rows' entries of q to the device."""
        starts, lengths = self.rows["q_start"], self.rows["q_length"]
        row = np.repeat(np.arange(len(lengths)), lengths)
        entries = np.arange(len(row)) + (starts - (lengths.cumsum() - lengths))[row]
        return Proposed(
            places=upload(row * vocab + self.q_ids[entries], torch.long, self.device),
            probs=upload(self.q_probs[entries], torch.float64, self.device),
            of_draft=self.column("q_of_draft"),
        )


def row_table(batch: Batch, vocab: int, device: torch.device) -> RowTable:
    """Build the batch's table, and set each description's `start`."""
    draft: list[int] = []
    for own in batch:
        own.start = len(draft)
        draft += own.guesses
        draft.append(NO_DRAFT)
    rows = np.array([_common_fields(own, vocab) for own in batch], _ROW)
    rows = rows.repeat([len(own.guesses) + 1 for own in batch])
    rows["draft"] = draft
    if keys := [own.noise_keys for own in batch if own.rule == SHARED_NOISE]:
        rows["noise_key"][rows["rule"] == SHARED_NOISE] = np.array(list(chain(*keys)), np.uint64)
    if sampled := [own for own in batch if own.rule == SAMPLING]:
        rows["draw"][rows["rule"] == SAMPLING] = list(chain(*(own.draws for own in sampled)))
        if judged := [own for own in sampled if isinstance(own, VerifyRows) and own.guesses]:
            return RowTable(rows, device, *_add_q(rows, judged, vocab))
    return RowTable(rows, device)


def _common_fields(own: VerifyRows | DraftRows, vocab: int) -> tuple[float, ...]:
    """Return an entry with the fields that all the rows of one sequence share."""
    params, logprobs = own.sampling or _NO_FILTER, NO_LOGPROBS
    if isinstance(own, VerifyRows) and own.logprobs is not None:
        logprobs = min(own.logprobs, vocab)
    kind = own.rule, isinstance(own, DraftRows), own.edits is not None
    profile = params.temperature, min(params.top_k, vocab), params.top_p
    return (*kind, *profile, logprobs, 0, 0, NO_DRAFT, 0, 0, 0, 0)


def _add_q(rows: NDArray[Any], judged: list[VerifyRows], vocab: int) -> tuple[Indices, _Probs]:
    """Fill in what rule 2 needs to judge these sequences' drafts, and return the entries of q."""
    judging = np.flatnonzero(
        (rows["rule"] == SAMPLING) & (rows["drafts"] == 0) & (rows["draft"] != NO_DRAFT)
    )
    rows["accept_draw"][judging] = list(chain(*(own.accept_draws for own in judged)))
    qs = [own.q for own in judged if own.q]
    row = judging.repeat(list(chain(*(q.lengths for q in qs))))
    ids = np.concatenate([q.ids for q in qs], dtype=np.int64)
    probs = np.concatenate([q.probs for q in qs], dtype=np.float64)
    probs /= np.bincount(row, probs)[row]
    rows["q_of_draft"] = np.bincount(row, probs * (ids == rows["draft"][row]), len(rows))
    # An id outside the vocabulary must never index a tensor. It can be dropped, since p is 0 there.
    known = (ids >= 0) & (ids < vocab)
    rows["q_length"] = np.bincount(row[known], minlength=len(rows))
    rows["q_start"] = rows["q_length"].cumsum() - rows["q_length"]
    return ids[known], probs[known]
