"""The work for a verify request: one pass over the draft, which the acceptance rule then judges.

A request with branches is a draft tree, which has a second chance where its drafter was unsure.
A branch is one token that stands in for the draft's token at some place. It is one more row of
the pass, at that position, and sees the draft's tokens before it. If the target rejects the draft
there and picks the branch's token, the branch's row already has the logits for the token after it,
so the round yields one token more.

The target picks its tokens under rules 1 and 65280 without regard to the draft, so a branch changes
only how many of them one pass yields. Rule 2 draws from what the draft left over, and takes none.

A branch's keys and values would overwrite the draft's, so it gets a page of its own, to which the
runner copies the earlier positions. A branch that wins gives that page to its session.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from sdcp_models.backends.runner import Span
from sdcp_models.engine.work import Work
from sdcp_models.interface.messages import VerifyReply, VerifyRequest
from sdcp_models.kv.block_tables import KvCache
from sdcp_models.kv.pages import PAGE_TOKENS, PageAllocator
from sdcp_models.sampling.rows import VerifyRows
from sdcp_models.sampling.sampler import fetch, sample


class Verifying(Work):
    order = 0
    request: VerifyRequest
    rows: VerifyRows
    branches: dict[int, Span]
    """The span of each branch that is in the pass, by its index in the request's list."""
    branch_logits: Tensor
    """The logits of each branch, which the pass sets. Only a winning branch's row is sampled."""

    def ask_for_masks(self) -> None:
        if self._masks:
            draft = self.request.draft
            branches = [[*draft[:place], token] for place, token in self.request.branches]
            self._masks.ask([], [draft, *branches])

    def start(self, kv: KvCache) -> None:
        request, self.branches = self.request, {}
        self.rows = VerifyRows(
            request.rule,
            request.draft,
            request.sampling,
            request.token_draws,
            request.noise_keys,
            self._edits([], request.draft),
            accept_draws=request.accept_draws,
            q=request.q,
            logprobs=request.logprobs,
        )
        super().start(kv)

    @contextmanager
    def branch_pages(self, pages: PageAllocator) -> Iterator[None]:
        """Lend each branch a page. A branch for which the pool has none is left out."""
        for number, (place, token) in enumerate(self.request.branches):
            if (page := pages.allocate()) is not None:
                position = self._committed + place
                *shared, parent = self.table.pages[: position // PAGE_TOKENS + 1]
                self.branches[number] = Span([token], position, [*shared, page], 1, parent)
        try:
            yield
        finally:
            pages.free([span.pages[-1] for span in self.branches.values()])

    def post_process(self) -> None:
        self.reply = reply = self.rows.verdict
        if self.branches and isinstance(reply, VerifyReply):
            for row, number in enumerate(self.branches):
                if self.request.branches[number] == (reply.accepted, reply.token):
                    self._follow(number, self.branch_logits[row : row + 1], reply)
                    break

    def _follow(self, branch: int, logits: Tensor, reply: VerifyReply) -> None:
        """Accept the branch's token, which the target picked too, and add the token after it."""
        path = [*self.request.draft[: reply.accepted], reply.token]
        noise_keys = self.request.noise_keys[len(path) :][:1]
        edits = self._edits(path, [])
        row = replace(self.rows, guesses=[], noise_keys=noise_keys, edits=edits)
        fetch([sample(logits, [row])], logits.device)
        # The text may end at the branch's token, so an error after it is left for the next round.
        if isinstance(last := row.verdict, VerifyReply):
            reply.accepted, reply.token, reply.branch = len(path), last.token, branch
            reply.logprob_ids += last.logprob_ids
            reply.logprob_values += last.logprob_values

    def _settle(self, kv: KvCache) -> None:
        if isinstance(self.reply, VerifyReply) and self.reply.branch is not None:
            span = self.branches[self.reply.branch]
            kv.take_branch(self.table, span.start, span.tokens[0], span.pages[-1])
