"""Weight matrices, packed into the panels that the tile kernel reads."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from sdcp_models.backends.batch import batch_of
from sdcp_models.backends.cpu.codegen.host import PANEL_COLUMNS
from sdcp_models.backends.cpu.codegen.intrinsics import LANES, LINE_BYTES
from sdcp_models.backends.cpu.codegen.layout import (
    Floats,
    Format,
    Op,
    Output,
    Stage,
    allocate,
    program,
    round_up,
    to_blocked,
)
from sdcp_models.backends.cpu.kernels.team import Team

_FORMATS: dict[torch.dtype, tuple[Format, type[np.generic]]] = {
    torch.bfloat16: (Format.BFLOAT16, np.int16),
    torch.float16: (Format.FLOAT16, np.float16),
    torch.float32: (Format.FLOAT32, np.float32),
}
_NO_ROWS = batch_of([], 1)
_SLAB_BYTES = 256 << 20
_PACKED_AT_ONCE = 8 * PANEL_COLUMNS


class Arena:
    """An allocator that cuts up large slabs, so that small matrices lie on huge pages too."""

    def __init__(self) -> None:
        self._spare: NDArray[np.uint8] = np.zeros(0, np.uint8)
        self._lock = threading.Lock()

    def take(self, size_bytes: int) -> NDArray[np.uint8]:
        with self._lock:
            if size_bytes > len(self._spare):
                self._spare = allocate(max(size_bytes, _SLAB_BYTES))
            memory = self._spare[:size_bytes]
            self._spare = self._spare[round_up(size_bytes, LINE_BYTES) :]
        return memory


class Matrix:
    """A `[columns][depth]` weight matrix, packed into panels without rounding."""

    depth_multiple = LANES

    def __init__(self, weight: torch.Tensor, arena: Arena) -> None:
        self.columns, self.depth = weight.shape
        self.width = round_up(self.columns, PANEL_COLUMNS)
        self.format, element = _FORMATS[weight.dtype]
        depth = round_up(self.depth, LANES)
        self.memory = arena.take(self.width * depth * weight.itemsize)

        # The memory is viewed as [panel][half][column][depth]. bfloat16 interleaves the two halves.
        panels, half = self.memory.view(element), PANEL_COLUMNS // 2
        if self.format == Format.BFLOAT16:
            columns = panels.reshape(-1, depth, half, 2).transpose(0, 3, 2, 1)
        else:
            columns = panels.reshape(-1, depth, 2, half).transpose(0, 2, 3, 1)
        self._columns = columns[..., : self.depth]
        for first in range(0, self.columns, _PACKED_AT_ONCE):
            self._pack(first, weight[first : first + _PACKED_AT_ONCE].detach())

    def _pack(self, first: int, part: torch.Tensor) -> None:
        if len(part) % PANEL_COLUMNS:
            part = torch.nn.functional.pad(part, (0, 0, 0, -len(part) % PANEL_COLUMNS))
        columns = self._columns[first // PANEL_COLUMNS :][: len(part) // PANEL_COLUMNS]
        panels = torch.from_numpy(columns).view(part.dtype)
        # Copy each half apart, or torch would copy interleaved halves two elements at a time.
        for half in (0, 1):
            panels[:, half] = part.reshape(panels.shape)[:, half]

    def look_up(self, ids: Sequence[int]) -> Floats:
        """Unpack these tokens' embeddings, so that tied embeddings can share the head's memory."""
        rows = np.empty((len(ids), self.depth), np.float32)
        for row, token in zip(rows, ids, strict=True):
            panel, column = divmod(token, PANEL_COLUMNS)
            stored = self._columns[panel, *divmod(column, PANEL_COLUMNS // 2)]
            if self.format == Format.BFLOAT16:
                np.left_shift(stored, 16, out=row.view(np.int32), dtype=np.int32)
            else:
                row[:] = stored
        return rows

    def rounding(self, source: Floats, spare: Floats) -> list[Stage]:
        """Return the stage that rounds `source` into `spare`, if this format needs one."""
        return []

    def stage(self, source: Floats, target: Floats, output: Output) -> Stage:
        return {
            "op": Op.MULTIPLY,
            "source": source,
            "target": target,
            "width": self.width,
            "weights": self.memory,
            "format": self.format,
            "depth": round_up(self.depth, self.depth_multiple),
            "panel_bytes": len(self.memory) * PANEL_COLUMNS // self.width,
            "output": output,
        }

    def multiply(self, x: Floats, team: Team) -> Floats:
        product = np.empty((len(x), self.width), np.float32)
        if len(x):
            source = to_blocked(x)
            spare = np.empty((len(x), round_up(self.depth, self.depth_multiple)), np.float32)
            rounding = self.rounding(source, spare)
            multiply = self.stage(spare if rounding else source, product, Output.ROW_MAJOR)
            stages = program(*rounding, multiply)
            team.run(stages, _NO_ROWS._replace(rows=len(x)), len(x) * self.width * self.depth)
        return product[:, : self.columns]
