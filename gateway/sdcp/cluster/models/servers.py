"""The Triton servers of a deployment: their engines, devices and shares of a GPU's memory."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Literal

from sdcp.cluster.models.download import using
from sdcp.cluster.settings.config import LOOKUP, Deployment, LocalModel
from sdcp.errors import UserError
from sdcp_models.checkpoints.checkpoint import Checkpoint, CheckpointError
from sdcp_models.checkpoints.engines import EngineName, check_settings, engine_for, gpus_used
from sdcp_models.checkpoints.heads import MTP, head_in
from sdcp_models.checkpoints.pool_size import usual_pool_mb, wanted_pool_mb
from sdcp_models.hardware import gpu_index, has_nvidia_driver
from sdcp_models.interface.precision import Precision

Kind = Literal["target", "draft"]
# Nine tenths of a GPU's spare memory go to its models' KV pools, in these proportions.
_KV_PARTS = {"target": 4, "draft": 1}
_KV_SHARE = 0.9
_GPU_OVERHEAD_MB = 2048  # Each process has a CUDA context, graphs and activations.


@dataclass(frozen=True, slots=True)
class ModelServer:
    kind: Kind
    number: int
    """The number of the verifier or drafter that this server works for."""
    checkpoint: Checkpoint
    device: str
    chosen_kv_mb: int | None
    precision: Precision = Precision.EXACT
    engine: EngineName = EngineName.NATIVE
    engine_args: str = ""
    vllm_python: Path | None = None
    target: Checkpoint | None = None
    """The target whose vocabulary a draft model must draft in."""
    head: Checkpoint | None = None
    """The draft head that runs beside a target. For MTP layers it is the target itself."""
    max_model_len: int | None = None

    @property
    def gateway(self) -> str:
        return f"{'verifier' if self.kind == 'target' else 'drafter'}-{self.number}"

    @property
    def settings(self) -> dict[str, str]:
        """The parameters of the model's config.pbtxt that do not depend on the machine."""
        settings = {"device": self.device, "precision": self.precision}
        if self.kind == "draft":
            return settings | {"name": short_name(self.checkpoint)}
        settings |= {"vllm_python": str(self.vllm_python)} if self.vllm_python else {}
        return settings | {"engine": self.engine, "engine_args": self.engine_args}

    @property
    def kv_mb(self) -> int:
        """The KV pool's size in MB, before any cut to fit the host's memory or a shared GPU."""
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
        """The indices of the GPUs that the server uses, if the machine has them."""
        first = gpu_index(self.device)
        count = 0 if self.device == "cpu" else gpus_used(self.engine_args)
        return set(range(first, first + count))

    @property
    def weights_mb(self) -> int:
        """The size of the model's weights on each of its devices."""
        return (self.checkpoint.weight_bytes() >> 20) // gpus_used(self.engine_args)

    @property
    def in_host_memory(self) -> bool:
        return self.device == "cpu" or (self.device == "auto" and not has_nvidia_driver())

    def parameters(self, everyone: Sequence["ModelServer"], threads: int) -> dict[str, object]:
        """Return config.pbtxt's parameters but `kv_mb`. `everyone` is all the cluster's servers."""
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
            **({"head": self.head.folder} if self.head else {}),
            **self.settings,
            "threads": threads,
            "kv_share": round(share, 4),
            "others_mb": others_mb,
        }


def model_servers(local: Deployment, checkpoints: Mapping[str, Checkpoint]) -> list[ModelServer]:
    """Return a server for each verifier and each drafter with a model, on the devices in turn."""
    devices = [target_device(device, local.precision) for device in local.devices]
    targets = zip(range(1, local.verifiers + 1), cycle(devices))
    target = checkpoints[local.target]
    engine = target_engine(local, target)
    # The drafter in a head's place has no model. It offers lookups and predictions.
    heads = heads_among(local, checkpoints)
    drafts = [own for own in enumerate(local.drafter_models(), 1) if own[1] not in (LOOKUP, *heads)]
    head = _checked_head(heads, target, engine)
    settings = local.target_kv_mb, local.precision, engine, local.engine_args, local.vllm_python
    servers = [
        ModelServer("target", n, target, device, *settings, head=head) for n, device in targets
    ]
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


def heads_among(local: Deployment, checkpoints: Mapping[str, Checkpoint]) -> dict[str, Checkpoint]:
    """Return the draft heads among a deployment's draft models, by their names in the settings."""
    named = {name: checkpoints[name] for name in local.drafts if name in checkpoints}
    heads = {name: own for name, own in named.items() if own.head_method()}
    return heads | ({MTP: checkpoints[local.target]} if MTP in local.drafts else {})


def _checked_head(
    heads: dict[str, Checkpoint], target: Checkpoint, engine: EngineName
) -> Checkpoint | None:
    if len(heads) > 1:
        raise UserError(f"A target runs one draft head, and not {' and '.join(heads)}.")
    for name, head in heads.items():
        with using(name):
            if engine != EngineName.VLLM:
                raise CheckpointError("it is a draft head, which needs --engine vllm")
            head_in(head.folder, target)
    return next(iter(heads.values()), None)


def target_engine(local: Deployment, target: Checkpoint) -> EngineName:
    with using(target.name):
        engine = engine_for(target, local.engine)
        check_settings(engine, local.precision, local.engine_args)
    if local.vllm_python and engine != EngineName.VLLM:
        raise UserError("--vllm-python needs --engine vllm.")
    return engine


def target_device(device: str, precision: Precision) -> str:
    """Return the target's device. `auto` becomes the CPU at a precision that only a CPU has."""
    if precision == Precision.EXACT:
        return device
    if device.startswith("cuda"):
        raise UserError(f"The precision {precision} is for a CPU, and not for the device {device}.")
    return "cpu"


def check_gpus_have_room(planned: Sequence[ModelServer], new: Sequence[ModelServer]) -> None:
    """Refuse new servers on a GPU whose memory the `planned` ones have already divided."""
    divided = {gpu for server in planned if not server.chosen_kv_mb for gpu in server.gpus}
    for server in new:
        if not server.in_host_memory and (taken := server.gpus & divided) and server not in planned:
            raise UserError(
                f"The running models have divided GPU {min(taken)} among them. Start the cluster "
                "again with more instances, or with local.target_kv_mb and local.draft_kv_mb set."
            )


def short_name(checkpoint: Checkpoint) -> str:
    """Return the model's hub name or the last part of its path, which the API's clients may see."""
    path = Path(checkpoint.name).expanduser()
    if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(path)):
        return cached[1].replace("--", "/")
    return (path.name or path.resolve().name) if path.exists() else checkpoint.name
