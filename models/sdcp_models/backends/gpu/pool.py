"""The KV pool in the GPU's memory, and the copies of its pages to and from the host."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from sdcp_models.backends.runner import Span
from sdcp_models.backends.transformers_model import AttentionLayer
from sdcp_models.device_copies import download, staged
from sdcp_models.kv.pages import PAGE_TOKENS

LAYOUT = "gpu-1"
"""The name of the GPU's KV page layout. It keys stored pages, so change it with the layout."""


def page_bytes(layers: Sequence[AttentionLayer], dtype: torch.dtype) -> int:
    return sum(map(_elements, layers)) * dtype.itemsize


def _elements(layer: AttentionLayer) -> int:
    return layer.kv_heads * 2 * PAGE_TOKENS * layer.head_width


class Pool:
    """The GPU's KV pool. A page is contiguous across layers, so it moves in one copy, through
    pinned memory on a separate stream. A pass waits only for the copies of pages that it uses.
    """

    def __init__(
        self, layers: list[AttentionLayer], pages: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layers = layers
        self.pages = pages
        self.device = device
        starts = [0, *accumulate(map(_elements, layers))]
        memory = torch.empty(pages, starts.pop(), dtype=dtype, device=device)
        self.of_layer = [memory[:, start:] for start in starts]
        self._bytes = memory.view(torch.uint8)
        self._streams = torch.get_device_module(device)
        self._copies = self._streams.Stream(device)
        self._arriving: set[int] = set()

    def read(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        self._copies.wait_stream(self._streams.current_stream(self.device))
        with self._streams.stream(self._copies):
            return download([self._bytes[page] for page in pages], self.device)

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        """Start copying the pages to the GPU, and return once they are in pinned memory."""
        source = staged(contents, torch.uint8, self.device).view(len(pages), -1)
        self._copies.wait_stream(self._streams.current_stream(self.device))
        with self._streams.stream(self._copies):
            for page, content in zip(pages, source, strict=True):
                self._bytes[page].copy_(content, non_blocking=True)
        self._arriving.update(pages)

    def await_pages(self, spans: Sequence[Span]) -> None:
        """Make the GPU, and not the host, wait for any of the spans' pages still being copied."""
        if self._arriving and not all(self._arriving.isdisjoint(span.pages) for span in spans):
            self._streams.current_stream(self.device).wait_stream(self._copies)
            self._arriving.clear()
