"""The fused runner: a whole pass of a Llama-shaped model as one program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sdcp_models.architecture import rotary_table
from sdcp_models.batch import batch_of
from sdcp_models.cpu.host import PANEL_COLUMNS
from sdcp_models.cpu.intrinsics import LANES
from sdcp_models.cpu.layout import (
    GROUP_ROWS,
    MAX_PASS_ROWS,
    Floats,
    Op,
    Output,
    program,
    round_up,
    to_blocked,
)
from sdcp_models.cpu.matrix import Arena, Matrix
from sdcp_models.cpu.modules import PackedLinear
from sdcp_models.cpu.pool import Pool
from sdcp_models.cpu.team import Team
from sdcp_models.runner import Span, tokens_of

Stage = dict[str, Any]


def is_llama_shaped(model: Any, pool: Pool) -> bool:
    config = model.config
    return (
        config.model_type in ("llama", "mistral", "qwen2")
        and config.hidden_act == "silu"
        and config.hidden_size % LANES == 0
        and pool.layers[0].head_width % LANES == 0
    )


class FusedRunner:
    """Reads the same packed matrices as the general runner."""

    max_rows = MAX_PASS_ROWS

    def __init__(self, model: Any, pool: Pool, team: Team, context: int) -> None:
        # The program holds bare addresses into both.
        self._model = model
        self._pool = pool
        self._team = team
        body, config, attention = model.model, model.config, pool.layers[0]
        self._embedding: Matrix = body.embed_tokens.matrix
        self._head: Matrix = model.lm_head.matrix
        self._rotary = rotary_table(body.rotary_emb, context).numpy()
        self._width = config.hidden_size

        arena = Arena()

        def activations(columns: int) -> Floats:
            return arena.take(4 * MAX_PASS_ROWS * round_up(columns, PANEL_COLUMNS)).view(np.float32)

        self._mixed_width = attention.heads * attention.head_width
        self._hidden, self._normalized, self._selected = (
            activations(self._width) for _ in range(3)
        )
        self._queries, self._keys, self._values, self._mixed = (
            activations(self._mixed_width) for _ in range(4)
        )
        self._gated = activations(config.intermediate_size)

        stages: list[Stage] = []
        for index, layer in enumerate(body.layers):
            stages += self._attention(index, layer)
            if index < len(body.layers) - 1:
                stages += self._rest_of_layer(layer, self._mixed, self._hidden)
        stages += [stage | {"selected": True} for stage in self._ending(model)]
        self._program = program(*stages)
        self._row_multiplications = sum(
            stage["width"] * stage["depth"] for stage in stages if "depth" in stage
        )

    def forward(self, spans: Sequence[Span], drawn: torch.Tensor | None = None) -> torch.Tensor:
        batch = batch_of(spans, GROUP_ROWS)
        embedded = to_blocked(self._embedding.look_up(tokens_of(spans, drawn)))
        self._hidden[: embedded.size] = embedded.ravel()
        logits = np.empty((len(batch.selected), self._head.width), np.float32)
        self._program["target"][-1] = logits.ctypes.data
        self._team.run(self._program, batch, batch.rows * self._row_multiplications)
        return torch.from_numpy(logits)[:, : self._head.columns]

    def _attention(self, index: int, layer: Any) -> list[Stage]:
        attention, overlaps = layer.self_attn, {"overlaps": True}
        return [
            self._normalize(layer.input_layernorm, self._hidden),
            _multiply(attention.q_proj, self._normalized, self._queries),
            _multiply(attention.k_proj, self._normalized, self._keys) | overlaps,
            _multiply(attention.v_proj, self._normalized, self._values) | overlaps,
            *self._pool.stages(
                index, self._queries, self._keys, self._values, self._mixed, self._rotary
            ),
        ]

    def _rest_of_layer(self, layer: Any, mixed: Floats, hidden: Floats) -> list[Stage]:
        return [
            _multiply(layer.self_attn.o_proj, mixed, hidden, Output.ADD),
            self._normalize(layer.post_attention_layernorm, hidden),
            _multiply(layer.mlp.gate_proj, self._normalized, self._gated),
            _multiply(layer.mlp.up_proj, self._normalized, self._gated, Output.GATE),
            _multiply(layer.mlp.down_proj, self._gated, hidden, Output.ADD),
        ]

    def _ending(self, model: Any) -> list[Stage]:
        """After the last attention, only the rows that need logits matter."""
        mixed, hidden = self._queries, self._selected
        return [
            {"op": Op.SELECT, "source": self._mixed, "target": mixed, "width": self._mixed_width},
            {"op": Op.SELECT, "source": self._hidden, "target": hidden, "width": self._width},
            *self._rest_of_layer(model.model.layers[-1], mixed, hidden),
            self._normalize(model.model.norm, hidden),
            # Each pass sets this target.
            _multiply(model.lm_head, self._normalized, np.zeros(0, np.float32), Output.ROW_MAJOR),
        ]

    def _normalize(self, norm: Any, source: Floats) -> Stage:
        return {
            "op": Op.NORMALIZE,
            "source": source,
            "target": self._normalized,
            "width": self._width,
            "weights": norm.weight.detach().numpy(),
            "epsilon": norm.variance_epsilon,
        }


def _multiply(
    linear: PackedLinear, source: Floats, target: Floats, output: Output = Output.STORE
) -> Stage:
    bias = None if linear.bias is None else linear.bias.numpy()
    return linear.matrix.stage(source, target, output) | {"bias": bias}
