"""Starts, scales, replaces and removes the models of a local cluster.

A name moves in three steps. The new version's instances start, beside the old. The catalogue then
gives the name to the new weights, and the front end takes that up. The old instances are stopped
only once they have had no session for a while, so running answers end on the weights they began on.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sdcp.cluster.children import Children, Progress
from sdcp.cluster.config import LocalModel
from sdcp.cluster.console import Console
from sdcp.cluster.deployments import Deployed, LocalInstance
from sdcp.cluster.local_catalogue import LocalCatalogue
from sdcp.cluster.models import check_models
from sdcp.cluster.plan import Plan
from sdcp.cluster.start_notes import start_notes
from sdcp.errors import UserError
from sdcp.protocol.catalogue import Version
from sdcp.protocol.identity import Role
from sdcp.protocol.problems import Problem


class LocalModels:
    def __init__(self, plan: Plan, children: Children, console: Console) -> None:
        self._plan = plan
        self._deployments = plan.deployments
        self._children = children
        self._console = console
        (self._front_end,) = (one for one in plan.launches if one.member.role == Role.FRONTEND)
        self._catalogue = LocalCatalogue(console, self._front_end.member)
        self._looked_at = 0.0

    async def start_cluster(self, report: Progress) -> list[str]:
        """Return what the user should know of the models."""
        children, everyone, front_end = self._children, self._deployments.all, [self._front_end]
        rest = [launch for launch in self._plan.launches if launch is not self._front_end]
        # Without the catalogue, the front end could not tell several models' weights apart.
        has_several = len(everyone) > 1
        children.start(rest if has_several else rest + front_end)
        await children.await_ready(rest, report)
        for deployed in everyone:
            await self._learn_version(deployed)
        versions = self._versions() if has_several else {}
        catalogue = await children.while_turning(self._catalogue.publish(versions, afresh=True))
        if has_several:
            children.start(front_end)
        await children.await_ready(front_end, report)
        await children.while_turning(self._catalogue.await_front_end(catalogue, versions))
        return [note for deployed in everyone for note in await self._notes(deployed)]

    async def scale(self, name: str | None, role: Role, count: int) -> None:
        deployed = self._deployments.named(name)
        if count > len(present := deployed.of_role(role)):
            await self._start(deployed, self._deployments.grow(deployed, role, count))
        else:
            await self._stop(deployed, present[count:])

    async def add(self, model: LocalModel) -> list[str]:
        model, name = self._plan.local.completed(model), model.served_name
        if (
            old := self._deployments.serving.get(name)
        ) and "verifiers" not in model.model_fields_set:
            model = model.model_copy(update={"verifiers": len(old.of_role(Role.VERIFIER))})
        new = await self._children.while_turning(asyncio.to_thread(self._check, model))
        await self._publish(self._versions())  # Front ends must know these before others appear.
        await self._start(new, self._deployments.add(new))
        try:
            await self._learn_version(new)
            await self._publish({name: new.version}, awaited=[name])
        except UserError:
            self._retire(new)
            as_before = {name: old.version if old else None}
            await self._children.while_turning(self._catalogue.publish(as_before))
            raise
        if old:
            self._retire(old)
        return await self._notes(new)

    def _check(self, model: LocalModel) -> Deployed:
        self._deployments.check_distinct(new := Deployed(check_models(model)))
        return new

    async def remove(self, name: str) -> None:
        deployed = self._deployments.named(name)
        if len(self._deployments.serving) == 1:
            raise UserError("A cluster needs a model. `sdcp down` stops it.")
        catalogue = await self._children.while_turning(self._catalogue.publish({name: None}))
        self._retire(deployed)
        await self._children.while_turning(self._catalogue.await_front_end(catalogue))

    async def stop_retired(self) -> None:
        timing = self._console.config.timing
        if not self._deployments.retiring or time.monotonic() - self._looked_at < timing.check_s:
            return
        self._looked_at, busy = time.monotonic(), None
        with suppress(Problem):
            locations = await self._children.while_turning(self._console.routers.sessions())
            busy = {location.verifier for location in locations if location.finish is None}
        for deployed in self._deployments.retiring:
            assert deployed.last_needed_at is not None
            # Verifiers with the same weights would keep getting sessions, and can hand them on.
            has_successor = any(map(deployed.can_hand_over_to, self._deployments.serving.values()))
            if not has_successor and (busy is None or busy.intersection(self._verifiers(deployed))):
                deployed.last_needed_at = time.monotonic()
            # A request that was planned just before the name moved has this long to open a session.
            elif time.monotonic() - deployed.last_needed_at > timing.stall_s:
                await self._stop(deployed, deployed.instances)

    def _retire(self, deployed: Deployed) -> None:
        deployed.last_needed_at = time.monotonic()

    def _versions(self) -> dict[str, Version | None]:
        return {name: deployed.version for name, deployed in self._deployments.serving.items()}

    def _verifiers(self, deployed: Deployed) -> list[str]:
        names = {instance.name for instance in deployed.of_role(Role.VERIFIER)}
        return [member.uri for member in self._children.members if member.name in names]

    async def _learn_version(self, deployed: Deployed) -> None:
        learning = self._catalogue.learn_version(deployed, self._verifiers(deployed))
        await self._children.while_turning(learning)

    async def _publish(
        self, versions: Mapping[str, Version | None], awaited: Sequence[str] = ()
    ) -> None:
        catalogue = await self._children.while_turning(self._catalogue.publish(versions))
        await self._children.while_turning(self._catalogue.await_front_end(catalogue, awaited))

    async def _notes(self, deployed: Deployed) -> list[str]:
        notes = await start_notes(self._console, deployed, self._children.members)
        has_several = len(self._deployments.serving) > 1
        return [f"{deployed.name}: {note}" if has_several else note for note in notes]

    async def _start(self, deployed: Deployed, instances: Sequence[LocalInstance]) -> None:
        try:
            self._children.start(launches := self._plan.launches_for(instances))
            await self._children.await_ready(launches)
        except Exception:
            failed = instances if deployed.version else deployed.instances
            self._children.remove(_process_names(self._deployments.release(deployed, failed)))
            raise

    async def _stop(self, deployed: Deployed, instances: Sequence[LocalInstance]) -> None:
        await self._children.drain(_process_names(self._deployments.release(deployed, instances)))


def _process_names(instances: Sequence[LocalInstance]) -> list[str]:
    return [name for instance in instances for name in instance.process_names]
