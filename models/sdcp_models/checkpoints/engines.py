"""The engines that can run a model, and which checkpoints suit each. See docs/engines.md."""

import math
import re
import shlex
import sys
from enum import StrEnum
from hashlib import sha256
from pathlib import Path
from typing import Any

from sdcp_models.checkpoints.checkpoint import Checkpoint, CheckpointError, text_config
from sdcp_models.interface.precision import Precision

DEFAULT_VLLM_PYTHON = Path(sys.prefix, "vllm", "bin", "python")
"""The Python of vLLM's own virtual environment, which it needs for its pinned dependencies."""


class EngineName(StrEnum):
    NATIVE = "native"
    VLLM = "vllm"
    LLAMACPP = "llamacpp"


# These flags of vLLM and llama.cpp change a model's distribution. The others only place it.
_CHANGE_THE_MODEL = (
    ("--dtype",),
    ("--quantization", "-q"),
    ("--quantization-config",),
    ("--kv-cache-dtype",),
    ("--kv-cache-dtype-skip-layers",),
    ("--mamba-cache-dtype",),
    ("--mamba-ssm-cache-dtype",),
    ("--hf-overrides",),
    ("--model-class-overrides",),
    ("--disable-sliding-window",),
    ("--cache-type-k", "-ctk"),
    ("--cache-type-v", "-ctv"),
)
_SUFFIXES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}  # of vLLM's numbers
_SPLIT_THE_MODEL = ("--tensor-parallel-size", "-tp")


def planned_arithmetic(
    engine: EngineName, device: str, config: dict[str, Any], engine_args: str
) -> list[str]:
    """Return the part of `LoadedModel.arithmetic` that is known before the model is loaded."""
    words = [engine.value]
    if device != "auto":
        words.append("cpu" if device == "cpu" else "gpu")
    if engine == EngineName.VLLM and (factors := _longrope_factors(config, engine_args)):
        words.append(factors)
    return words


def _longrope_factors(config: dict[str, Any], engine_args: str) -> str | None:
    """Name the LongRoPE factors that vLLM will use: the long ones, unless its context is short."""
    config = text_config(config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kinds = {rope.get("rope_type"), rope.get("type")}
    if not (kinds & {"longrope", "su"} or "longrope" in engine_args):
        return None
    limit = re.fullmatch(r"([\d.]+)([kKmM]?)", _flags(engine_args).get("--max-model-len", ""))
    if not limit:
        return "long-rope"
    tokens, key = float(limit[1]) * _SUFFIXES[limit[2]], "original_max_position_embeddings"
    if "longrope" in engine_args or not (short := rope.get(key) or config.get(key)):
        return f"rope-for-{tokens:.0f}"
    return "long-rope" if tokens > short else "short-rope"


def model_digest(weights_digest: str, engine_args: str) -> str:
    """Mix the flags that change logits into the digest, so that no failover changes the model."""
    changes = []
    for word, value in _flags(engine_args).items():
        flag, dot, key = word.partition(".")  # vLLM also takes `--hf-overrides.KEY VALUE`.
        for spellings in _CHANGE_THE_MODEL:
            if flag in spellings and value != "auto":
                changes.append(f"{spellings[0]}{dot}{key}={value}")
    if not changes:
        return weights_digest
    return sha256(bytes.fromhex(weights_digest) + "\n".join(sorted(changes)).encode()).hexdigest()


def gpus_used(engine_args: str) -> int:
    """Count the GPUs that vLLM splits the weights over."""
    sizes = [size for flag, size in _flags(engine_args).items() if flag in _SPLIT_THE_MODEL]
    return math.prod(max(1, int(size)) for size in sizes if size.isdecimal())


def _flags(engine_args: str) -> dict[str, str]:
    """Map each flag to the words that follow it. Checking them is left to the engine."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in shlex.split(engine_args):
        if word.startswith("-"):
            flag, *values = word.split("=", 1)
            flags[flag.replace("_", "-")] = values
        else:
            values.append(word)
    return {flag: " ".join(values) for flag, values in flags.items()}


def engine_for(checkpoint: Checkpoint, chosen: EngineName | None) -> EngineName:
    """Return the engine for the checkpoint. Raise CheckpointError if `chosen` cannot run it."""
    if checkpoint.head_method() and not checkpoint.tokenizer_file().exists():
        raise CheckpointError("it is a draft head, which runs only as the --draft of its target")
    if checkpoint.is_gguf():
        return engine_for_gguf(chosen)
    if chosen == EngineName.LLAMACPP:
        raise CheckpointError("the engine llamacpp needs a file whose name ends in .gguf")
    if chosen != EngineName.VLLM and (obstacle := obstacle_to_native(checkpoint.config())):
        raise CheckpointError(advise_vllm(obstacle, checkpoint.name))
    return chosen or EngineName.NATIVE


def engine_for_gguf(chosen: EngineName | None) -> EngineName:
    if chosen not in (None, EngineName.LLAMACPP):
        raise CheckpointError(f"it is GGUF, which needs the engine llamacpp and not {chosen}")
    return EngineName.LLAMACPP


def check_settings(engine: EngineName, precision: Precision, engine_args: str) -> None:
    """Raise CheckpointError for a setting that belongs to another engine."""
    if engine != EngineName.NATIVE and precision != Precision.EXACT:
        raise CheckpointError(f"the precision {precision} is the native engine's, not {engine}'s")
    try:
        words = shlex.split(engine_args)
    except ValueError as error:
        raise CheckpointError(f"engine_args cannot be split into words ({error})") from error
    if engine == EngineName.NATIVE and words:
        raise CheckpointError("the native engine takes no engine_args")


def vllm_is_missing(python: Path) -> str:
    return f"There is no {python}. Run `make install-vllm`, or name another with --vllm-python"


def advise_vllm(obstacle: str, name: str) -> str:
    command = shlex.join(["sdcp", "up", "--engine", "vllm", "--target", name])
    return f"{obstacle}. vLLM serves such targets: `{command}`"


def obstacle_to_native(config: dict[str, Any]) -> str | None:
    """Say why the native engine cannot run a model, as far as its config.json alone shows."""
    config = text_config(config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config.get("quantization_config"):
        return "its checkpoint is quantised"
    if kinds := _other_layers(config):
        return f"its {min(kinds)} layers keep state that we cannot roll back"
    if config.get("attn_logit_softcapping"):
        return "its attention uses softcap, which is not implemented"
    if config.get("kv_lora_rank"):
        return "its attention uses latent keys and values, which is not implemented"
    if "longrope" in (rope.get("rope_type"), rope.get("type")):
        return "longrope makes a token's keys depend on the length of its batch"
    return None


def suits_batch_invariant_vllm(config: dict[str, Any]) -> bool:
    # The mode refuses recurrent layers, may turn off the prefix cache for latent attention, and
    # unpacks all of an AWQ model's weights in every pass.
    config = text_config(config)
    is_awq = (config.get("quantization_config") or {}).get("quant_method") == "awq"
    return not (is_awq or has_recurrent_layers(config) or config.get("kv_lora_rank"))


def has_recurrent_layers(config: dict[str, Any]) -> bool:
    return bool(_other_layers(text_config(config)) - {"chunked_attention"})


def _other_layers(config: dict[str, Any]) -> set[str]:
    """Return the model's kinds of layer other than full and sliding-window attention."""
    if kinds := set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        return kinds
    marks = ("mamba_", "ssm_", "linear_attn_", "linear_conv_")
    is_recurrent = any(key.startswith(marks) or key == "state_size" for key in config)
    return {"recurrent"} if is_recurrent else set()
