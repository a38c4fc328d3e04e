"""Loads a GGUF file with llama.cpp."""

import math
import shlex
from typing import Any

from sdcp_models.backends.llamacpp import repacking
from sdcp_models.backends.llamacpp.context import Context
from sdcp_models.backends.llamacpp.library import VERSION, library, load_model, metadata
from sdcp_models.backends.llamacpp.runner import LlamaRunner
from sdcp_models.backends.llamacpp.settings import Flags, context_parameters, model_parameters
from sdcp_models.backends.runner import LoadedModel, LoadOptions, Span
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.errors import ModelError
from sdcp_models.kv.pages import PAGE_TOKENS, pages_for, pages_in


def place(checkpoint: Checkpoint, tokenizer_size: int, options: LoadOptions) -> LoadedModel:
    llama = library()
    flags = Flags().parse_args(shlex.split(options.engine_args))
    if flags.ubatch_size < PAGE_TOKENS:
        raise ModelError(f"engine_args: --ubatch-size must be at least {PAGE_TOKENS}")
    file, placement = checkpoint.weight_files()[0], model_parameters(flags, options.device)
    on_gpu = placement.n_gpu_layers and llama.llama_supports_gpu_offload()
    if flags.repack is None and not on_gpu:
        placement.use_extra_bufts = repacking.is_harmless(file, options)
    model = load_model(file, placement)
    if llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model):
        raise ModelError("its recurrent layers keep state that we cannot roll back")
    if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
        raise ModelError("it is not a decoder that writes from left to right")
    parameters = context_parameters(flags, options)
    page_bytes = _measure_page(model, parameters)
    pages_total = pages_in(options.kv_mb, page_bytes)
    parameters.n_ctx = pages_total * PAGE_TOKENS
    _check_longrope(model, parameters.n_ctx, page_bytes)
    runner = LlamaRunner(Context(model, parameters))
    # The first pass reads the weights from the disk.
    runner.forward([Span([0], 0, [0], 1)])
    runner.discard(0)
    kv_types = f"{flags.cache_type_k}/{flags.cache_type_v}"
    # llama.cpp's kernels for a CPU, a GPU and repacked weights all round differently.
    device = "gpu" if on_gpu else "cpu"
    arithmetic = [EngineName.LLAMACPP.value, device, f"flash-{flags.flash_attn}"]
    if on_gpu and 0 < placement.n_gpu_layers <= llama.llama_model_n_layer(model):
        arithmetic.append(f"gpu-layers-{placement.n_gpu_layers}")
    if placement.use_extra_bufts:
        arithmetic.append("repacked")
    return LoadedModel(
        runner=runner,
        pool=runner,
        runs_on=f"cuda:{placement.main_gpu}" if on_gpu else "cpu",
        vocab=min(tokenizer_size, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))),
        context=min(llama.llama_model_n_ctx_train(model), pages_total * PAGE_TOKENS),
        pages_total=pages_total,
        weight_bytes=llama.llama_model_size(model),
        page_bytes=page_bytes,
        kv_format=f"llamacpp-{VERSION}/{kv_types}/{'/'.join(arithmetic)}",
        arithmetic=tuple(arithmetic),
        on_discard=runner.discard,
    )


def _check_longrope(model: Any, pool_tokens: int, page_bytes: int) -> None:
    """Refuse a pool so small that llama.cpp would pick a LongRoPE model's short factors. It picks
    them by the size of its pool, and all verifiers must pick alike.
    """
    scaling = f"{metadata(model, 'general.architecture')}.rope.scaling"
    kind = metadata(model, f"{scaling}.type")
    if kind == "longrope" or metadata(model, f"{scaling}.attn_factor"):
        short = int(metadata(model, f"{scaling}.original_context_length") or 0)
        if pool_tokens <= short < library().llama_model_n_ctx_train(model):
            least_mb = math.ceil((pages_for(short) + 1) * page_bytes / 2**20)
            raise ModelError(f"it uses longrope, so kv_mb must be at least {least_mb}")


def _measure_page(model: Any, parameters: Any) -> int:
    """Find a page's size by computing and saving one, since layouts differ by architecture."""
    context = Context(model, parameters)
    context.decode([Span([0] * PAGE_TOKENS, 0, [], 0)], [0])
    page_bytes = len(context.save(0, 0, PAGE_TOKENS))
    context.close()
    return page_bytes
