"""What `sdcp up` says about the chosen precision on this machine's CPU."""

from sdcp.cluster.models.servers import ModelServer
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.hardware import Cpu
from sdcp_models.interface.precision import Precision

_SMALL_MODEL_BYTES = 256 << 20
"""With smaller weights than this, a round's time goes to messages more than to arithmetic."""


def advice(target: ModelServer, cpu: Cpu) -> str | None:
    if not target.in_host_memory or target.engine != EngineName.NATIVE:
        return None
    if target.precision == Precision.EXACT:
        if "avx2" not in cpu.features or target.checkpoint.weight_bytes() < _SMALL_MODEL_BYTES:
            return None
        return (
            "On this CPU, --precision int8 would be much faster. It rounds the target's weights, "
            "so its text can differ from that of the exact model."
        )
    if target.precision == Precision.BF16 and not cpu.has_bf16:
        name = "bfloat16 dot products"
    elif target.precision == Precision.INT8 and not cpu.has_vnni:
        name = "VNNI"
    else:
        return None
    return f"This CPU has no {name}, so --precision {target.precision} uses slower vector code."
