"""Puts packed matrices in the place of a transformers model's linear and embedding layers."""

import ctypes
import mmap
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import nn

from sdcp_models.backends.cpu.codegen.host import HAS_BF16, NARROWS_WEIGHTS
from sdcp_models.backends.cpu.kernels.team import Team
from sdcp_models.backends.cpu.weights.matrix import Arena, Matrix
from sdcp_models.backends.cpu.weights.narrow_matrix import NarrowMatrix, NarrowPairedMatrix
from sdcp_models.backends.cpu.weights.rounded_matrix import Int8Matrix, PairedMatrix
from sdcp_models.interface.precision import Precision

K = TypeVar("K")

_MAX_PACKING_THREADS = 4
"""The most threads that pack weights. They are few, since each briefly holds a matrix twice."""


class PackedLinear(nn.Module):
    def __init__(self, matrix: Matrix, bias: torch.Tensor | None, team: Team) -> None:
        super().__init__()
        self.matrix = matrix
        self.bias = None
        if bias is not None:
            self.bias = torch.zeros(matrix.width)
            self.bias[: matrix.columns] = bias.detach()
        self._team = team

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.matrix.depth).numpy()
        product = torch.from_numpy(self.matrix.multiply(rows, self._team))
        if self.bias is not None:
            product += self.bias[: self.matrix.columns]
        return product.reshape(*x.shape[:-1], self.matrix.columns).contiguous()


class PackedEmbedding(nn.Module):
    def __init__(self, matrix: Matrix) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.matrix.look_up(ids.ravel().tolist())).view(*ids.shape, -1)


def pack_model(model: nn.Module, team: Team, precision: Precision) -> int:
    """Replace the layers that we know, make the rest float32, and return the bytes packed."""
    from transformers.pytorch_utils import Conv1D  # A quick start never imports transformers.

    # Subclasses are left alone, since they may compute something else.
    layers: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D, nn.Embedding)
    }
    # The weights are keyed by address, so that tied layers share one matrix.
    weights = {
        layer.weight.data_ptr(): layer.weight.T if type(layer) is Conv1D else layer.weight
        for layer in layers.values()
    }
    still_needed = {
        parameter.data_ptr()
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name.removesuffix(".weight") not in layers
    }
    matrices = pack_weights(weights, team, precision, still_needed)
    for name, layer in layers.items():
        matrix = matrices[layer.weight.data_ptr()]
        if type(layer) is nn.Embedding:
            model.set_submodule(name, PackedEmbedding(matrix))
        else:
            model.set_submodule(name, PackedLinear(matrix, layer.bias, team))
    for parameter in model.parameters():
        # The parameter is always copied, so that nothing holds on to the mapped file.
        parameter.data = parameter.data.to(torch.float32, copy=True)
    model.float()
    return sum(matrix.memory.nbytes for matrix in matrices.values())


def pack_weights(
    weights: Mapping[K, torch.Tensor],
    team: Team,
    precision: Precision,
    still_needed: Collection[K] = (),
) -> dict[K, Matrix]:
    """Pack each weight, and free the memory of the originals that are not `still_needed`."""
    arena = Arena()

    def pack(key: K) -> Matrix:
        matrix = pack_matrix(weights[key], arena, precision)
        if key not in still_needed:
            _discard(weights[key].data_ptr(), weights[key].nbytes)
        return matrix

    with ThreadPoolExecutor(min(team.threads, _MAX_PACKING_THREADS)) as packers:
        return dict(zip(weights, packers.map(pack, weights), strict=True))


def pack_matrix(weight: torch.Tensor, arena: Arena, precision: Precision) -> Matrix:
    if precision == Precision.INT8:
        return Int8Matrix(weight, arena)
    if precision == Precision.BF16:
        weight = weight.bfloat16()
        if HAS_BF16:
            return NarrowPairedMatrix.of(weight, arena) or PairedMatrix(weight, arena)
    return (NARROWS_WEIGHTS and NarrowMatrix.of(weight, arena)) or Matrix(weight, arena)


def _discard(address: int, size_bytes: int) -> None:
    """Give back the pages of a weight that nothing will read again.

    A checkpoint is one mapping that lives as long as any of its tensors, so without this the
    process would hold the model twice by the end of packing.
    """
    start = address + -address % mmap.PAGESIZE
    size = (address + size_bytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
