"""Our sampling and acceptance rules, as a vLLM worker runs them in place of its own sampler."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from sdcp_models.interface.messages import Refusal, VerifyReply
from sdcp_models.sampling.rows import VerifyRows
from sdcp_models.sampling.sampler import fetch, sample

# Logits are computed for about this many rows at a time, since vLLM set no memory aside for more.
_ROWS_AT_ONCE = 512


class Order(NamedTuple):
    """What the worker does for one request in one step."""

    drafts: list[int]
    """The drafted tokens that the step computes."""
    rows: VerifyRows | None = None
    computed_rows: int = 0
    """The number of `rows` that the step computes. Where a draft goes on past the step, it lacks
    the last, which would follow the last guess.
    """
    next_token: int | None = None
    """The token that follows a prefill that samples nothing."""
    is_mid_prefill: bool = False

    @property
    def verdict(self) -> VerifyReply | Refusal | None:
        return self.rows.verdict if self.rows else None

    def emitted(self) -> list[int]:
        """Return the tokens that vLLM adds to its request. It takes the other drafts back."""
        if self.is_mid_prefill:
            return []
        if not (self.rows and isinstance(verdict := self.verdict, VerifyReply)):
            return [self.next_token or 0]
        if verdict.accepted == self.computed_rows:
            return [*self.drafts, self.rows.guesses[-1]]
        return [*self.drafts[: verdict.accepted], verdict.token]


def judge(
    orders: Sequence[Order], ends: Sequence[int], logits_at: Callable[[list[int]], Tensor]
) -> None:
    """Set each order's verdict. `ends` says where each request's tokens end in the batch."""
    queued = []
    for batch, places in _groups(orders, ends):
        logits = logits_at(places)
        queued.append(sample(logits, batch))
    if queued:
        fetch(queued, logits.device)


def _groups(
    orders: Sequence[Order], ends: Sequence[int]
) -> Iterator[tuple[list[VerifyRows], list[int]]]:
    batch, places = list[VerifyRows](), list[int]()
    for order, end in zip(orders, ends, strict=True):
        if order.rows:
            batch.append(order.rows)
            places += range(end - order.computed_rows, end)
            if order.computed_rows == len(order.rows.guesses):
                places.append(end - 1)  # Any logits do for the missing row, whose token is unused.
        if len(places) >= _ROWS_AT_ONCE:
            yield batch, places
            batch, places = [], []
    if batch:
        yield batch, places
