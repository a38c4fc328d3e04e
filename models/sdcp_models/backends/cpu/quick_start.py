"""Starts a model without transformers, if its fused runner has passed the trial before.

Importing transformers takes longer than packing a small model's weights. So a start that passes
the trial keeps the few facts that came from transformers, and the digest of the runner's logits for
a short text. The next start builds the runner from those facts and the checkpoint. The runner's
logits are the same to the bit from run to run, so it is used only if that digest comes out again.
"""

import hashlib
import logging
from dataclasses import astuple
from importlib.metadata import version
from pathlib import Path

from sdcp_models.backends.cpu.fused import FusedRunner
from sdcp_models.backends.cpu.placement import Placement
from sdcp_models.backends.cpu.weights.llama_weights import LlamaWeights
from sdcp_models.backends.runner import LoadedModel, LoadOptions, Span
from sdcp_models.backends.transformers_model import AttentionLayer
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.checkpoints.derived import file_state
from sdcp_models.checkpoints.start_cache import StartCache
from sdcp_models.files import sources_digest
from sdcp_models.kv.pages import PAGE_TOKENS, pages_for

_log = logging.getLogger(__name__)

_TOKENS = PAGE_TOKENS + 2


class QuickStart:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._cache = StartCache(Path(options.start_cache))
        self._checkpoint, self._options = checkpoint, options
        self._name = f"trial of {checkpoint.folder} {options.precision} {options.quantize}"
        # A short text's logits miss some changes, such as a wider sliding window, so these are
        # compared too.
        self._inputs = [
            [file_state(file) for file in checkpoint.weight_files()],
            [checkpoint.config_digest(), checkpoint.tokenizer_digest()],
            [options.kv_mb, options.fuse, version("transformers")],
            sources_digest("."),
        ]

    def remember(self, model: LoadedModel) -> None:
        if isinstance(runner := model.runner, FusedRunner):
            facts = {
                "layers": [astuple(layer) for layer in runner.pool.layers],
                "vocab": model.vocab,
                "epsilon": runner.weights.epsilon,
                "is_tied": runner.weights.is_tied,
                "weight_bytes": model.weight_bytes,
                "logits": _logits_digest(model),
            }
            self._cache.write(self._name, self._inputs, facts, {"rotary": runner.weights.rotary})

    def restore(self) -> LoadedModel | None:
        if not (entry := self._cache.read(self._name, self._inputs)):
            return None
        facts, rotary = entry[0], entry[1]["rotary"]
        place = Placement(self._options)
        pool = place.make_pool([AttentionLayer(*layer) for layer in facts["layers"]], len(rotary))
        try:
            weights = LlamaWeights.of_checkpoint(
                self._checkpoint,
                place.team,
                place.precision,
                facts["epsilon"],
                rotary,
                facts["is_tied"],
            )
            runner = FusedRunner(weights, pool, place.team)
        except KeyError:  # transformers also reads checkpoints whose tensors have other names.
            return None
        model = place.loaded(runner, pool, facts["vocab"], facts["weight_bytes"])
        if _logits_digest(model) == facts["logits"]:
            return model
        _log.warning("The logits differ from those of the last start, so the trial runs again.")
        return None


def _logits_digest(model: LoadedModel) -> str:
    tokens = [7919 * place % model.vocab for place in range(min(_TOKENS, model.context))]
    logits = model.logits_runner.forward([Span(tokens, 0, range(pages_for(len(tokens))), 2)])
    return hashlib.sha256(logits.numpy().tobytes()).hexdigest()
