"""Gives a GGUF file the folder that other models have, with its tokenizer and chat template.

Everything but the engine then treats it like any checkpoint. The folder holds links to the weights.
"""

from pathlib import Path

from sdcp_models.checkpoints.checkpoint import CheckpointError, gguf_part_names
from sdcp_models.checkpoints.derived import derived_path, make_once, run_module

_VERSION = 2


def folder_for(file: Path) -> Path:
    parts = [file.absolute().with_name(name) for name in gguf_part_names(file.name)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise CheckpointError(f"its part {missing[0]} is missing")

    def fill(folder: Path) -> None:
        result = run_module("sdcp_models.backends.llamacpp.describe", parts[0], folder)
        if result.returncode:
            raise CheckpointError(result.stdout.strip() or "llama.cpp crashed while reading it")
        for part in parts:
            (folder / part.name).with_suffix(".gguf").symlink_to(part)

    return make_once(derived_path("gguf", _VERSION, parts[:1]), fill)
