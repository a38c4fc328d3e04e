"""The fused runner: a whole pass of a Llama-shaped model as one program of kernel stages."""

from collections.abc import Sequence

import numpy as np
import torch

from sdcp_models.backends.batch import batch_of
from sdcp_models.backends.cpu.codegen.layout import (
    GROUP_ROWS,
    MAX_PASS_ROWS,
    Floats,
    Op,
    Output,
    Stage,
    program,
    round_up,
    to_blocked,
)
from sdcp_models.backends.cpu.codegen.rounding import BLOCK
from sdcp_models.backends.cpu.kernels.team import Team
from sdcp_models.backends.cpu.pool import Pool
from sdcp_models.backends.cpu.weights.llama_weights import EMBEDDING, HEAD, LlamaWeights
from sdcp_models.backends.cpu.weights.matrix import Arena
from sdcp_models.backends.runner import Span, tokens_of


class FusedRunner:
    max_rows = MAX_PASS_ROWS

    def __init__(self, weights: LlamaWeights, pool: Pool, team: Team) -> None:
        # The program holds bare addresses into the weights and the pool, so both must stay alive.
        self.weights = weights
        self.pool = pool
        self._team = team
        self._embedding, self._head = weights.matrices[EMBEDDING], weights.matrices[HEAD]
        self._width, attention = self._embedding.depth, pool.layers[0]
        layers = [f"model.layers.{index}" for index in range(len(pool.layers))]
        mlp_width = weights.matrices[f"{layers[0]}.mlp.up_proj"].columns

        arena = Arena()

        def activations(columns: int) -> Floats:
            return arena.take(4 * MAX_PASS_ROWS * round_up(columns, BLOCK)).view(np.float32)

        self._mixed_width = attention.heads * attention.head_width
        self._hidden, self._normalized, self._selected = map(activations, [self._width] * 3)
        heads = map(activations, [self._mixed_width] * 4)
        self._queries, self._keys, self._values, self._mixed = heads
        self._gated = activations(mlp_width)
        self._rounded = activations(max(self._width, self._mixed_width, mlp_width))

        stages: list[Stage] = []
        for index, layer in enumerate(layers):
            stages += self._attention(index, layer)
            if index < len(layers) - 1:
                stages += self._rest_of_layer(layer, self._mixed, self._hidden)
        stages += [stage | {"selected": True} for stage in self._ending(layers[-1])]
        self._program = program(*stages)
        sizes = [(s["width"] * s["depth"], "selected" in s) for s in stages if "depth" in s]
        self._row_multiplications = sum(size for size, _ in sizes)
        self.prefill_multiplications = sum(size for size, selected in sizes if not selected)
        """The multiply-adds in the matrix products of one token that needs no logits."""

    def forward(self, spans: Sequence[Span], drawn: torch.Tensor | None = None) -> torch.Tensor:
        batch = batch_of(spans, GROUP_ROWS)
        embedded = to_blocked(self._embedding.look_up(tokens_of(spans, drawn)))
        self._hidden[: embedded.size] = embedded.ravel()
        logits = np.empty((len(batch.selected), self._head.width), np.float32)
        self._program["target"][-1] = logits.ctypes.data
        self._team.run(self._program, batch, batch.rows * self._row_multiplications)
        return torch.from_numpy(logits)[:, : self._head.columns]

    def _attention(self, index: int, layer: str) -> list[Stage]:
        attention = f"{layer}.self_attn"
        store, attend = self.pool.stages(
            index, self._queries, self._keys, self._values, self._mixed, self.weights.rotary
        )
        if f"{attention}.q_norm" in self.weights.norms:
            # Qwen3 normalises each head of the keys and the queries.
            store |= self._norm(f"{attention}.k_norm")
            attend |= self._norm(f"{attention}.q_norm")
        return [
            self._normalize(f"{layer}.input_layernorm", self._hidden),
            *self._products(
                self._normalized,
                (f"{attention}.q_proj", self._queries, Output.STORE),
                (f"{attention}.k_proj", self._keys, Output.STORE),
                (f"{attention}.v_proj", self._values, Output.STORE),
            ),
            store,
            attend,
        ]

    def _rest_of_layer(self, layer: str, mixed: Floats, hidden: Floats) -> list[Stage]:
        return [
            *self._products(mixed, (f"{layer}.self_attn.o_proj", hidden, Output.ADD)),
            self._normalize(f"{layer}.post_attention_layernorm", hidden),
            *self._products(
                self._normalized,
                (f"{layer}.mlp.gate_proj", self._gated, Output.STORE),
                (f"{layer}.mlp.up_proj", self._gated, Output.GATE),
            ),
            *self._products(self._gated, (f"{layer}.mlp.down_proj", hidden, Output.ADD)),
        ]

    def _ending(self, last_layer: str) -> list[Stage]:
        """Return the stages after the last attention, which run only the rows that need logits."""
        mixed, hidden = self._queries, self._selected
        logits = np.zeros(0, np.float32)  # `forward` puts a new array here for each pass.
        return [
            {"op": Op.SELECT, "source": self._mixed, "target": mixed, "width": self._mixed_width},
            {"op": Op.SELECT, "source": self._hidden, "target": hidden, "width": self._width},
            *self._rest_of_layer(last_layer, mixed, hidden),
            self._normalize("model.norm", hidden),
            *self._products(self._normalized, (HEAD, logits, Output.ROW_MAJOR)),
        ]

    def _products(self, source: Floats, *products: tuple[str, Floats, Output]) -> list[Stage]:
        """Return the stages that multiply `source` by each named matrix, into its target."""
        matrices = self.weights.matrices
        stages = matrices[products[0][0]].rounding(source, self._rounded)
        source = self._rounded if stages else source
        for index, (name, target, output) in enumerate(products):
            overlaps = index > 0 and output == Output.STORE
            stage = matrices[name].stage(source, target, output)
            stages.append(stage | {"bias": self.weights.biases.get(name), "overlaps": overlaps})
        return stages

    def _normalize(self, name: str, source: Floats) -> Stage:
        buffers = {"source": source, "target": self._normalized, "width": self._width}
        return {"op": Op.NORMALIZE, **buffers, **self._norm(name)}

    def _norm(self, name: str) -> Stage:
        return {"weights": self.weights.norms[name], "epsilon": self.weights.epsilon}
