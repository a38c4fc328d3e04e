"""A paged KV pool on top of llama.cpp's sequences, so that the engine treats it like its own.

The engine thinks in pages, which sessions share and which outlive them. llama.cpp keeps a token's
cell only while a sequence has it, and has few sequences. So each sequence here notes which pages it
holds, and all the holders of a page share its cells. Before a pass, each span gets a sequence with
exactly its pages, which is usually the one from its last pass, unchanged.

A page that no sequence holds is kept as a saved state in host memory. That is how pages arrive
from the cache, and where they go when their sequence is needed for another session.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp_models.backends.llamacpp.context import END, Context
from sdcp_models.backends.runner import Span
from sdcp_models.kv.pages import PAGE_TOKENS


@dataclass(slots=True)
class _Page:
    index: int
    """The page's place in the block table of any session that has it."""
    holders: set[int] = field(default_factory=set)

    @property
    def positions(self) -> tuple[int, int]:
        return self.index * PAGE_TOKENS, (self.index + 1) * PAGE_TOKENS


class LlamaRunner:
    def __init__(self, context: Context) -> None:
        self.max_rows = context.max_rows
        self._context = context
        self._resident: dict[int, _Page] = {}
        self._saved: dict[int, NDArray[np.uint8]] = {}
        # This maps each sequence to its pages. The least recently used sequence comes first.
        self._held = OrderedDict((number, set[int]()) for number in range(context.sequences))

    def forward(self, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        assert drawn is None, "this runner does not run ahead"
        most = self._context.sequences
        parts = [self._decode(spans[first : first + most]) for first in range(0, len(spans), most)]
        return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def read(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        return [self._saved[page] if page in self._saved else self._save(page) for page in pages]

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        for page, state in zip(pages, np.split(contents, len(pages)), strict=True):
            self._saved[page] = state.copy()

    def discard(self, page: int) -> None:
        self._saved.pop(page, None)
        for sequence in list(self._resident[page].holders) if page in self._resident else ():
            self._let_go(sequence, page)

    def _decode(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        sequences: list[int] = []
        for span in spans:
            sequences.append(self._choose_sequence(span, sequences))
            self._fill(sequences[-1], span)
        return self._context.decode(spans, sequences)

    def _choose_sequence(self, span: Span, taken: list[int]) -> int:
        """Pick a sequence that holds only the span's pages, and as much of its text as any."""
        own = set(span.pages)
        last = next((page for page in reversed(span.pages) if page in self._resident), None)
        holders = set() if last is None else self._resident[last].holders
        sequence = next((s for s in holders if s not in taken and self._held[s] <= own), None)
        if sequence is None:
            sequence = self._empty_sequence(taken)
        self._held.move_to_end(sequence)
        return sequence

    def _empty_sequence(self, taken: list[int]) -> int:
        free = [sequence for sequence in self._held if sequence not in taken]
        sequence = next((s for s in free if not self._held[s]), free[0])
        for page in list(self._held[sequence]):
            if self._resident[page].holders == {sequence}:
                self._saved[page] = self._save(page)
            self._let_go(sequence, page)
        return sequence

    def _fill(self, sequence: int, span: Span) -> None:
        """Give a llama.cpp sequence the span's pages, and cut it off where the span starts."""
        held = self._held[sequence]
        for index, page in enumerate(span.used_pages):
            if page in held:
                continue
            if resident := self._resident.get(page):
                self._context.copy(min(resident.holders), sequence, *resident.positions)
            elif page in self._saved:
                self._context.restore(sequence, self._saved[page])
                del self._saved[page]
            elif index * PAGE_TOKENS < span.start:
                raise RuntimeError(f"page {page} has no contents")
            self._resident.setdefault(page, _Page(index)).holders.add(sequence)
            held.add(page)
        # Another holder of a page that is about to change would keep its old cells.
        for page in span.used_pages[span.start // PAGE_TOKENS :]:
            for other in self._resident[page].holders - {sequence}:
                self._let_go(other, page)
        self._context.remove(sequence, span.start, END)

    def _save(self, page: int) -> NDArray[np.uint8]:
        resident = self._resident[page]
        return self._context.save(min(resident.holders), *resident.positions)

    def _let_go(self, sequence: int, page: int) -> None:
        resident = self._resident[page]
        self._context.remove(sequence, *resident.positions)
        self._held[sequence].remove(page)
        resident.holders.remove(sequence)
        if not resident.holders:
            del self._resident[page]
