"""The Triton models of a local cluster: their devices, and how those are shared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Literal

from sdcp.cluster.checkpoints import Checkpoint
from sdcp.cluster.config import LOOKUP, Local
from sdcp.errors import UserError

Kind = Literal["target", "draft"]

_CPU_KV_MB = {"target": 2048, "draft": 256}
# A GPU's spare memory goes to its models' pools in these proportions, but for a tenth.
_KV_PARTS = {"target": 4, "draft": 1}
_KV_SHARE = 0.9
_GPU_OVERHEAD_MB = 2048  # of each process: a CUDA context, graphs and activations
_NVIDIA_DRIVER = Path("/dev/nvidiactl")


@dataclass(frozen=True, slots=True)
class ModelServer:
    kind: Kind
    number: int
    """That of its verifier or drafter."""
    checkpoint: Checkpoint
    device: str
    chosen_kv_mb: int | None

    @property
    def kv_mb(self) -> int:
        return self.chosen_kv_mb or _CPU_KV_MB[self.kind]

    @property
    def gpu(self) -> int | None:
        """The one that it takes if it can."""
        return None if self.device == "cpu" else int(self.device.partition(":")[2] or 0)

    @property
    def in_host_memory(self) -> bool:
        return self.device == "cpu" or (self.device == "auto" and not _NVIDIA_DRIVER.exists())

    def parameters(self, everyone: Sequence["ModelServer"], threads: int) -> dict[str, object]:
        """For its config.pbtxt."""
        together = [server for server in everyone if server.gpu == self.gpu]
        parts = sum(_KV_PARTS[server.kind] for server in together if not server.chosen_kv_mb)
        others_mb = sum(
            (server.checkpoint.weight_bytes >> 20) + _GPU_OVERHEAD_MB + (server.chosen_kv_mb or 0)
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
