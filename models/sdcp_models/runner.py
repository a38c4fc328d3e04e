"""What the engine needs from a device: ragged forward passes over a paged KV pool."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sdcp_models.sampling import Logits

MAX_PASS_ROWS = 240
"""Bounds a pass's activations. So many rows are far past the point where weights cost time."""


@dataclass(frozen=True, slots=True)
class Span:
    """One session's share of a pass: `tokens` at positions from `start` on."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    """The session's pages in order, enough for all positions up to the span's last."""
    logit_rows: int
    """How many of the last tokens need logits."""


class Runner(Protocol):
    def forward(self, spans: Sequence[Span]) -> Logits:
        """Write the spans' keys and values, and return their logit rows in order.

        The spans have 1 to MAX_PASS_ROWS tokens between them.
        """
        ...

    def read_page(self, page: int) -> NDArray[np.uint8]:
        """Valid until the page is next written."""
        ...

    def write_page(self, page: int, content: NDArray[np.uint8]) -> None: ...


@dataclass(frozen=True, slots=True)
class LoadedModel:
    runner: Runner
    weights_digest: str
    tokenizer_digest: str
    vocab: int
    context: int
    """The longest sequence that both the model and the pool can hold."""
    pages_total: int
    weight_bytes: int
    page_bytes: int
    kv_format: str
    """Two models can exchange pages if these are equal."""


def forward_all(runner: Runner, spans: Sequence[Span]) -> Logits:
    """`runner.forward` for spans of any length."""
    parts = [runner.forward(part) for part in _passes(spans)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _passes(spans: Sequence[Span]) -> Iterator[list[Span]]:
    current: list[Span] = []
    room = MAX_PASS_ROWS
    for span in spans:
        first, length = 0, len(span.tokens)
        while first < length:
            if not room:
                yield current
                current, room = [], MAX_PASS_ROWS
            stop = min(length, first + room)
            logit_rows = max(0, stop - max(first, length - span.logit_rows))
            current.append(
                Span(span.tokens[first:stop], span.start + first, span.pages, logit_rows)
            )
            room -= stop - first
            first = stop
    yield current
