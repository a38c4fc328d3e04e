"""The package's entry point: `sample` queues the work for a batch, and `fetch` gets its results.

Rows that are treated alike go through each step together, so without logits processors the number
of tensor operations does not grow with the number of sequences. `sample` never waits for the
device, and one `fetch` can cover several batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sdcp_models.device_copies import download, upload
from sdcp_models.interface.messages import (
    ACCEPT_ALL,
    GREEDY,
    RUNNERS_UP,
    SHARED_NOISE,
    SamplingParams,
)
from sdcp_models.sampling import acceptance, profiles
from sdcp_models.sampling.noise import perturbed
from sdcp_models.sampling.rows import Batch, DraftRows, Results, Rows
from sdcp_models.sampling.table import NO_LOGPROBS, Indices, RowTable, row_table

FLAT_ROW_CONFIDENCE = 0.4
"""The least acceptance chance estimated under rule 2, since even flat p and q overlap."""

# Sampling copies its rows of logits to float64, so it takes only this many at a time.
_ROWS_AT_ONCE = 32
# A GPU's kernels give each row one multiprocessor, and their copies are float32.
_ROWS_AT_ONCE_IN_KERNELS = 128

_Columns = dict[str, Tensor]


@dataclass(frozen=True, slots=True)
class Samples:
    """The results of one `sample` call, while they are still on the device."""

    batch: Batch
    row_count: int
    parts: list[tuple[Indices, _Columns]]
    """The indices and the results of each group of rows that was sampled together."""

    def last_tokens(self, sequences: Sequence[Rows]) -> Tensor:
        """Return the token of each sequence's last row, with no wait for the device."""
        places = np.argsort(np.concatenate([indices for indices, _ in self.parts]))
        tokens = [columns["token"] for _, columns in self.parts]
        wanted = places[[own.start + len(own.guesses) for own in sequences]]
        return _select(tokens[0] if len(tokens) == 1 else torch.cat(tokens), wanted)


def sample(logits: Tensor, batch: Batch) -> Samples:
    """Pick a token for each row of float32 `logits`, and judge the drafts, on the logits' device.

    The tensor is left unchanged. Log probabilities come from it as it is, before any processor.
    """
    table = row_table(batch, logits.shape[1], logits.device)
    processed, empty = _process(logits, batch, table)
    alternatives = int(table.rows["logprobs"].max(initial=NO_LOGPROBS))
    has_logprobs = table.rows["logprobs"] != NO_LOGPROBS
    groups = 4 * table.rows["rule"] + 2 * table.rows["drafts"] + has_logprobs
    parts = []
    for group in np.unique(groups).tolist():
        rule, drafts, with_logprobs = group >> 2, group & 2, group & 1
        method = _draft if drafts else _verify
        alike, step = np.flatnonzero(groups == group), _ROWS_AT_ONCE
        if not (drafts or with_logprobs):
            if rule == GREEDY:  # It makes no copy of the rows.
                step = len(alike)
            elif rule != ACCEPT_ALL and logits.is_cuda:
                step = _ROWS_AT_ONCE_IN_KERNELS
        for first in range(0, len(alike), step):
            indices = alike[first : first + step]
            own_logits = _select(processed, indices)
            columns = method(rule, own_logits, table.part(indices))
            if "usable" not in columns:
                columns["usable"] = own_logits.amax(1).isfinite()
            if empty is not None:
                columns["empty"] = _select(empty, indices)
            if with_logprobs:
                columns["logprob_ids"], columns["logprob_values"] = profiles.log_probabilities(
                    _select(logits, indices), columns["token"], alternatives
                )
            parts.append((indices, columns))
    return Samples(batch, len(table.rows), parts)


