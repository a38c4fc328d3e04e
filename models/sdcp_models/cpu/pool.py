"""The memory of the paged KV pool, and the stages that write and read it."""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdcp_models.architecture import AttentionLayer
from sdcp_models.cpu.intrinsics import LANES, LINE_BYTES
from sdcp_models.cpu.layout import Floats, Op, allocate, round_up

LAYOUT = "cpu-1/float32"
"""Stored pages are found by this, so any change to a page's bytes needs a new one."""

_SKEW_BYTES = 4096
"""Added to a large page, so that one head's pages do not all compete for the same cache sets."""

_READY_SHARE = 0.25
"""Faulted in at the start, so that a standby's first failover does not wait for the kernel."""


def page_bytes(layers: Sequence[AttentionLayer]) -> int:
    size = sum(map(_layer_bytes, layers))
    return size + _SKEW_BYTES if size >= 16 * _SKEW_BYTES else size


def _layer_bytes(layer: AttentionLayer) -> int:
    return layer.kv_heads * 2 * round_up(layer.head_width, LANES) * LINE_BYTES


class Pool:
    """Float32 keys and values. A page is contiguous across layers, so use touches few pages."""

    def __init__(self, layers: Sequence[AttentionLayer], pages: int) -> None:
        self.layers = layers
        self._page_bytes = page_bytes(layers)
        self._memory = allocate(pages * self._page_bytes)
        self._memory[: int(_READY_SHARE * len(self._memory)) : mmap.PAGESIZE] = 0
        self.content_bytes = sum(map(_layer_bytes, layers))

    def read(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        return [self._page(page) for page in pages]

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        for page, content in zip(pages, contents.reshape(len(pages), -1), strict=True):
            self._page(page)[:] = content

    def _page(self, page: int) -> NDArray[np.uint8]:
        return self._memory[page * self._page_bytes :][: self.content_bytes]

    def stages(
        self,
        index: int,
        queries: Floats,
        keys: Floats,
        values: Floats,
        target: Floats,
        rotary: Floats | None = None,
    ) -> list[dict[str, Any]]:
        """Attention in layer `index`, on blocked activations whose heads are padded to 16."""
        layer = self.layers[index]
        shared = {
            "pool": self._memory[sum(map(_layer_bytes, self.layers[:index])) :],
            "page_bytes": self._page_bytes,
            "rotary": rotary,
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
