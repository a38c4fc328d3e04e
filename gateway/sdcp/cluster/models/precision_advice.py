"""What `sdcp up` says about the chosen precision on this machine's CPU."""

from pathlib import Path

from sdcp.cluster.models.servers import ModelServer
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.interface.precision import Precision

_INSTRUCTIONS = {
    Precision.BF16: ("bfloat16 dot products", {"avx512_bf16"}),
    Precision.INT8: ("VNNI", {"avx512_vnni", "avx_vnni"}),
}
_SMALL_MODEL_BYTES = 256 << 20
"""Below this, a round's time goes to messages more than to arithmetic."""


def cpu_flags() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text(encoding="utf-8").split())


def advice(target: ModelServer, flags: set[str]) -> str | None:
    if not target.in_host_memory or target.engine != EngineName.NATIVE:
        return None
    if target.precision == Precision.EXACT:
        if "avx2" not in flags or target.checkpoint.weight_bytes() < _SMALL_MODEL_BYTES:
            return None
        return (
            "On this CPU, --precision int8 would be much faster. It rounds the target's weights, "
            "so its text can differ from that of the exact model."
        )
    name, any_of = _INSTRUCTIONS[target.precision]
    if flags & any_of:
        return None
    return f"This CPU has no {name}, so --precision {target.precision} uses slower vector code."
