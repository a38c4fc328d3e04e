"""Checks the vLLM that is installed, through the runner that a verifier would use."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import LlamaConfig

from sdcp_models.backends.runner import Span, forward_all
from sdcp_models.backends.trial import in_float32, stock_logits
from sdcp_models.backends.vllm.runner import VllmRunner
from sdcp_models.gpu_check.subject import Shape, random_model, save_checkpoint
from sdcp_models.kv.pages import pages_for
from sdcp_models.loading.load import load

_ROWS = 5
_FIRST = 120
_LAST = 136
"""The last position at which a test round starts, far enough to cross a block of any usual size."""


def findings(
    shape: Shape, device: torch.device, python: Path, flags: str
) -> Iterator[tuple[bool, str]]:
    """Load a random model on vLLM, and check its logits from rounds and from plain steps."""
    stock = random_model(LlamaConfig(**shape.settings), shape.dtype, device)
    text = np.random.default_rng(0).integers(stock.vocab_size, size=_LAST + _ROWS).tolist()
    rounded = stock_logits(stock, text, device, len(text) - _FIRST).cpu()
    with in_float32(stock):
        expected = stock_logits(stock, text, device, len(text) - _FIRST).cpu()
    tolerance = 2 * float((rounded - expected).abs().max())
    with TemporaryDirectory() as folder:
        save_checkpoint(stock, folder)
        options = {"engine": "vllm", "engine_args": flags, "vllm_python": str(python)}
        runner = load(folder, kv_mb=shape.kv_mb, device=str(device), **options).runner
    assert isinstance(runner, VllmRunner)
    with closing(runner.process):
        steps, step_s, _ = _passes(runner, text, 1, stock.vocab_size)
        rounds, round_s, most = _passes(runner, text, _ROWS, stock.vocab_size)

    for name, found in ("plain steps", steps), ("rounds", rounds):
        errors = [(rows - expected[at:][: len(rows)]).abs() for at, rows in enumerate(found)]
        error = float(torch.cat(errors).max())
        finding = f"The largest error in a logit of {name} is {error:.3g}"
        yield error <= tolerance, f"{finding}, of {tolerance:.3g} allowed"
    allowed = _ROWS + runner.process.facts["block_tokens"] - 1
    yield most <= allowed, f"A round computes up to {most} tokens, of {allowed} allowed"
    apart = max(float((a[0] - b[0]).abs().max()) for a, b in zip(steps, rounds, strict=True))
    yield True, f"A logit differs by up to {apart:.3g} between a round and a plain step"
    times = f"a plain step takes {1e3 * step_s:.2f} ms, and a round {1e3 * round_s:.2f} ms"
    yield True, f"With whole rows of logits, {times}"


def _passes(
    runner: VllmRunner, text: list[int], rows: int, vocab: int
) -> tuple[list[torch.Tensor], float, int]:
    """Return each pass's logits, their median time, and the most tokens that one computed."""
    pages = range(pages_for(len(text)))
    forward_all(runner, [Span(text[:_FIRST], 0, pages, 0)])
    found, seconds, computed = [], [], []
    for start in range(_FIRST, _LAST):
        began, before = time.perf_counter(), runner.tokens_computed
        found.append(runner.forward([Span(text[start:][:rows], start, pages, rows)])[:, :vocab])
        seconds.append(time.perf_counter() - began)
        computed.append(runner.tokens_computed - before)
    return found, statistics.median(seconds), max(computed)
