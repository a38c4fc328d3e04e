"""Chooses a model's backend, device and pool size, and loads the model there."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sdcp_models.backends.llamacpp import loading as llamacpp
from sdcp_models.backends.runner import CPU, LoadedModel, LoadOptions
from sdcp_models.backends.transformers_model import read_model
from sdcp_models.backends.vllm import loading as vllm
from sdcp_models.checkpoints.checkpoint import Checkpoint, file_digest
from sdcp_models.checkpoints.configuration import configuration_digest
from sdcp_models.checkpoints.engines import (
    EngineName,
    advise_vllm,
    check_settings,
    engine_for,
    model_digest,
)
from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.checkpoints.pool_size import POOLS_SHARE, usual_pool_mb, wanted_pool_mb
from sdcp_models.checkpoints.start_cache import StartCache
from sdcp_models.engine.engine import Engine, Executor
from sdcp_models.errors import ModelError, NeedsVllm, first_line
from sdcp_models.hardware import free_bytes, gpu_index, has_nvidia_driver
from sdcp_models.interface.grammar import GrammarCompiler
from sdcp_models.interface.precision import Precision
from sdcp_models.loading.pairing import drafter_for

INTERPRETER = "interpreter"
"""The test device that runs the GPU's kernels on the CPU. It needs TRITON_INTERPRET=1."""

_LEAST_CAPABILITY = (8, 0)  # Ampere is the first GPU with bf16 arithmetic.


def load(name: str, **options: Any) -> LoadedModel:
    """Load a hub name or a folder. Raise ModelError, with one sentence, if that cannot be done."""
    return _load_anywhere(_locate(name, weights=True), LoadOptions(**options))


def start_engine(name: str, drafts_for: str = "", **options: Any) -> Executor:
    """Load a model and give it an engine. A draft model names its target in `drafts_for`."""
    checkpoint = _locate(name, weights=True)
    target = _locate(drafts_for, weights=False) if drafts_for else None
    model = _load_anywhere(checkpoint, LoadOptions(**options))
    with _explained(name):
        return drafter_for(target, checkpoint, model) if target else Engine(model)


def _locate(name: str, weights: bool) -> Checkpoint:
    with _explained(name):
        return find_checkpoint(name, weights)


def _load_anywhere(checkpoint: Checkpoint, wanted: LoadOptions) -> LoadedModel:
    # Torch only runs the small operations between kernels, and its idle threads would spin.
    torch.set_num_threads(1)
    with _explained(checkpoint.name):
        engine = engine_for(checkpoint, EngineName(wanted.engine) if wanted.engine else None)
        check_settings(engine, Precision(wanted.precision), wanted.engine_args)
        if wanted.head and engine != EngineName.VLLM:
            raise ModelError("only the engine vllm runs a draft head")
        if not re.fullmatch(rf"auto|cpu|cuda(:[0-9]+)?|{INTERPRETER}", wanted.device):
            raise ModelError(
                f"the device must be auto, cpu, cuda or cuda:N, and not {wanted.device!r}"
            )
    if wanted.device != "auto":
        return _load(engine, checkpoint, wanted)
    has_gpu = has_nvidia_driver() or torch.cuda.is_available()
    if not has_gpu or wanted.precision != Precision.EXACT:
        # The other engines may have been built for another maker's GPU, which they find themselves.
        device = "cpu" if engine == EngineName.NATIVE else "auto"
        return _load(engine, checkpoint, replace(wanted, device=device))
    try:
        return _load(engine, checkpoint, replace(wanted, device="cuda"))
    except ModelError as error:
        # The CPU would be far slower and would give other logits, so only the user may choose it.
        raise ModelError(
            f"{error} It was loading on this machine's GPU. To use the CPU, pass --device cpu, or "
            "set the parameter device to cpu in its config.pbtxt."
        ) from error


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except NeedsVllm as error:
        raise ModelError(f"Cannot serve {name}: {advise_vllm(str(error), name)}.") from error
    except Exception as error:
        # The hub and transformers report a bad model with many kinds of exception.
        raise ModelError(f"Cannot serve {name}: {first_line(error)}.") from error


