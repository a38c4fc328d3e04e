"""Lists, adds and removes a running cluster's model names, for `sdcp model`."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from sdcp.cluster.admin.catalogue import change_catalogue, check_tokenizer, version_at
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.models.digests import named_drafters, named_model, with_configuration
from sdcp.cluster.models.download import absolute_source, fetch
from sdcp.cluster.settings.config import Api, ApiModel
from sdcp.errors import UserError
from sdcp.protocol.rules.features import is_named_in, suits
from sdcp.protocol.rules.model_matching import Wanted, describe_model
from sdcp.protocol.stored.catalogue import Catalogue, Version
from sdcp.protocol.wire.messages import Status, StatusRole
from sdcp.speculation.allowed_drafters import allowed_drafters
from sdcp_models.checkpoints.checkpoint import Checkpoint


async def list_models(admin: AdminClient) -> list[dict[str, Any]]:
    catalogue, statuses = await admin.routers.catalogue(), await admin.instances()
    return describe_models(admin.config.api, catalogue, statuses)


def describe_models(
    api: Api, catalogue: Catalogue, statuses: Sequence[Status]
) -> list[dict[str, Any]]:
    named: dict[str, tuple[Wanted | None, str]] = {
        model.served_name: (_wanted_by(model), model.model)
        for model in api.all_models()
        if not catalogue.find(model.served_name)
    }
    named |= {
        entry.name: (_wanted_in(entry.current), entry.current.source)
        for entry in catalogue.models
        if entry.current
    }
    running: dict[bytes, list[Status]] = {}
    for status in statuses:
        if status.role == StatusRole.VERIFIER and status.model:
            running.setdefault(status.identity or status.model, []).append(status)
    rows, unnamed = [], dict(running)
    allowed = _allowed_drafters(api, catalogue, statuses)
    for name, (wanted, source) in named.items():
        fitting = [key for key, own in running.items() if wanted and wanted.admits(own[0])]
        # A name that several identities fit stands for none of them, so each gets its own row.
        verifiers = running[fitting[0]] if len(fitting) == 1 else []
        if verifiers:
            unnamed.pop(fitting[0], None)
        served = _served(wanted.digest if wanted else None, verifiers, statuses, allowed.get(name))
        rows.append({"name": name, "earlier_name": None, "source": source} | served)
    earlier = {
        version.identity or version.model: entry.name
        for entry in catalogue.models
        for version in entry.earlier
    }
    return rows + [
        {"name": None, "earlier_name": earlier.get(key) or earlier.get(own[0].model or key)}
        | {"source": None}
        | _served(key, own, statuses, catalogue.drafters_for(own[0].model or key))
        for key, own in unnamed.items()
    ]


def _wanted_by(model: ApiModel) -> Wanted | None:
    """Work out a model's digests as a front end does, if its files are on this machine."""
    with suppress(UserError):
        return named_model(model, fetch(model.model, weights=False))
    return Wanted(bytes.fromhex(model.model_digest)) if model.model_digest else None


def _wanted_in(version: Version) -> Wanted:
    if not version.identity:
        with suppress(UserError):
            return with_configuration(version.model, fetch(version.source, weights=False))
    return Wanted(version.identity or version.model)


def _allowed_drafters(
    api: Api, catalogue: Catalogue, statuses: Sequence[Status]
) -> dict[str, frozenset[bytes]]:
    sources = {model.served_name: (model.model, model.draft_digests) for model in api.all_models()}
    sources |= {own.name: (own.current.source, []) for own in catalogue.models if own.current}
    named = {name: named_drafters(source, digests) for name, (source, digests) in sources.items()}
    return allowed_drafters(named, catalogue, (status.model for status in statuses if status.model))


def _served(
    digest: bytes | None,
    verifiers: Sequence[Status],
    statuses: Sequence[Status],
    allowed: Collection[bytes] | None,
) -> dict[str, Any]:
    digest, identity, arithmetic = next(
        ((own.model, own.identity, own.arithmetic) for own in verifiers), (digest, None, None)
    )
    drafters = {
        status.name or (status.model or b"").hex()[:12]
        for status in statuses
        if status.role == StatusRole.DRAFTER and suits(status, verifiers)
        if is_named_in(status, allowed)
    }
    return {
        "digest": digest and digest.hex(),
        "identity": identity and identity.hex(),
        "arithmetic": arithmetic,
        "verifiers": len(verifiers),
        "drafters": sorted(drafters),
    }


async def add_model(admin: AdminClient, model: ApiModel, checkpoint: Checkpoint) -> None:
    """Give a name, in the catalogue, to weights whose verifiers are already running."""
    name = model.served_name
    wanted = named_model(model, checkpoint, "--digest")
    verifiers = [s for s in await admin.instances() if s.role == StatusRole.VERIFIER]
    own = list(filter(wanted.admits, verifiers))
    if len({status.identity for status in own}) != 1:
        fault = "Verifiers with different logits have" if own else "No verifier has"
        choices = ", ".join(sorted(set(map(describe_model, own or verifiers)))) or "none"
        raise UserError(
            f"{fault} the weights {wanted.digest.hex()} as {model.model} configures them. Start "
            f"the right ones, or choose among those that are up with --digest: {choices}."
        )
    version = version_at(own[0], absolute_source(model.model), model)
    check_tokenizer(checkpoint, version)
    drafters = named_drafters(model.model, model.draft_digests)
    await change_catalogue(admin.routers, lambda old: old.with_version(name, version, drafters))


async def remove_model(admin: AdminClient, name: str) -> None:
    names = [row["name"] for row in await list_models(admin) if row["name"]]
    if name not in names:
        raise UserError(f"No model is called {name}. The models are: {', '.join(names)}.")
    await change_catalogue(admin.routers, partial(Catalogue.with_version, name=name, version=None))
