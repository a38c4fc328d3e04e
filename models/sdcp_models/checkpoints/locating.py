"""Resolves a model's name, as a user gives it, to a checkpoint on this machine."""

from pathlib import Path

from sdcp_models.checkpoints import adapter
from sdcp_models.checkpoints.checkpoint import (
    ADAPTER_CONFIG,
    Checkpoint,
    CheckpointError,
    gguf_part_names,
    is_gguf_name,
)
from sdcp_models.checkpoints.derived import derived_path, make_once, run_module

_GGUF_FOLDER_VERSION = 2


def find_checkpoint(name: str, weights: bool = True) -> Checkpoint:
    """Find a folder, a GGUF file or a hub name, and download what the Hugging Face cache lacks.

    A LoRA adapter is merged into its base. Unless `weights` is set, no safetensors weights are
    downloaded or merged.
    """
    path = Path(name).expanduser()
    if not (path.is_dir() or (path.is_file() and is_gguf_name(name))):
        from sdcp_models.checkpoints.hub import download  # The hub's client is slow to import.

        path = download(name, weights)
    if path.is_file():
        path = _gguf_folder(path)
    elif (path / ADAPTER_CONFIG).exists():
        lora = Checkpoint(name, path.resolve())
        path = adapter.folder_for(lora, _find_base(adapter.base_name(path), weights), weights)
    checkpoint = Checkpoint(name, path.resolve())
    if missing := checkpoint.missing_files(weights):
        advice = ". Name a GGUF file itself" if checkpoint.is_gguf() else ""
        raise CheckpointError(f"it has no {missing[0]}{advice}")
    return checkpoint


def _find_base(name: str, weights: bool) -> Checkpoint:
    try:
        base = find_checkpoint(name, weights=False)
        if base.is_gguf() or base.config().get("quantization_config"):
            raise CheckpointError("it is quantised, and a merge needs the original weights")
        return find_checkpoint(name) if weights else base
    except CheckpointError as error:
        reason = f"its base {name} cannot be used: {error}. {adapter.BASE_ADVICE}"
        raise CheckpointError(reason) from error


def _gguf_folder(file: Path) -> Path:
    """Give a GGUF file the folder that other models have, with its tokenizer and chat template.

    Everything but the engine then treats it like any checkpoint. The weights are links.
    """
    parts = [file.absolute().with_name(name) for name in gguf_part_names(file.name)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise CheckpointError(f"its part {missing[0]} is missing")

    def fill(folder: Path) -> None:
        result = run_module("sdcp_models.backends.llamacpp.describe", parts[0], folder)
        if result.returncode:
            raise CheckpointError(result.stdout.strip() or "llama.cpp crashed while reading it")
        for part in parts:
            (folder / part.name).with_suffix(".gguf").symlink_to(part)

    return make_once(derived_path("gguf", _GGUF_FOLDER_VERSION, parts[:1]), fill)
