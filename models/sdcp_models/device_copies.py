"""Copies small tensors to and from a device. Only `download` ever waits for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put the values in host memory that the device can copy from while the host goes on."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


def download(tensors: Sequence[Tensor], device: torch.device) -> list[NDArray[Any]]:
    """Copy the tensors to the host, with one wait for all the work on the current stream."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return [copy.numpy() for copy in copies]
