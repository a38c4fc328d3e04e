"""Turns a PEFT LoRA adapter and its base model into one ordinary checkpoint.

Every engine can then serve it, and the digest of its weights covers the adapter.
"""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from sdcp_models.checkpoints.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    TOKENIZER,
    WEIGHTS,
    Checkpoint,
    CheckpointError,
    read_json,
)
from sdcp_models.checkpoints.derived import derived_path, make_once, run_module

BESIDE_FULL_WEIGHTS = (
    f"it has {ADAPTER_CONFIG} beside full weights, which may or may not have the adapter merged "
    "in. If they do, name a folder that has all but that file. If not, name a folder that has "
    "only the adapter's files"
)
_VERSION = 1
_BASE = "base_model_name_or_path"
BASE_ADVICE = f"Set {_BASE} in its {ADAPTER_CONFIG} to the base model's hub name or folder"
_EMBEDDINGS = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings)"
    r"(\.token_adapter)?(\.base_layer)?\.weight$"
)


def folder_for(adapter: Checkpoint, base: Checkpoint, weights: bool) -> Path:
    """Return the merged model's folder. Unless `weights` is set, it may lack the weights."""
    sources = [*adapter.text_files(), adapter.folder / ADAPTER_WEIGHTS, *base.text_files()]
    sources += sorted(base.folder.glob("*.safetensors"))
    merged = derived_path("lora", _VERSION, sources)

    def copy_text(folder: Path) -> None:
        # Training may have changed the tokenizer or the template, and then saves them again.
        has_tokenizer = (adapter.folder / TOKENIZER).is_file()
        model_files = (CONFIG, GENERATION_CONFIG, "chat_template.json")
        inherited = [f for f in base.text_files() if f.name in model_files or not has_tokenizer]
        base.copy([file for file in inherited if file.name != INDEX], folder)
        own = [file for file in adapter.text_files() if file.name not in (ADAPTER_CONFIG, CONFIG)]
        adapter.copy(own, folder)
        if rows := saved_embedding_rows(adapter.folder):
            config = base.config()
            (config.get("text_config") or config)["vocab_size"] = rows
            (folder / CONFIG).write_text(json.dumps(config), "utf-8")

    def merge(folder: Path) -> None:
        copy_text(folder)
        result = run_module("sdcp_models.loading.lora", base.folder, adapter.folder, folder)
        if result.returncode:
            reason = result.stdout.strip().rpartition("\n")[2]
            raise CheckpointError(reason or "merging it into its base crashed, perhaps for memory")

    if weights or merged.is_dir():
        return make_once(merged, merge)
    return make_once(merged.with_suffix(".text"), copy_text)


def saved_embedding_rows(adapter: Path) -> int | None:
    """Count the rows of the embedding table that an adapter trained with added tokens holds."""
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "numpy") as tensors:
            tables = filter(_EMBEDDINGS.search, tensors.keys())
            return next((int(tensors.get_slice(name).get_shape()[0]) for name in tables), None)
    except SafetensorError as error:
        raise CheckpointError(f"its {ADAPTER_WEIGHTS} is damaged ({error})") from error


def base_name(folder: Path) -> str:
    """Check that the folder holds a LoRA adapter alone, and return the name of its base model."""
    if (folder / WEIGHTS).exists() or (folder / INDEX).exists() or any(folder.glob("*.gguf")):
        raise CheckpointError(BESIDE_FULL_WEIGHTS)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise CheckpointError(f"it has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}")
    config = read_json(folder / ADAPTER_CONFIG)
    if (kind := config.get("peft_type")) != "LORA":
        raise CheckpointError(f"its peft_type is {kind}, and only LORA can be applied")
    name = config.get(_BASE)
    if not (name and isinstance(name, str)) or Path(name, ADAPTER_CONFIG).exists():
        raise CheckpointError(f"it names no base model. {BASE_ADVICE}")
    if (revision := config.get("revision")) not in (None, "main") and not Path(name).is_dir():
        raise CheckpointError(
            f"it needs revision {revision} of {name}. Download that, and set {_BASE} in its "
            f"{ADAPTER_CONFIG} to the folder. To use the latest revision, set revision to null"
        )
    return name
