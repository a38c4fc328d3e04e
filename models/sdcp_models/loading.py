"""From a model's name to a runner that has been checked and warmed up."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from sdcp_models.architecture import ATTENTION_NAME, attention_layers, check_configuration
from sdcp_models.checkpoint import Checkpoint
from sdcp_models.cpu.attention import scratch_floats
from sdcp_models.cpu.fused import FusedRunner, is_llama_shaped
from sdcp_models.cpu.general import GeneralRunner
from sdcp_models.cpu.host import usable_cores
from sdcp_models.cpu.intrinsics import LANES
from sdcp_models.cpu.layout import round_up
from sdcp_models.cpu.modules import pack_model
from sdcp_models.cpu.pool import LAYOUT, Pool, page_bytes
from sdcp_models.cpu.team import Team
from sdcp_models.errors import ModelError
from sdcp_models.pages import PAGE_TOKENS, pages_for
from sdcp_models.runner import LoadedModel, Runner, Span
from sdcp_models.sampling import Logits

_log = logging.getLogger(__name__)

_TRIAL_TOKENS = 8
_TOLERANCE = 1e-3
"""The error that a trial may show, as a share of the largest logit."""


def load(
    name: str, *, kv_mb: float, threads: int = 0, quantize: bool = False, fuse: bool = True
) -> LoadedModel:
    """Load a hub name or a folder. Raises ModelError, with one sentence, if that cannot be done."""
    # Torch only runs the small operations between kernels, and its idle threads would spin.
    torch.set_num_threads(1)
    try:
        return _load(
            Checkpoint.locate(name), kv_mb, Team(threads or usable_cores()), quantize, fuse
        )
    except Exception as error:
        # The hub and transformers report a bad model with many kinds of exception.
        reason = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        raise ModelError(f"Cannot serve {name}: {reason}.") from error


def _load(
    checkpoint: Checkpoint, kv_mb: float, team: Team, quantize: bool, fuse: bool
) -> LoadedModel:
    with ThreadPoolExecutor(1) as background:
        weights_digest = background.submit(checkpoint.weights_digest)
        model = _read_model(checkpoint)
        weight_bytes = pack_model(model, team, quantize)

    config = model.config.get_text_config()
    vocab = min(checkpoint.tokenizer_size(), config.vocab_size)
    trial = np.random.default_rng(0).integers(vocab, size=_TRIAL_TOKENS).tolist()
    with torch.inference_mode():
        expected = model(torch.tensor([trial]), use_cache=False).logits[0].numpy()
    if not np.isfinite(expected).all():
        raise ModelError("its logits are NaN or infinite")

    model.set_attn_implementation(ATTENTION_NAME)
    layers = attention_layers(model)
    pages = int(kv_mb * 2**20 // page_bytes(layers))
    if pages < 1:
        raise ModelError(f"kv_mb must be at least {page_bytes(layers) / 2**20:.2f}, for one page")
    context = min(config.max_position_embeddings, pages * PAGE_TOKENS)
    pool = Pool(layers, pages)
    head_width = round_up(max(layer.head_width for layer in layers), LANES)
    team.reserve_scratch(scratch_floats(head_width, pages_for(context)))

    runner: Runner = GeneralRunner(model, pool, team)
    if not _reproduces(runner, trial, expected):
        raise ModelError("its logits with paged attention differ from those of transformers")
    if fuse and is_llama_shaped(model, pool):
        fused = FusedRunner(model, pool, team, context)
        if _reproduces(fused, trial, expected):
            runner = fused
        else:
            _log.warning("The fused decoder disagrees with transformers; using the slower path.")
    return LoadedModel(
        runner=runner,
        weights_digest=weights_digest.result(),
        tokenizer_digest=checkpoint.tokenizer_digest(),
        vocab=vocab,
        context=context,
        pages_total=pages,
        weight_bytes=weight_bytes,
        page_bytes=pool.content_bytes,
        kv_format=f"{LAYOUT}/{'int8' if quantize else 'exact'}/{checkpoint.config_digest()}",
    )


def _read_model(checkpoint: Checkpoint) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder,
        dtype=checkpoint.exact_dtype(),
        attn_implementation="eager",
        output_loading_info=True,
        trust_remote_code=False,
    )
    model, report = loaded
    if report["missing_keys"]:
        raise ModelError(f"its checkpoint lacks {min(report['missing_keys'])}")
    check_configuration(model)
    return model


def _reproduces(runner: Runner, trial: list[int], expected: Logits) -> bool:
    """Run the trial with a wrong turn that is rolled back: state outside the pool would show."""
    half = len(trial) // 2
    first = runner.forward([Span([*trial[:half], trial[0]], 0, [0], half + 1)])[:half]
    second = runner.forward([Span(trial[half:], half, [0], len(trial) - half)])
    error = np.abs(np.concatenate([first, second]) - expected).max()
    return bool(error <= _TOLERANCE * np.abs(expected).max())
