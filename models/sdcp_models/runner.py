"""What the engine needs from a device: ragged forward passes over a paged KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sdcp_models.sampling import Logits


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
        """Write the spans' keys and values, and return their logit rows in order."""
        ...


@dataclass(frozen=True, slots=True)
class LoadedModel:
    runner: Runner
    weights_digest: str
    tokenizer_digest: str
    vocab: int
    context: int
    """The longest sequence that both the model and the pool can hold."""
    pages_total: int
