"""Moves a frozen model from host memory to a device for a while: whole if it fits, or else one layer at a time.

`accelerate.cpu_offload` would send every weight again for each decoded token. It also replaces the model's parameters,
which unties the tied ones and separates those that several models share.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakSet

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

_SHARE_OF_FREE_MEMORY = 0.7  # the rest is for activations and the cache
_on_a_device: WeakSet[nn.Module] = WeakSet()


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def fits(size: float, device: torch.device) -> bool:
    return size <= _SHARE_OF_FREE_MEMORY * free_bytes(device)


@contextmanager
def on_device(model: nn.Module, device: torch.device, layer_by_layer: bool = False) -> Iterator[None]:
    """Within the block, the model computes on `device`. Entering the block again inside it changes nothing."""
    if model in _on_a_device:
        yield
        return
    whole = not layer_by_layer and fits(sum(weight.nbytes for weight in model.parameters()), device)
    layers = [] if whole else _layers(model)
    streamed = {id(weight) for layer in layers for weight in layer.parameters()}
    with ExitStack() as stack:
        _on_a_device.add(model)
        stack.callback(_on_a_device.discard, model)
        stack.callback(_move_buffers, model, torch.device("cpu"))
        _move_buffers(model, device)
        stack.enter_context(_lent((weight for weight in model.parameters() if id(weight) not in streamed), device))
        for layer in layers:
            stack.enter_context(_streamed(layer, device))
        yield


def _layers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [layer for child in module.children() for layer in _layers(child)]


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


@contextmanager
def _lent(weights: Iterable[nn.Parameter], device: torch.device) -> Iterator[None]:
    """Put the weights on the device for the block. The host keeps their values, so nothing is copied back."""
    originals = [(weight, weight.data) for weight in weights]
    try:
        for weight, values in originals:
            weight.data = values.to(device)
        yield
    finally:
        for weight, values in originals:
            weight.data = values


@contextmanager
def _streamed(layer: nn.Module, device: torch.device) -> Iterator[None]:
    with (
        ExitStack() as call,
        layer.register_forward_pre_hook(lambda *_: call.enter_context(_lent(layer.parameters(), device))),
        layer.register_forward_hook(lambda *_: call.close()),
    ):
        yield
