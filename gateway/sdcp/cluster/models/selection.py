"""The models of a cluster: their files, their devices, and how they share a GPU's memory."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Generic, Literal, Self, TypeVar

from sdcp.cluster.models.auto_draft import NoSibling, small_sibling
from sdcp.cluster.settings.config import AUTO, LOOKUP, Deployment, LocalModel
from sdcp.errors import UserError
from sdcp_models.checkpoints.checkpoint import Checkpoint, CheckpointError, is_gguf_name
from sdcp_models.checkpoints.engines import (
    EngineName,
    check_settings,
    engine_for,
    engine_for_gguf,
    gpus_used,
    has_nvidia_driver,
)
from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.checkpoints.memory import usual_pool_mb, wanted_pool_mb
from sdcp_models.interface.precision import Precision

Kind = Literal["target", "draft"]
D = TypeVar("D", bound=Deployment)

# A GPU's spare memory goes to its models' pools in these proportions, but for a tenth.
_KV_PARTS = {"target": 4, "draft": 1}
_KV_SHARE = 0.9
_GPU_OVERHEAD_MB = 2048  # of each process: a CUDA context, graphs and activations


@contextmanager
def using(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise UserError(f"Cannot use {name}: {error}.") from error


def fetch(name: str, weights: bool) -> Checkpoint:
    with using(name):
        return find_checkpoint(name, weights)


def short_name(checkpoint: Checkpoint) -> str:
    """Its hub name, or the last part of its path, since the API's clients are told it."""
    path = Path(checkpoint.name).expanduser()
    if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(path)):
        return cached[1].replace("--", "/")
    return (path.name or path.resolve().name) if path.exists() else checkpoint.name


def with_weights(checkpoint: Checkpoint) -> Checkpoint:
    """The hub is asked again only if the weights are not here yet."""
    with suppress(CheckpointError):  # `fetch` reports it.
        if not checkpoint.missing_files(weights=True):
            return checkpoint
    return fetch(checkpoint.name, weights=True)


@dataclass(frozen=True, slots=True)
class Models(Generic[D]):
    local: D
    """The settings, with a drafter in place of `auto`."""
    checkpoints: dict[str, Checkpoint]
    """By name."""
    notes: list[str]
    """What the user should know of the drafters."""

    def with_weights(self) -> Self:
        whole = {name: with_weights(checkpoint) for name, checkpoint in self.checkpoints.items()}
        return replace(self, checkpoints=whole)

    def pinned(self) -> D:
        """The settings with folders for names, so that another process does not ask the hub."""
        local = self.local
        folders = {name: str(checkpoint.folder) for name, checkpoint in self.checkpoints.items()}
        drafts = [folders.get(name, name) for name in local.drafts]
        name = {"name": local.served_name} if isinstance(local, LocalModel) else {}
        return local.model_copy(update={"target": folders[local.target], "drafts": drafts} | name)


def target_engine(local: Deployment, target: Checkpoint) -> EngineName:
    with using(target.name):
        engine = engine_for(target, local.engine)
        check_settings(engine, local.precision, local.engine_args)
    if local.vllm_python and engine != EngineName.VLLM:
        raise UserError("--vllm-python needs --engine vllm.")
    return engine


def check_models(local: D) -> Models[D]:
    """Refuse what the models' small files show to be wrong, before any weights are downloaded.

    A GGUF file is downloaded whole, since its tokenizer is inside it.
    """
    if is_gguf_name(local.target):
        with using(local.target):
            check_settings(engine_for_gguf(local.engine), local.precision, local.engine_args)
    for device in local.devices:
        target_device(device, local.precision)
    # The target goes first, or the default drafter would be blamed for a bad one.
    target_engine(local, target := fetch(local.target, weights=False))
    models = Models(local, {target.name: target}, [])
    if AUTO in local.drafter_models():
        models = _choose_drafter(models, target)
    names = [name for name in dict.fromkeys(local.drafter_models()) if name not in (AUTO, LOOKUP)]
    UserError.raise_together(*(partial(_add_drafter, models, name, target) for name in names))
    model_servers(models.local, models.checkpoints)
    return models


def _choose_drafter(models: Models[D], target: Checkpoint) -> Models[D]:
    try:
        sibling = small_sibling(target)
    except NoSibling as reason:
        chosen = LOOKUP
        note = (
            f"Drafting from the suffix index and the prompt, since {reason}. "
            "`sdcp draft try` measures any model as a drafter."
        )
    else:
        chosen, models.checkpoints[sibling.name] = sibling.name, sibling
        note = f"Drafting with {chosen}, a small model of the target's family."
    drafts = [chosen if name == AUTO else name for name in models.local.drafts]
    return Models(models.local.model_copy(update={"drafts": drafts}), models.checkpoints, [note])


def _add_drafter(models: Models[D], name: str, target: Checkpoint) -> None:
    if name not in models.checkpoints:
        models.checkpoints[name] = fetch(name, weights=False)
    with using(name):
        if not models.checkpoints[name].shares_vocabulary(target):
            models.notes.append(f"{name} has another vocabulary, so it drafts through text.")


