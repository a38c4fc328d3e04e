"""What the engine needs from a backend: ragged forward passes over a paged KV pool."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models.errors import ModelError
from sdcp_models.interface.grammar import GrammarCompiler
from sdcp_models.kv.block_tables import BlockTable
from sdcp_models.kv.pages import pages_for
from sdcp_models.sampling.rows import VerifyRows

CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class Span:
    """One session's share of a pass: `tokens` at positions from `start` on."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    """The session's pages in order, enough for all positions up to the span's last."""
    logit_rows: int
    """The number of the span's last tokens that need logits."""
    parent_page: int | None = None
    """For a one-token branch of a draft tree, the page from which the runner copies the earlier
    positions of the branch's own last page, after any earlier span has written them.
    """

    @property
    def used_pages(self) -> Sequence[int]:
        """The pages that hold the text up to the span's last token."""
        return self.pages[: pages_for(self.start + len(self.tokens))]


class Runner(Protocol):
    max_rows: int
    """The most tokens in one pass. This bounds the memory for activations, and is large enough that
    reading the weights is a small part of such a pass.
    """

    def forward(self, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        """Write the spans' keys and values, and return their float32 logit rows in order.

        The spans have 1 to `max_rows` tokens between them. `drawn` replaces those with tokens
        that only the device knows yet.
        """


class SessionSpan(NamedTuple):
    session: str
    table: BlockTable
    span: Span
    rows: VerifyRows | None
    may_miss: bool
    """Whether the caller can send the text again in chunks, if much of its KV is gone."""


class PoolCosts(NamedTuple):
    """The fields of `InfoReply` by which a scheduler counts what sessions take of the pool."""

    pool_tokens: int
    max_sessions: int = 0
    session_tokens: int = 0
    window_tokens: int = 0
    window_share: float = 0


class SessionRunner(ABC):
    """A backend that keeps each session's KV itself, and samples where its logits are.

    The engine's pages then hold nothing. They only record which prefixes are worth looking for.
    """

    max_rows: int
    pool_costs: PoolCosts
    head_tokens: int
    head_s: float

    @abstractmethod
    def run(self, batch: Sequence[SessionSpan], head_tokens: int) -> list[int]:
        """Compute the spans, set their rows' verdicts, and have the head draft `head_tokens`.

        Return how many of the tokens before each span had lost their KV. They are computed again,
        unless the span may miss and they are more than `max_rows`: that span is left out.
        """

    @abstractmethod
    def release(self, session: str) -> None: ...

    @abstractmethod
    def usage(self) -> float:
        """Return the share of the pool in use. Raise if the model can no longer run a pass."""


class PageStore(Protocol):
    """The KV pool, as the other levels of the cache see it."""

    def read(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        """Return each page's bytes, which are valid until that page is next written."""

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        """Fill the pages from `contents`, which holds their bytes end to end."""


@dataclass(frozen=True, slots=True)
class LoadOptions:
    """How a model is to be loaded. docs/models.md describes these as parameters."""

    kv_mb: float
    """The KV pool's size. With 0, it follows from the model and the free memory."""
    device: str = "cpu"
    threads: int = 0
    kv_share: float = 0
    others_mb: float = 0
    precision: str = "exact"
    """The arithmetic on a CPU: a value of `Precision`."""
    quantize: bool = False
    """Whether the weights may be rounded, as a drafter's may."""
    fuse: bool = True
    start_cache: str = ""
    engine: str = ""
    """The engine, as a value of `EngineName`. If it is empty, the checkpoint's format decides."""
    engine_args: str = ""
    vllm_python: str = ""
    head: str = ""
    """The folder of a draft head for vLLM to run. The model's own folder means its MTP layers."""


@dataclass(frozen=True, slots=True)
class LoadedModel:
    runner: Runner | SessionRunner
    pool: PageStore | None
    vocab: int
    context: int
    """The longest sequence that both the model and the pool can hold."""
    pages_total: int
    weight_bytes: int
    page_bytes: int
    """The size of one page's KV, or 0 if pages cannot leave the pool."""
    kv_format: str
    """The name of the pages' layout. Two models can exchange pages if their names are equal."""
    device: torch.device = CPU
    """The device that holds the runner's logits."""
    runs_ahead: bool = False
    """Whether a wait for the device costs so much that a draft's passes are all queued at once."""
    arithmetic: tuple[str, ...] = ()
    """The names of the engine, the device and the dtypes, which are part of a model's identity."""
    weights_digest: str = ""
    configuration_digest: str = ""
    tokenizer_digest: str = ""
    vocabulary_digest: str = ""
    grammars: GrammarCompiler | None = None
    runs_branches: bool = False
    """Whether the runner takes spans with a `parent_page`."""
    runs_on: str | None = None
    """The device that runs the passes, if it may differ from `device`."""
    on_discard: Callable[[int], None] = lambda _: None
    """A callback that the engine gives each page whose contents will never be read again."""
    check: Callable[[], None] = lambda: None
    """A health check, which raises if the model can no longer run a pass."""

    @property
    def logits_runner(self) -> Runner:
        if isinstance(self.runner, SessionRunner):
            raise ModelError("its engine runs only a target, and gives out no logits")
        return self.runner


def tokens_of(spans: Sequence[Span], drawn: Tensor | None = None) -> list[int]:
    return [token for span in spans for token in span.tokens] if drawn is None else drawn.tolist()


def positions_of(spans: Sequence[Span]) -> list[int]:
    return [span.start + i for span in spans for i in range(len(span.tokens))]


def forward_all(runner: Runner, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
    """Run spans of any length, in as many passes as the runner's `max_rows` requires."""
    size = runner.max_rows
    if sum(len(span.tokens) for span in spans) <= size:
        return runner.forward(spans, drawn)
    parts = [
        runner.forward(part, None if drawn is None else drawn[index * size :][:size])
        for index, part in enumerate(_passes(spans, size))
    ]
    return torch.cat(parts)


def _passes(spans: Sequence[Span], size: int) -> Iterator[list[Span]]:
    current: list[Span] = []
    room = size
    for span in spans:
        first, length = 0, len(span.tokens)
        while first < length:
            if not room:
                yield current
                current, room = [], size
            stop = min(length, first + room)
            logit_rows = max(0, stop - max(first, length - span.logit_rows))
            tokens, start = span.tokens[first:stop], span.start + first
            current.append(replace(span, tokens=tokens, start=start, logit_rows=logit_rows))
            room -= stop - first
            first = stop
    yield current
