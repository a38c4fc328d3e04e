"""Draft heads: small models that guess tokens from the target's hidden states, and run inside vLLM.

An EAGLE or DFlash head is a checkpoint of its own, with no tokenizer. An MTP head is some further
layers in the target's checkpoint.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from sdcp_models.checkpoints.checkpoint import (
    INDEX,
    WEIGHTS,
    Checkpoint,
    CheckpointError,
    read_json,
    text_config,
)

MTP = "mtp"
_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


@dataclass(frozen=True, slots=True)
class Head:
    method: str
    """The name of vLLM's speculative method."""
    folder: Path
    config: dict[str, Any]

    def speculative_config(self) -> dict[str, str]:
        return {"method": self.method} | ({} if self.method == MTP else {"model": str(self.folder)})

    def draft_tokens(self, usual: int) -> int:
        """Return the length of a draft: the one that the head was made for, or about `usual`."""
        config = self.config | (self.config.get("dflash_config") or {})
        if self.method == MTP:
            layers = _mtp_layers(config) or 1
            return -(-usual // layers) * layers  # vLLM runs all the layers equally often.
        if self.method.startswith("eagle"):
            return usual
        for method in (config.get("speculators_config") or {}).get("proposal_methods", []):
            return int(method["speculative_tokens"])
        return int(config.get("block_size") or usual + 1) - 1


def head_in(folder: Path, target: Checkpoint) -> Head:
    """Return the head that a folder holds. The target's own folder stands for its MTP layers."""
    folder = folder.resolve()
    if folder == target.folder:
        if not has_mtp(target):
            raise CheckpointError("the target has no MTP layers")
        return Head(MTP, folder, text_config(target.config()))
    head = Checkpoint(str(folder), folder)
    config, method = head.config(), head.head_method()
    if not method:
        raise CheckpointError(f"{folder} holds no EAGLE or DFlash head")
    own = config | (config.get("transformer_layer_config") or {})
    made_for = own.get("target_hidden_size") or own.get("hidden_size")
    width = text_config(target.config()).get("hidden_size")
    if made_for and width and made_for != width:
        raise CheckpointError(f"the head is for a model of width {made_for}, and not {width}")
    return Head(method, folder, config)


def has_mtp(target: Checkpoint) -> bool:
    """Return whether the checkpoint has MTP weights. Many keep the setting and drop the layers."""
    config, names = text_config(target.config()), _tensor_names(target)
    further = f".layers.{config.get('num_hidden_layers')}."
    is_declared = bool(_mtp_layers(config))
    return any("mtp" in name.lower() or (is_declared and further in name) for name in names)


def _mtp_layers(config: dict[str, Any]) -> int:
    return next((int(config[key]) for key in _MTP_LAYERS if config.get(key)), 0)


def _tensor_names(checkpoint: Checkpoint) -> list[str]:
    """List the weights' names, which for one file that is not downloaded yet are unknown."""
    first = checkpoint.weight_files()[0]
    if checkpoint.is_gguf() or (first.name == WEIGHTS and not first.exists()):
        return []
    if first.name != WEIGHTS:
        return list(read_json(checkpoint.folder / INDEX)["weight_map"])
    with safe_open(first, "numpy") as tensors:
        return list(tensors.keys())