@dataclass(frozen=True, slots=True)
class ModelServer:
    kind: Kind
    number: int
    """The number of the verifier or drafter that it serves."""
    checkpoint: Checkpoint
    device: str
    chosen_kv_mb: int | None
    precision: Precision = Precision.EXACT
    engine: EngineName = EngineName.NATIVE
    engine_args: str = ""
    target: Checkpoint | None = None
    """For a drafter: the model whose vocabulary it must speak."""
    max_model_len: int | None = None

    @property
    def gateway(self) -> str:
        return f"{'verifier' if self.kind == 'target' else 'drafter'}-{self.number}"

    @property
    def settings(self) -> dict[str, str]:
        """The parameters of its config.pbtxt that do not depend on the machine."""
        settings = {"device": self.device, "precision": self.precision}
        if self.kind == "draft":
            return settings | {"name": short_name(self.checkpoint)}
        return settings | {"engine": self.engine, "engine_args": self.engine_args}

    @property
    def kv_mb(self) -> int:
        """The size of its pool, unless the host's memory is short or a GPU's is divided."""
        is_draft = self.kind == "draft"
        if self.chosen_kv_mb or not self.in_host_memory:
            return self.chosen_kv_mb or usual_pool_mb(is_draft)
        limits = [self.checkpoint.context(), self.max_model_len]
        limits += [self.target.context()] if self.target else []
        context = min(filter(None, limits), default=None)
        return wanted_pool_mb(
            self.checkpoint.config(), context, self.engine, self.precision, is_draft
        )

    @property
    def gpus(self) -> set[int]:
        """The indices of the GPUs that it uses, if the machine has them."""
        first = int(self.device.partition(":")[2] or 0)
        count = 0 if self.device == "cpu" else gpus_used(self.engine_args)
        return set(range(first, first + count))

    @property
    def weights_mb(self) -> int:
        """On each of its devices."""
        return (self.checkpoint.weight_bytes() >> 20) // gpus_used(self.engine_args)

    @property
    def in_host_memory(self) -> bool:
        return self.device == "cpu" or (self.device == "auto" and not has_nvidia_driver())

    def parameters(self, everyone: Sequence["ModelServer"], threads: int) -> dict[str, object]:
        """Its config.pbtxt's parameters but `kv_mb`. `everyone` is all the cluster's servers."""
        together = [
            server for server in everyone if server.gpus == self.gpus or server.gpus & self.gpus
        ]
        parts = sum(_KV_PARTS[server.kind] for server in together if not server.chosen_kv_mb)
        others_mb = sum(
            server.weights_mb + _GPU_OVERHEAD_MB + (server.chosen_kv_mb or 0)
            for server in together
            if server is not self
        )
        share = 0 if self.chosen_kv_mb else _KV_SHARE * _KV_PARTS[self.kind] / parts
        return {
            "model": self.checkpoint.folder,
            **({"drafts_for": self.target.folder} if self.target else {}),
            **self.settings,
            "threads": threads,
            "kv_share": round(share, 4),
            "others_mb": others_mb,
        }


def check_gpus_have_room(planned: Sequence[ModelServer], new: Sequence[ModelServer]) -> None:
    """Pools without a chosen size divide a GPU among the servers that were `planned` at first."""
    divided = {gpu for server in planned if not server.chosen_kv_mb for gpu in server.gpus}
    for server in new:
        if not server.in_host_memory and (taken := server.gpus & divided) and server not in planned:
            raise UserError(
                f"The running models have divided GPU {min(taken)} among them. Start the cluster "
                "again with more instances, or with local.target_kv_mb and local.draft_kv_mb set."
            )


def target_device(device: str, precision: Precision) -> str:
    """A lower precision exists only on the CPU, so it settles `auto`."""
    if precision == Precision.EXACT:
        return device
    if device.startswith("cuda"):
        raise UserError(f"The precision {precision} is for a CPU, and not for the device {device}.")
    return "cpu"


def model_servers(local: Deployment, checkpoints: Mapping[str, Checkpoint]) -> list[ModelServer]:
    """Verifiers take the devices in turn, and so do drafters."""
    devices = [target_device(device, local.precision) for device in local.devices]
    targets = zip(range(1, local.verifiers + 1), cycle(devices))
    target = checkpoints[local.target]
    engine = target_engine(local, target)
    drafts = [(n, name) for n, name in enumerate(local.drafter_models(), 1) if name != LOOKUP]
    settings = local.target_kv_mb, local.precision, engine, local.engine_args
    servers = [ModelServer("target", n, target, device, *settings) for n, device in targets]
    if len({server.in_host_memory for server in servers}) > 1:
        raise UserError(
            "A CPU and a GPU give different logits, so one model's verifiers cannot use both. "
            "Pass --device for one kind, and serve the other under a name of its own."
        )
    for (number, name), device in zip(drafts, cycle(local.draft_devices or local.devices)):
        with using(f"{name} as a drafter"):
            draft_engine = engine_for(checkpoints[name], None)
        server = ModelServer("draft", number, checkpoints[name], device, local.draft_kv_mb)
        servers.append(replace(server, engine=draft_engine, target=target))
    limit = local.max_model_len if isinstance(local, LocalModel) else None
    return [replace(server, max_model_len=limit) for server in servers]
