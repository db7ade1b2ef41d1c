"""Copies of a model that training leaves alone."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .loading import Model

# What TRL, Accelerate and transformers attach to a model that they train. A copy of these would call the original.
_ATTACHMENTS = ("forward", "generate", "_original_forward", "_require_grads_hook", "_require_grads_hooks")


def frozen_copy(
    model: Model, share_frozen: bool = False, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Model:
    """An independent copy in evaluation mode. With `share_frozen`, weights that do not train are not copied."""
    replaced: dict[int, object] = {}
    for parameter in model.parameters():
        if isinstance(parameter, DTensor):
            raise ValueError("A model that is already sharded cannot be copied. Load it whole; FSDP shards it later.")
        if share_frozen and not parameter.requires_grad and device in (None, parameter.device):
            replaced[id(parameter)] = parameter
        elif type(parameter) is nn.Parameter and parameter.is_floating_point():
            data = parameter.detach().to(device=device, dtype=dtype, copy=True)
            replaced[id(parameter)] = nn.Parameter(data, requires_grad=False)
    if device is not None:
        replaced.update({id(buffer): buffer.to(device, copy=True) for buffer in model.buffers()})
    with _detached(model):
        copied = copy.deepcopy(model, replaced)
    return copied.requires_grad_(False).eval()


def checksum(model: nn.Module, adapter: bool = True) -> str:
    """A quick digest of some entries of every weight, which tells one model from another."""
    weights = [weight for name, weight in model.named_parameters() if adapter or "lora_" not in name]
    picked = [p.detach().flatten()[:: max(p.numel() // 32, 1)].float().cpu() for p in weights]
    return hashlib.blake2b(torch.cat(picked).numpy().tobytes(), digest_size=4).hexdigest()


@contextmanager
def _detached(model: nn.Module) -> Iterator[None]:
    originals = [(module, dict(module.__dict__)) for module in model.modules()]
    for module, _ in originals:
        if not hasattr(module, "_hf_hook"):  # a device map lives in `forward`, and copies correctly
            for name in _ATTACHMENTS:
                module.__dict__.pop(name, None)
        module.__dict__["_forward_hooks"] = type(module._forward_hooks)()
    try:
        yield
    finally:
        for module, attributes in originals:
            module.__dict__.update(attributes)
