"""Translates `engine_args` and the load options into llama.cpp's parameters."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any, NoReturn

from sdcp_models.backends.llamacpp.library import library
from sdcp_models.backends.runner import LoadOptions
from sdcp_models.errors import ModelError
from sdcp_models.hardware import gpu_index, usable_cores

_KV_TYPES = ("f32", "f16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}  # llama_flash_attn_type in llama.h
_SMALLEST_CONTEXT = 256  # llama.cpp rounds a context up to a multiple of this


class Flags(ArgumentParser):
    """The parser of `engine_args`, which takes the flags of llama-server that apply here."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--n-gpu-layers", "--gpu-layers", "-ngl", type=int, default=-1)
        self.add_argument("--ubatch-size", "-ub", type=int, default=512)
        self.add_argument("--cache-type-k", "-ctk", choices=_KV_TYPES, default="f16")
        self.add_argument("--cache-type-v", "-ctv", choices=_KV_TYPES, default="f16")
        # Without flash attention, a row's logits depend far more on the size of its batch.
        self.add_argument("--flash-attn", "-fa", choices=_FLASH_ATTENTION, default="on")
        self.add_argument("--repack", action=BooleanOptionalAction)

    def error(self, message: str) -> NoReturn:
        raise ModelError(f"engine_args: {message}. See docs/engines.md")


def model_parameters(flags: Namespace, device: str) -> Any:
    llama = library()
    parameters = llama.llama_model_default_params()
    parameters.use_extra_bufts = bool(flags.repack)
    parameters.n_gpu_layers = 0 if device == "cpu" else flags.n_gpu_layers
    if (device.startswith("cuda") or flags.n_gpu_layers > 0) and not (
        parameters.n_gpu_layers and llama.llama_supports_gpu_offload()
    ):
        raise ModelError("a GPU needs the device auto or cuda, and a llama.cpp built for it")
    if ":" in device:  # Without an index, llama.cpp splits the model over all GPUs.
        parameters.split_mode, parameters.main_gpu = llama.LLAMA_SPLIT_MODE_NONE, gpu_index(device)
    return parameters


def context_parameters(flags: Namespace, options: LoadOptions) -> Any:
    llama = library()
    parameters = llama.llama_context_default_params()
    parameters.n_ctx = _SMALLEST_CONTEXT
    parameters.n_batch = parameters.n_ubatch = flags.ubatch_size
    parameters.n_seq_max = llama.llama_max_parallel_sequences()
    parameters.n_threads = parameters.n_threads_batch = options.threads or usable_cores()
    parameters.flash_attn_type = _FLASH_ATTENTION[flags.flash_attn]
    parameters.type_k = getattr(llama, f"GGML_TYPE_{flags.cache_type_k.upper()}")
    parameters.type_v = getattr(llama, f"GGML_TYPE_{flags.cache_type_v.upper()}")
    parameters.op_offload = options.device != "cpu"
    # Sequences can share cells only in a unified cache, and pages must outlast a sliding window.
    parameters.kv_unified = parameters.swa_full = True
    return parameters
