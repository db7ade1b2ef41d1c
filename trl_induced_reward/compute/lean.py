"""Layers that take fewer calls. On a GPU, a decoding step's time goes to Python's calls more than to arithmetic."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

Forward = Callable[[Tensor], Tensor]


@contextmanager
def lean_layers(model: PreTrainedModel) -> Iterator[None]:
    """Replace linear layers, LoRA and norms with plain functions. The block must not train or change the weights.

    Each function goes into its parent's `__dict__`, where it hides the submodule of that name and is found faster.
    """
    head = model.get_output_embeddings()
    entries = [
        (vars(parent), name, child if child is head else _stand_in(child))
        for parent in _outside_adapters(model)
        for name, child in parent._modules.items()
        if child is not None and name not in vars(parent)
    ]
    for attributes, name, stand_in in entries:
        attributes[name] = stand_in
    try:
        yield
    finally:
        for attributes, name, _ in entries:
            attributes.pop(name, None)


def _outside_adapters(module: nn.Module) -> Iterator[nn.Module]:
    """PEFT's layers look into the modules that they wrap, so those must stay modules."""
    if not type(module).__module__.startswith("peft."):
        yield module
        for child in module.children():
            yield from _outside_adapters(child)


def _stand_in(module: Any) -> Any:
    if not _is_plain(module):
        return module
    if type(module) is nn.Linear:
        function: Any = partial(F.linear, weight=module.weight, bias=module.bias)
    elif (function := _norm(module) or _lora(module)) is None:
        return module
    vars(function).update(vars(module), weight=module.weight, bias=getattr(module, "bias", None))  # models read these
    return function


def _is_plain(module: nn.Module) -> bool:
    """Whether the module has no hooks and no replaced `forward`, which device maps and Hub kernels would give it."""
    return not ("forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks)


def _norm(module: Any) -> Forward | None:
    """Return a faster form of Llama's norm. Most families copy that class exactly, so its bytecode identifies it."""
    if _bytecode(type(module).forward) != _bytecode(LlamaRMSNorm.forward):
        return None
    weight, epsilon = module.weight, module.variance_epsilon

    def forward(states: Tensor) -> Tensor:
        if not (states.is_cpu and states.dtype == torch.float32):
            return weight * torch.rms_norm(states, states.shape[-1:], None, epsilon).to(states.dtype)
        scale, floor = cpu_constants(states.shape[-1])  # a CPU has no fused norm, and this form halves the calls
        return (states / torch.linalg.vector_norm(states, 2, -1, True).hypot_(floor)).mul_(scale)

    @cache
    def cpu_constants(width: int) -> tuple[Tensor, Tensor]:
        return weight.float() * math.sqrt(width), torch.tensor(math.sqrt(width * epsilon))

    return forward


def _lora(module: Any) -> Forward | None:
    """Return a faster form of a LoRA layer. Merging would need a copy of the base, and would lose small updates."""
    if not isinstance(module, LoraLayer) or type(module).__name__ not in ("Linear", "Linear4bit", "Linear8bitLt"):
        return None
    names = [name for name in module.active_adapters if name in module.lora_A]
    if len(names) != 1 or module.lora_variant or module.merged or module.disable_adapters:
        return None
    base, down, up = _stand_in(module.base_layer), module.lora_A[names[0]], module.lora_B[names[0]]
    if not all(type(part) is nn.Linear and part.bias is None and _is_plain(part) for part in (down, up)):
        return None

    @cache
    def matrices(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return down.weight.to(dtype).T, (up.weight * module.scaling[names[0]]).to(dtype).T

    def forward(states: Tensor) -> Tensor:
        result = base(states)
        first, second = matrices(result.dtype)
        result.view(-1, result.shape[-1]).addmm_(states.flatten(0, -2).to(result.dtype) @ first, second)
        return result

    return forward


def _bytecode(function: Any) -> tuple[Any, ...]:
    code = getattr(function, "__code__", None)
    return () if code is None else (code.co_code, code.co_names, code.co_consts)
