"""Keeps the catalogue of a local cluster in step with the models that its supervisor runs.

A cluster with one model, which `sdcp model` has not changed, has no name in the catalogue, and its
front end serves that model from its settings. Otherwise every model is in the catalogue. Either way
the catalogue has each tokenizer, since a later run with other models renders this one's answers.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import aiohttp

from sdcp.cluster.admin.catalogue import change_catalogue, version_at
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.home import Member
from sdcp.cluster.local.deployments import Deployed
from sdcp.cluster.local.process_manager import ProcessManager
from sdcp.errors import UserError
from sdcp.protocol.stored.catalogue import Catalogue, Version
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Status
from sdcp.protocol.wire.problems import Problem

T = TypeVar("T")

_PATIENCE_S = 60
_POLL_S = 0.1


@dataclass
class CatalogueSync:
    _admin: AdminClient
    _processes: ProcessManager
    _front_end: Member

    async def learn_digests(self, deployed: Deployed) -> None:
        """Fill in a model's `status`, `version` and `drafters` from what its instances report."""
        verifiers = self._processes.uris_of(deployed.of_role(Role.VERIFIER))

        async def status() -> Status | None:
            statuses = await self._admin.routers.instances()
            return next((own for own in statuses if own.instance in verifiers), None)

        deployed.status = await self._persist(status, f"No verifier of {deployed.name} stays up")
        source = str(deployed.target.folder)
        deployed.version = version_at(deployed.status, source, deployed.models.local)
        await self._change(partial(_with_tokenizer, deployed.version))
        await self.learn_drafters(deployed)

    async def learn_drafters(self, deployed: Deployed) -> None:
        drafters = self._processes.uris_of(deployed.of_role(Role.DRAFTER))

        async def have_reported() -> bool:
            statuses = await self._admin.routers.instances()
            found = {s.instance: s.model for s in statuses if s.instance in drafters and s.model}
            deployed.drafters = sorted({*deployed.drafters, *found.values()})
            return len(found) == len(drafters)

        await self._persist(have_reported, f"A drafter of {deployed.name} does not stay up")

    async def publish(self, models: Mapping[str, Deployed | None]) -> Catalogue:
        return await self._change(partial(_with_models, models))

    async def publish_only(self, models: Mapping[str, Deployed]) -> Catalogue:
        """Leave only these models' names in the catalogue, removing those of an earlier run."""

        def change(old: Catalogue) -> Catalogue:
            if not models:
                empty = Catalogue(revision=old.revision, tokenizers=old.tokenizers)
                return empty.with_tokenizers_of(old.versions)
            return _with_models({**dict.fromkeys(own.name for own in old.models), **models}, old)

        return await self._change(change)

    async def _change(self, change: Callable[[Catalogue], Catalogue]) -> Catalogue:
        write = partial(change_catalogue, self._admin.routers, change)
        return await self._persist(write, "The catalogue cannot be changed")

    async def await_front_end(self, catalogue: Catalogue, names: Collection[str] = ()) -> None:
        """Wait until the front end has read this catalogue, and serves `names` as it says."""
        places = {place for place, named in enumerate(catalogue.models) if named.name in names}

        async def is_served() -> bool:
            with suppress(aiohttp.ClientError, TimeoutError):
                health = await self._admin.frontend_health(self._front_end, must_be_well=False)
                own = health.get("catalogue", {"revision": 0, "behind": []})
                return own["revision"] >= catalogue.revision and places.isdisjoint(own["behind"])
            return False

        await self._persist(is_served, f"{self._front_end.name} does not take up the catalogue")

    async def _persist(self, attempt: Callable[[], Awaitable[T | None]], failure: str) -> T:
        """Retry `attempt` until it gives a result, since a process may be restarting just now."""
        deadline, cause = time.monotonic() + _PATIENCE_S, "`sdcp logs` may say why"
        while time.monotonic() < deadline:
            try:
                if result := await self._processes.while_turning(attempt()):
                    return result
            except Problem as problem:
                if not problem.transient:
                    raise UserError(f"{failure}: {problem}.") from problem
                cause = str(problem)
            await self._processes.turn(_POLL_S)
        raise UserError(f"{failure}: {cause}.")


def _with_tokenizer(version: Version, catalogue: Catalogue) -> Catalogue:
    known = {(own.tokenizer, own.source) for own in catalogue.tokenizers or ()}
    if (version.tokenizer, version.source) in known:
        return catalogue  # A restart then need not wait for the front end to read it again.
    return catalogue.with_tokenizers_of([version])


def _with_models(models: Mapping[str, Deployed | None], catalogue: Catalogue) -> Catalogue:
    for name, deployed in models.items():
        version, named = deployed.version if deployed else None, catalogue.find(name)
        if version and named and (current := named.current):
            # A restart makes no new version, which would push out one that answers still need.
            is_same = version.model_copy(update={"created": current.created}) == current
            version = current if is_same else version
        catalogue = catalogue.with_version(name, version, deployed.drafters if deployed else None)
    return catalogue
