"""From a model's name to a runner that has been checked and warmed up."""

import gc
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sdcp_models.architecture import check_configuration
from sdcp_models.errors import ModelError
from sdcp_models.interface.checkpoint import Checkpoint
from sdcp_models.load_options import LoadOptions
from sdcp_models.runner import LoadedModel

_log = logging.getLogger(__name__)

INTERPRETER = "interpreter"
"""In place of a device: the GPU's kernels on the CPU, for tests. Needs TRITON_INTERPRET=1."""

_LEAST_CAPABILITY = (8, 0)  # the first with bf16 arithmetic


def load(name: str, **options: Any) -> LoadedModel:
    """Load a hub name or a folder. Raises ModelError, with one sentence, if that cannot be done."""
    # Torch only runs the small operations between kernels, and its idle threads would spin.
    torch.set_num_threads(1)
    wanted = LoadOptions(**options)
    if wanted.device != "auto":
        return _load_or_explain(name, wanted)
    if torch.cuda.is_available():
        try:
            return _load_or_explain(name, replace(wanted, device="cuda"))
        except ModelError as error:
            _log.warning("Trying the CPU in place of the GPU. %s", str(error))
        gc.collect()
        torch.cuda.empty_cache()
    return _load_or_explain(name, replace(wanted, device="cpu"))


def _load_or_explain(name: str, options: LoadOptions) -> LoadedModel:
    try:
        return _load(_device(options.device), Checkpoint.locate(name), options)
    except Exception as error:
        # The hub and transformers report a bad model with many kinds of exception.
        reason = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        raise ModelError(f"Cannot serve {name}: {reason}.") from error


def _device(name: str) -> torch.device:
    if name in ("cpu", INTERPRETER):
        return torch.device("cpu")
    if not (found := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise ModelError(f"the device must be auto, cpu, cuda or cuda:N, and not {name!r}")
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise ModelError(f"{name} needs a CUDA build of torch, and this is {torch.__version__}")
    index, count = int(found[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise ModelError(f"there is no {name}: the number of GPUs that CUDA finds is {count}")
    if torch.cuda.get_device_capability(index) < _LEAST_CAPABILITY:
        raise ModelError(f"{torch.cuda.get_device_name(index)} is older than Ampere")
    return torch.device("cuda", index)


def _load(device: torch.device, checkpoint: Checkpoint, options: LoadOptions) -> LoadedModel:
    with ThreadPoolExecutor(1) as background:
        weights_digest = background.submit(checkpoint.weights_digest)
        on_cpu = options.device == "cpu"
        rounded = options.quantize and not on_cpu
        model = _read_model(checkpoint, "bfloat16" if rounded else checkpoint.exact_dtype())
        vocab = min(checkpoint.tokenizer_size(), model.config.get_text_config().vocab_size)
        # Each imports a compiler that a machine of the other kind need not have.
        if on_cpu:
            from sdcp_models.cpu import placement as cpu

            placed = cpu.place(model, vocab, options)
        else:
            from sdcp_models.gpu import placement as gpu

            placed = gpu.place(model, vocab, device, options)
    return replace(
        placed,
        weights_digest=weights_digest.result(),
        tokenizer_digest=checkpoint.tokenizer_digest(),
        kv_format=f"{placed.kv_format}/{checkpoint.config_digest()}",
    )


def _read_model(checkpoint: Checkpoint, dtype: str) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
        trust_remote_code=False,
    )
    model, report = loaded
    if report["missing_keys"]:
        raise ModelError(f"its checkpoint lacks {min(report['missing_keys'])}")
    check_configuration(model)
    return model
