"""Puts a transformers model on the CPU's kernels."""

from functools import partial
from typing import Any

import torch

from sdcp_models.architecture import take_over_attention
from sdcp_models.cpu.attention import scratch_floats
from sdcp_models.cpu.fused import FusedRunner, is_llama_shaped
from sdcp_models.cpu.general import GeneralRunner
from sdcp_models.cpu.host import usable_cores
from sdcp_models.cpu.intrinsics import LANES
from sdcp_models.cpu.layout import round_up
from sdcp_models.cpu.modules import pack_model
from sdcp_models.cpu.pool import LAYOUT, Pool, page_bytes
from sdcp_models.cpu.team import Team
from sdcp_models.load_options import LoadOptions
from sdcp_models.pages import PAGE_TOKENS, pages_for, pages_in
from sdcp_models.runner import LoadedModel
from sdcp_models.trial import Trial

_DEVICE = torch.device("cpu")


def place(model: Any, vocab: int, options: LoadOptions) -> LoadedModel:
    team = Team(options.threads or usable_cores())
    weight_bytes = pack_model(model, team, options.quantize)
    trial = Trial(model, vocab, _DEVICE, tolerance=1e-3)
    layers = take_over_attention(model, _DEVICE)
    pages = pages_in(options.kv_mb, page_bytes(layers))
    context = min(model.config.get_text_config().max_position_embeddings, pages * PAGE_TOKENS)
    pool = Pool(layers, pages)
    head_width = round_up(max(layer.head_width for layer in layers), LANES)
    team.reserve_scratch(scratch_floats(head_width, pages_for(context)))
    fuses = options.fuse and is_llama_shaped(model, pool)
    fuse = partial(FusedRunner, model, pool, team, context) if fuses else None
    return LoadedModel(
        runner=trial.choose(GeneralRunner(model, pool, team), fuse, context),
        pool=pool,
        device=_DEVICE,
        runs_ahead=False,
        vocab=vocab,
        context=context,
        pages_total=pages,
        weight_bytes=weight_bytes,
        page_bytes=pool.content_bytes,
        kv_format=f"{LAYOUT}/{'int8' if options.quantize else 'exact'}",
    )
