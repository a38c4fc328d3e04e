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

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch import Tensor

from sdcp_models.backends.runner import Span
from sdcp_models.engine import verifying
from sdcp_models.interface.messages import SamplingParams, VerifyReply, VerifyRequest
from sdcp_models.kv.block_tables import BlockTable
from sdcp_models.kv.pages import PAGE_TOKENS, PageAllocator
from sdcp_models.sampling.processors import Processor
from sdcp_models.sampling.sampler import Decisions, collect


@dataclass(frozen=True, slots=True)
class Branch:
    line: int
    """Which of the pass's verify requests it belongs to."""
    number: int
    """Its place in that request's list."""
    span: Span


@contextmanager
def branches_of(
    requests: Sequence[VerifyRequest], tables: Sequence[BlockTable], pages: PageAllocator
) -> Iterator[list[Branch]]:
    """The requests' branches, each with a page for as long as this lasts. Those for which the pool
    has no page are left out.
    """
    branches = []
    for line, (request, table) in enumerate(zip(requests, tables, strict=True)):
        for number, (place, token) in enumerate(request.branches):
            if (page := pages.allocate()) is not None:
                position = request.keep + len(request.tokens) + place
                *shared, parent = table.pages[: position // PAGE_TOKENS + 1]
                span = Span([token], position, [*shared, page], 1, parent_page=parent)
                branches.append(Branch(line, number, span))
    try:
        yield branches
    finally:
        pages.free([branch.span.pages[-1] for branch in branches])


def follow(
    branch: Branch,
    logits: Tensor,
    request: VerifyRequest,
    processor: Processor | None,
    reply: VerifyReply,
) -> None:
    """If the target's own token in `reply` is the branch's, accept it, and add the next."""
    place, token = request.branches[branch.number]
    if reply.branch is not None or (reply.accepted, reply.token) != (place, token):
        return
    step = replace(request, draft=[], branches=[], noise_keys=request.noise_keys[place + 1 :][:1])
    processed = None
    if processor:
        processed, path = logits.clone(), [*request.draft[:place], token]
        processor.apply(processed, path, [], request.sampling or SamplingParams())
    decisions = Decisions(logits, verifying.row_table([step], logits.shape[1]), processed)
    (last,) = verifying.replies([step], [processor], collect([decisions], logits.device)[0])
    # The text may end at the branch's token, so an error after it is left for the next round.
    if isinstance(last, VerifyReply):
        reply.accepted, reply.token, reply.branch = place + 1, last.token, branch.number
        reply.logprob_ids += last.logprob_ids
        reply.logprob_values += last.logprob_values
