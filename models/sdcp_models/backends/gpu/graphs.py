"""CUDA graphs, so that a pass costs the host one launch instead of hundreds."""

from collections.abc import Callable

import torch
from torch import Tensor

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""A pass is padded to the next of these. A larger one takes longer than launching it does."""

Work = Callable[[], Tensor]


def on_device(device: torch.device) -> torch.cuda.device:
    """Kernels go to the thread's current GPU, and Triton may call us on any thread."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


class Recorder:
    """Its graphs share their memory, so a result is valid only until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            self._memory = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(self, work: Work) -> Work:
        """The interpreter has no graphs, and calls `work` again, on the same tensors."""
        if self._device.type != "cuda":
            return work
        # Once before, because kernels are compiled and cuBLAS allocates at their first use.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # This begins by waiting for the whole device.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
