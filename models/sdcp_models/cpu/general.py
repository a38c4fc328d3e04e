"""The general runner: transformers' own definition of the model, with our attention."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch

from sdcp_models.architecture import AttentionLayer, run_with_attention
from sdcp_models.cpu.intrinsics import LANES
from sdcp_models.cpu.layout import Batch, Floats, batch_of, from_blocked, program, to_blocked
from sdcp_models.cpu.pool import Pool, PooledRunner
from sdcp_models.cpu.team import Team
from sdcp_models.runner import Span
from sdcp_models.sampling import Logits


class GeneralRunner(PooledRunner):
    def __init__(self, model: Any, pool: Pool, team: Team) -> None:
        self._model = model
        self._pool = pool
        self._team = team

    def forward(self, spans: Sequence[Span]) -> Logits:
        batch = batch_of(spans)
        tokens = [token for span in spans for token in span.tokens]
        positions = [span.start + i for span in spans for i in range(len(span.tokens))]
        visible = sum(positions)
        layers = count()

        def attend(_: AttentionLayer, *heads: torch.Tensor) -> torch.Tensor:
            return self._attend(next(layers), batch, visible, *heads)

        return run_with_attention(self._model, attend, tokens, positions, batch.selected.tolist())

    def _attend(self, layer: int, batch: Batch, visible: int, *heads: torch.Tensor) -> torch.Tensor:
        queries, keys, values = map(_blocked_heads, heads)
        target = np.empty_like(queries)
        stages = program(*self._pool.stages(layer, queries, keys, values, target))
        _, head_count, rows, width = heads[0].shape
        self._team.run(stages, batch, 2 * visible * head_count * width)
        mixed = from_blocked(target).reshape(1, rows, head_count, -1)
        return torch.from_numpy(mixed)[..., :width].contiguous()


def _blocked_heads(heads: torch.Tensor) -> Floats:
    padded = torch.nn.functional.pad(heads[0].transpose(0, 1), (0, -heads.shape[-1] % LANES))
    return to_blocked(padded.flatten(1).numpy())
