"""Copies one model of the repository template in triton_repo/, and sets its parameters."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

REPOSITORY = Path(__file__).parent / "triton_repo"
_NO_BYTECODE = shutil.ignore_patterns("__pycache__")


def write_repository(folder: Path, model: str, parameters: Mapping[str, object]) -> None:
    shutil.copytree(REPOSITORY / model, folder / model, ignore=_NO_BYTECODE)
    config_path = folder / model / "config.pbtxt"
    config = text_format.Parse(config_path.read_text("utf-8"), model_config_pb2.ModelConfig())
    for name, value in parameters.items():
        config.parameters[name].string_value = str(value)
    config_path.write_text(text_format.MessageToString(config), "utf-8")
