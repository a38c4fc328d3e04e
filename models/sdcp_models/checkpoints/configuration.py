"""A digest of the part of a checkpoint's configuration that changes its logits.

A key counts unless it is known not to matter, since each new architecture brings keys of its own.
"""

import json
import re
from hashlib import sha256
from typing import Any

from sdcp_models.checkpoints.checkpoint import Checkpoint, file_digest, read_json

_IRRELEVANT = re.compile(
    # Notes on the file, and settings for other programs.
    r"_.*|name_or_path|transformers.*|unsloth.*|is_llama_config"
    # The number type that the model really runs in is part of its arithmetic.
    r"|(torch_)?dtype"
    # Training.
    r"|.*(dropout|pdrop|dropout_prob|aux_loss_coef)|initializer_range|gradient_checkpointing"
    r"|pretraining_tp|id2label|label2id|summary_.*"
    # What transformers returns from a pass.
    r"|use_cache|cache_implementation|return_dict|output_(attentions|hidden_states|router_logits)"
    # Defaults for generation, which reach a session through its contract.
    r"|(bos|eos|pad|sep|unk)_token_id|do_sample|temperature|top_p|repetition_penalty|max_length"
    r"|(begin_)?suppress_tokens|task_specific_params|tokenizer_class"
)
_SCALED_BY_CONTEXT = re.compile(r'"(dynamic|longrope|su|\w*yarn)"')
"""A pattern for the kinds of RoPE scaling that depend on `max_position_embeddings`."""
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json")


def configuration_digest(checkpoint: Checkpoint) -> str:
    config, folder = checkpoint.config(), checkpoint.folder
    parts: dict[str, Any] = {"config": _relevant(config)}
    parts |= {n: read_json(folder / n) for n in _QUANTISATION_FILES if (folder / n).is_file()}
    if "auto_map" in config:  # vLLM can be told to run the checkpoint's own code.
        parts |= {file.name: file_digest(file) for file in folder.glob("*.py")}
    # As floats, 10000 and 10000.0 are written alike.
    canonical = json.dumps(json.loads(json.dumps(parts), parse_int=float), sort_keys=True)
    return sha256(canonical.encode()).hexdigest()


def _relevant(config: dict[str, Any]) -> dict[str, Any]:
    """Keep the keys that affect logits. A null stays, since it can turn off a default window."""
    kept = {key: value for key, value in config.items() if not _IRRELEVANT.fullmatch(key)}
    # Version 5 of transformers saves the rotary settings in one table, and version 4 apart.
    rope = {"rope_theta": kept.pop("rope_theta", None)}
    rope |= (kept.pop("rope_parameters", None) or {}) | (kept.pop("rope_scaling", None) or {})
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    rope.pop("type", None)
    if not _SCALED_BY_CONTEXT.search(json.dumps(rope)):
        kept.pop("max_position_embeddings", None)
    # Only some versions of transformers write out a head's usual width.
    width, heads = kept.get("hidden_size"), kept.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads:
        kept["head_dim"] = kept.get("head_dim") or width // heads
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = _relevant(text)
    return kept | {"rope_parameters": rope}
