"""Loads a checkpoint onto the CPU's kernels."""

from sdcp_models.backends.cpu.codegen.intrinsics import LANES
from sdcp_models.backends.cpu.fused import FusedRunner
from sdcp_models.backends.cpu.general import GeneralRunner
from sdcp_models.backends.cpu.placement import Placement
from sdcp_models.backends.cpu.quick_start import QuickStart
from sdcp_models.backends.cpu.weights.llama_weights import LlamaWeights
from sdcp_models.backends.cpu.weights.packing import pack_model
from sdcp_models.backends.runner import CPU, LoadedModel, LoadOptions, Runner
from sdcp_models.backends.transformers_model import is_llama_shaped, read_model, take_over_attention
from sdcp_models.backends.trial import Trial
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.interface.precision import Precision

_ROUNDED_TOLERANCE = 0.1
"""The logit error allowed at start-up in rounded precisions, where rounding amplifies noise."""
_DRAFT_TOLERANCE = 0.5
"""The logit error allowed in a draft model at start-up. It is large, as errors cost only speed."""


def place(checkpoint: Checkpoint, tokenizer_size: int, options: LoadOptions) -> LoadedModel:
    quick_start = QuickStart(checkpoint, options) if options.start_cache else None
    if quick_start and (restored := quick_start.restore()):
        return restored
    model, vocab = read_model(checkpoint, checkpoint.exact_dtype(), tokenizer_size)
    placement = Placement(options)
    team, precision = placement.team, placement.precision
    weight_bytes = pack_model(model, team, precision)
    tolerance = 1e-3 if precision == Precision.EXACT else _ROUNDED_TOLERANCE
    trial = Trial(model, vocab, CPU, _DRAFT_TOLERANCE if options.quantize else tolerance)
    layers = take_over_attention(model, CPU)
    pool = placement.make_pool(layers, model.config.get_text_config().max_position_embeddings)

    def fuse() -> Runner:
        return FusedRunner(LlamaWeights.of_model(model, placement.context), pool, team)

    fuses = options.fuse and is_llama_shaped(model)
    fuses = fuses and model.config.hidden_size % LANES == layers[0].head_width % LANES == 0
    general = GeneralRunner(model, pool, team)
    runner = trial.choose(general, fuse if fuses else None, placement.context)
    loaded = placement.loaded(runner, pool, vocab, weight_bytes)
    if quick_start:
        quick_start.remember(loaded)
    return loaded
