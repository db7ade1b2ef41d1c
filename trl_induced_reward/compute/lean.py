"""The same layers in fewer calls. A decoding step on a GPU waits for Python to issue its calls, not for their work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

Forward = Callable[[Tensor], Tensor]


@contextmanager
def lean_layers(model: nn.Module) -> Iterator[None]:
    """For a block without gradients, in which no weight changes. Hooked layers and kernels are left alone."""
    unhooked = [module for module in model.modules() if "forward" not in vars(module)]
    replaced = [(module, forward) for module in unhooked if (forward := _norm(module) or _lora(module))]
    for module, forward in replaced:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, _ in replaced:
            del vars(module)["forward"]


def _norm(module: Any) -> Forward | None:
    """Most families copy Llama's norm word for word, so equal bytecode finds them and no variant of it."""
    if _bytecode(type(module).forward) != _bytecode(LlamaRMSNorm.forward):
        return None
    weight, epsilon = module.weight, module.variance_epsilon

    def forward(states: Tensor) -> Tensor:
        return weight * torch.rms_norm(states, states.shape[-1:], None, epsilon).to(states.dtype)

    return forward


def _lora(module: Any) -> Forward | None:
    """Merging would be faster, but it needs a copy of the base weights, and bfloat16 rounds small updates away."""
    if not isinstance(module, LoraLayer) or type(module).__name__ not in ("Linear", "Linear4bit", "Linear8bitLt"):
        return None
    names = [name for name in module.active_adapters if name in module.lora_A]
    if len(names) != 1 or module.lora_variant or module.merged or module.disable_adapters:
        return None
    base, down, up = module.base_layer, module.lora_A[names[0]], module.lora_B[names[0]]
    if not all(type(part) is nn.Linear and part.bias is None and "forward" not in vars(part) for part in (down, up)):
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
    return tuple(
        getattr(getattr(function, "__code__", None), part, None) for part in ("co_code", "co_names", "co_consts")
    )
