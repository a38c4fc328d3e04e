"""The models that this front end serves: those of its settings, and those of the catalogue.

A name in the catalogue outranks the same name in the settings. When a name moves, the front end
loads the new version's vocabulary in the background and only then switches, so no request waits or
fails meanwhile. If it cannot load it, the name gets a 503 here until a later try succeeds, since
other front ends already answer it from other weights.

A request holds on to the version that it started with, and its contract names those weights.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from sdcp.errors import UserError
from sdcp.frontend.catalogue.defaults import Defaults
from sdcp.frontend.catalogue.target import TargetTracker
from sdcp.frontend.errors import ApiError
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.sessions.shards import Shards
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.protocol.stored.catalogue import Catalogue, Named, Version
from sdcp.protocol.wire.messages import Status, StatusRole
from sdcp.protocol.wire.problems import Problem
from sdcp.runtime.node import Node, now
from sdcp.speculation.allowed_drafters import allowed_drafters
from sdcp.tenancy.tenants import Tenant

log = logging.getLogger(__name__)

_RETRY_S = 10
_MOST_START_S = 60
_EARLIER_KEPT_LOADED = 4


@dataclass(frozen=True, slots=True, eq=False)
class ServedModel:
    name: str
    vocabulary: Vocabulary
    target: TargetTracker
    defaults: Defaults = field(default_factory=Defaults)
    version: Version | None = None
    """The model's version in the catalogue, or None if the model comes from the settings."""
    created: int = field(default_factory=lambda: int(time.time()))
    drafters: list[bytes] | None = None
    """The digests of the draft models that the model's settings or repository name."""


Load = Callable[[str, Version], ServedModel]
"""A function that loads a version of a name. It runs on a thread, and may raise UserError."""


