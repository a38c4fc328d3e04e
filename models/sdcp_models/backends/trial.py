"""A short run at start-up that shows whether a runner computes what transformers does.

The reference is always computed in float32. A model that runs in 16 bits cannot match it closely,
and how far it strays depends on its weights, so no fixed tolerance suits every model. The trial
therefore measures how far stock transformers strays in 16 bits, and allows a multiple of that.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sdcp_models.backends.runner import Runner, Span
from sdcp_models.errors import ModelError
from sdcp_models.kv.pages import PAGE_TOKENS, pages_for

_log = logging.getLogger(__name__)

_TOKENS = PAGE_TOKENS + 4
_LAST_PASS_TOKENS = 6
"""The tokens in the start-up trial's last pass, chosen so that it crosses a page boundary."""
_ROUNDING_MARGIN = 3
"""The factor by which a sound runner's error may exceed that of stock transformers in 16 bits."""


class Trial:
    def __init__(self, model: Any, vocab: int, device: torch.device, tolerance: float) -> None:
        """Run `model` with stock attention.

        `tolerance` is the error that is allowed in any precision, as a share of the largest logit.
        """
        length = min(_TOKENS, model.config.get_text_config().max_position_embeddings)
        self._tokens = np.random.default_rng(0).integers(vocab, size=length).tolist()
        self._expected = as_loaded = stock_logits(model, self._tokens, device)
        if not as_loaded.isfinite().all():
            raise ModelError("its logits are NaN or infinite")
        if any(parameter.itemsize < 4 for parameter in model.parameters()):
            with in_float32(model):
                self._expected = stock_logits(model, self._tokens, device)
        self._allowed_error = max(
            tolerance * float(self._expected.abs().max()),
            _ROUNDING_MARGIN * float((as_loaded - self._expected).abs().max()),
        )

    def choose(self, general: Runner, fuse: Callable[[], Runner] | None, context: int) -> Runner:
        """Return the fused runner if there is one and it passes, and otherwise the general one."""
        if fault := self._fault(general, context):
            raise ModelError(f"with paged attention, {fault}")
        if fuse is None:
            return general
        if fault := self._fault(fused := fuse(), context):
            _log.warning("Using the slower general runner: with the fused one, %s.", fault)
            return general
        return fused

    def _fault(self, runner: Runner, context: int) -> str | None:
        """Describe the runner's error, if it is larger than allowed.

        The first pass ends in a wrong token that the second rolls back, which exposes any state
        outside the KV pool. The pages are in falling order, which exposes a misread page table.
        """
        tokens = self._tokens[:context]
        pages = list(reversed(range(pages_for(len(tokens)))))
        kept = max(0, len(tokens) - _LAST_PASS_TOKENS)
        first = runner.forward([Span([*tokens[:kept], tokens[0]], 0, pages, kept + 1)])[:kept]
        second = runner.forward([Span(tokens[kept:], kept, pages, len(tokens) - kept)])
        error = (torch.cat([first, second]) - self._expected[: len(tokens)]).abs().max()
        if error <= self._allowed_error:
            return None
        return (
            f"its logits differ from those of transformers by {error:.3g}, "
            f"where {self._allowed_error:.3g} is allowed"
        )


@torch.inference_mode()
def stock_logits(model: Any, tokens: Sequence[int], device: torch.device, rows: int = 0) -> Tensor:
    """Return transformers' own logits for the last `rows` tokens, or for all if `rows` is 0."""
    ids = torch.tensor([tokens], device=device)
    logits: Tensor = model(ids, use_cache=False, logits_to_keep=rows).logits[0]
    return logits.float()


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Widen each weight only while it is read, so that no room is needed for a second model."""
    with ExitStack() as undo:
        for module in list(model.modules()):
            for name, _ in list(module.named_parameters(recurse=False)):
                parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
                undo.callback(
                    parametrize.remove_parametrizations, module, name, leave_parametrized=False
                )
        yield


class _Widen(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()
