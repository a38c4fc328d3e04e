"""The general runner: transformers' own definition of the model, with our attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdcp_models.backends.gpu.attention import Rotation, attend, group_rows
from sdcp_models.backends.gpu.graphs import on_device
from sdcp_models.backends.gpu.pool import Pool
from sdcp_models.backends.gpu.tables import MAX_PASS_ROWS, TableBuffer
from sdcp_models.backends.runner import Span
from sdcp_models.backends.transformers_model import AttentionLayer, run_with_attention


class GeneralRunner:
    """A GPU runner without CUDA graphs, since a model's code may branch on values, as MoE does."""

    max_rows = MAX_PASS_ROWS

    def __init__(self, model: Any, pool: Pool) -> None:
        self._model = model
        self._pool = pool
        self._tables = TableBuffer(pool.pages, group_rows(pool.layers), pool.device)

    def forward(self, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        rows = sum(len(span.tokens) for span in spans)
        memories = iter(self._pool.of_layer)

        def serve(layer: AttentionLayer, *heads: Tensor) -> Tensor:
            projected = torch.cat([part[0].transpose(0, 1) for part in heads], 1).contiguous()
            mixed = attend(layer, projected, next(memories), tables, Rotation())
            return mixed.view(1, rows, layer.heads, layer.head_width)

        with on_device(self._pool.device):
            self._pool.await_pages(spans)
            tables = self._tables.fill(spans, rows, drawn)
            inputs = tables.tokens, tables.positions, tables.selected
            return run_with_attention(self._model, serve, *inputs)
