"""The memory of the paged KV pool, and the stages that write and read it."""

import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sdcp_models.backends.cpu.codegen.intrinsics import LANES
from sdcp_models.backends.cpu.codegen.layout import Floats, Format, Op, Stage, allocate, round_up
from sdcp_models.backends.cpu.codegen.tile import ELEMENT_BITS
from sdcp_models.backends.transformers_model import AttentionLayer
from sdcp_models.kv.pages import PAGE_TOKENS

LAYOUT = "cpu-1"
"""The name of the CPU's KV page layout. It keys stored pages, so change it with the layout."""

_SKEW_BYTES = 4096
"""Padding after a large page, so that one head's pages do not compete for the same cache sets."""

_READY_SHARE = 0.25
"""The share of the KV pool that is paged in at start-up, to spare a failover page faults."""


def page_bytes(layers: Sequence[AttentionLayer], format: Format) -> int:
    size = _content_bytes(layers, format)
    return size + _SKEW_BYTES if size >= 16 * _SKEW_BYTES else size


def _content_bytes(layers: Sequence[AttentionLayer], format: Format) -> int:
    columns = sum(2 * layer.kv_heads * round_up(layer.head_width, LANES) for layer in layers)
    return columns * PAGE_TOKENS * ELEMENT_BITS[format] // 8


class Pool:
    """The KV pool. A page is contiguous across layers, so unused pages take no physical memory."""

    def __init__(self, layers: Sequence[AttentionLayer], pages: int, format: Format) -> None:
        self.layers = layers
        self._format = format
        self._page_bytes = page_bytes(layers, format)
        self._memory = allocate(pages * self._page_bytes)
        self._memory[: int(_READY_SHARE * len(self._memory)) : mmap.PAGESIZE] = 0
        self.content_bytes = _content_bytes(layers, format)
        self._pages = self._memory.reshape(pages, -1)[:, : self.content_bytes]

    def read(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        return [self._pages[page] for page in pages]

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        for page, content in zip(pages, contents.reshape(len(pages), -1), strict=True):
            self._pages[page] = content

    def stages(
        self,
        index: int,
        queries: Floats,
        keys: Floats,
        values: Floats,
        target: Floats,
        rotary: Floats | None = None,
    ) -> list[Stage]:
        """Return one layer's attention stages, for blocked activations with heads padded to 16."""
        layer = self.layers[index]
        shared = {
            "pool": self._memory[_content_bytes(self.layers[:index], self._format) :],
            "format": self._format,
            "page_bytes": self._page_bytes,
            "rotary": rotary if layer.has_rope else None,
            "heads": layer.heads,
            "kv_heads": layer.kv_heads,
            "head_width": round_up(layer.head_width, LANES),
            "window": layer.window,
            "scaling": layer.scaling,
        }
        return [
            shared | {"op": Op.STORE_KV, "source": keys, "values": values},
            shared | {"op": Op.ATTEND, "source": queries, "target": target},
        ]
