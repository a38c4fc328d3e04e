"""What `sdcp model list` shows: the catalogue, the models of the settings, and who serves each."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sdcp.cluster.catalogue import read_catalogue
from sdcp.cluster.config import Api, ApiModel
from sdcp.cluster.console import Console
from sdcp.cluster.models import fetch
from sdcp.cluster.named_weights import named_digest
from sdcp.errors import UserError
from sdcp.protocol.catalogue import Catalogue
from sdcp.protocol.features import suits
from sdcp.protocol.messages import Status, StatusRole


async def list_models(console: Console) -> list[dict[str, Any]]:
    catalogue, statuses = await read_catalogue(console.routers), await console.instances()
    return describe_models(console.config.api, catalogue, statuses)


def describe_models(
    api: Api, catalogue: Catalogue, statuses: Sequence[Status]
) -> list[dict[str, Any]]:
    named: dict[str, tuple[bytes | None, str]] = {
        entry.name: (entry.current.model, entry.current.source)
        for entry in catalogue.models
        if entry.current
    }
    earlier = {version.model: entry.name for entry in catalogue.models for version in entry.earlier}
    running = dict.fromkeys(s.model for s in statuses if s.role == StatusRole.VERIFIER and s.model)
    claimed = {digest for digest, _ in named.values()}.union(earlier)
    free = [digest for digest in running if digest not in claimed]
    of_settings = {
        name: (_digest_of(model, free, is_alone=not api.models), model.model)
        for model in api.all_models()
        if not catalogue.find(name := model.served_name)
    }
    rows = [
        {"name": name, "earlier_name": None, "source": source} | _served(digest, statuses)
        for name, (digest, source) in (of_settings | named).items()
    ]
    return rows + [
        {"name": None, "earlier_name": earlier.get(digest), "source": None}
        | _served(digest, statuses)
        for digest in running
        if all(row["digest"] != digest.hex() for row in rows)
    ]


def _digest_of(model: ApiModel, free: Sequence[bytes], is_alone: bool) -> bytes | None:
    """As a front end finds it. The model's files may not be on the operator's machine."""
    if model.model_digest:
        return bytes.fromhex(model.model_digest)
    with suppress(UserError):
        if digest := named_digest(model, fetch(model.model, weights=False), is_alone):
            return digest
    return free[0] if len(free) == 1 else None


def _served(digest: bytes | None, statuses: Sequence[Status]) -> dict[str, Any]:
    verifiers = [s for s in statuses if s.role == StatusRole.VERIFIER and s.model == digest]
    drafters = {
        status.name or (status.model or b"").hex()[:12]
        for status in statuses
        if status.role == StatusRole.DRAFTER and suits(status, verifiers)
    }
    return {
        "digest": digest and digest.hex(),
        "verifiers": len(verifiers),
        "drafters": sorted(drafters),
    }
