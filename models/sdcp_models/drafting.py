"""The draft requests of one batch, which advance together, one forward pass a token.

Their state is arrays with a line for each request and a column for each place in its draft.

A request's hint is a guess at its draft, which joins the first pass. Wherever the model picks the
hint's token, the logits for the next place are already there. That saves a pass, and never changes
the draft.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdcp_models.decisions import ROW, Indices, Method, Results, RowTable, row_for
from sdcp_models.interface.messages import DraftReply, DraftRequest, SparseRows
from sdcp_models.runner import LoadedModel

MAX_HINT = 6
"""Each token of a hint costs a row of the first pass, whether or not the model agrees with it."""


def draft_limit(request: DraftRequest, model: LoadedModel) -> int:
    """The last drafted token is never fed back, so it needs no place in the context."""
    return max(1, min(request.m, model.context - request.keep - len(request.tokens) + 1))


def usable_hint(request: DraftRequest, model: LoadedModel) -> list[int]:
    """A device that runs ahead feeds its own tokens back without a wait, so it needs no hint."""
    most = 0 if model.runs_ahead else min(draft_limit(request, model) - 1, MAX_HINT)
    return request.hint[:most]


class Drafts:
    def __init__(self, requests: Sequence[DraftRequest], model: LoadedModel) -> None:
        limits = [draft_limit(request, model) for request in requests]
        shape = len(requests), max(limits)
        self.limits = np.array(limits)
        self.lengths = np.zeros(len(requests), np.int64)
        """How many of each line's tokens are part of its draft so far."""
        self._places = np.arange(shape[1])
        self._results: Results = {}
        self._finished = np.zeros(len(requests), bool)
        self._hints = np.full(shape, -1)
        self._floors = np.zeros(shape)
        common = [row_for(_method(r), r.sampling, model.vocab) for r in requests]
        self._rows = np.array(common, ROW).repeat(shape[1]).reshape(shape)
        self._stops = [frozenset(request.stop) for request in requests]
        for line, (request, limit) in enumerate(zip(requests, limits, strict=True)):
            _fill(self._hints[line], usable_hint(request, model))
            _fill(self._floors[line], request.confidence_floors[:limit])
            _fill(self._rows["draw"][line], request.draws[:limit])
            _fill(self._rows["noise_key"][line], request.noise_keys[:limit])

    def first_rows(self) -> tuple[Indices, Indices]:
        """The line and the place of each row of logits in the first pass."""
        hinted = (self._hints >= 0).sum(1, keepdims=True)
        lines, places = np.nonzero(self._places <= hinted)
        return lines, places

    def table(self, lines: Indices, places: Indices) -> RowTable:
        return RowTable(self._rows[lines, places])

    def last_tokens(self, lines: Indices) -> list[int]:
        return list(self._results["token"][lines, self.lengths[lines] - 1].tolist())

    def record(self, lines: Indices, places: Indices, results: Results) -> Indices:
        """Take in one pass's results, and return the lines whose drafts go on."""
        for name, values in results.items():
            if name not in self._results:
                self._results[name] = np.zeros(self._rows.shape + values.shape[1:], values.dtype)
            self._results[name][lines, places] = values
        tokens = self._results["token"]
        # A row of the first pass counts only if the hint was right up to it. Any other row counts.
        known = self.lengths + 1
        if not self.lengths.any():
            known += np.logical_and.accumulate(tokens == self._hints, 1).sum(1)
        # A token goes out even if it ends the draft: dropping one for its value would bias rule 2.
        ends = self._places == self.limits[:, None] - 1
        ends |= self._results["confidence"].cumprod(1) < self._floors
        ends |= ~self._results["usable"]
        stops = map(self._stops.__getitem__, lines.tolist())
        ends[lines, places] |= list(map(frozenset.__contains__, stops, results["token"].tolist()))
        ends &= self._places < known[:, None]
        ended = ends.any(1)
        going = ~self._finished
        self.lengths[going] = np.where(ended, ends.argmax(1) + 1, known)[going]
        self._finished |= ended
        return np.flatnonzero(~self._finished)

    def replies(self) -> list[DraftReply | None]:
        """None stands for a request whose logits hold a NaN or an infinity."""
        return [self._reply(line, length) for line, length in enumerate(self.lengths.tolist())]

    def _reply(self, line: int, length: int) -> DraftReply | None:
        own = {name: values[line, :length] for name, values in self._results.items()}
        if not own["usable"][-1]:
            return None
        reply = DraftReply(own["token"].tolist(), own["confidence"].tolist())
        if self._rows["method"][line, 0] == Method.DRAFT_BY_SAMPLING:
            possible = own["q_probs"] > 0
            ids, probs = own["q_ids"][possible], own["q_probs"][possible]
            reply.q = SparseRows(possible.sum(1).tolist(), ids, probs)
        return reply


def _method(request: DraftRequest) -> Method:
    if request.sampling is None:
        return Method.DRAFT_GREEDILY
    return Method.DRAFT_WITH_NOISE if request.noise_keys else Method.DRAFT_BY_SAMPLING


def _fill(line: NDArray[Any], values: Sequence[float]) -> None:
    if values:
        line[: len(values)] = np.array(values, line.dtype)
