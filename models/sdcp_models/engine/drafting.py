"""The draft requests of one batch, which advance together, one forward pass a token.

Their state is arrays with a line for each request and a column for each place in its draft.

A pass may carry guesses at a draft's next tokens. Wherever the model picks the guess, the logits
for the next place are already there. That saves a pass, and never changes the draft. The request's
hint is the guess for the first pass. Tokens that a grammar forces are guesses that are always
right, so they cost no pass of their own, and do not count towards the confidence floors.

The masks for a draft's first pass are ready before it starts. Later ones depend on the tokens just
drafted, and no pass waits for a slow grammar, so such a draft ends where its masks do.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models.backends.runner import LoadedModel
from sdcp_models.errors import BAD_LOGITS, BadRequest
from sdcp_models.interface.messages import DraftReply, DraftRequest, Refusal, SparseRows
from sdcp_models.sampling.processors import Processor
from sdcp_models.sampling.sampler import ROW, Indices, Method, Results, RowTable, row_for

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
    def __init__(
        self,
        requests: Sequence[DraftRequest],
        processors: Sequence[Processor | None],
        model: LoadedModel,
    ) -> None:
        self.has_processors = any(processors)
        self._requests = requests
        self._processors = processors
        limits = [draft_limit(request, model) for request in requests]
        shape = len(requests), max(limits)
        self.limits = np.array(limits)
        self.lengths = np.zeros(len(requests), np.int64)
        """How many of each line's tokens are part of its draft so far."""
        self._places = np.arange(shape[1])
        self._results: Results = {}
        self._finished = np.zeros(len(requests), bool)
        self._guesses = np.full(shape, -1)
        self._forced = np.zeros(shape, bool)
        self._floors = np.zeros(shape)
        common = [row_for(_method(r), r.sampling, model.vocab) for r in requests]
        self._rows = np.array(common, ROW).repeat(shape[1]).reshape(shape)
        self._stops = [frozenset(request.stop) for request in requests]
        for line, (request, limit) in enumerate(zip(requests, limits, strict=True)):
            _fill(self._guesses[line], usable_hint(request, model))
            _fill(self._floors[line], request.confidence_floors[:limit])
            _fill(self._rows["draw"][line], request.draws[:limit])
            _fill(self._rows["noise_key"][line], request.noise_keys[:limit])
            self._guess_forced(line)

    def guesses(self, line: int) -> list[int]:
        """Those that follow the line's draft so far."""
        ahead = self._guesses[line, self.lengths[line] :]
        return list(ahead[ahead >= 0].tolist())

    def next_rows(self) -> tuple[Indices, Indices]:
        """The line and the place of each row of logits in the next pass."""
        first = self.lengths[:, None]
        last = first + ((self._guesses >= 0) & (self._places >= first)).sum(1, keepdims=True)
        wanted = (first <= self._places) & (self._places <= last) & ~self._finished[:, None]
        lines, places = np.nonzero(wanted)
        return lines, places

    def processed(self, lines: Indices, logits: Tensor) -> Tensor | None:
        """A copy of the logits with each line's processor applied, or None if no line has one."""
        if not self.has_processors:
            return None
        copy = logits.clone()  # A runner's own tensor may be read-only.
        for line, start, count in zip(*np.unique(lines, True, return_counts=True), strict=True):
            if processor := self._processors[line]:
                own, sampling = copy[start : start + count], self._requests[line].sampling
                forced = processor.apply(own, self._drafted(line), self.guesses(line), sampling)
                _fill(self._forced[line, self.lengths[line] :], forced)
        return copy

    def _drafted(self, line: int) -> list[int]:
        length = self.lengths[line]
        return list(self._results["token"][line, :length].tolist()) if length else []

    def _await_masks(self) -> None:
        """Get the masks for the next pass, and end each draft whose masks would be late."""
        lines = np.flatnonzero(~self._finished).tolist()
        going = {line: processor for line in lines if (processor := self._processors[line])}
        quick = {line: processor for line, processor in going.items() if not processor.is_slow}
        for line, processor in quick.items():
            processor.ask(self._drafted(line), [], int(self.limits[line] - self.lengths[line]) - 1)
        for line, processor in going.items():
            self._finished[line] = True
            with suppress(BadRequest):  # The draft so far is sound.
                if line in quick and processor.is_ready():
                    self._finished[line] = False
                    self._guess_forced(line)

    def _guess_forced(self, line: int) -> None:
        if not (processor := self._processors[line]):
            return
        start, forced = self.lengths[line], processor.forced
        if self.guesses(line)[: len(forced)] != forced:
            self._guesses[line, start:] = -1
            _fill(self._guesses[line, start:], forced)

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
        # A row counts only if the pass's guesses were right up to it.
        earlier = self._places < self.lengths[:, None]
        known = 1 + np.logical_and.accumulate(earlier | (tokens == self._guesses), 1).sum(1)
        self._guesses[:] = -1
        # A token goes out even if it ends the draft: dropping one for its value would bias rule 2.
        ends = self._places == self.limits[:, None] - 1
        floors = np.take_along_axis(self._floors, (~self._forced).cumsum(1) - 1, 1)
        ends |= (self._results["confidence"].cumprod(1) < floors) & ~self._forced
        ends |= ~self._results["usable"]
        # A row that the processors leave empty yields any token, and the verifier gives the error.
        ends |= self._results.get("empty", False)
        stops = map(self._stops.__getitem__, lines.tolist())
        ends[lines, places] |= list(map(frozenset.__contains__, stops, results["token"].tolist()))
        ends &= self._places < known[:, None]
        ended = ends.any(1)
        going = ~self._finished
        self.lengths[going] = np.where(ended, ends.argmax(1) + 1, known)[going]
        self._finished |= ended
        if self.has_processors:
            self._await_masks()
        return np.flatnonzero(~self._finished)

    def replies(self) -> list[DraftReply | Refusal]:
        return [self._reply(line, length) for line, length in enumerate(self.lengths.tolist())]

    def _reply(self, line: int, length: int) -> DraftReply | Refusal:
        own = {name: values[line, :length] for name, values in self._results.items()}
        if not own["usable"][-1]:
            return Refusal(BAD_LOGITS)
        reply = DraftReply(own["token"].tolist(), own["confidence"].tolist())
        reply.forced = np.flatnonzero(self._forced[line, :length]).tolist()
        if self._rows["method"][line, 0] == Method.DRAFT_BY_SAMPLING:
            possible = own["q_probs"] > 0
            ids, probs = own["q_ids"][possible], own["q_probs"][possible]
            reply.q = SparseRows(possible.sum(1).tolist(), ids, probs)
        else:
            reply.runners_up = own["runners_up"].ravel().tolist()
            reply.runner_up_confidences = own["runner_up_confidences"].ravel().tolist()
        return reply


def _method(request: DraftRequest) -> Method:
    if request.sampling is None:
        return Method.DRAFT_GREEDILY
    return Method.DRAFT_WITH_NOISE if request.noise_keys else Method.DRAFT_BY_SAMPLING


def _fill(line: NDArray[Any], values: Sequence[float]) -> None:
    if values:
        line[: len(values)] = np.array(values, line.dtype)
