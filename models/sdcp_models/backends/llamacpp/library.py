"""Loads libllama, and a model with it."""

import ctypes
import importlib.metadata
import logging
from functools import cache
from pathlib import Path
from typing import Any

from sdcp_models.errors import ModelError

VERSION = "0.3.38"
"""The required llama-cpp-python, whose structures and saved states change with each release."""

_log = logging.getLogger(__name__)
_INSTALL = "run `make install-llamacpp`, or install sdcp with its extra `llamacpp`"
# These are values of ggml_log_level in ggml.h.
_WARNING, _ERROR = 3, 4

_errors: list[str] = []
_callbacks: list[Any] = []  # This list keeps alive the callbacks that C code calls.


@cache
def library() -> Any:
    try:
        installed = importlib.metadata.version("llama-cpp-python")
    except importlib.metadata.PackageNotFoundError as error:
        raise ModelError(f"llama.cpp is not installed: {_INSTALL}") from error
    if installed != VERSION:
        raise ModelError(f"it needs llama-cpp-python {VERSION}, and not {installed}: {_INSTALL}")
    import llama_cpp

    _callbacks.append(llama_cpp.llama_log_callback(_on_message))
    llama_cpp.llama_log_set(_callbacks[0], None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def _on_message(level: int, text: bytes, _: object) -> None:
    if level in (_WARNING, _ERROR):
        message = text.decode(errors="replace").strip()
        _log.warning("%s", message)
        if level == _ERROR and not _errors:
            _errors.append(message)


def first_error() -> str:
    """Return the first error that llama.cpp logged since the last call. Its API gives no reason."""
    return _errors.pop() if _errors else "it gave no reason"


def load_model(file: Path, parameters: Any) -> Any:
    if not (model := library().llama_model_load_from_file(bytes(file), parameters)):
        raise ModelError(f"llama.cpp cannot load it ({first_error()})")
    return model


def metadata(model: Any, key: str) -> str:
    """Return a short value from the GGUF header as text, or "" if the file has none."""
    value = ctypes.create_string_buffer(256)
    library().llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")
