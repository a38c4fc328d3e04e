"""bfloat16 weights in 12 bits each, with nothing lost: a pass reads a quarter less memory.

Nearly all of a column's exponents lie within 16 of its largest, so four bits hold them, and a
power of two for the column restores the rest. The one weight in several thousand that is smaller
still is listed apart, and the product is corrected for it.

Four weights along the depth share three 16-bit words. The first three keep their bfloat16
places, without the exponent's top four bits, and the fourth is spread over the gaps.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from sdcp_models.backends.cpu.codegen.host import PANEL_COLUMNS
from sdcp_models.backends.cpu.codegen.intrinsics import entry_point
from sdcp_models.backends.cpu.codegen.layout import Floats, Format, Output, Stage, round_up
from sdcp_models.backends.cpu.codegen.tile import FOURTH_WEIGHT, HALF, KEPT_BITS, SHARED_BITS
from sdcp_models.backends.cpu.weights.matrix import Arena, Matrix
from sdcp_models.backends.cpu.weights.rounded_matrix import RoundedMatrix

MAX_OUTLIER_SHARE = 1 / 500
"""The largest share of outlier weights at which the 12-bit format is still the faster."""

_BIAS = 127
# If a column's largest exponent is within this range, scaling by a power of two is exact.
_LOWEST_TOP, _HIGHEST_TOP = 16, _BIAS + 16

Bits = NDArray[np.uint16]
Depths = NDArray[np.uint32]


class NarrowMatrix(Matrix):
    format = Format.BFLOAT12

    def __init__(
        self, bits: Bits, tops: NDArray[np.int64], outliers: NDArray[np.int64], arena: Arena
    ) -> None:
        self.columns, self.depth = bits.shape
        self.width = round_up(self.columns, PANEL_COLUMNS)
        depth = round_up(self.depth, self.depth_multiple)
        self.memory = arena.take(self.width * depth * 3 // 2)
        panels = self.memory.view(np.uint16).reshape(self.width // PANEL_COLUMNS, -1)
        self._words, self._depths = self._arrange(panels, np.arange(depth, dtype=np.uint32))
        scale = np.where(tops > 0, 2.0 ** (tops - _BIAS), 0)
        padding = (0, self.width - self.columns)
        self._scale: Floats = np.pad(scale, padding).astype(np.float32)
        # An outlier is (column in its panel, depth, what the words hold, the true weight).
        self._outliers = np.zeros((int(outliers.sum()), 4), np.float32)
        self._starts = np.concatenate([[0], np.pad(outliers, padding).cumsum()])
        self._panel_starts = self._starts[::PANEL_COLUMNS].astype(np.float32)
        _pack(bits, tops, self._words, self._depths, self._outliers)

    @staticmethod
    def _arrange(panels: Bits, depths: Depths) -> tuple[Bits, Depths]:
        """View the words as `[panel][half][column][run][2][3]`, and the depths as `[run][2][4]`.

        A run is eight weights of a column: two sets of four, each in three words.
        """
        words = panels.reshape(len(panels), -1, 2, 3, HALF, 2)
        return words.transpose(0, 5, 4, 1, 2, 3), depths.reshape(-1, 2, 4)

    @classmethod
    def of(cls, weight: torch.Tensor, arena: Arena) -> Self | None:
        """Pack a weight matrix in 12 bits, or return None if it does not suit the format."""
        if weight.dtype != torch.bfloat16:
            return None
        bits = weight.detach().contiguous().view(torch.uint16).numpy()
        tops, outliers = _survey(bits)
        # Counts travel as float32, which is exact up to 2^24.
        if (tops < 0).any() or outliers.sum() > min(MAX_OUTLIER_SHARE * bits.size, 2**24):
            return None
        return cls(bits, tops, outliers, arena)

    def look_up(self, ids: Sequence[int]) -> Floats:
        rows = np.empty((len(ids), self._depths.size), np.float32)
        for row, token in zip(rows, ids, strict=True):
            panel, column = divmod(token, PANEL_COLUMNS)
            _unpack(self._words[panel, *divmod(column, HALF)], self._depths, row.view(np.uint32))
            listed = self._outliers[self._starts[token] : self._starts[token + 1]]
            row[listed[:, 1].astype(np.int64)] = listed[:, 3]
            row *= self._scale[token]
        return rows[:, : self.depth]

    def stage(self, source: Floats, target: Floats, output: Output) -> Stage:
        lists = {"outliers": self._outliers, "outlier_starts": self._panel_starts}
        return super().stage(source, target, output) | lists | {"scale": self._scale}


class NarrowPairedMatrix(NarrowMatrix, RoundedMatrix):
    """12-bit weights for the bfloat16 dot product, which takes a column's weights in pairs."""

    format = Format.BFLOAT12_PAIRS

    @staticmethod
    def _arrange(panels: Bits, depths: Depths) -> tuple[Bits, Depths]:
        words = panels.reshape(len(panels), -1, 2, 3, HALF, 2)
        return words.transpose(0, 2, 4, 1, 5, 3), depths.reshape(-1, 4, 2).swapaxes(1, 2).copy()


