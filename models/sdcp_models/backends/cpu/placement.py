"""The parts of a loaded model that a full start and a quick start have in common."""

import logging
from collections.abc import Sequence

import torch

from sdcp_models.backends.cpu.codegen.dot_tile import LEAST_WIDE_TILES, WIDE_TILE_ROWS
from sdcp_models.backends.cpu.codegen.host import HAS_BF16, HAS_VNNI, TILE_ROWS
from sdcp_models.backends.cpu.codegen.intrinsics import LANES
from sdcp_models.backends.cpu.codegen.layout import Format, round_up
from sdcp_models.backends.cpu.kernels.attention import scratch_floats
from sdcp_models.backends.cpu.kernels.team import Team
from sdcp_models.backends.cpu.pool import LAYOUT, Pool, page_bytes
from sdcp_models.backends.cpu.weights.matrix import Arena
from sdcp_models.backends.cpu.weights.packing import pack_matrix
from sdcp_models.backends.runner import LoadedModel, LoadOptions, Runner
from sdcp_models.backends.transformers_model import AttentionLayer
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.errors import ModelError
from sdcp_models.hardware import usable_cores
from sdcp_models.interface.precision import Precision
from sdcp_models.kv.pages import PAGE_TOKENS, pages_for, pages_in

_log = logging.getLogger(__name__)

_HAS_INSTRUCTIONS = {Precision.EXACT: True, Precision.BF16: HAS_BF16, Precision.INT8: HAS_VNNI}


class Placement:
    """A model's threads, precision and KV pool, whichever way its weights are read."""

    def __init__(self, options: LoadOptions) -> None:
        self.team = Team(options.threads or usable_cores())
        precision = Precision.INT8 if options.quantize else Precision(options.precision)
        if not (options.quantize or _HAS_INSTRUCTIONS[precision]):
            _log.warning("This CPU has no dot product for %s, so slower code runs.", precision)
        _check_product(precision, self.team)
        self.precision = precision
        self.context = self._pages = 0
        self._kv_mb = options.kv_mb
        self._kv_type = Format.FLOAT32 if precision == Precision.EXACT else Format.BFLOAT16

    def make_pool(self, layers: Sequence[AttentionLayer], longest_text: int) -> Pool:
        """Allocate the KV pool, and set `context` to the longest text that fits in it."""
        self._pages = pages_in(self._kv_mb, page_bytes(layers, self._kv_type))
        self.context = min(longest_text, self._pages * PAGE_TOKENS)
        head_width = round_up(max(layer.head_width for layer in layers), LANES)
        self.team.reserve_scratch(scratch_floats(head_width, pages_for(self.context)))
        return Pool(layers, self._pages, self._kv_type)

    def loaded(self, runner: Runner, pool: Pool, vocab: int, weight_bytes: int) -> LoadedModel:
        arithmetic: tuple[str, ...] = (EngineName.NATIVE.value, "cpu", self.precision.value)
        kv_format = f"{LAYOUT}/{self._kv_type.name.lower()}/{self.precision}"
        if self.precision == Precision.BF16:
            # Without the CPU's bf16 dot product, the inputs of a product are not rounded.
            inputs = "bfloat16-inputs" if HAS_BF16 else "float32-inputs"
            arithmetic, kv_format = (*arithmetic, inputs), f"{kv_format}/{inputs}"
        return LoadedModel(
            runner=runner,
            pool=pool,
            runs_branches=True,
            vocab=vocab,
            context=self.context,
            pages_total=self._pages,
            weight_bytes=weight_bytes,
            page_bytes=pool.content_bytes,
            kv_format=kv_format,
            arithmetic=arithmetic,
        )


def _check_product(precision: Precision, team: Team) -> None:
    """Check the matrix kernels against torch, since the start-up trial's reference uses them."""
    generator = torch.Generator().manual_seed(0)
    for shape in ((70, 2 * TILE_ROWS - 1), (128, LEAST_WIDE_TILES * WIDE_TILE_ROWS + 1)):
        weight, x = (torch.randn(rows, 200, generator=generator) for rows in shape)
        product = pack_matrix(weight, Arena(), precision).multiply(x.numpy(), team)
        expected = x @ weight.T
        if not (torch.from_numpy(product) - expected).abs().max() < 0.03 * expected.abs().max():
            raise ModelError(f"the {precision} kernels multiply wrongly on this CPU")
