"""Starts vLLM on a checkpoint, and checks it with a short trial."""

import os
import shlex
import time
from pathlib import Path

import torch

from sdcp_models.backends.runner import LoadedModel, LoadOptions, Span
from sdcp_models.backends.vllm.process import VllmProcess
from sdcp_models.backends.vllm.runner import VllmRunner
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.checkpoints.engines import (
    DEFAULT_VLLM_PYTHON,
    EngineName,
    gpus_used,
    planned_arithmetic,
    suits_batch_invariant_vllm,
)
from sdcp_models.errors import ModelError
from sdcp_models.hardware import gpu_index
from sdcp_models.interface.messages import GREEDY, VerifyRequest
from sdcp_models.kv.pages import PAGE_TOKENS

_MOST_ROWS = 1024
_POOL_SHARE = 0.9
"""The share of vLLM's KV pool that sessions are admitted into. Blocks with rejected drafts stay
cached in the rest, and would otherwise push out the text of a running session."""
_TIMINGS = 3
_TRIAL_ROWS = 5
_TRIAL_TOLERANCE = 0.25
"""The logit error allowed at start-up, in standard deviations. A wrong position gives about 1."""


def place(checkpoint: Checkpoint, tokenizer_size: int, options: LoadOptions) -> LoadedModel:
    wishes = {  # These are the fields of `Wishes` in worker.py.
        "device": options.device,
        "batch_invariant": suits_batch_invariant_vllm(checkpoint.config()),
        "pool_bytes": int(options.kv_mb * 2**20),
        "pool_share": options.kv_share,
        "weight_bytes": checkpoint.weight_bytes() // gpus_used(options.engine_args),
        "others_bytes": int(options.others_mb * 2**20),
    }
    python = Path(options.vllm_python or DEFAULT_VLLM_PYTHON)
    flags = shlex.split(options.engine_args)
    process = VllmProcess(python, _environment(options), str(checkpoint.folder), flags, wishes)
    facts = process.facts
    pages_total = int(_POOL_SHARE * facts["pool_tokens"]) // PAGE_TOKENS
    # vLLM wants room for the token that it samples after each text, which we throw away.
    context = min(facts["context"] - 1, pages_total * PAGE_TOKENS)
    vocab = min(tokenizer_size, facts["vocab"])
    runner = VllmRunner(process, pages_total, vocab, min(facts["batch_tokens"], _MOST_ROWS))
    try:
        _trial(runner, vocab, context, facts["block_tokens"])
        plain_step_s, round_s = _time_passes(runner, context, facts["block_tokens"])
    except ModelError:
        process.close()
        raise
    words = planned_arithmetic(
        EngineName.VLLM, facts["device"], checkpoint.config(), options.engine_args
    )
    return LoadedModel(
        runner=runner,
        pool=runner,
        runs_on=facts["device"],
        vocab=vocab,
        context=context,
        pages_total=pages_total,
        weight_bytes=checkpoint.weight_bytes(),
        page_bytes=0,
        kv_format="vllm",
        arithmetic=(*words, facts["dtype"], facts["quantization"] or "unquantised"),
        plain_step_s=plain_step_s,
        recompute_s=max(0, round_s - plain_step_s),
        check=runner.check,
    )


def _environment(options: LoadOptions) -> dict[str, str]:
    # If bound to cores, vLLM's threads could not move aside for the drafter and the gateways.
    environment = {"VLLM_CPU_OMP_THREADS_BIND": os.getenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")}
    if options.threads:
        environment["OMP_NUM_THREADS"] = str(options.threads)
    if first := gpu_index(options.device):
        visible = os.getenv("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else map(str, range(first + 64))
        # CUDA reads this list up to the first GPU that does not exist.
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(list(gpus)[first:])
    return environment


def _trial(runner: VllmRunner, vocab: int, context: int, block_tokens: int) -> None:
    """Check that a round and plain steps give the same rows, and that neither computes the whole
    text again. vLLM does not promise either.
    """
    start = min(block_tokens + 3, context - _TRIAL_ROWS)
    text = [(7 * position + 11) % vocab for position in range(start + _TRIAL_ROWS)]
    pages = range(len(text))
    runner.forward([Span(text[:start], 0, pages, 0)])
    steps, before = [], runner.tokens_computed
    for position in range(start, len(text)):
        steps.append(runner.forward([Span([text[position]], position, pages, 1)])[0, :vocab])
    together = runner.forward([Span(text[start:], start, pages, _TRIAL_ROWS)])[:, :vocab]
    if runner.tokens_computed - before > 2 * _TRIAL_ROWS + start % block_tokens:
        raise ModelError("vLLM does not reuse its KV, so every round would be a whole prefill")
    error = (together - torch.stack(steps)).nan_to_num(neginf=0).square().mean().sqrt()
    if not error <= _TRIAL_TOLERANCE * together.nan_to_num(neginf=0).std():
        raise ModelError("vLLM gives other logits for a draft than for one token at a time")


def _time_passes(runner: VllmRunner, context: int, block_tokens: int) -> tuple[float, float]:
    """Time a plain decoding step, and a round that recomputes half a block, as the average does."""
    start = min(block_tokens // 2, context - _TIMINGS - 2)
    pages = range(context)
    request = VerifyRequest("timing", 0, "", [0], draft=[], rule=GREEDY)

    def seconds(position: int, rows: int) -> float:
        began = time.perf_counter()
        runner.forward([Span([0] * rows, position, pages, rows, request=request)])
        return time.perf_counter() - began

    runner.forward([Span([0] * start, 0, pages, 1, request=request)])
    step_s = min(seconds(start + number, 1) for number in range(_TIMINGS))
    return step_s, min(seconds(start, 2) for _ in range(_TIMINGS))
