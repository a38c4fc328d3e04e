"""Checks the vLLM that is installed, through the runner that a verifier would use."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import LlamaConfig

from sdcp_models.backends.runner import Span, forward_all
from sdcp_models.backends.trial import in_float32, stock_logits
from sdcp_models.backends.vllm.runner import VllmRunner
from sdcp_models.gpu_check.checkpoints import save_checkpoint
from sdcp_models.gpu_check.subject import Shape, random_model
from sdcp_models.kv.pages import pages_for
from sdcp_models.loading.load import load

_ROWS = 5
_FIRST = 120
_LAST = 136
"""Rounds start at each position from `_FIRST` to here, which crosses a block of any usual size."""


class VllmSubject:
    """A random model on vLLM, whose logits from rounds and from plain steps are checked."""

    def __init__(self, shape: Shape, device: torch.device, python: Path, flags: str) -> None:
        stock = random_model(LlamaConfig(**shape.settings), shape.dtype, device)
        self._text = (
            np.random.default_rng(0).integers(stock.vocab_size, size=_LAST + _ROWS).tolist()
        )
        rows = len(self._text) - _FIRST
        rounded = stock_logits(stock, self._text, device, rows)
        with in_float32(stock):
            self._expected = stock_logits(stock, self._text, device, rows).cpu()
        self._tolerance = 2 * float((rounded.cpu() - self._expected).abs().max())
        with TemporaryDirectory() as folder:
            save_checkpoint(stock, folder)
            options = {"engine": "vllm", "engine_args": flags, "vllm_python": str(python)}
            runner = load(folder, kv_mb=shape.kv_mb, device=str(device), **options).runner
        assert isinstance(runner, VllmRunner)
        self._runner = runner

    def close(self) -> None:
        self._runner.process.close()

    def findings(self) -> Iterator[tuple[bool, str]]:
        steps, step_s, _ = self._passes(1)
        rounds, round_s, most = self._passes(_ROWS)
        for name, found in ("plain steps", steps), ("rounds", rounds):
            errors = [
                (rows - self._expected[at:][: len(rows)]).abs() for at, rows in enumerate(found)
            ]
            error = float(torch.cat(errors).max())
            text = f"The largest error in a logit of {name} is {error:.3g}"
            yield error <= self._tolerance, f"{text}, of {self._tolerance:.3g} allowed"
        allowed = _ROWS + self._runner.process.facts["block_tokens"] - 1
        yield most <= allowed, f"A round computes up to {most} tokens, of {allowed} allowed"
        apart = max(float((a[0] - b[0]).abs().max()) for a, b in zip(steps, rounds, strict=True))
        yield True, f"A logit differs by up to {apart:.3g} between a round and a plain step"
        times = f"a plain step takes {1e3 * step_s:.2f} ms, and a round {1e3 * round_s:.2f} ms"
        yield True, f"With whole rows of logits, {times}"

    def _passes(self, rows: int) -> tuple[list[torch.Tensor], float, int]:
        """Return each pass's logits, their median time, and the most tokens that one computed."""
        runner, pages = self._runner, range(pages_for(len(self._text)))
        forward_all(runner, [Span(self._text[:_FIRST], 0, pages, 0)])
        found, seconds, computed = [], [], []
        for start in range(_FIRST, _LAST):
            began, before = time.perf_counter(), runner.tokens_computed
            logits = runner.forward([Span(self._text[start:][:rows], start, pages, rows)])
            seconds.append(time.perf_counter() - began)
            computed.append(runner.tokens_computed - before)
            found.append(logits[:, : self._expected.shape[1]])
        return found, statistics.median(seconds), max(computed)
