"""Copies to a device that do not make the host wait."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor, an array or a list as a tensor on `device`.

    An ordinary copy to a GPU waits until the GPU has finished all its queued work. A copy from pinned memory does not.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take_rows(tensor: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    """Return `tensor[rows]` on `device`, wherever the tensor and the row numbers are."""
    return to_device(tensor.index_select(0, to_device(rows, tensor.device)), device)
