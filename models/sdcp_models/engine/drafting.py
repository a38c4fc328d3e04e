"""The work for a draft request, which takes one forward pass for each token.

A pass may carry guesses at a draft's next tokens. Wherever the model picks the guess, the logits
for the next place are already there. That saves a pass, and never changes the draft. The request's
hint is the guess for the first pass. Tokens that a grammar forces are guesses that are always
right, so they cost no pass of their own, and do not count towards the confidence floors.

The masks for a draft's first pass are ready before it starts. Later ones depend on the tokens just
drafted, and no pass waits for a slow grammar, so such a draft ends where its masks do.
"""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from sdcp_models.backends.runner import LoadedModel, Span
from sdcp_models.engine.work import Work
from sdcp_models.errors import BAD_LOGITS, BadRequest
from sdcp_models.interface.messages import SAMPLING, DraftReply, DraftRequest, Refusal, SparseRows
from sdcp_models.kv.block_tables import KvCache
from sdcp_models.sampling.rows import DraftedToken, DraftRows

MAX_HINT = 6
"""The most guessed tokens in a draft's first pass. Each costs a row, even if it is wrong."""


def draft_limit(request: DraftRequest, model: LoadedModel) -> int:
    """Return the longest draft that fits. Its last token is never fed back, and needs no room."""
    return max(1, min(request.m, model.context - request.keep - len(request.tokens) + 1))


def usable_hint(request: DraftRequest, model: LoadedModel) -> list[int]:
    """Return the hint's tokens for the first pass. A device that runs ahead needs none."""
    most = 0 if model.runs_ahead else min(draft_limit(request, model) - 1, MAX_HINT)
    return request.hint[:most]


@dataclass(eq=False)
class Drafting(Work):
    order = 1

    request: DraftRequest
    hint: list[int] = field(kw_only=True)
    rows: DraftRows = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._limit = self.max_length - self._committed + 1
        self._draft: list[DraftedToken] = []
        self._queued: list[DraftRows] = []  # one for each pass since the last `post_process`
        self._confidence = 1.0
        self._floors = iter(self.request.confidence_floors)

    def ask_for_masks(self) -> None:
        if self._masks:
            # The draft's last token is never fed back, so it is not guessed.
            self._masks.ask([], [self.hint], self._limit - 1)

    def start(self, kv: KvCache) -> None:
        forced = self._masks.forced if self._masks else []
        self._queue_rows(0, self.hint if self.hint[: len(forced)] == forced else forced)
        super().start(kv)

    def schedule(self) -> bool:
        if self.reply is None and self._draft:
            if self._next_masks_are_ready():
                forced = self._masks.forced if self._masks else []
                self._queue_pass(len(self._draft), self._draft[-1].token, forced)
            else:
                self._end()
        return self.reply is None

    @property
    def can_run_ahead(self) -> bool:
        """Whether the draft has room for another token beyond the passes already queued."""
        return len(self._draft) + len(self._queued) < self._limit

    def run_ahead(self) -> None:
        """Schedule the next pass before the host has its token, which the device will fill in."""
        self._queue_pass(len(self._draft) + len(self._queued), 0, [])

    def post_process(self) -> None:
        queued, self._queued = self._queued, []
        for rows in queued:
            for drafted in rows.tokens:
                if not self._add(drafted):
                    self._end()
                    return
        if self._masks and self._masks.is_slow:
            self._end()
        elif self._masks:
            self._masks.ask(self._tokens(), [], self._limit - len(self._draft) - 1)

    def _next_masks_are_ready(self) -> bool:
        with suppress(BadRequest):  # The draft so far is sound.
            return self._masks is None or self._masks.are_ready()
        return False

    def _queue_pass(self, place: int, previous: int, guesses: list[int]) -> None:
        """Set the span and the rows that give the draft's tokens from `place` on."""
        tokens, start = [previous, *guesses], self._committed + place - 1
        self.span = Span(tokens, start, self.table.pages, len(tokens))
        self._queue_rows(place, guesses)

    def _queue_rows(self, place: int, guesses: list[int]) -> None:
        request, own = self.request, slice(place, place + len(guesses) + 1)
        self.rows = DraftRows(
            request.rule,
            guesses,
            request.sampling,
            request.draws[own],
            request.noise_keys[own],
            self._edits(self._tokens(), guesses),
        )
        self._queued.append(self.rows)

    def _add(self, drafted: DraftedToken) -> bool:
        """Append a token to the draft, and return whether the draft goes on after it."""
        # A token goes out even if it ends the draft: dropping one for its value would bias rule 2.
        self._draft.append(drafted)
        self._confidence *= drafted.confidence
        if not drafted.is_forced and self._confidence < next(self._floors, 0):
            return False
        # If the processors left the row no token, the verifier gives the error.
        if drafted.is_arbitrary or not drafted.is_usable:
            return False
        return len(self._draft) < self._limit and drafted.token not in self.request.stop

    def _tokens(self) -> list[int]:
        return [drafted.token for drafted in self._draft]

    def _end(self) -> None:
        draft = self._draft
        if not draft[-1].is_usable:
            self.reply = Refusal(BAD_LOGITS)
            return
        self.reply = reply = DraftReply(self._tokens(), [drafted.confidence for drafted in draft])
        reply.forced = [place for place, drafted in enumerate(draft) if drafted.is_forced]
        ids, probs = np.array([own.ids for own in draft]), np.array([own.probs for own in draft])
        if self.request.rule == SAMPLING:
            possible = probs > 0
            reply.q = SparseRows(possible.sum(1).tolist(), ids[possible], probs[possible])
        else:
            reply.runners_up = ids.ravel().tolist()
            reply.runner_up_confidences = probs.ravel().tolist()

    def _settle(self, kv: KvCache) -> None:
        self.table.tokens[self._committed :] = self._tokens()[:-1]
        kv.roll_back(self.table, len(self.table.tokens))  # frees the pages of a draft cut short
