"""A pass's tokens, positions and page tables on the GPU, at fixed addresses for CUDA graphs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdcp_models.backends.batch import batch_of
from sdcp_models.backends.runner import Span, positions_of, tokens_of
from sdcp_models.device_copies import staged
from sdcp_models.kv.pages import PAGE_TOKENS

MAX_PASS_ROWS = 1024
_WORDS_A_ROW = 8


class Tables(NamedTuple):
    tokens: Tensor
    positions: Tensor
    row_pages: Tensor
    """The page that takes each row's keys and values; -1 for a row of padding."""
    selected: Tensor
    groups: Tensor
    """The groups of rows for attention, padded with empty groups to one for each row."""
    pages: Tensor


class TableBuffer:
    def __init__(self, pages_total: int, group_rows: int, device: torch.device) -> None:
        self._group_rows = group_rows
        # A pass's sessions fit in the pool together, even if they share no page.
        words = _WORDS_A_ROW * MAX_PASS_ROWS + pages_total
        self._buffer = torch.zeros(words, dtype=torch.long, device=device)

    def fill(self, spans: Sequence[Span], rows: int, drawn: Tensor | None = None) -> Tables:
        """Pad the spans to `rows` and send them, in one copy that nothing waits for."""
        batch = batch_of(spans, self._group_rows)
        # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
        stride = rows + rows % 2
        words = np.zeros(_WORDS_A_ROW * stride + len(batch.pages), np.int64)
        words[2 * stride : 3 * stride] = -1
        row_pages = [span.pages[at // PAGE_TOKENS] for span in spans for at in positions_of([span])]
        columns = [tokens_of(spans), positions_of(spans), row_pages, batch.selected.tolist()]
        for index, column in enumerate([*columns, batch.groups.view(np.int64).tolist()]):
            words[index * stride :][: len(column)] = column
        words[_WORDS_A_ROW * stride :] = batch.pages
        buffer = self._buffer
        buffer[: len(words)].copy_(staged(words, torch.long, buffer.device), non_blocking=True)
        if drawn is not None:
            buffer[: len(drawn)] = drawn
        return Tables(
            tokens=buffer[:rows],
            positions=buffer[stride : stride + rows],
            row_pages=buffer[2 * stride : 2 * stride + rows],
            selected=buffer[3 * stride : 3 * stride + len(batch.selected)],
            groups=buffer[4 * stride : _WORDS_A_ROW * stride],
            pages=buffer[_WORDS_A_ROW * stride :],
        )
