"""The notes that `sdcp up` prints if a loaded model's context is shorter than expected."""

from collections.abc import Sequence
from contextlib import suppress

from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.local.deployments import Deployed, servers_of
from sdcp.cluster.models.servers import ModelServer
from sdcp.protocol.wire.messages import Status, StatusRole
from sdcp.protocol.wire.problems import Problem


async def start_notes(admin: AdminClient, deployed: Deployed, uris: set[str]) -> list[str]:
    target, limit = servers_of(deployed.instances)[0], deployed.models.local.max_model_len
    with suppress(Problem):
        statuses = [s for s in await admin.routers.instances() if s.instance in uris]
        return context_note(target, limit, statuses) + drafter_context_note(limit, statuses)
    return []


def context_note(target: ModelServer, limit: int | None, statuses: Sequence[Status]) -> list[str]:
    held = _longest_context(StatusRole.VERIFIER, statuses)
    wanted = limit or target.checkpoint.context() or 0
    if not 0 < held < wanted - 1:  # vLLM reserves one token of the context.
        return []
    source = "--max-model-len" if limit else "the model"
    other_cause = " or --engine-args say so" if target.engine_args else ""
    return [
        f"The context is {held} tokens, where {source} allows {wanted}, because the KV pool "
        f"holds no more{other_cause}. Free more memory, or set local.target_kv_mb."
    ]


def drafter_context_note(limit: int | None, statuses: Sequence[Status]) -> list[str]:
    served = _longest_context(StatusRole.VERIFIER, statuses)
    drafted = _longest_context(StatusRole.DRAFTER, statuses)
    if not 0 < drafted < min(served, limit or served):
        return []
    return [
        f"Drafting stops at token {drafted} of a text, where the drafter's context or KV pool "
        "ends. local.draft_kv_mb sets the pool."
    ]


def _longest_context(role: StatusRole, statuses: Sequence[Status]) -> int:
    return max((status.context or 0 for status in statuses if status.role == role), default=0)
