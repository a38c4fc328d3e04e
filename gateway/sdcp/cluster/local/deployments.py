"""The record of which verifiers and drafters of a local cluster belong to which model.

Instances are numbered across all models, and a new one takes the lowest number that is free. A
drafter belongs to every model that asked for it and that it suits, and stays as long as one does.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count

from sdcp.cluster.home import triton_name
from sdcp.cluster.models.selection import Models
from sdcp.cluster.models.servers import ModelServer, model_servers
from sdcp.cluster.settings.config import LOOKUP, LocalModel
from sdcp.errors import UserError
from sdcp.protocol.stored.catalogue import Version
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Status
from sdcp_models.checkpoints.checkpoint import Checkpoint, CheckpointError
from sdcp_models.checkpoints.heads import MTP

_KIND = {Role.VERIFIER: "target", Role.DRAFTER: "draft"}


@dataclass(frozen=True, slots=True)
class LocalInstance:
    role: Role
    number: int
    target: Checkpoint
    server: ModelServer | None
    """The instance's Triton server. A drafter without one drafts by prompt lookup."""

    @property
    def name(self) -> str:
        return f"{self.role}-{self.number}"

    @property
    def process_names(self) -> tuple[str, str]:
        return self.name, triton_name(self.name)

    def drafts_like(self, other: "LocalInstance") -> bool:
        kinds = {
            server and (server.checkpoint.folder, server.device, server.chosen_kv_mb)
            for server in (self.server, other.server)
        }
        if len(kinds) > 1 or not self.role == other.role == Role.DRAFTER:
            return False
        with suppress(OSError, CheckpointError):  # The other's first target may have been deleted.
            ours, theirs = self.target, other.target
            is_same_file = ours.tokenizer_digest() == theirs.tokenizer_digest()
            return is_same_file or ours.vocabulary_digest() == theirs.vocabulary_digest()
        return False


@dataclass(slots=True, eq=False)
class Deployed:
    """One version of a model, with the verifiers and drafters that run it."""

    models: Models[LocalModel]
    instances: list[LocalInstance] = field(default_factory=list)
    version: Version | None = None
    status: Status | None = None
    """The report of a verifier that has loaded the model, from which `version` is made."""
    drafters: list[bytes] = field(default_factory=list)
    """The digests of the draft models that have run for this version."""
    last_needed_at: float | None = None
    """When an answer last needed this version, once it has lost its name. None until then."""

    @property
    def target(self) -> Checkpoint:
        return self.models.checkpoints[self.models.local.target]

    def can_hand_over_to(self, other: "Deployed") -> bool:
        """Tell whether the verifiers of `other` can take over every session of this version."""
        if not ((ours := self.status) and (theirs := other.status)):
            return False
        return (
            (ours.model, ours.tokenizer) == (theirs.model, theirs.tokenizer)
            and ours.identity == theirs.identity
            and (ours.context or 0) <= (theirs.context or 0)
            and set(ours.features or ()) <= set(theirs.features or ())
        )

    @property
    def name(self) -> str:
        return self.models.local.served_name

    def retire(self) -> None:
        """Restart the idle timer after which a model version that lost its name is stopped."""
        self.last_needed_at = time.monotonic()

    def of_role(self, role: Role) -> list[LocalInstance]:
        return [instance for instance in self.instances if instance.role == role]


class Deployments:
    def __init__(self) -> None:
        self.all: list[Deployed] = []

    @property
    def serving(self) -> dict[str, Deployed]:
        return {one.name: one for one in self.all if one.version and one.last_needed_at is None}

    @property
    def retiring(self) -> list[Deployed]:
        return [one for one in self.all if one.last_needed_at is not None]

    def named(self, name: str | None) -> Deployed:
        serving = self.serving
        if name is None and len(serving) == 1:
            (name,) = serving
        if name not in serving:
            fault = "Say which model with --model" if name is None else f"No model is called {name}"
            raise UserError(f"{fault}. The models are: {', '.join(serving)}.")
        return serving[name]

    def instances(self) -> list[LocalInstance]:
        return list({own.name: own for one in self.all for own in one.instances}.values())

    def servers(self) -> list[ModelServer]:
        return servers_of(self.instances())

    def add(self, deployed: Deployed) -> list[LocalInstance]:
        """Add a model, and return the instances that it needs and that do not run yet."""
        others, local, new = self.instances(), deployed.models.local, []
        sizes = {Role.VERIFIER: local.verifiers, Role.DRAFTER: len(local.drafter_models())}
        for role, size in sizes.items():
            for wanted in self._further(deployed, role, size):
                if shared := next(filter(wanted.drafts_like, others), None):
                    others.remove(shared)
                else:
                    new.append(wanted)
                deployed.instances.append(shared or wanted)
        self.all.append(deployed)  # This comes last, so that an error above changes nothing.
        return new

    def grow(self, deployed: Deployed, role: Role, size: int) -> list[LocalInstance]:
        drafts, checkpoints = deployed.models.local.drafts, deployed.models.checkpoints
        if role == Role.DRAFTER and not (drafts and {*drafts} <= {LOOKUP, MTP, *checkpoints}):
            raise UserError("This cluster has no draft model. Start it again with --draft.")
        present = len(deployed.instances)
        for instance in self._further(deployed, role, size):
            deployed.instances.append(instance)
        return deployed.instances[present:]

    def release(
        self, deployed: Deployed, instances: Sequence[LocalInstance]
    ) -> list[LocalInstance]:
        """Take instances from a model, and return those that no other model uses."""
        deployed.instances = [own for own in deployed.instances if own not in instances]
        if not deployed.instances:
            self.all.remove(deployed)
        in_use = self.instances()
        return [instance for instance in instances if instance not in in_use]

    def _further(self, deployed: Deployed, role: Role, size: int) -> Iterator[LocalInstance]:
        """Yield a model's missing instances. The caller must keep or drop each in turn."""
        local = deployed.models.local.model_copy(update={f"{role}s": size})
        servers = model_servers(local, deployed.models.checkpoints)
        by_place = {server.number: server for server in servers if server.kind == _KIND[role]}
        for place in range(len(deployed.of_role(role)) + 1, size + 1):
            present = *self.instances(), *deployed.instances
            taken = {instance.number for instance in present if instance.role == role}
            number = next(number for number in count(1) if number not in taken)
            server = replace(by_place[place], number=number) if place in by_place else None
            yield LocalInstance(role, number, deployed.target, server)


def servers_of(instances: Sequence[LocalInstance]) -> list[ModelServer]:
    return [instance.server for instance in instances if instance.server]
