"""How a GPU's memory is divided between weights, a pass's activations and the KV pool."""

from dataclasses import dataclass
from typing import Self

import torch

from sdcp_models.backends.gpu.tables import MAX_PASS_ROWS
from sdcp_models.backends.runner import LoadOptions
from sdcp_models.errors import ModelError
from sdcp_models.kv.pages import PAGE_TOKENS, pages_in

_MOST_PAGES = 1 << 20  # Each page also costs the host some bookkeeping.
_LEAST_TOKENS = 1024
_ADVICE = "use another device, a smaller model, or fewer models on this one"


def working_bytes(vocab: int) -> int:
    """Estimate the memory for graphs, cuBLAS, sampling and the logits of the largest pass."""
    return (1 << 30) + 4 * MAX_PASS_ROWS * vocab


@dataclass(frozen=True, slots=True)
class Memory:
    device: str
    total: int
    free: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return cls(str(device), total, free)

    def check_weights(self, weights: int, working: int) -> None:
        if weights + working > self.free:
            raise ModelError(
                f"its weights take {_gib(weights)} and its passes {_gib(working)}, but "
                f"{self.device} has {_gib(self.free)} free of {_gib(self.total)}; {_ADVICE}"
            )

    def pool_pages(self, options: LoadOptions, weights: int, working: int, page_bytes: int) -> int:
        """Size the KV pool, once the weights are on the GPU.

        `kv_share` is not a share of what is free now, which depends on who else has loaded so far.
        """
        room = max(0, self.free - working)
        if not options.kv_share:
            pages = pages_in(options.kv_mb, page_bytes)
            if pages * page_bytes > room:
                raise ModelError(
                    f"kv_mb is {options.kv_mb:g}, but beside its weights {self.device} has room "
                    f"for {room >> 20}; lower it, or {_ADVICE}"
                )
            return pages
        spare = self.total - weights - working - options.others_mb * 2**20
        pages = max(0, min(int(min(room, options.kv_share * spare) // page_bytes), _MOST_PAGES))
        if pages * PAGE_TOKENS < _LEAST_TOKENS:
            raise ModelError(
                f"beside its weights of {_gib(weights)}, its share of {self.device} holds the KV "
                f"of only {pages * PAGE_TOKENS} tokens; {_ADVICE}"
            )
        return pages


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
