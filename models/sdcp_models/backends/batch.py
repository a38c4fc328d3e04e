"""A pass's spans as the tables that attention kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdcp_models.backends.runner import Span

GROUP = np.dtype([("row", "i8"), ("rows", "i8"), ("position", "i8"), ("first_page", "i8")])
"""The record of a group: consecutive rows of one span, and the unit of work for attention.
`first_page` is where the span's pages start in `Batch.pages`.
"""


class Batch(NamedTuple):
    rows: int
    groups: NDArray[np.void]
    pages: NDArray[np.int64]
    selected: NDArray[np.int64]
    """The rows that need logits."""
    parent_pages: NDArray[np.int64]
    """The `parent_page` of each group's span, or -1 where there is none."""


def batch_of(spans: Sequence[Span], group_rows: int) -> Batch:
    rows = 0
    groups: list[tuple[int, int, int, int]] = []
    pages: list[int] = []
    selected: list[int] = []
    parents: list[int] = []
    for span in spans:
        length = len(span.tokens)
        for first in range(0, length, group_rows):
            size = min(group_rows, length - first)
            groups.append((rows + first, size, span.start + first, len(pages)))
            parents.append(-1 if span.parent_page is None else span.parent_page)
        pages += span.used_pages
        rows += length
        selected += range(rows - span.logit_rows, rows)
    tables = (np.array(values, np.int64) for values in (pages, selected, parents))
    return Batch(rows, np.array(groups, GROUP), *tables)
