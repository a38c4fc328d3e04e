"""A request that needs forward passes, with its own span of tokens, rows of logits and reply."""

from dataclasses import dataclass
from typing import ClassVar

from sdcp_models.backends.runner import Span
from sdcp_models.errors import BadRequest
from sdcp_models.interface.messages import (
    DecodeReply,
    Done,
    DraftReply,
    PassRequest,
    Refusal,
    Reply,
    Unprepared,
    VerifyReply,
)
from sdcp_models.kv.block_tables import BlockTable, KvCache
from sdcp_models.sampling.edits import Edits
from sdcp_models.sampling.processors import Processor
from sdcp_models.sampling.rows import DraftRows, VerifyRows


@dataclass(eq=False)
class Work:
    """One request's progress through a batch. Without a subclass it is one chunk of a prefill.

    The engine calls `ask_for_masks`, `await_masks` and `start`. It then calls `schedule` before
    each pass and `post_process` after it, until there is a reply, and `finish` at the end.
    """

    order: ClassVar = 2
    """The sort key within a pass, which keeps rows of one kind adjacent, so they need no copy."""

    request: PassRequest
    table: BlockTable
    max_length: int
    """The most tokens that the session will hold while the request runs."""
    processor: Processor | None = None

    def __post_init__(self) -> None:
        self.span: Span
        """The request's tokens in the current pass."""
        self.rows: VerifyRows | DraftRows | None = None
        """How to sample the logits of `span`, if it has any."""
        self.reply: Reply | None = None
        self.reused = 0
        self.head_tokens = 0
        """How many tokens the model's own head should draft after each pass."""
        self._masks = self.processor.masks if self.processor else None
        self._committed = self.request.keep + len(self.request.tokens)

    def ask_for_masks(self) -> None:
        """Start computing the grammar masks that the first pass needs."""

    def await_masks(self) -> bool:
        """Return whether the first pass has its grammar masks. If it has not, set the reply."""
        try:
            if self._masks and not self._masks.are_ready():
                self.reply = Unprepared()
        except BadRequest as error:
            self.reply = Refusal(str(error))
        return self.reply is None

    def start(self, kv: KvCache) -> None:
        """Roll the session's KV back, and set `span` to the tokens that the prefix cache lacks."""
        table, request = self.table, self.request
        tokens, logit_rows = kv.roll_back(table, request.keep) + request.tokens, 0
        if self.rows:
            tokens += self.rows.guesses
            logit_rows = len(self.rows.guesses) + 1
        found = kv.share(table, len(table.tokens), tokens[: len(tokens) - logit_rows])
        self.span = Span(tokens[found:], len(table.tokens), table.pages, logit_rows)
        self._first_span = self.span
        self.reused = max(0, self.span.start - request.keep)
        if not self.span.tokens:  # The pool had every page of a prefill's chunk.
            self.reply = Done()

    def schedule(self) -> bool:
        """Return whether the request is in the next pass, with `span` and `rows` set for it."""
        return self.reply is None

    @property
    def may_miss(self) -> bool:
        """Whether a miss can still answer the request. One that keeps no tokens never misses."""
        return self.request.keep > 0 and self.span is self._first_span

    def _edits(self, drafted: list[int], guesses: list[int]) -> Edits | None:
        return self.processor.edits(drafted, guesses) if self.processor else None

    def post_process(self) -> None:
        """Take in the results of the pass, and set the reply if no further pass is needed."""
        self.reply = Done()

    def finish(self, kv: KvCache) -> None:
        """Record what the passes left in the KV. Until here the block table lists none of it, so
        a pass that raises leaves the session at its `keep`, and the request can be sent again.
        """
        if isinstance(self.reply, (Done, VerifyReply, DecodeReply, DraftReply)):
            self.reply.reused = self.reused
            self.table.tokens += self._first_span.tokens
            self._settle(kv)
            kv.share(self.table, self._committed)
        else:
            kv.release(self.request.session)

    def _settle(self, kv: KvCache) -> None:
        """Correct the block table where the KV no longer holds the tokens of the first pass."""
