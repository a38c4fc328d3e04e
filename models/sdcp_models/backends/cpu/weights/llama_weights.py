"""What the fused runner needs of a Llama-shaped model, from transformers or from the checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file

from sdcp_models.backends.cpu.codegen.layout import Floats
from sdcp_models.backends.cpu.kernels.team import Team
from sdcp_models.backends.cpu.weights.matrix import Matrix
from sdcp_models.backends.cpu.weights.packing import PackedEmbedding, PackedLinear, pack_weights
from sdcp_models.backends.transformers_model import rotary_table
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.interface.precision import Precision

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True, slots=True)
class LlamaWeights:
    """A Llama-shaped model's weights, keyed by the names of their modules in transformers."""

    matrices: Mapping[str, Matrix]
    biases: Mapping[str, Floats]
    """The biases, each padded to the width of its packed matrix."""
    norms: Mapping[str, Floats]
    epsilon: float
    rotary: Floats

    @property
    def is_tied(self) -> bool:
        return self.matrices[HEAD] is self.matrices[EMBEDDING]

    @classmethod
    def of_model(cls, model: Any, context: int) -> Self:
        """Collect the weights of a model that `pack_model` has packed, copying no matrix."""
        modules = dict(model.named_modules())
        linear = {n: m for n, m in modules.items() if isinstance(m, PackedLinear)}
        tables = {n: m for n, m in modules.items() if isinstance(m, PackedEmbedding)}
        matrices = {name: module.matrix for name, module in (linear | tables).items()}
        biases = {n: m.bias.numpy() for n, m in linear.items() if m.bias is not None}
        norms = {n: m.weight.detach().numpy() for n, m in modules.items() if n.endswith("norm")}
        rotary = rotary_table(model.model.rotary_emb, context).numpy()
        return cls(matrices, biases, norms, model.config.rms_norm_eps, rotary)

    @classmethod
    def of_checkpoint(
        cls,
        checkpoint: Checkpoint,
        team: Team,
        precision: Precision,
        epsilon: float,
        rotary: Floats,
        is_tied: bool,
    ) -> Self:
        """Pack the weights from their files. With `is_tied`, the embedding is also the head."""
        stored = {k: v for file in checkpoint.weight_files() for k, v in load_file(file).items()}
        dtype = getattr(torch, checkpoint.exact_dtype())
        weights = {k.removesuffix(".weight"): v for k, v in stored.items() if k.endswith(".weight")}
        tables = {name: weight.to(dtype) for name, weight in weights.items() if weight.ndim == 2}
        if is_tied:
            tables.pop(HEAD, None)
        matrices = pack_weights(tables, team, precision)
        matrices[HEAD] = matrices[EMBEDDING if is_tied else HEAD]
        biases = {
            name: np.pad(bias.float().numpy(), (0, matrix.width - matrix.columns))
            for name, matrix in matrices.items()
            if (bias := stored.get(f"{name}.bias")) is not None
        }
        # The norms are copied, so that nothing holds on to the mapped file.
        norms = {k: v.float().numpy().copy() for k, v in weights.items() if v.ndim == 1}
        return cls(matrices, biases, norms, epsilon, rotary)
