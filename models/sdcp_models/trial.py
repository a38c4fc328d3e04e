"""A short run that shows whether a runner computes what transformers does."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sdcp_models.errors import ModelError
from sdcp_models.runner import Runner, Span

_log = logging.getLogger(__name__)

_TOKENS = 8


class Trial:
    def __init__(self, model: Any, vocab: int, device: torch.device, tolerance: float) -> None:
        """Runs `model` with stock attention. `tolerance` is a share of the largest logit."""
        self._tokens = np.random.default_rng(0).integers(vocab, size=_TOKENS).tolist()
        with torch.inference_mode():
            output = model(torch.tensor([self._tokens], device=device), use_cache=False)
        self._expected = output.logits[0].float()
        if not self._expected.isfinite().all():
            raise ModelError("its logits are NaN or infinite")
        self._allowed_error = tolerance * self._expected.abs().max()

    def choose(self, general: Runner, fuse: Callable[[], Runner] | None) -> Runner:
        """The fused runner, if there is one and it passes."""
        if not self._passes(general):
            raise ModelError("its logits with paged attention differ from those of transformers")
        if fuse is None:
            return general
        if self._passes(fused := fuse()):
            return fused
        _log.warning("The fused decoder disagrees with transformers; using the slower path.")
        return general

    def _passes(self, runner: Runner) -> bool:
        """With a wrong turn that is rolled back: state outside the pool would show."""
        tokens, half = self._tokens, _TOKENS // 2
        first = runner.forward([Span([*tokens[:half], tokens[0]], 0, [0], half + 1)])[:half]
        second = runner.forward([Span(tokens[half:], half, [0], _TOKENS - half)])
        error = (torch.cat([first, second]) - self._expected).abs().max()
        return bool(error <= self._allowed_error)