def fetch(queued: Sequence[Samples], device: torch.device) -> None:
    """Wait for the device once, and write the results of these batches to their descriptions."""
    tensors = [tensor for one in queued for _, columns in one.parts for tensor in columns.values()]
    arrays = iter(download(tensors, device))
    for one in queued:
        results: Results = {}
        for indices, columns in one.parts:
            for name, values in zip(columns, arrays, strict=False):
                if name not in results:
                    results[name] = np.zeros((one.row_count, *values.shape[1:]), values.dtype)
                results[name][indices] = values
        # Single items are read far quicker from a list than from an array.
        results |= {name: values.tolist() for name, values in results.items() if values.ndim == 1}
        for own in one.batch:
            own.read(results)


def _process(logits: Tensor, batch: Batch, table: RowTable) -> tuple[Tensor, Tensor | None]:
    """Return the logits after the processors and, if any ran, which rows they left no token."""
    if not table.rows["processed"].any():
        return logits, None
    logits = logits.clone()
    for own in batch:
        if own.edits:
            # A greedy drafter goes without min-p, which would change only its confidences.
            drafts_greedily = isinstance(own, DraftRows) and own.rule == GREEDY
            params = None if drafts_greedily else own.sampling or SamplingParams()
            own.edits.apply(logits[own.start : own.start + len(own.guesses) + 1], params)
    empty = (logits.amax(1) == -torch.inf) & table.column("processed").bool()
    # An empty row is made flat, so that no method divides by zero.
    return logits.masked_fill_(empty[:, None], 0), empty


def _select(tensor: Tensor, indices: Indices) -> Tensor:
    if (np.diff(indices) == 1).all():
        return tensor[int(indices[0]) : int(indices[-1]) + 1]
    return tensor.index_select(0, upload(indices, torch.long, tensor.device))


def _verify(rule: int, logits: Tensor, table: RowTable) -> _Columns:
    """Judge the target's rows. `stands` says whether a row's drafted token is accepted."""
    draft = table.column("draft")
    if rule == ACCEPT_ALL:
        return {"stands": draft != acceptance.NO_DRAFT, "token": draft.clamp(min=0)}
    if rule == GREEDY:
        highest, best = profiles.argmax(logits)
        stands, tokens = acceptance.greedy(best, draft)
        return {"stands": stands, "token": tokens, "usable": highest.isfinite()}
    p = profiles.distributions(logits, table.rows)
    if rule == SHARED_NOISE:
        stands, tokens = acceptance.shared_noise(p, draft, table.column("noise_key"))
    else:
        q, draws = table.proposed(p.shape[1]), map(table.column, ("accept_draw", "draw"))
        stands, tokens = acceptance.speculative_sampling(p, q, draft, *draws)
    return {"stands": stands, "token": tokens}


def _draft(rule: int, logits: Tensor, table: RowTable) -> _Columns:
    """Pick a drafter's tokens. `confidence` estimates the chance that a token is accepted."""
    if rule == GREEDY:
        return _with_runners_up(*profiles.most_probable(logits, 1 + RUNNERS_UP))
    ids, exact = profiles.published_rows(logits, table.rows)
    if rule == SHARED_NOISE:
        noisy = perturbed(exact, ids, table.column("noise_key"))
        best, confidences = profiles.most_probable(noisy, 1 + RUNNERS_UP)
        return _with_runners_up(ids.gather(1, best), confidences)
    # Rule 2 is exact only if the token is drawn from the very row that the verifier receives.
    probs = exact.float()
    picked = profiles.pick(probs, table.column("draw"))
    return {
        "token": ids.gather(1, picked[:, None])[:, 0],
        "confidence": FLAT_ROW_CONFIDENCE + (1 - FLAT_ROW_CONFIDENCE) * exact.amax(1),
        "q_ids": ids.int(),
        "q_probs": probs,
    }


def _with_runners_up(tokens: Tensor, confidences: Tensor) -> _Columns:
    confidences = confidences.double()
    return {
        "token": tokens[:, 0],
        "confidence": confidences[:, 0],
        "next_ids": tokens[:, 1:],
        "next_probs": confidences[:, 1:],
    }
