"""How a model is to be loaded. docs/models.md describes these as parameters."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class LoadOptions:
    kv_mb: float
    device: str = "cpu"
    threads: int = 0
    kv_share: float = 0
    others_mb: float = 0
    quantize: bool = False
    """The weights may be rounded, as a drafter's may."""
    fuse: bool = True