def _load(engine: EngineName, checkpoint: Checkpoint, options: LoadOptions) -> LoadedModel:
    others = {EngineName.VLLM: vllm.place, EngineName.LLAMACPP: llamacpp.place}
    cache = StartCache(Path(options.start_cache)) if options.start_cache else None
    with _explained(checkpoint.name), ThreadPoolExecutor(1) as background:
        digest_of = cache.file_digest if cache else file_digest
        weights_digest = background.submit(checkpoint.weights_digest, digest_of)
        tokenizer_size = checkpoint.tokenizer_size()
        kv_mb = options.kv_mb or _pool_mb(engine, checkpoint, options)
        place = others.get(engine, _place_natively)
        placed = place(checkpoint, tokenizer_size, replace(options, kv_mb=kv_mb))
        rounded = Precision(options.precision).model_digest(weights_digest.result())
        return replace(
            placed,
            weights_digest=model_digest(rounded, options.engine_args),
            configuration_digest=configuration_digest(checkpoint),
            tokenizer_digest=checkpoint.tokenizer_digest(),
            vocabulary_digest=checkpoint.vocabulary_digest(),
            kv_format=f"{placed.kv_format}/{checkpoint.config_digest()}",
            grammars=GrammarCompiler.of(checkpoint.tokenizer_file(), tokenizer_size),
        )


def _pool_mb(engine: EngineName, checkpoint: Checkpoint, options: LoadOptions) -> int:
    """Size the pool of a server that knows of no others. `sdcp up` sizes its pools together."""
    is_draft = options.quantize
    if options.device.startswith("cuda"):
        return usual_pool_mb(is_draft)
    config, precision = checkpoint.config(), Precision(options.precision)
    wanted = wanted_pool_mb(config, checkpoint.context(), engine, precision, is_draft)
    # A drafter may be loading beside its target, which needs most of the memory.
    share = 1 - POOLS_SHARE if is_draft else POOLS_SHARE
    room_mb = share * (free_bytes() - checkpoint.weight_bytes()) / 2**20
    if allotted_mb := os.environ.get("MODEL_MEMORY_MB"):
        # The untouched part of a neighbour's pool looks free, so only this memory is surely ours.
        own_mb = share * (int(allotted_mb) - checkpoint.weight_bytes() / 2**20)
        wanted = min(wanted, max(usual_pool_mb(is_draft), int(own_mb)))
    # Unfinished answers may need the whole context, so a restart should give the same size.
    step_mb = usual_pool_mb(is_draft) // 4
    return min(wanted, step_mb * max(1, int(room_mb // step_mb)))


def _device(name: str) -> torch.device:
    if name in ("cpu", INTERPRETER):
        return CPU
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise ModelError(f"{name} needs a CUDA build of torch, and this is {torch.__version__}")
    index, count = gpu_index(name), torch.cuda.device_count()
    if index >= count:
        raise ModelError(f"there is no {name}: the number of GPUs that CUDA finds is {count}")
    if torch.cuda.get_device_capability(index) < _LEAST_CAPABILITY:
        raise ModelError(f"{torch.cuda.get_device_name(index)} is older than Ampere")
    return torch.device("cuda", index)


def _place_natively(
    checkpoint: Checkpoint, tokenizer_size: int, options: LoadOptions
) -> LoadedModel:
    device, on_cpu = _device(options.device), options.device == "cpu"
    if options.precision != Precision.EXACT and options.quantize:
        raise ModelError("a draft model takes no precision, since it is always rounded")
    if options.precision != Precision.EXACT and not on_cpu:
        raise ModelError(f"the precision {options.precision} is for a CPU, and not a GPU")
    # Each device's code imports a compiler that a machine of the other kind need not have.
    if on_cpu:
        from sdcp_models.backends.cpu import loading as cpu

        return cpu.place(checkpoint, tokenizer_size, options)
    from sdcp_models.backends.gpu import loading as gpu

    dtype = "bfloat16" if options.quantize else checkpoint.gpu_dtype()
    return gpu.place(*read_model(checkpoint, dtype, tokenizer_size), device, options)
