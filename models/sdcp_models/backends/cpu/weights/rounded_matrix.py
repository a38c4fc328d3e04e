"""Weight matrices for the dot product instructions, in the panels that dot_tile.py reads."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from sdcp_models.backends.cpu.codegen.dot_tile import INT8_BLOCK_BYTES
from sdcp_models.backends.cpu.codegen.host import PANEL_COLUMNS
from sdcp_models.backends.cpu.codegen.intrinsics import LANES
from sdcp_models.backends.cpu.codegen.layout import Floats, Format, Op, Stage, round_up
from sdcp_models.backends.cpu.codegen.rounding import BLOCK, WEIGHT_OFFSET, round_weights
from sdcp_models.backends.cpu.codegen.tile import HALF
from sdcp_models.backends.cpu.weights.matrix import Arena, Matrix

_HADAMARD = torch.tensor(reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6), dtype=torch.float32)


class RoundedMatrix(Matrix):
    """A matrix whose products need their activations rounded first."""

    depth_multiple = BLOCK

    def __init__(self, weight: torch.Tensor, arena: Arena, block_bytes: int) -> None:
        self.columns, self.depth = weight.shape
        self.width = round_up(self.columns, PANEL_COLUMNS)
        self._shape = self.width // PANEL_COLUMNS, round_up(self.depth, BLOCK) // BLOCK
        self.memory = arena.take(self._shape[0] * self._shape[1] * block_bytes)

    def rounding(self, source: Floats, spare: Floats) -> list[Stage]:
        buffers = {"source": source, "target": spare, "width": round_up(self.depth, LANES)}
        return [{"op": Op.ROUND, "format": self.format, **buffers}]

    def _panel(self, weight: torch.Tensor, panel: int) -> torch.Tensor:
        """Return one panel's weights as `[columns][blocks][64]`, padded with zeros."""
        part = weight.detach()[panel * PANEL_COLUMNS :][:PANEL_COLUMNS]
        padded = pad(part, (0, -self.depth % BLOCK, 0, PANEL_COLUMNS - len(part)))
        return padded.contiguous().view(PANEL_COLUMNS, -1, BLOCK)


class Int8Matrix(RoundedMatrix):
    format = Format.INT8

    def __init__(self, weight: torch.Tensor, arena: Arena) -> None:
        super().__init__(weight, arena, INT8_BLOCK_BYTES)
        integers, scales = np.split(
            self.memory.reshape(*self._shape, -1), [BLOCK * PANEL_COLUMNS], 2
        )
        self._words = integers.view(np.uint32).reshape(*self._shape, -1, PANEL_COLUMNS)
        self._scales = scales.view(np.uint16).reshape(*self._shape, HALF, 2)
        for panel, (words, own) in enumerate(zip(self._words, self._scales, strict=True)):
            round_weights(self._panel(weight, panel).float().numpy(), words, own)

    def look_up(self, ids: Sequence[int]) -> Floats:
        panels, columns = np.divmod(ids, PANEL_COLUMNS)
        stored = np.ascontiguousarray(self._words[panels, :, :, columns]).view(np.uint8)
        integers = torch.from_numpy((stored - WEIGHT_OFFSET).view(np.int8))
        scales = self._scales[panels, :, columns % HALF, columns // HALF]
        # These sums of integers are exact, so they do not depend on how torch orders them.
        rows: Floats = (integers.float() @ _HADAMARD).numpy() * _widened(scales)[..., None]
        return rows.reshape(len(ids), -1)[:, : self.depth]


class PairedMatrix(RoundedMatrix):
    """A bfloat16 weight matrix that stores each column's consecutive weights in pairs."""

    format = Format.BFLOAT16_PAIRS

    def __init__(self, weight: torch.Tensor, arena: Arena) -> None:
        super().__init__(weight, arena, 2 * BLOCK * PANEL_COLUMNS)
        self._pairs = self.memory.view(np.int32).reshape(self._shape[0], -1, PANEL_COLUMNS)
        for panel, pairs in enumerate(torch.from_numpy(self._pairs)):
            pairs[:] = self._panel(weight, panel).bfloat16().flatten(1).view(torch.int32).T

    def look_up(self, ids: Sequence[int]) -> Floats:
        panels, columns = np.divmod(ids, PANEL_COLUMNS)
        stored = np.ascontiguousarray(self._pairs[panels, :, columns]).view(np.uint16)
        return _widened(stored)[:, : self.depth]


def _widened(bfloat16_bits: NDArray[np.uint16]) -> Floats:
    return (bfloat16_bits.astype(np.uint32) << 16).view(np.float32)
