"""The notes that `sdcp up` prints about a model's precision and its context."""

from collections.abc import Iterator, Sequence

from sdcp.cluster.models.servers import ModelServer
from sdcp.protocol.wire.messages import Status, StatusRole
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.hardware import Cpu
from sdcp_models.interface.precision import Precision

_SMALL_MODEL_BYTES = 256 << 20
"""The size of weights below which a round's time goes more to messages than to arithmetic."""


def precision_note(target: ModelServer, cpu: Cpu) -> str | None:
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


def context_notes(target: ModelServer, statuses: Sequence[Status]) -> Iterator[str]:
    """Yield a note if a model's verifiers or drafters report an unexpectedly short context."""
    held, drafted = (
        max((status.context or 0 for status in statuses if status.role == role), default=0)
        for role in (StatusRole.VERIFIER, StatusRole.DRAFTER)
    )
    limit = target.max_model_len
    wanted = limit or target.checkpoint.context() or 0
    if 0 < held < wanted - 1:  # vLLM reserves one token of the context.
        source = "--max-model-len" if limit else "the model"
        other_cause = " or --engine-args say so" if target.engine_args else ""
        yield (
            f"The context is {held} tokens, where {source} allows {wanted}, because the KV pool "
            f"holds no more{other_cause}. Free more memory, or set local.target_kv_mb."
        )
    if 0 < drafted < min(held, limit or held):
        yield (
            f"Drafting stops at token {drafted} of a text, where the drafter's context or KV pool "
            "ends. local.draft_kv_mb sets the pool."
        )
