"""Draft trees: branches that give a draft a second chance where its drafter was unsure.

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
from dataclasses import dataclass, field, replace

from torch import Tensor

from sdcp_models.backends.runner import Span
from sdcp_models.engine.verifying import Verifying
from sdcp_models.interface.messages import VerifyReply
from sdcp_models.kv.block_tables import KvCache
from sdcp_models.kv.pages import PAGE_TOKENS, PageAllocator
from sdcp_models.sampling.sampler import fetch, sample


@dataclass(slots=True)
class Branch:
    number: int
    """The branch's index in its request's list."""
    span: Span
    logits: Tensor = field(init=False)
    """The branch's one row, which the pass sets. It is sampled only if the branch wins."""


class VerifyingTree(Verifying):
    """The work for a verify request that has branches."""

    branches: list[Branch]
    _winner: Branch | None = None

    @contextmanager
    def branch_pages(self, pages: PageAllocator) -> Iterator[None]:
        """Lend each branch a page. A branch for which the pool has none is left out."""
        self.branches = []
        for number, (place, token) in enumerate(self.request.branches):
            if (page := pages.allocate()) is not None:
                position = self._committed + place
                *shared, parent = self._table.pages[: position // PAGE_TOKENS + 1]
                span = Span([token], position, [*shared, page], 1, parent_page=parent)
                self.branches.append(Branch(number, span))
        try:
            yield
        finally:
            pages.free([branch.span.pages[-1] for branch in self.branches])

    def post_process(self) -> None:
        super().post_process()
        if isinstance(reply := self.reply, VerifyReply):
            for branch in self.branches:
                if self.request.branches[branch.number] == (reply.accepted, reply.token):
                    self._follow(branch, reply)
                    break

    def _follow(self, branch: Branch, reply: VerifyReply) -> None:
        """Accept the branch's token, which the target picked too, and add the token after it."""
        path = [*self.request.draft[: reply.accepted], reply.token]
        noise_keys = self.request.noise_keys[len(path) :][:1]
        row = replace(self.rows, guesses=[], noise_keys=noise_keys, drafted=path)
        fetch([sample(branch.logits[None], [row])], branch.logits.device)
        # The text may end at the branch's token, so an error after it is left for the next round.
        if isinstance(last := row.verdict, VerifyReply):
            self._winner = branch
            reply.accepted, reply.token, reply.branch = len(path), last.token, branch.number
            reply.logprob_ids += last.logprob_ids
            reply.logprob_values += last.logprob_values

    def _settle(self, kv: KvCache) -> None:
        if self._winner:
            span = self._winner.span
            kv.take_branch(self._table, span.start, span.tokens[0], span.pages[-1])
