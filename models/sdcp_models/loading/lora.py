"""Merges a LoRA adapter into its base model, and saves the weights and configuration.

Run as `python -m sdcp_models.loading.lora BASE ADAPTER FOLDER`. If it fails, it prints why.

The changed weights stay in float32. Rounded to 16 bits, they would lose much of a small update.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sdcp_models.backends.runner import CPU
from sdcp_models.backends.trial import stock_logits
from sdcp_models.checkpoints.adapter import saved_embedding_rows
from sdcp_models.checkpoints.checkpoint import ADAPTER_WEIGHTS, GENERATION_CONFIG, Checkpoint
from sdcp_models.checkpoints.derived import module_main
from sdcp_models.errors import ModelError

_TEXT = range(40, 56)
_TOLERANCE = 1e-3
"""The error that merging may cause, as a share of the largest logit."""
_SPARE_COPIES = (
    ".modules_to_save.weight",
    ".original_module.weight",
    ".lm_head.token_adapter.trainable_tokens_delta",
)
"""PEFT saves these tensors beside a resized or tied embedding table, and never reads them."""


def merge(base: Path, adapter: Path, folder: Path) -> None:
    expected = _save_merged(base, adapter, folder)
    error = (stock_logits(_read(folder), _TEXT, CPU) - expected).abs().max()
    if not error <= _TOLERANCE * expected.abs().max():
        raise ModelError("merged into its base, it gives other logits than PEFT does")


def _save_merged(base: Path, adapter: Path, folder: Path) -> torch.Tensor:
    """Save the merged model, and return the logits that PEFT computes before the merge."""
    tuned = _with_adapter(_read(base), adapter)
    expected = stock_logits(tuned, _TEXT, CPU)
    model = tuned.merge_and_unload()
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
    stored = getattr(torch, Checkpoint(base.name, base).gpu_dtype())
    for parameter in model.parameters():
        if torch.equal(narrow := parameter.data.to(stored), parameter.data):
            parameter.data = narrow
    generation = folder / GENERATION_CONFIG
    defaults = generation.read_bytes() if generation.exists() else b"{}"
    model.generation_config = None  # transformers refuses to save some settings that it reads.
    model.can_generate = lambda: False
    model.save_pretrained(folder)
    generation.write_bytes(defaults)
    model.config.dtype = stored  # A GPU runs the model in this type.
    model.config.save_pretrained(folder)
    return expected


def _read(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )


def _with_adapter(model: Any, adapter: Path) -> Any:
    try:
        from peft import PeftConfig, PeftModel
    except ImportError as error:
        raise ModelError("applying it needs peft, which the extra `models` installs") from error
    if rows := saved_embedding_rows(adapter):
        model.resize_token_embeddings(rows, mean_resizing=False)
    tuned = PeftModel(model, PeftConfig.from_pretrained(str(adapter)))
    # `from_pretrained` would only warn of weights that it leaves out.
    report = tuned.load_adapter(str(adapter), "default", torch_device="cpu")
    if unused := [key for key in report.unexpected_keys if not key.endswith(_SPARE_COPIES)]:
        raise ModelError(f"its base has no place for {min(unused)}")
    if report.missing_keys:
        raise ModelError(f"its {ADAPTER_WEIGHTS} lacks {min(report.missing_keys)}")
    return tuned.eval()


if __name__ == "__main__":
    module_main(merge)