class ServedModels:
    def __init__(
        self,
        node: Node,
        shards: Shards,
        of_settings: Sequence[ServedModel],
        load: Load,
        default: str,
    ) -> None:
        self._default = default
        self.by_name = {model.name: model for model in of_settings}
        """The loaded models. Threads read this dictionary, so it is replaced and never changed."""
        self._node = node
        self._shards = shards
        self._of_settings = of_settings
        self._load = load
        self._load_earlier = lru_cache(_EARLIER_KEPT_LOADED)(load)
        self._catalogue: Catalogue | None = None
        self._drafters_seen: set[bytes] = set()
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._failed: dict[str, tuple[Version, float]] = {}
        self._refreshing = asyncio.Lock()
        self._loading_earlier = asyncio.Lock()

    # For requests

    def names_for(self, tenant: Tenant) -> list[str]:
        loading = (named.name for named in self._entries() if named.current)
        return list(filter(tenant.may_use, dict.fromkeys([*self.by_name, *loading])))

    def named(self, name: str | None, tenant: Tenant) -> ServedModel:
        """Return the named model or, with no name, the default or the tenant's only model."""
        allowed = self.names_for(tenant)
        listing = ", ".join(allowed) or "none for this key"
        if name is None:
            first = self._default
            if first not in allowed and len(allowed) != 1:
                raise ApiError(400, f"Name a model. The models are: {listing}.", "model")
            name = first if first in allowed else allowed[0]
        if name not in allowed:  # A key must not learn which other models exist.
            message = f"There is no such model. The models are: {listing}."
            raise ApiError(404, message, "model", "model_not_found")
        if (model := self.by_name.get(name)) is None:
            raise ApiError(503, "This front end has not loaded the model's vocabulary yet.")
        return model

    async def vocabulary_of(self, name: str, tokenizer: bytes) -> Vocabulary:
        """Find the vocabulary in which to render an answer that was started under this name."""
        models = sorted([*self.by_name.values(), *self._of_settings], key=lambda m: m.name != name)
        for model in models:
            if tokenizer in model.target.known_tokenizers:
                return model.vocabulary
        versions = self._catalogue.versions_with(tokenizer) if self._catalogue else []
        own = self._versions_of(name)
        for version in sorted(versions, key=lambda version: version not in own):
            try:
                async with self._loading_earlier:
                    return (await asyncio.to_thread(self._load_earlier, name, version)).vocabulary
            except UserError as error:
                log.warning("cannot render an earlier answer of %r: %s", name, error)
        if versions:
            raise ApiError(503, "The answer's vocabulary cannot be loaded.")
        # The catalogue may have yet to be read, which is not the client's fault.
        message = f"This front end has no tokenizer of the answer's model, {name}."
        raise ApiError(503, message, code="model_unavailable")

    def works_for(self, name: str, status: Status) -> bool:
        """Return whether an instance runs the named model's current or an earlier version."""
        if (model := self.by_name.get(name)) and model.target.is_served_by(status):
            return True
        wanted = (Wanted(version.identity or version.model) for version in self._versions_of(name))
        return any(own.admits(status) for own in wanted)

    def progress(self) -> dict[str, Any] | None:
        """Return the catalogue's revision, and the indexes of its names that are yet to load."""
        if not (self._catalogue and self._catalogue.revision):
            return None
        behind = self._behind()
        places = [place for place, named in enumerate(self._entries()) if named.name in behind]
        return {"revision": self._catalogue.revision, "behind": places}

    def is_in_catalogue(self, name: str) -> bool:
        return bool(self._catalogue and self._catalogue.find(name))

    # Following the cluster

    async def prepare(self) -> None:
        """Make one attempt to load every model, before the front end takes connections."""
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(self._node.timing.call_timeout_s):
                await self._shards.refresh_others()
                await self.refresh()
        if self._loading:
            await asyncio.wait(self._loading.values(), timeout=_MOST_START_S)

    async def refresh(self) -> None:
        """Read the catalogue if it has changed. No model is served before the first read."""
        first = self._shards.first
        try:
            revision = (await first.refresh()).catalogue
            async with self._refreshing:
                if self._catalogue is None or revision != self._catalogue.revision:
                    self._adopt(await first.routers.catalogue())
        finally:
            await self._catch_up()

    def start(self) -> None:
        self._shards.start()
        self._node.every(self._node.timing.check_s, self.refresh)
        if self._shards.are_several:  # The first shard may hang, and hold up `refresh`.
            self._node.every(self._node.timing.check_s, self._catch_up)

    async def _catch_up(self) -> None:
        if self._catalogue:
            self._start_loading()
            self._observe(self.by_name.values())

    def _adopt(self, catalogue: Catalogue) -> None:
        wanted = {named.name: named.current for named in catalogue.models}
        kept = {model.name: model for model in self._of_settings if not catalogue.find(model.name)}
        if self._catalogue:
            kept |= {name: model for name, model in self.by_name.items() if wanted.get(name)}
        self._catalogue = catalogue
        self._serve(kept)

    def _serve(self, models: Mapping[str, ServedModel]) -> None:
        """Publish the models in a stable order, as clients take the first for the default."""
        order = [self._default, *(own.name for own in self._of_settings)]
        order += (own.name for own in self._entries())
        before = {model.vocabulary.grammars for model in self.by_name.values()}
        self.by_name = {name: models[name] for name in order if name in models}
        after = {model.vocabulary.grammars for model in self.by_name.values()}
        # The settings and requests under way still hold a model that has lost its name.
        for grammars in before ^ after:
            grammars.keep_checker(grammars in after)

    def _behind(self) -> dict[str, Version]:
        loaded = {name: model.version for name, model in self.by_name.items()}
        return {
            named.name: named.current
            for named in self._entries()
            if named.current and loaded.get(named.name) != named.current
        }

    def _start_loading(self) -> None:
        for name, version in self._behind().items():
            failed, at = self._failed.get(name, (None, 0))
            if name not in self._loading and (failed != version or now() - at > _RETRY_S):
                self._loading[name] = self._node.spawn(self._switch(name, version))

    async def _switch(self, name: str, version: Version) -> None:
        failed, _ = self._failed.get(name, (None, 0))
        self._failed[name] = version, now()
        try:
            model = await asyncio.to_thread(self._load, name, version)
        except UserError as error:
            if failed != version:
                log.warning("cannot serve the catalogue's version of %r: %s", name, error)
            if self._behind().get(name) == version:
                self._serve({own: model for own, model in self.by_name.items() if own != name})
            return
        finally:
            del self._loading[name]
        del self._failed[name]
        if self._behind().get(name) == version:
            self._observe([model])
            self._serve(self.by_name | {name: model})
            log.info("serving %r from the weights %s", name, version.model.hex())

    def _observe(self, models: Collection[ServedModel]) -> None:
        statuses, drafter = self._shards.survey(), StatusRole.DRAFTER
        is_alone = len(self._of_settings) == 1 and not self._entries()
        self._drafters_seen |= {s.model for s in statuses if s.role == drafter and s.model}
        named = {own.name: own.drafters for own in (*self._of_settings, *self.by_name.values())}
        named |= {own.name: own.drafters for own in models}
        allowed = allowed_drafters(named, self._catalogue or Catalogue(), self._drafters_seen)
        for model in models:
            model.target.allow_drafters(allowed.get(model.name))
            model.target.observe(statuses, is_alone)

    def _entries(self) -> Sequence[Named]:
        return self._catalogue.models if self._catalogue else ()

    def _versions_of(self, name: str) -> list[Version]:
        return [v for named in self._entries() if named.name == name for v in named.versions]
