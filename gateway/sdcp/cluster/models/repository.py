"""A Triton model repository that holds its own code and weights, and can be moved."""

import importlib.metadata
import importlib.resources
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self, TypeVar

from google.protobuf import text_format
from pydantic import BaseModel, ValidationError
from tritonclient.grpc import model_config_pb2

from sdcp.cluster.models.selection import check_models
from sdcp.cluster.models.servers import ModelServer, model_servers
from sdcp.cluster.settings.config import Local
from sdcp.errors import UserError, first_fault
from sdcp_models.checkpoints.checkpoint import Checkpoint, combine_digests, file_digest
from sdcp_models.checkpoints.configuration import configuration_digest
from sdcp_models.checkpoints.engines import EngineName, model_digest, planned_arithmetic

M = TypeVar("M", bound=BaseModel)

MANIFEST = "manifest.json"
REQUIREMENTS = "requirements.txt"
# This is inside a version, because Triton takes any folder higher up for a model or a version.
TOKENIZER = "target/1/tokenizer"
_TEMPLATE = Path(__file__).parent / "triton_repo"
_DESCRIPTION = "sdcp-model.json"
_ENTRIES = ("target", "draft", REQUIREMENTS, MANIFEST)
_PACKAGE = "sdcp_models"
_NOT_FOR_TRITON = shutil.ignore_patterns("__pycache__", "training")
_IMPORTED = [
    "huggingface-hub",
    "llguidance",
    "llvmlite",
    "numba",
    "numpy",
    "pydantic",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
]


class BuiltModel(BaseModel):
    source: str
    model: str
    tokenizer: str
    configuration: str = ""
    """The configuration's digest. A stored manifest may lack this and `arithmetic`."""
    arithmetic: list[str] = []
    """The part of the model's arithmetic, such as "cpu", that is already known at the build."""


class _Description(BuiltModel):
    """A model's description beside its tokenizer, so that a copy of that folder still names it."""

    version: Literal[1] = 1
    drafters: list[str] | None = None
    """The digests of the repository's draft models, if the folder is from a repository."""


class Manifest(BaseModel):
    version: Literal[1] = 1
    sdcp: str
    models: dict[str, BuiltModel]
    files: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        return _read(cls, folder / MANIFEST)

    def changed_files(self, folder: Path) -> list[str]:
        return [
            name
            for name, digest in self.files.items()
            if not (folder / name).is_file() or file_digest(folder / name) != digest
        ]


def build(folder: Path, local: Local, say: Callable[[str], None] = lambda _: None) -> Manifest:
    """Build a repository for the target and the drafter that `local` names.

    Other models in the folder stay as they are, and a build that fails leaves nothing.
    """
    _refuse_to_replace(folder)
    models = check_models(local)
    for note in models.notes:
        say(note)
    servers = model_servers(models.local, models.with_weights().checkpoints)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Staging is inside the folder, which may be a mounted volume.
        with TemporaryDirectory(prefix=".building-", dir=folder) as staging:
            manifest = _write(Path(staging), servers)
            _refuse_to_replace(folder)
            for entry in (*manifest.models, REQUIREMENTS, MANIFEST):
                Path(staging, entry).rename(folder / entry)
    except OSError as error:
        raise UserError(f"Cannot build the repository in {folder}: {error}") from error
    return manifest


def _refuse_to_replace(folder: Path) -> None:
    for entry in map(folder.joinpath, _ENTRIES):
        if os.path.lexists(entry):
            raise UserError(f"{entry} is in the way. Build in another folder, or move it away.")


def _write(folder: Path, servers: list[ModelServer]) -> Manifest:
    code = str(importlib.resources.files(_PACKAGE))
    for server in servers:
        model, checkpoint = server.kind, server.checkpoint
        version = folder / model / "1"
        drafts_for = {"drafts_for": "./target"} if server.target else {}
        parameters = {"model": "./checkpoint", **server.settings, **drafts_for}
        if head := server.head:
            parameters["head"] = "./checkpoint" if head is checkpoint else "./head"
        write_repository(folder, model, parameters)
        shutil.copytree(code, version / _PACKAGE, ignore=_NOT_FOR_TRITON)
        checkpoint.copy(checkpoint.text_files() + checkpoint.weight_files(), version / "checkpoint")
        if head and head is not checkpoint:
            head.copy(head.text_files() + head.weight_files(), version / "head")
        if server.target:
            server.target.copy(server.target.text_files(), version / "target")
    (folder / REQUIREMENTS).write_text(_requirements(servers), encoding="utf-8")
    # config.pbtxt gets no digest, since the operator may tune it.
    versioned = sorted(file for file in folder.glob("*/1/**/*") if file.is_file())
    files = {str(file.relative_to(folder)): file_digest(file) for file in versioned}
    models: dict[str, BuiltModel] = {
        server.kind: describe(server, _weights_digest(server, files)) for server in servers
    }
    write_tokenizer(folder / TOKENIZER, servers[0].checkpoint, models["target"], _drafters(models))
    copies = sorted(file for file in (folder / TOKENIZER).rglob("*") if file.is_file())
    files |= {str(file.relative_to(folder)): file_digest(file) for file in copies}
    manifest = Manifest(sdcp=importlib.metadata.version("sdcp"), models=models, files=files)
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
    return manifest