@entry_point(nogil=True)
def _survey(bits: Bits) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Find each column's top exponent (0 if all zero, -1 if unusable), and count its outliers."""
    tops, outliers = np.zeros(len(bits), np.int64), np.zeros(len(bits), np.int64)
    for column in range(len(bits)):
        weights, largest = bits[column], np.uint16(0)
        for k in range(len(weights)):
            largest = max(largest, np.uint16(weights[k] & 0x7FFF))
        if largest:
            top = int(largest) >> 7
            tops[column] = top if _LOWEST_TOP <= top <= _HIGHEST_TOP else -1
            least, count = np.uint16(max(top - 15, 0) << 7), 0
            for k in range(len(weights)):
                count += int(np.uint16(weights[k] & 0x7FFF) < least)
            outliers[column] = count
    return tops, outliers


@entry_point(nogil=True)
def _pack(
    bits: Bits, tops: NDArray[np.int64], words: Bits, depths: Depths, outliers: Floats
) -> None:
    codes = np.zeros(depths.size, np.uint16)
    as_bits = np.zeros(1, np.uint32)
    as_float = as_bits.view(np.float32)
    listed = 0
    for column in range(len(bits)):
        if not tops[column]:
            continue
        panel, place = divmod(column, PANEL_COLUMNS)
        weights, least = bits[column], (tops[column] - 15) << 7
        for k in range(len(weights)):
            codes[k] = weights[k] & 0x8000 | max((weights[k] & 0x7FFF) - least, 0)
        for k in range(len(weights)):
            if weights[k] & 0x7FFF < least:
                outliers[listed, 0], outliers[listed, 1] = place, k
                as_bits[0] = (codes[k] | SHARED_BITS) << 16
                outliers[listed, 2] = as_float[0]
                as_bits[0] = np.int64(weights[k]) << 16
                outliers[listed, 3] = as_float[0] * 2.0 ** (_BIAS - tops[column])
                listed += 1
        own = words[panel, place // HALF, place % HALF]
        for run in range(len(own)):
            for part in range(2):
                fourth = np.int64(codes[depths[run, part, 3]])
                for word in range(3):
                    own[run, part, word] = codes[depths[run, part, word]]
                for word, shift, mask in FOURTH_WEIGHT:
                    own[run, part, word] |= (fourth & mask) << 16 + shift >> 16


@entry_point()
def _unpack(words: Bits, depths: Depths, row: NDArray[np.uint32]) -> None:
    for run in range(len(words)):
        for part in range(2):
            fourth = SHARED_BITS
            for word, shift, mask in FOURTH_WEIGHT:
                fourth |= int(words[run, part, word]) << 16 - shift >> 16 & mask
            for word in range(3):
                kept = words[run, part, word] & KEPT_BITS
                row[depths[run, part, word]] = (kept | SHARED_BITS) << 16
            row[depths[run, part, 3]] = fourth << 16
