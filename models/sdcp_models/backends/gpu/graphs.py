"""CUDA graphs, so that a pass costs the host one launch instead of hundreds."""

from collections.abc import Callable

import torch
from torch import Tensor

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""The CUDA graphs' sizes in rows, to which a pass is padded. Larger passes gain nothing by one."""

Work = Callable[[], Tensor]


def on_device(device: torch.device) -> torch.cuda.device:
    """Make `device` the thread's current GPU, since the Triton server may call on any thread."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


class Recorder:
    """A recorder of CUDA graphs that share memory, so a result lasts only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            self._memory = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(self, work: Work) -> Work:
        """Capture `work` as a CUDA graph and return its replay. Without a GPU, return `work`."""
        if self._device.type != "cuda":
            return work
        # The work runs once first, because kernels compile and cuBLAS allocates at first use.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # The capture begins by waiting for the whole device.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
