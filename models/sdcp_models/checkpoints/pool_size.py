"""The default size of a model's KV pool, worked out from its config.json."""

import math
from typing import Any

from sdcp_models.checkpoints.checkpoint import text_config
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.interface.precision import Precision

POOLS_SHARE = 0.75
"""The most that default-sized KV pools take of the memory that the weights leave free."""

_HEADROOM = 1.125
"""A KV pool's size relative to its text, with room for padding, draft trees and rejected drafts."""


def usual_pool_mb(is_draft: bool) -> int:
    """Return the least default size of a KV pool, which holds many short sessions."""
    return 256 if is_draft else 2048


def wanted_pool_mb(
    config: dict[str, Any],
    context: int | None,
    engine: EngineName,
    precision: Precision,
    is_draft: bool,
) -> int:
    """Return the size of a KV pool in host memory that holds a text of `context` tokens."""
    config = text_config(config)
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 0
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    width = (
        config.get("head_dim") or (config.get("hidden_size") or config.get("n_embd") or 0) // heads
    )
    padded_width = 16 * math.ceil(width / 16)
    is_float32 = engine == EngineName.NATIVE and precision == Precision.EXACT and not is_draft
    values = 2 * layers * (config.get("num_key_value_heads") or heads) * padded_width
    size = _HEADROOM * (context or 0) * values * (4 if is_float32 else 2)
    return max(usual_pool_mb(is_draft), math.ceil(size / 2**20))