def _weights_digest(server: ModelServer, files: Mapping[str, str]) -> str:
    names = [f"{server.kind}/1/checkpoint/{file.name}" for file in server.checkpoint.weight_files()]
    return combine_digests([files[name] for name in names])


def describe(server: ModelServer, weights_digest: str) -> BuiltModel:
    """Work out what the model's `info` call will report, as far as its parameters settle that."""
    source, flags = server.checkpoint, server.engine_args
    return BuiltModel(
        source=source.name,
        model=model_digest(server.precision.model_digest(weights_digest), flags),
        tokenizer=(server.target or source).tokenizer_digest(),
        configuration=configuration_digest(source),
        arithmetic=planned_arithmetic(server.engine, server.device, source.config(), flags),
    )


def write_tokenizer(
    folder: Path, target: Checkpoint, model: BuiltModel, drafters: list[str] | None = None
) -> None:
    """Write the folder that a front end takes as `api.model`."""
    target.copy(target.text_files(), folder)
    description = _Description(**dict(model), drafters=drafters)
    (folder / _DESCRIPTION).write_text(description.model_dump_json(), "utf-8")


def model_of_tokenizer(folder: Path) -> BuiltModel | None:
    """Read which model a tokenizer folder is for. A stored one may have only its manifest."""
    if (folder / _DESCRIPTION).is_file():
        return _read(_Description, folder / _DESCRIPTION)
    return manifest.models["target"] if (manifest := _manifest_above(folder)) else None


def drafters_of_tokenizer(folder: Path) -> list[str] | None:
    """Return the draft models' digests recorded with an exported tokenizer, or None if absent."""
    if manifest := _manifest_above(folder):
        return _drafters(manifest.models)
    file = folder / _DESCRIPTION
    return _read(_Description, file).drafters if file.is_file() else None


def _manifest_above(folder: Path) -> Manifest | None:
    is_in_repository = folder.match(TOKENIZER) and (folder.parents[2] / MANIFEST).is_file()
    return Manifest.read(folder.parents[2]) if is_in_repository else None


def _drafters(models: Mapping[str, BuiltModel]) -> list[str]:
    return [models["draft"].model] if "draft" in models else []


def _read(kind: type[M], file: Path) -> M:
    try:
        return kind.model_validate_json(file.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        reason = " ".join(first_fault(error)).strip()
        raise UserError(f"{file} is damaged, or from a later release: {reason}.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"{file.parent} is not from `sdcp repo build`: {error}") from error


def _requirements(servers: list[ModelServer]) -> str:
    """Return the text of requirements.txt, with the version ranges that this package declares."""
    names = _IMPORTED + ["triton"] * any(server.device.startswith("cuda") for server in servers)
    names += ["llama-cpp-python"] * any(server.engine == EngineName.LLAMACPP for server in servers)
    ranges: dict[str, set[str]] = {name: set() for name in names}
    for requirement in importlib.metadata.requires("sdcp") or []:
        if (found := re.match(r"([\w-]+)([^;]*)", requirement)) and found[1] in ranges:
            ranges[found[1]].add(found[2].strip())
    return "".join(f"{name}{','.join(sorted(parts))}\n" for name, parts in ranges.items())


def write_repository(folder: Path, model: str, parameters: Mapping[str, object]) -> None:
    """Copy one model of the template in triton_repo/ into a folder, and set its parameters."""
    shutil.copytree(_TEMPLATE / model, folder / model, ignore=_NOT_FOR_TRITON)
    config_path = folder / model / "config.pbtxt"
    config = text_format.Parse(config_path.read_text("utf-8"), model_config_pb2.ModelConfig())
    for name, value in parameters.items():
        config.parameters[name].string_value = str(value)
    config_path.write_text(text_format.MessageToString(config), "utf-8")
