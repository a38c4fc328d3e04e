"""vLLM's engine arguments: the user's flags, over our defaults, with what we decide refused."""

import os
from typing import Any, NoReturn

from vllm import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from sdcp_models.backends.vllm.messages import Wishes
from sdcp_models.errors import ModelError

_FIXED = {
    "enable_prefix_caching": True,
    "async_scheduling": False,  # The next step's tokens come from us, so it cannot be built early.
    "skip_tokenizer_init": True,
}
_REFUSED = (
    # These would change the logits without changing the model's digest.
    *(
        "model",
        "revision",
        "hf_config_path",
        "load_format",
        "enable_lora",
        "kv_sharing_fast_prefill",
    ),
    # These would be ignored, since we tokenise, sample and report by ourselves.
    *("tokenizer", "served_model_name", "generation_config", "override_generation_config"),
    *("logits_processors", "structured_outputs_config", "reasoning_parser", "watermark_config"),
    *("logprobs_mode", "max_logprobs", "masked_token_ids", "enable_batch_sharded_sampling"),
    *("speculative_config", "spec_method", "spec_model", "scheduler_cls", "worker_extension_cls"),
    # With these, a step is more than one call to workers that all hold the logits.
    *("pipeline_parallel_size", "data_parallel_size", "prefill_context_parallel_size"),
    *("kv_transfer_config", "kv_offloading_size"),
    "nnodes",  # The other machines' workers would not get our settings, as they do from Ray.
)
_CPU_BLOCK_TOKENS = 32
"""vLLM's block size on a CPU. With its default of 128, short prefixes would not be shared."""
_MEMORY_FLAGS = ("--gpu-memory-utilization", "--kv-cache-memory-bytes")
# Batches of up to this many sessions get a whole CUDA graph for a draft of each length.
_GRAPHED_WITH_A_HEAD, _GRAPHED_WITHOUT = 64, 4


def engine_args(wishes: Wishes, outside_drafts: str, worker_extension: str) -> Any:
    def refuse(message: str) -> NoReturn:
        raise ModelError(f"engine_args: {message}")

    if any(word.partition("=")[0] == "--config" for word in wishes.flags):
        refuse("--config is not read. Give its options as flags")
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False, allow_abbrev=False))
    parser.error = refuse
    parser.set_defaults(**_FIXED, **_defaults(wishes))
    plain, given = parser.parse_args([]), parser.parse_args(wishes.flags)
    for name in (*_FIXED, *_REFUSED):
        if getattr(given, name) != getattr(plain, name):
            refuse(f"--{name.replace('_', '-')} cannot be set. See docs/engines.md")
    if os.getenv("VLLM_HOST_IP") == "127.0.0.1" and given.distributed_executor_backend == "ray":
        refuse("a local cluster stays on loopback, so several machines need `sdcp repo build`")
    if given.spec_tokens < 1:
        refuse("--spec-tokens must be at least 1")
    graphed = _GRAPHED_WITH_A_HEAD if wishes.head else _GRAPHED_WITHOUT
    given.speculative_config = (wishes.head or {"method": outside_drafts}) | {
        "num_speculative_tokens_per_batch_size": _draft_lengths(
            given.spec_tokens, graphed, given.max_num_seqs
        )
    }
    given.model, given.worker_extension_cls = wishes.model, worker_extension
    return EngineArgs.from_cli_args(given)


def _defaults(wishes: Wishes) -> dict[str, Any]:
    on_cpu = current_platform.is_cpu()
    # The context is the model's own, or as much as the pool holds.
    defaults: dict[str, Any] = {"max_model_len": -1, "language_model_only": True}
    defaults["spec_tokens"] = wishes.draft_tokens
    defaults |= {"block_size": _CPU_BLOCK_TOKENS} if on_cpu else {}
    if not any(word.replace("_", "-").startswith(_MEMORY_FLAGS) for word in wishes.flags):
        gpu_bytes = None if on_cpu else current_platform.get_device_total_memory()
        defaults |= wishes.memory_flags(gpu_bytes)
    return defaults


def _draft_lengths(longest: int, graphed: int, sessions: int | None) -> list[tuple[int, int, int]]:
    """Return a schedule for vLLM's dynamic speculation that has every length, down to 0.

    We choose the lengths ourselves. But vLLM captures a whole CUDA graph only for those in the
    schedule, and without one it pads some steps with placeholder drafts. A length needs a batch
    size of its own, so where `sessions` allows too few, the longest are left out.
    """
    sessions = sessions or graphed + longest
    longest = min(longest, sessions - 1)
    graphed = min(graphed, sessions - longest)
    shorter = [(graphed + n, graphed + n, longest - n) for n in range(1, longest + 1)]
    return [(1, graphed, longest), *shorter]
