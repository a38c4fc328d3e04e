"""How much of the host's memory is free, and how much a model's KV pool should take."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sdcp_models.checkpoints.checkpoint import text_config
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.interface.precision import Precision

POOLS_SHARE = 0.75
"""Pools that have no chosen size take at most this share of the memory beside the weights."""

_ROOT = Path("/")
_HEADROOM = 1.125
"""Beyond its text, a pool holds padding, draft trees, and on vLLM the blocks of rejected drafts."""
# For each version of cgroups: its line in /proc/self/cgroup, its folder, and its two files.
_CGROUPS = (
    (r"^0::/(.*)", "sys/fs/cgroup", "memory.max", "memory.current"),
    (
        r"^\d+:memory:/(.*)",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
    ),
)


def usual_pool_mb(is_draft: bool) -> int:
    """Even if a model's context needs less, its pool should hold many short sessions."""
    return 256 if is_draft else 2048


def wanted_pool_mb(
    config: dict[str, Any],
    context: int | None,
    engine: EngineName,
    precision: Precision,
    is_draft: bool,
) -> int:
    """The size of a pool in host memory that holds a text of `context` tokens."""
    config = text_config(config)
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 0
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    width = (
        config.get("head_dim") or (config.get("hidden_size") or config.get("n_embd") or 0) // heads
    )
    padded_width = 16 * math.ceil(width / 16)
    is_float32 = engine == EngineName.NATIVE and precision == Precision.EXACT and not is_draft
    values = 2 * layers * (config.get("num_key_value_heads") or heads) * padded_width
    size = _HEADROOM * (context or 0) * values * (4 if is_float32 else 2)
    return max(usual_pool_mb(is_draft), math.ceil(size / 2**20))


def free_bytes() -> int:
    """What this process can still take, on its machine and within every cgroup above it."""
    available = _sum_of("MemAvailable:", (_ROOT / "proc/meminfo").read_text("ascii")) << 10
    return min([available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    memberships = (_ROOT / "proc/self/cgroup").read_text("utf-8")
    for line, mount, limit, usage in _CGROUPS:
        for own in map(Path, re.findall(line, memberships, re.MULTILINE)):
            for folder in (_ROOT / mount / group for group in (own, *own.parents)):
                with suppress(OSError, ValueError):  # No such file, or "max", means no limit.
                    room = int((folder / limit).read_bytes()) - int((folder / usage).read_bytes())
                    # The usage counts cached files, which the kernel gives up on demand.
                    stat = (folder / "memory.stat").read_text("ascii")
                    total = "total_" if "total_active_file" in stat else ""
                    yield room + _sum_of(f"{total}(?:in)?active_file", stat)


def _sum_of(name: str, table: str) -> int:
    return sum(map(int, re.findall(rf"^{name} +(\d+)", table, re.MULTILINE)))
