"""What a session's logits processors do to some rows of logits, as plain data.

`processors` works that out from the session's tokens. It is applied where the logits are, which
for vLLM is another process, with no grammar and no text.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models.device_copies import upload
from sdcp_models.interface.messages import Refusal, SamplingParams


class Penalties(NamedTuple):
    ids: NDArray[np.int64]
    amounts: NDArray[np.float32]
    """For each row, the divisor of each id's logit and then what is subtracted from it."""


@dataclass(frozen=True, slots=True)
class Edits:
    if_empty: Refusal
    """The error to give if the first row is left with no token."""
    allowed: NDArray[np.uint8] | None
    """Each row's grammar mask, with a bit for each token, the lowest bit first."""
    stop: list[int]
    rows_without_stop: int
    bias: dict[int, float]
    penalties: Penalties | None
    closing: dict[int, int]
    """The one token that is left to each of these rows, which are past the reasoning budget."""
    min_p: float

    def part(self, start: int, stop: int) -> Self:
        own, penalties = slice(start, stop), self.penalties
        return replace(
            self,
            allowed=None if self.allowed is None else self.allowed[own],
            rows_without_stop=self.rows_without_stop - start,
            penalties=penalties and Penalties(penalties.ids, penalties.amounts[own]),
            closing={row - start: t for row, t in self.closing.items() if start <= row < stop},
        )

    def is_forced(self, row: int) -> bool:
        """Return whether the grammar allows the row only one token."""
        return self.allowed is not None and int.from_bytes(self.allowed[row].data).bit_count() == 1

    def apply(self, logits: Tensor, params: SamplingParams | None) -> None:
        """Change the rows in place, in vLLM's order. Without `params`, min-p is left out."""
        device = logits.device
        if self.allowed is not None:
            bits = upload([1 << bit for bit in range(8)], torch.uint8, device)
            forbidden = upload(self.allowed, torch.uint8, device)[..., None] & bits == 0
            logits.masked_fill_(forbidden.flatten(1)[:, : logits.shape[1]], -math.inf)
        if self.rows_without_stop > 0:
            stop = upload(self.stop, torch.long, device)
            logits[: min(self.rows_without_stop, len(logits))].index_fill_(1, stop, -math.inf)
        if self.bias:
            bias = upload(list(self.bias.values()), torch.float32, device).expand(len(logits), -1)
            logits.index_add_(1, upload(list(self.bias), torch.long, device), bias)
        if self.penalties:
            columns = upload(self.penalties.ids, torch.long, device)
            scales, costs = upload(self.penalties.amounts, torch.float32, device).unbind(1)
            values = logits.index_select(1, columns)
            values = torch.where(values > 0, values / scales, values * scales)
            logits.index_copy_(1, columns, values - costs)
        for row, token in self.closing.items():
            # A grammar forbids the markup in the middle of a character. It then comes later.
            kept = logits[row, token].clone()
            logits[row].masked_fill_(kept.isfinite(), -math.inf)
            logits[row, token] = kept
        if self.min_p and params:
            least = logits.amax(1, keepdim=True) + params.temperature * math.log(self.min_p)
            logits.masked_fill_(logits < least, -math.inf)
