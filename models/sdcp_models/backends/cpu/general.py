"""The general runner: transformers' own definition of the model, with our attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from sdcp_models.backends.batch import batch_of
from sdcp_models.backends.cpu.codegen.intrinsics import LANES
from sdcp_models.backends.cpu.codegen.layout import (
    GROUP_ROWS,
    MAX_PASS_ROWS,
    Floats,
    from_blocked,
    program,
    to_blocked,
)
from sdcp_models.backends.cpu.kernels.team import Team
from sdcp_models.backends.cpu.pool import Pool
from sdcp_models.backends.runner import Span, positions_of, tokens_of
from sdcp_models.backends.transformers_model import AttentionLayer, run_with_attention


@dataclass
class GeneralRunner:
    _model: Any
    _pool: Pool
    _team: Team
    max_rows = MAX_PASS_ROWS

    def forward(self, spans: Sequence[Span], drawn: torch.Tensor | None = None) -> torch.Tensor:
        batch, positions = batch_of(spans, GROUP_ROWS), positions_of(spans)
        visible, layers = sum(positions), count()

        def attend(layer: AttentionLayer, *heads: torch.Tensor) -> torch.Tensor:
            queries, keys, values = map(_blocked_heads, heads)
            target = np.empty_like(queries)
            stages = program(*self._pool.stages(next(layers), queries, keys, values, target))
            self._team.run(stages, batch, 2 * visible * layer.heads * layer.head_width)
            mixed = from_blocked(target).reshape(1, batch.rows, layer.heads, -1)
            return torch.from_numpy(mixed)[..., : layer.head_width].contiguous()

        tables = map(torch.tensor, (tokens_of(spans, drawn), positions, batch.selected))
        return run_with_attention(self._model, attend, *tables)


def _blocked_heads(heads: torch.Tensor) -> Floats:
    padded = torch.nn.functional.pad(heads[0].transpose(0, 1), (0, -heads.shape[-1] % LANES))
    return to_blocked(padded.flatten(1).numpy())
