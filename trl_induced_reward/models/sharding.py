"""Reads whole weights under FSDP, DeepSpeed's ZeRO-3 and offloading, and finds this process's device."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import align_module_device, patch_environment
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.integrations import deepspeed, is_fsdp_enabled


@contextmanager
def loading_whole() -> Iterator[None]:
    """Make `from_pretrained` load whole models. In a sharded run it would partition them, or fill only rank 0's."""
    config, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


@torch.no_grad()
def fill_from_first_rank(model: nn.Module) -> None:
    """Copy rank 0's weights to the other ranks, where FSDP may have left them empty. All processes must call it."""
    if is_fsdp_enabled() and not getattr(model, "is_quantized", False):
        for tensor in (*model.parameters(), *model.buffers()):
            sent = tensor.to(process_device())
            torch.distributed.broadcast(sent, 0)
            tensor.copy_(sent)


def gathered(*weights: Tensor) -> AbstractContextManager[Any]:
    """Within the block, weights that ZeRO-3 has partitioned are whole. All processes must enter it."""
    if not (partitioned := [weight for weight in weights if hasattr(weight, "ds_id")]):
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(partitioned)


def whole(weight: Tensor) -> Tensor:
    """Return a weight's whole values. If the weight is sharded, all processes must call this."""
    if isinstance(weight, DTensor):
        return weight.detach().to(weight.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    with gathered(weight):
        return weight.data.clone() if hasattr(weight, "ds_id") else weight.data


def whole_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight's name and whole values, including the weights that a `device_map` has offloaded."""
    for name, weight in model.named_parameters():
        path, _, own_name = name.rpartition(".")
        with align_module_device(owner := model.get_submodule(path)) if weight.is_meta else nullcontext():
            values = whole(getattr(owner, own_name) if weight.is_meta else weight)
        yield name, values


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Weights and buffers, by the names that they had before the model was wrapped."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name.replace("_checkpoint_wrapped_module.", ""): tensor for name, tensor in named}


def process_device() -> torch.device:
    if PartialState._shared_state.get("device") is not None:
        return PartialState._shared_state["device"]
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator and "LOCAL_RANK" in os.environ:
        return torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]))
    return accelerator or torch.device("cpu")


def lacks_bfloat16(device: torch.device) -> bool:
    """Whether the device is a GPU that only emulates bfloat16, such as a T4 or a V100."""
    return device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)


def available_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device. Give one such as cpu or cuda:1.") from None
    count = torch.get_device_module(device).device_count() if hasattr(torch, device.type) else 0
    if device.type != "cpu" and (device.index or 0) >= count:
        raise ValueError(f"There is no device {device}: PyTorch finds {count} of the kind {device.type.upper()} here.")
    return device


class BorrowedBase:
    """The base weights that the frozen copies of a sharded adapter share. They are gathered only while needed."""

    def __init__(self, policy: nn.Module, device: torch.device, types: Mapping[str, torch.dtype]) -> None:
        self._policy, self._device, self._held = policy, device, False
        frozen = {n: w for n, w in policy.named_parameters() if type(w) is nn.Parameter and not w.requires_grad}
        self._weights = {name: nn.Parameter(torch.empty(0, dtype=types[name]), requires_grad=False) for name in frozen}
        self.is_rounded = any(types[name] != weight.dtype for name, weight in frozen.items())
        self.stand_ins = {id(weight): self._weights[name] for name, weight in frozen.items()}

    def gather(self) -> None:
        """All processes must call it."""
        if not self._held:
            live, self._held = named_tensors(self._policy), True
            for name, weight in self._weights.items():
                weight.data = whole(live[name]).to(self._device, weight.dtype)

    def release(self) -> None:
        if self._held:
            self._held = False
            for weight in self._weights.values():
                weight.data = weight.new_empty(0)
