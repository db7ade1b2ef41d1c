"""Frozen copies of a model, and ways to tell whether two models have the same weights."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest

import torch
import xxhash
from peft import PeftModel
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .loading import Model, base_of, drop_kernels
from .sharding import whole, whole_weights

# TRL, Accelerate and transformers attach these to a model that they train. In a copy, they would call the original.
_ATTACHMENTS = ("forward", "generate", "_original_forward", "_require_grads_hook", "_require_grads_hooks")
_VALUES_HASHED_AT_ONCE = 2**17  # their float32 copy fits in the processor's cache


def frozen_copy(
    model: Model,
    share_frozen: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    autocast: torch.dtype | None = None,
    stand_ins: Mapping[int, nn.Parameter] | None = None,
) -> Model:
    """Return an independent copy in evaluation mode. A copy on the CPU has no Hub kernels.

    Args:
        share_frozen: Do not copy the weights that do not train.
        dtype: The type of all weights, except those that the model keeps in float32.
        autocast: The type of the weights that autocast would otherwise cast in every pass.
        stand_ins: Parameters to use in place of some weights, by the `id` of each weight.
    """
    if any(isinstance(p, DTensor) for p in model.parameters()) or hasattr(base_of(model), "ds_grads_remaining"):
        raise ValueError("A model that is already sharded cannot be copied. Load it whole, or give its name.")
    replaced: dict[int, object] = dict(stand_ins or {})
    types = copy_types(model, dtype, autocast)
    for name, weight in model.named_parameters():
        if id(weight) in replaced:
            continue
        shares = share_frozen and not weight.requires_grad and not hasattr(weight, "ds_id")
        if shares and (device is None or torch.empty(0, device=device).device == weight.device):
            replaced[id(weight)] = weight
        elif type(weight) is nn.Parameter and weight.is_floating_point():
            replaced[id(weight)] = nn.Parameter(whole(weight).to(device, types[name], copy=True), requires_grad=False)
    with _detached(model):
        copied = copy.deepcopy(model, replaced).requires_grad_(False)
    if device is not None:
        nn.Module.to(copied, device)  # buffers and quantised weights follow
    if all(weight.is_cpu for weight in copied.parameters()):
        drop_kernels(copied)
    return copied.eval()


def copy_types(model: Model, dtype: torch.dtype | None, autocast: torch.dtype | None) -> dict[str, torch.dtype]:
    """The type of each weight in a frozen copy, by name."""
    kept, multiplied = _kept_in_float32(model, dtype), _multiplied(model)

    def changed(name: str, weight: nn.Parameter) -> torch.dtype | None:
        return None if kept & {*name.split(".")} else dtype or (autocast if id(weight) in multiplied else None)

    return {name: changed(name, weight) or weight.dtype for name, weight in model.named_parameters()}


def checksum(model: nn.Module) -> str:
    """Return a digest of the values of all weights, in the form that `storage.digests` describes.

    It does not depend on the device, or on a type that holds the same values.
    """
    sampled, full = hashlib.blake2b(digest_size=4), xxhash.xxh3_64()
    for _, weight in whole_weights(model):
        values = weight.flatten()
        sampled.update(values[:: max(len(values) // 32, 1)].cpu().float().numpy().tobytes())
        for part in values.cpu().split(_VALUES_HASHED_AT_ONCE):
            full.update(part.float().contiguous().numpy().data)
    return f"{sampled.hexdigest()}+{full.hexdigest()}"


def is_copy(model: nn.Module, policy: nn.Module) -> bool:
    """Whether the model has the policy's weights in any precision, with or without the policy's LoRA adapter.

    The comparison runs on the model's device, and stops at the first weight that differs.
    """
    has_lora = any("lora_" in name for name, _ in model.named_parameters())
    originals = (weight for name, weight in whole_weights(policy) if has_lora or "lora_" not in name)
    pairs = zip_longest((weight for _, weight in whole_weights(model)), originals)
    return all(a is not None and b is not None and a.shape == b.shape and a.equal(b.to(a)) for a, b in pairs)


def _kept_in_float32(model: Model, dtype: torch.dtype | None) -> set[str]:
    base = base_of(model)
    in_float16 = getattr(base, "_keep_in_fp32_modules", None) if dtype == torch.float16 else None
    return {*(getattr(base, "_keep_in_fp32_modules_strict", None) or ()), *(in_float16 or ())}


def _multiplied(model: Model) -> set[int]:
    linear = {id(module.weight) for module in model.modules() if isinstance(module, nn.Linear | Conv1D)}
    # Experts are stacks of matrices. Their grouped product ignores autocast, and is fast only in bfloat16.
    experts = [module for module in model.modules() if "Experts" in type(module).__name__]
    linear |= {id(weight) for module in experts for weight in module.parameters(recurse=False) if weight.ndim == 3}
    return linear - {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}


@contextmanager
def _detached(model: nn.Module) -> Iterator[None]:
    originals = [(module, dict(module.__dict__)) for module in model.modules()]
    for module, _ in originals:
        # A device map and a Hub kernel also replace `forward`, but they copy correctly, so they stay.
        is_kernel = getattr(module.forward, "__self__", None) is module
        if not hasattr(module, "_hf_hook") and (isinstance(module, PreTrainedModel | PeftModel) or not is_kernel):
            for name in _ATTACHMENTS:
                module.__dict__.pop(name, None)
        module.__dict__["_forward_hooks"] = type(module._forward_hooks)()
    try:
        yield
    finally:
        for module, attributes in originals:
            module.__dict__.update(attributes)
