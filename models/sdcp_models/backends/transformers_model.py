"""Reads a model with transformers, and gives it our paged attention, on a CPU or a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.checkpoints.engines import obstacle_to_native
from sdcp_models.errors import ModelError, NeedsVllm

_ATTENTION_NAME = "sdcp"
_HARMLESS_OPTIONS = {
    "dropout",
    "position_ids",
    "cache_position",
    "use_cache",
    "output_attentions",
    "output_router_logits",
    "encoder_attention_mask",
}


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    heads: int
    kv_heads: int
    head_width: int
    scaling: float
    window: int
    """The number of positions that a query sees, its own included. 0 means no sliding window."""
    has_rope: bool = True
    """Whether queries and keys are rotated by their position. Some of SmolLM3's layers are not."""


Attend = Callable[[AttentionLayer, Tensor, Tensor, Tensor], Tensor]
"""An attention function. It takes queries, keys and values, each `[1][heads][rows][width]`, and
returns `[1][rows][heads][width]`.
"""


def read_model(checkpoint: Checkpoint, dtype: str, tokenizer_size: int) -> tuple[Any, int]:
    """Return the model as transformers builds it, and the size of its vocabulary."""
    from transformers import AutoModelForCausalLM  # A quick start never imports transformers.

    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
        trust_remote_code=False,
    )
    model, report = loaded
    if report["missing_keys"]:
        raise ModelError(f"its checkpoint lacks {min(report['missing_keys'])}")
    # The trial would not reveal these faults. transformers has filled in config.json's defaults.
    if obstacle := obstacle_to_native(model.config.get_text_config().to_dict()):
        raise NeedsVllm(obstacle)
    if not model.is_backend_compatible():
        raise NeedsVllm("its definition in transformers does not let us replace its attention")
    return model, min(tokenizer_size, model.config.get_text_config().vocab_size)


def is_llama_shaped(model: Any) -> bool:
    """Whether the model's layers are those that the fused runners implement."""
    kinds = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
    return model.config.model_type in kinds and model.config.hidden_act == "silu"


@torch.inference_mode()
def run_with_attention(
    model: Any, attend: Attend, tokens: Tensor, positions: Tensor, logit_rows: Tensor
) -> Tensor:
    """Run one forward pass, in which `attend` computes each attention layer in turn."""
    output = model(
        tokens[None],
        position_ids=positions[None],
        use_cache=False,
        logits_to_keep=logit_rows,
        sdcp_attend=attend,
    )
    logits: Tensor = output.logits[0].float()
    return logits


def rotary_table(rotary: Any, context: int) -> Tensor:
    """Tabulate the model's RoPE in float32: for each position, the cosines and then the sines."""
    positions = torch.arange(context, device=rotary.inv_freq.device)[None]
    cos, sin = rotary(positions.float(), positions)
    half = cos.shape[-1] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)


def take_over_attention(model: Any, device: torch.device) -> list[AttentionLayer]:
    """Replace the model's attention, and find its attention layers by running it on one token."""
    from transformers import AttentionInterface  # A quick start never imports transformers.

    AttentionInterface.register(_ATTENTION_NAME, _attention)
    model.set_attn_implementation(_ATTENTION_NAME)
    layers = []

    def record(layer: AttentionLayer, query: Tensor, *_: Tensor) -> Tensor:
        layers.append(layer)
        return torch.zeros_like(query).transpose(1, 2)

    zero = torch.zeros(1, dtype=torch.long, device=device)
    run_with_attention(model, record, zero, zero, zero)
    if not layers:
        raise NeedsVllm("it has no attention layers")
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    slides = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
    if slides and not any(layer.window for layer in layers):
        raise NeedsVllm("it does not tell its attention function about its sliding window")
    return layers


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    sdcp_attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    features = [name for name in options.keys() - _HARMLESS_OPTIONS if options[name] is not None]
    if attention_mask is not None:
        features.append("a mask of its own")
    if value.shape != key.shape:
        features.append("values and keys of different widths")
    if not getattr(module, "is_causal", True):
        features.append("later tokens")
    if features:
        raise NeedsVllm(f"its attention uses {min(features)}, which is not implemented")
    _, heads, _, width = query.shape
    scaling, has_rope = scaling or width**-0.5, bool(getattr(module, "use_rope", True))
    layer = AttentionLayer(heads, key.shape[1], width, scaling, sliding_window or 0, has_rope)
    return sdcp_attend(layer, query, key, value), None
