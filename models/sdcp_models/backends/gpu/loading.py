"""Puts a transformers model on a GPU or, for tests, on the Triton language's interpreter."""

import os
import shutil
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

from sdcp_models.backends.gpu.fused import FusedRunner, join_layer
from sdcp_models.backends.gpu.general import GeneralRunner
from sdcp_models.backends.gpu.graphs import on_device
from sdcp_models.backends.gpu.memory import Memory, working_bytes
from sdcp_models.backends.gpu.pool import LAYOUT, Pool, page_bytes
from sdcp_models.backends.runner import LoadedModel, LoadOptions
from sdcp_models.backends.transformers_model import is_llama_shaped, take_over_attention
from sdcp_models.backends.trial import Trial
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.errors import ModelError, first_line
from sdcp_models.kv.pages import PAGE_TOKENS, pages_in
from sdcp_models.sampling import gpu_kernels


def place(model: Any, vocab: int, device: torch.device, options: LoadOptions) -> LoadedModel:
    """Move the model to the device and give it a KV pool, both in the model's own number type."""
    if device.type == "cuda":
        check_compiler()
    config, dtype = model.config.get_text_config(), model.dtype
    weights = sum(parameter.nbytes for parameter in model.parameters())
    working = working_bytes(config.vocab_size)
    with on_device(device):
        if model.device != device:
            Memory.of(device).check_weights(weights, working)
        model.requires_grad_(False).to(device)
        trial = Trial(model, vocab, device, tolerance=1e-3)
        layers = take_over_attention(model, device)
        fuses = options.fuse and is_llama_shaped(model)
        joined = [join_layer(layer) for layer in model.model.layers] if fuses else None

        size = page_bytes(layers, dtype)
        if device.type == "cuda":
            pages = Memory.of(device).pool_pages(options, weights, working, size)
        else:
            pages = pages_in(options.kv_mb, size)
        context = min(config.max_position_embeddings, pages * PAGE_TOKENS)
        pool = Pool(layers, pages, dtype, device)
        fuse = partial(FusedRunner, model, joined, pool, context) if joined else None
        runner = trial.choose(GeneralRunner(model, pool), fuse, context)
        if device.type == "cuda":
            gpu_kernels.compile_now(device)
    number_type = str(dtype).removeprefix("torch.")
    return LoadedModel(
        runner=runner,
        pool=pool,
        device=device,
        runs_ahead=True,
        vocab=vocab,
        context=context,
        pages_total=pages,
        weight_bytes=weights,
        page_bytes=size,
        kv_format=f"{LAYOUT}/{number_type}",
        arithmetic=(EngineName.NATIVE.value, "gpu", number_type),
        check=partial(check_device, device),
    )


def check_compiler() -> None:
    """Raise if the Triton language lacks a C compiler or Python.h. Its own error is unhelpful."""
    if triton.knobs.build.impl:  # The host program has supplied its own way to build.
        return
    need = "the GPU's kernels need a C compiler"
    if (named := os.environ.get("CC")) is not None:
        if not shutil.which(named):
            raise ModelError(f"{need}, and CC names {named!r}, which is not a program")
    elif not (shutil.which("gcc") or shutil.which("clang")):
        raise ModelError(f"{need}; install gcc or clang, or name one in CC")
    # The Triton language looks for headers in the first folder, and the compiler in the others.
    folders = [sysconfig.get_path("include", "posix_prefix")]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        raise ModelError(
            f"the GPU's kernels need Python.h, which is not in {folders[0]}; "
            "install Python's headers (python3-dev on Debian and Ubuntu)"
        )


def check_device(device: torch.device) -> None:
    """Raise if the GPU has had a fault, which only a call that waits for the GPU reveals."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise ModelError(f"{device} has failed: {first_line(error)}") from error
