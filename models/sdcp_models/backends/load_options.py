"""How a model is to be loaded. docs/models.md describes these as parameters."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class LoadOptions:
    kv_mb: float
    """The KV pool's size. With 0, it follows from the model and the free memory."""
    device: str = "cpu"
    threads: int = 0
    kv_share: float = 0
    others_mb: float = 0
    precision: str = "exact"
    """The arithmetic on a CPU: a value of `Precision`."""
    quantize: bool = False
    """The weights may be rounded, as a drafter's may."""
    fuse: bool = True
    start_cache: str = ""
    engine: str = ""
    """The engine, as a value of `EngineName`. If it is empty, the checkpoint's format decides."""
    engine_args: str = ""
    vllm_python: str = ""
