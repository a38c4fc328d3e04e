"""Starts, scales, replaces and removes the models of a local cluster.

A name moves in three steps. The new version's instances start, beside the old. The catalogue then
gives the name to the new weights, and the front end takes that up. The old instances are stopped
only once they have had no session for a while, so running answers end on the weights they began on.
Those versions and the changes are saved, and the next run of the cluster goes on from them.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.home import Home
from sdcp.cluster.local.catalogue_sync import CatalogueSync
from sdcp.cluster.local.deployments import Deployed, LocalInstance, servers_of
from sdcp.cluster.local.plan import Plan
from sdcp.cluster.local.process_manager import OnProgress, ProcessManager
from sdcp.cluster.local.saved_models import SavedModels
from sdcp.cluster.models.advice import context_notes
from sdcp.cluster.models.selection import check_models
from sdcp.cluster.settings.config import LocalModel
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.problems import Problem


@dataclass
class ModelLifecycle:
    _home: Home
    _plan: Plan
    _saved: SavedModels
    _processes: ProcessManager
    _admin: AdminClient

    def __post_init__(self) -> None:
        self._deployments = self._plan.deployments
        (self._front_end,) = (
            one for one in self._plan.launches if one.member.role == Role.FRONTEND
        )
        self._catalogue = CatalogueSync(self._admin, self._processes, self._front_end.member)
        self._uses_catalogue = len(self._deployments.all) > 1 or self._saved.is_changed
        self._looked_at = 0.0
        self._targets: dict[bytes, bytes] = {}
        """The target's digest for each session that an earlier run left unfinished."""

    async def start_cluster(self, report: OnProgress) -> list[str]:
        """Start every process, and return notes for the user about the models."""
        processes, front_end = self._processes, [self._front_end]
        rest = [launch for launch in self._plan.launches if launch is not self._front_end]
        # Without the catalogue, the front end could not tell several models' weights apart.
        processes.start(rest if self._uses_catalogue else rest + front_end)
        await processes.await_ready(rest, report)
        for deployed in self._deployments.all:
            await self._catalogue.learn_digests(deployed)
        listed = self._deployments.serving if self._uses_catalogue else {}
        catalogue = await self._catalogue.publish_only(listed)
        if self._uses_catalogue:
            processes.start(front_end)
        await processes.await_ready(front_end, report)
        await self._catalogue.await_front_end(catalogue, listed)
        notes = [note for one in self._deployments.all for note in await self._notes(one)]
        for model in self._saved.retiring:
            notes += await self._start_retiring(model)
        self._save(self._saved)  # Only a start that succeeds drops the changes of an earlier run.
        return notes

    async def _start_retiring(self, model: LocalModel) -> list[str]:
        """Start one verifier of a replaced or removed model, to finish its open answers."""
        try:
            old = await self._check(model.model_copy(update={"verifiers": 1, "drafters": 0}))
            await self._start(old, self._deployments.add(old))
            old.retire()
            await self._catalogue.learn_digests(old)
        except UserError as error:
            return [f"The unfinished answers of an earlier {model.name} cannot resume. {error}"]
        return []

    async def scale(self, name: str | None, role: Role, count: int) -> None:
        deployed = self._deployments.named(name)
        if count <= len(present := deployed.of_role(role)):
            await self._stop(deployed, present[count:])
            return
        await self._start(deployed, self._deployments.grow(deployed, role, count))
        if role == Role.DRAFTER:
            await self._catalogue.learn_drafters(deployed)
            if self._uses_catalogue:
                await self._publish({deployed.name: deployed})

    async def add(self, model: LocalModel) -> list[str]:
        old = self._deployments.serving.get(name := model.served_name)
        if old and "verifiers" not in model.model_fields_set:
            model = model.model_copy(update={"verifiers": len(old.of_role(Role.VERIFIER))})
        new = await self._check(self._plan.local.completed(model))
        self._uses_catalogue = True
        # Front ends and routers must know the old models before new weights appear.
        await self._publish(self._deployments.serving)
        await self._start(new, self._deployments.add(new))
        try:
            await self._catalogue.learn_digests(new)
            with self._saving(name, model, old):
                await self._publish({name: new}, awaited=[name])
        except (UserError, OSError):
            new.retire()
            await self._catalogue.publish({name: old})
            raise
        if old:
            old.retire()
        return await self._notes(new)

    async def _check(self, model: LocalModel) -> Deployed:
        return Deployed(await self._processes.while_turning(asyncio.to_thread(check_models, model)))

    async def remove(self, name: str) -> None:
        deployed = self._deployments.named(name)
        if len(self._deployments.serving) == 1:
            raise UserError("A cluster needs a model. `sdcp down` stops it.")
        with self._saving(name, None, deployed):
            catalogue = await self._catalogue.publish({name: None})
        deployed.retire()
        await self._catalogue.await_front_end(catalogue)

    @contextmanager
    def _saving(self, name: str, model: LocalModel | None, old: Deployed | None) -> Iterator[None]:
        """Save a change to the served models before making it, so that no crash undoes it."""
        self._save(changed := self._saved.with_change(name, model), old)
        try:
            yield
        except UserError:
            self._save(self._saved)
            raise
        self._saved = changed

    def _save(self, saved: SavedModels, replaced: Deployed | None = None) -> None:
        retiring = [self._as_it_runs(one) for one in (*self._deployments.retiring, replaced) if one]
        state = {"retiring": retiring, "pools_mb": self._plan.memory.latest_mb}
        saved.model_copy(update=state).write(self._home.saved_models)

    def _as_it_runs(self, retiring: Deployed) -> LocalModel:
        """Pin a retiring model's files and KV pool size, which its unfinished answers need."""
        model, servers = retiring.models.pinned(), servers_of(retiring.of_role(Role.VERIFIER))
        pools_mb = [self._plan.memory.pool_mb(own) for own in servers if own.in_host_memory]
        return model.model_copy(update={"target_kv_mb": max(pools_mb)}) if pools_mb else model

    async def stop_retired(self) -> None:
        timing = self._admin.config.timing
        if not self._deployments.retiring or time.monotonic() - self._looked_at < timing.check_s:
            return
        self._looked_at, busy = time.monotonic(), None
        with suppress(Problem):
            busy = await self._processes.while_turning(self._with_unfinished_answers())
        for deployed in self._deployments.retiring:
            assert deployed.last_needed_at is not None
            # Verifiers with the same weights would keep getting sessions, and can hand them on.
            has_successor = any(map(deployed.can_hand_over_to, self._deployments.serving.values()))
            if not has_successor and (busy is None or deployed in busy):
                deployed.retire()
            # A request that was planned just before the name moved has this long to open a session.
            elif time.monotonic() - deployed.last_needed_at > timing.stall_s:
                await self._stop(deployed, deployed.instances)
                self._save(self._saved)

    async def _with_unfinished_answers(self) -> list[Deployed]:
        """Return the retiring versions that a session needs, by its verifier or its weights."""
        unfinished = [own for own in await self._admin.routers.sessions() if own.finish is None]
        uris, busy = {m.uri for m in self._processes.members}, {own.verifier for own in unfinished}
        weights = {await self._target_of(s.session) for s in unfinished if s.verifier not in uris}
        return [
            deployed
            for deployed in self._deployments.retiring
            if busy & self._processes.uris_of(deployed.of_role(Role.VERIFIER))
            or (deployed.version and deployed.version.model in weights)
        ]

    async def _target_of(self, session: bytes) -> bytes:
        if session not in self._targets:
            opening = await self._admin.logs.opening(session)
            self._targets[session] = opening.contract.target if opening else b""
        return self._targets[session]

    async def _publish(
        self, models: Mapping[str, Deployed | None], awaited: Sequence[str] = ()
    ) -> None:
        catalogue = await self._catalogue.publish(models)
        await self._catalogue.await_front_end(catalogue, awaited)

    async def _notes(self, deployed: Deployed) -> list[str]:
        uris, notes = self._processes.uris_of(deployed.instances), []
        with suppress(Problem):
            statuses = [s for s in await self._admin.routers.instances() if s.instance in uris]
            notes = list(context_notes(servers_of(deployed.instances)[0], statuses))
        has_several = len(self._deployments.serving) > 1
        return [f"{deployed.name}: {note}" if has_several else note for note in notes]

    async def _start(self, deployed: Deployed, instances: Sequence[LocalInstance]) -> None:
        try:
            self._processes.start(launches := self._plan.launches_for(instances))
            await self._processes.await_ready(launches)
        except Exception:
            failed = instances if deployed.version else deployed.instances
            self._processes.remove(_process_names(self._deployments.release(deployed, failed)))
            raise

    async def _stop(self, deployed: Deployed, instances: Sequence[LocalInstance]) -> None:
        await self._processes.drain(_process_names(self._deployments.release(deployed, instances)))


def _process_names(instances: Sequence[LocalInstance]) -> list[str]:
    return [name for instance in instances for name in instance.process_names]
