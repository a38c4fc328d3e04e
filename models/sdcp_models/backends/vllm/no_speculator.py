"""The speculator of a model without a head, through vLLM's interface for custom speculators.

It has a module of its own because a worker must set its platform up before importing the base.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator


class NoSpeculator(BaseSpeculator):  # type: ignore[misc]
    def __init__(self, config: Any, device: torch.device) -> None:
        shape = config.scheduler_config.max_num_seqs, config.num_speculative_tokens
        self._drafts = torch.zeros(shape, dtype=torch.long, device=device)

    def init_cudagraph_manager(self, _: Any) -> None:
        pass

    def capture(self) -> None:
        pass

    def propose(self, input_batch: Any, *_: Any, **__: Any) -> Tensor:
        return self._drafts[: input_batch.num_reqs]
