"""The work for a decode request: many rounds in one call, with no drafter.

Each round is what a verify request would be. Its draft is the one that the model's own head made
at the end of the last round, and is empty if there is no head. A head drafts greedily, so under
rule 2 each of its tokens has a q of 1. As in a draft, no later pass waits for a slow grammar.
"""

from contextlib import suppress

from sdcp_models.backends.runner import Span
from sdcp_models.engine.work import Work
from sdcp_models.errors import BadRequest
from sdcp_models.interface.messages import (
    SAMPLING,
    DecodeReply,
    DecodeRequest,
    SparseRows,
    VerifyReply,
)
from sdcp_models.kv.block_tables import KvCache
from sdcp_models.sampling.rows import VerifyRows


class Decoding(Work):
    order = 0
    request: DecodeRequest
    rows: VerifyRows

    def __post_init__(self) -> None:
        super().__post_init__()
        self._so_far = DecodeReply()
        self.head_tokens = self.request.m
        # A repeated request would find a draft that depends on its own draws, and so biases rule 2.
        continues = self.request.keep == self.table.synced and len(self.request.tokens) == 1
        self._draft = self._head_draft() if continues else []

    def ask_for_masks(self) -> None:
        if self._masks:
            self._masks.ask([], [self._draft])

    def start(self, kv: KvCache) -> None:
        self._set_rows()
        super().start(kv)

    def post_process(self) -> None:
        request, so_far, verdict = self.request, self._so_far, self.rows.verdict
        if not isinstance(verdict, VerifyReply):
            # The text may end before the error, so that is left for the next request.
            self.reply = so_far if so_far.tokens else verdict
            return
        emitted = [*self._draft[: verdict.accepted], verdict.token]
        so_far.tokens += emitted
        so_far.drafted.append(len(self._draft))
        so_far.emitted.append(len(emitted))
        so_far.logprob_ids += verdict.logprob_ids
        so_far.logprob_values += verdict.logprob_values
        has_room = len(so_far.emitted) < request.rounds and len(so_far.tokens) < request.max_tokens
        goes_on = has_room and not any(token in request.stop for token in emitted)
        if not (goes_on and self._queue_round(emitted)):
            self.reply = so_far

    def _queue_round(self, emitted: list[int]) -> bool:
        """Set the next round's span and rows, or return False if its masks are not ready."""
        self._draft = self._head_draft()
        if self.processor:
            self.processor.add(emitted)
        self.ask_for_masks()
        with suppress(BadRequest):
            if self._masks is None or self._masks.are_ready():
                tokens = [emitted[-1], *self._draft]
                start = self._committed + len(self._so_far.tokens) - 1
                self.span = Span(tokens, start, self.table.pages, len(tokens))
                self._set_rows()
                return True
        return False

    def _head_draft(self) -> list[int]:
        room = self.request.max_tokens - len(self._so_far.tokens) - 1
        return self.table.head_draft[: min(self.request.m, room)]

    def _set_rows(self) -> None:
        request, draft, m = self.request, self._draft, self.request.m
        round_, place = len(self._so_far.emitted), len(self._so_far.tokens)
        self.rows = VerifyRows(
            request.rule,
            draft,
            request.sampling,
            request.token_draws[round_ * (m + 1) :][: len(draft) + 1],
            request.noise_keys[place : place + len(draft) + 1],
            self._edits([], draft),
            accept_draws=request.accept_draws[round_ * m :][: len(draft)],
            q=SparseRows.one_hot(draft) if draft and request.rule == SAMPLING else None,
            logprobs=request.logprobs,
        )

    def _settle(self, kv: KvCache) -> None:
        self.table.tokens[self._committed :] = self._so_far.tokens[:-1]
        kv.roll_back(self.table, len(self.table.tokens))  # This frees the pages that went unused.
