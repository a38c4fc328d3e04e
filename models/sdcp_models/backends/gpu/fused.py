"""The fused runner: a Llama-shaped model in ten kernels a layer, replayed as CUDA graphs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sdcp_models.backends.gpu import graphs
from sdcp_models.backends.gpu.attention import Rotation, attend, group_rows
from sdcp_models.backends.gpu.kernels import gate, multiply, normalize
from sdcp_models.backends.gpu.pool import Pool
from sdcp_models.backends.gpu.tables import MAX_PASS_ROWS, TableBuffer, Tables
from sdcp_models.backends.runner import Span
from sdcp_models.backends.transformers_model import rotary_table

Linear = tuple[Tensor, Tensor | None]


class Layer(NamedTuple):
    attention_norm: Tensor
    projections: Linear
    head_norms: Tensor | None
    output: Linear
    mlp_norm: Tensor
    gate_and_up: Linear
    down: Linear


def join_layer(layer: Any) -> Layer:
    """Concatenate the layer's matrices that read the same input. The model keeps views of them."""
    attention, mlp = layer.self_attn, layer.mlp
    norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    return Layer(
        attention_norm=layer.input_layernorm.weight,
        projections=_join(attention.q_proj, attention.k_proj, attention.v_proj),
        head_norms=torch.cat([norm.weight for norm in norms if norm]) if all(norms) else None,
        output=(attention.o_proj.weight, attention.o_proj.bias),
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_and_up=_join(mlp.gate_proj, mlp.up_proj),
        down=(mlp.down_proj.weight, mlp.down_proj.bias),
    )


def _join(*linears: nn.Linear) -> Linear:
    weight = torch.cat([linear.weight for linear in linears])
    parts = weight.split([linear.out_features for linear in linears])  # type: ignore[no-untyped-call]
    for linear, part in zip(linears, parts, strict=True):
        linear.weight.data = part
    biases: list[Tensor] = [linear.bias for linear in linears if linear.bias is not None]
    return weight, torch.cat(biases) if biases else None


class FusedRunner:
    """A GPU runner that rounds only matmul inputs. The residual stream and logits are float32."""

    max_rows = MAX_PASS_ROWS

    def __init__(self, model: Any, layers: list[Layer], pool: Pool, context: int) -> None:
        self._layers = layers
        self._pool = pool
        self._embedding, self._head = model.model.embed_tokens.weight, model.lm_head.weight
        self._last_norm, self._epsilon = model.model.norm.weight, model.config.rms_norm_eps
        self._rotary = rotary_table(model.model.rotary_emb, context)
        self._tables = TableBuffer(pool.pages, group_rows(pool.layers), pool.device)
        recorder = graphs.Recorder(pool.device)
        # Padding alone writes nothing to the pool. The largest graph's memory serves the others.
        self.graphs = {
            rows: recorder.record(partial(self._decode, self._tables.fill([], rows)))
            for rows in reversed(graphs.BUCKETS)
        }

    def forward(self, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        rows = sum(len(span.tokens) for span in spans)
        size = min((size for size in self.graphs if size >= rows), default=rows)
        with graphs.on_device(self._pool.device):
            self._pool.await_pages(spans)
            tables = self._tables.fill(spans, size, drawn)
            hidden = self.graphs[size]() if size in self.graphs else self._decode(tables)
            # The head runs outside the graph, so that the number of logit rows needs no bucket.
            return multiply(hidden.index_select(0, tables.selected), self._head)

    def _decode(self, tables: Tables) -> Tensor:
        pool, epsilon = self._pool, self._epsilon
        hidden, change = self._embedding.index_select(0, tables.tokens).float(), None
        for layer, shape, memory in zip(self._layers, pool.layers, pool.of_layer, strict=True):
            x = normalize(hidden, change, layer.attention_norm, epsilon)
            rotation = Rotation(self._rotary if shape.has_rope else None, layer.head_norms, epsilon)
            x = attend(shape, multiply(x, *layer.projections), memory, tables, rotation)
            x = normalize(hidden, multiply(x, *layer.output), layer.mlp_norm, epsilon)
            change = multiply(gate(multiply(x, *layer.gate_and_up), x.dtype), *layer.down)
        return normalize(hidden, change, self._last_norm, epsilon)
