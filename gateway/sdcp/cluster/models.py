"""The models of a cluster: their files, their devices, and how they share a GPU's memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Literal

from sdcp.cluster.config import LOOKUP, Local
from sdcp.errors import UserError
from sdcp_models.interface.checkpoint import Checkpoint, CheckpointError

Kind = Literal["target", "draft"]

_CPU_KV_MB = {"target": 2048, "draft": 256}
# A GPU's spare memory goes to its models' pools in these proportions, but for a tenth.
_KV_PARTS = {"target": 4, "draft": 1}
_KV_SHARE = 0.9
_GPU_OVERHEAD_MB = 2048  # of each process: a CUDA context, graphs and activations
_NVIDIA_DRIVER = Path("/dev/nvidiactl")


def fetch(name: str, weights: bool) -> Checkpoint:
    try:
        return Checkpoint.locate(name, weights)
    except CheckpointError as error:
        raise UserError(f"Cannot use {name}: {error}.") from error


def check_tokenizers(target: str, drafts: Sequence[str]) -> dict[str, Checkpoint]:
    """Check that the models share a tokenizer, and return them by name, without their weights."""
    names = dict.fromkeys([target, *(name for name in drafts if name != LOOKUP)])
    checkpoints = {name: fetch(name, weights=False) for name in names}
    for name, checkpoint in checkpoints.items():
        if checkpoint.tokenizer_digest() != checkpoints[target].tokenizer_digest():
            raise UserError(
                f"{name} and {target} have different tokenizers. Pass --draft with a "
                "smaller model of the target's family, or --draft lookup."
            )
    return checkpoints


@dataclass(frozen=True, slots=True)
class ModelServer:
    kind: Kind
    number: int
    """The number of the verifier or drafter that it serves."""
    checkpoint: Checkpoint
    device: str
    chosen_kv_mb: int | None

    @property
    def kv_mb(self) -> int:
        return self.chosen_kv_mb or _CPU_KV_MB[self.kind]

    @property
    def gpu(self) -> int | None:
        """The index of the GPU that it uses, if the machine has that GPU."""
        return None if self.device == "cpu" else int(self.device.partition(":")[2] or 0)

    @property
    def in_host_memory(self) -> bool:
        return self.device == "cpu" or (self.device == "auto" and not _NVIDIA_DRIVER.exists())

    def parameters(self, everyone: Sequence["ModelServer"], threads: int) -> dict[str, object]:
        """The parameters of its config.pbtxt. `everyone` is all of the cluster's model servers."""
        together = [server for server in everyone if server.gpu == self.gpu]
        parts = sum(_KV_PARTS[server.kind] for server in together if not server.chosen_kv_mb)
        others_mb = sum(
            (server.checkpoint.weight_bytes() >> 20) + _GPU_OVERHEAD_MB + (server.chosen_kv_mb or 0)
            for server in together
            if server is not self
        )
        share = 0 if self.chosen_kv_mb else _KV_SHARE * _KV_PARTS[self.kind] / parts
        return {
            "model": self.checkpoint.folder,
            "device": self.device,
            "threads": threads,
            "kv_mb": self.kv_mb,
            "kv_share": round(share, 4),
            "others_mb": others_mb,
        }


def check_gpus_have_room(planned: Sequence[ModelServer], new: Sequence[ModelServer]) -> None:
    """Pools without a chosen size divide a GPU among the servers that were `planned` at first."""
    divided = {server.gpu for server in planned if not server.chosen_kv_mb}
    for server in new:
        if not server.in_host_memory and server.gpu in divided and server not in planned:
            raise UserError(
                f"The running models have divided GPU {server.gpu} among them. Start the cluster "
                "again with more instances, or with local.target_kv_mb and local.draft_kv_mb set."
            )


def model_servers(local: Local, checkpoints: Mapping[str, Checkpoint]) -> list[ModelServer]:
    """Verifiers take the devices in turn, and so do drafters."""
    targets = zip(range(1, local.verifiers + 1), cycle(local.devices))
    drafts = [(n, name) for n, name in enumerate(local.drafter_models(), 1) if name != LOOKUP]
    return [
        ModelServer("target", number, checkpoints[local.target], device, local.target_kv_mb)
        for number, device in targets
    ] + [
        ModelServer("draft", number, checkpoints[name], device, local.draft_kv_mb)
        for (number, name), device in zip(drafts, cycle(local.draft_devices or local.devices))
    ]
