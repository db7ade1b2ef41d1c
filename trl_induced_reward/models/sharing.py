"""Lets several frozen adapters of one base model keep a single copy of that base in memory."""

from weakref import WeakSet

import torch
from torch import Tensor, nn

from .loading import drop_kernels
from .saving import has_adapter

_sharing: WeakSet[nn.Module] = WeakSet()


def share_base(model: nn.Module) -> None:
    """Make a frozen model share the memory of any equal weights in the models that were passed here before.

    Each model keeps its own parameters, so it can move to another device without the others.
    """
    own = _base_weights(model)
    for other in list(_sharing):
        if other is model or not (has_adapter(model) or has_adapter(other)):
            continue
        for name, theirs in _base_weights(other).items():
            if name in own and _equal(own[name].data, theirs.data):
                own.pop(name).data = theirs.data
    _sharing.add(model)


def move(model: nn.Module, device: torch.device) -> None:
    """Move a model. If it shared its base, it does so on the new device too."""
    if device.type == "cpu":
        drop_kernels(model)
    model.to(device)
    if model in _sharing:
        share_base(model)


def _base_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights under the names that they have in the model without an adapter."""
    return {
        name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".original_module", ""): weight
        for name, weight in model.named_parameters()
        if type(weight.data) is Tensor and not weight.is_meta
    }


def _equal(ours: Tensor, theirs: Tensor) -> bool:
    return (ours.dtype, ours.device) == (theirs.dtype, theirs.device) and torch.equal(ours, theirs)
