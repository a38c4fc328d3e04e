"""A Triton model repository that holds its own code and weights, and can be moved."""

import importlib.metadata
import importlib.resources
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from sdcp.cluster.config import LOOKUP
from sdcp.cluster.models import check_tokenizers, fetch
from sdcp.cluster.triton_server import NO_BYTECODE, write_repository
from sdcp.errors import UserError, first_fault
from sdcp_models.interface.checkpoint import Checkpoint, combine_digests, file_digest

MANIFEST = "manifest.json"
REQUIREMENTS = "requirements.txt"
# Inside a version, because Triton takes any folder higher up for a model or a version.
TOKENIZER = "target/1/tokenizer"
_ENTRIES = ("target", "draft", REQUIREMENTS, MANIFEST)
_PACKAGE = "sdcp_models"
_IMPORTED = ["huggingface-hub", "llvmlite", "numba", "numpy", "pydantic", "safetensors"]
_IMPORTED += ["tokenizers", "torch", "transformers"]


class BuiltModel(BaseModel):
    source: str
    model: str
    tokenizer: str


class Manifest(BaseModel):
    version: Literal[1] = 1
    sdcp: str
    models: dict[str, BuiltModel]
    files: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = folder / MANIFEST
        try:
            return cls.model_validate_json(file.read_text(encoding="utf-8-sig"))
        except ValidationError as error:
            reason = " ".join(first_fault(error)).strip()
            raise UserError(f"{file} is damaged, or from a later release: {reason}.") from error
        except (OSError, ValueError) as error:
            raise UserError(f"{folder} is not from `sdcp repo build`: {error}") from error

    def changed_files(self, folder: Path) -> list[str]:
        return [
            name
            for name, digest in self.files.items()
            if not (folder / name).is_file() or file_digest(folder / name) != digest
        ]


def build(folder: Path, target: str, draft: str, device: str) -> Manifest:
    """Other models in the folder stay as they are, and a build that fails leaves nothing."""
    _refuse_to_replace(folder)
    check_tokenizers(target, [draft])
    names = {"target": target} | ({} if draft == LOOKUP else {"draft": draft})
    checkpoints = {model: fetch(name, weights=True) for model, name in names.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Not beside the folder, which may be a mounted volume.
        with TemporaryDirectory(prefix=".building-", dir=folder) as staging:
            manifest = _write(Path(staging), checkpoints, device)
            _refuse_to_replace(folder)
            for entry in (*names, REQUIREMENTS, MANIFEST):
                Path(staging, entry).rename(folder / entry)
    except OSError as error:
        raise UserError(f"Cannot build the repository in {folder}: {error}") from error
    return manifest


def _refuse_to_replace(folder: Path) -> None:
    for entry in map(folder.joinpath, _ENTRIES):
        if os.path.lexists(entry):
            raise UserError(f"{entry} is in the way. Build in another folder, or move it away.")


def _write(folder: Path, checkpoints: Mapping[str, Checkpoint], device: str) -> Manifest:
    code = str(importlib.resources.files(_PACKAGE))
    for model, checkpoint in checkpoints.items():
        write_repository(folder, model, {"model": "./checkpoint", "device": device})
        version = folder / model / "1"
        shutil.copytree(code, version / _PACKAGE, ignore=NO_BYTECODE)
        _copy(checkpoint.text_files() + checkpoint.weight_files(), version / "checkpoint")
    _copy(checkpoints["target"].text_files(), folder / TOKENIZER)
    (folder / REQUIREMENTS).write_text(_requirements(device), encoding="utf-8")
    # Without config.pbtxt, which is the operator's to tune.
    versioned = sorted(file for file in folder.glob("*/1/**/*") if file.is_file())
    files = {str(file.relative_to(folder)): file_digest(file) for file in versioned}
    manifest = Manifest(
        sdcp=importlib.metadata.version("sdcp"),
        models={model: _describe(model, source, files) for model, source in checkpoints.items()},
        files=files,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
    return manifest


def _copy(files: list[Path], folder: Path) -> None:
    """Their contents alone: in the hub's cache they are links, which only their owner may read."""
    folder.mkdir()
    for file in files:
        shutil.copyfile(file, folder / file.name)


def _describe(model: str, source: Checkpoint, files: Mapping[str, str]) -> BuiltModel:
    """With the digests that the model's `info` call will report."""
    parts = [files[f"{model}/1/checkpoint/{file.name}"] for file in source.weight_files()]
    whole = combine_digests(parts)
    return BuiltModel(source=source.name, model=whole, tokenizer=source.tokenizer_digest())


def _requirements(device: str) -> str:
    """With the ranges that this package declares, in any of its extras."""
    names = _IMPORTED + ["triton"] * device.startswith("cuda")
    ranges: dict[str, set[str]] = {name: set() for name in names}
    for requirement in importlib.metadata.requires("sdcp") or []:
        if (found := re.match(r"([\w-]+)([^;]*)", requirement)) and found[1] in ranges:
            ranges[found[1]].add(found[2].strip())
    return "".join(f"{name}{','.join(sorted(parts))}\n" for name, parts in ranges.items())
