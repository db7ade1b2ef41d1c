"""Turns final hidden states into logits a chunk at a time, so that a whole batch's logits are never in memory."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ..models.modes import next_forward

# Maps a chunk's float32 logits, and the slice of tokens that it covers, to a scalar.
ChunkLoss = Callable[[Tensor, slice], Tensor]

_SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_UNSCALED = ("cohere2_vision", "minicpm3")  # their configs name a scale that is not applied after the head


class Head:
    """A model's output layer, with the bias, scale and soft cap that the model applies after it.

    With `separate=False`, the states are already logits. That is the fallback for a head that this class cannot
    reproduce.
    """

    def __init__(self, model: PreTrainedModel, separate: bool = True) -> None:
        self.separate = separate
        self.layer: nn.Module = model.get_output_embeddings()
        self.bias: Tensor | None = getattr(model, "final_logits_bias", None)
        config = model.config.get_text_config(decoder=True)
        self.vocabulary_size: int = config.vocab_size
        self.scale: float = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.scale *= getattr(config, "lm_head_multiplier", None) or 1
        if model.config.model_type in _UNSCALED:
            self.scale = 1
        self.soft_cap = next(filter(None, (getattr(config, name, None) for name in _SOFT_CAPS)), None)
        self._cast: Tensor | None = None

    def apart(self, device: torch.device, own_weights: bool) -> "Head":
        """Return a head on `device` that works while another thread uses the model.

        With `own_weights` the head gets a copy of its weights, so it also works while the model is offloaded.
        """
        head = copy.copy(self)
        if self.separate:
            head.layer, head.bias = copy.copy(self.layer), None if self.bias is None else self.bias.to(device)
            if own_weights:
                with align_module_device(self.layer):
                    for name in ("_hf_hook", "_old_forward", "forward"):  # hooks that a device map adds
                        vars(head.layer).pop(name, None)
                    head.layer = copy.deepcopy(head.layer).to(device)
        return head

    def __call__(self, states: Tensor) -> Tensor:
        if not self.separate:
            return states.float()
        with align_module_device(self.layer):
            if self._is_linear:
                projected = project(states, *self._operands())
            else:
                projected = self.layer.forward(states.to(_float_type(self.layer)))
        return self.finish(projected.to(states.device))

    @property
    def device(self) -> torch.device | None:
        return next(self.layer.parameters()).device if self.separate else None

    @property
    def _is_linear(self) -> bool:
        """Whether the layer is a plain linear layer, with no adapter and no quantisation."""
        return type(self.layer).forward is nn.Linear.forward

    def _operands(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias. The cast weight is kept, since autocast would cast it at every call."""
        layer: Any = self.layer
        if (dtype := _compute_type(layer.weight)) == layer.weight.dtype or torch.is_grad_enabled():
            return layer.weight.to(dtype), layer.bias
        self._cast = layer.weight.to(dtype) if self._cast is None else self._cast
        return self._cast, layer.bias

    def finish(self, projected: Tensor) -> Tensor:
        logits = projected.float()
        if self.bias is not None:
            logits = logits + self.bias[0].to(logits.device)
        if self.scale != 1:
            logits = logits * self.scale
        return (logits / self.soft_cap).tanh() * self.soft_cap if self.soft_cap else logits

    @contextmanager
    def intercept(self, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Within the block, the model's own head reads `replace(states)` in place of its states."""
        with self.layer.register_forward_pre_hook(lambda _, inputs: (replace(inputs[0]),)):
            yield

    def divert(self, run_model: Callable[[], Any], consume: Callable[[Tensor], Tensor]) -> Tensor:
        """Run the model with `consume(states)` in place of its head, and return the result.

        `consume` runs as the head's own forward pass, because FSDP and ZeRO-3 gather the head's weight only for that.
        """
        results = []

        def take(_: nn.Module, inputs: tuple[Tensor], result: Tensor) -> Tensor:
            results.append(result)
            return inputs[0].new_zeros(len(inputs[0]), 0, self.vocabulary_size)

        with next_forward(self.layer, consume), self.layer.register_forward_hook(take):
            run_model()
        return results[0]

    def chunks(self, states: Tensor) -> list[slice]:
        # On a CPU, the allocator reuses the memory of tensors under 32 MB, and maps new memory for larger ones.
        entries = 6_000_000 if states.device.type == "cpu" else 24_000_000
        rows = max(entries // self.vocabulary_size, 32)
        return [slice(start, start + rows) for start in range(0, len(states), rows)]

    def loss(self, states: Tensor, chunk_loss: ChunkLoss) -> Tensor:
        """Return the differentiable sum of `chunk_loss` over the states. Only one chunk of logits exists at a time."""
        if self.separate and self._is_linear and self.layer.weight.device == states.device:
            return _LinearLoss.apply(states, self.layer.weight, self.layer.bias, self, chunk_loss)
        losses = [
            checkpoint(lambda part, chunk: chunk_loss(self(part), chunk), states[chunk], chunk, use_reentrant=False)
            for chunk in self.chunks(states)
        ]
        return sum(losses, self(states[:0]).sum())  # without tokens, every weight still gets its gradient of zero


def project(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `states @ weight.T + bias` in float32.

    bfloat16 rounds a logit near 20 to the nearest eighth. A matrix product sums in float32 before it rounds, so a
    second product that subtracts the first recovers the rounding error.
    """
    inputs = states.flatten(0, -2).to(weight.device, weight.dtype)
    logits = inputs @ weight.T
    if logits.dtype in (torch.bfloat16, torch.float16):
        logits = logits.float() + torch.addmm(logits, inputs, weight.T, beta=-1)
    return (logits if bias is None else logits + bias).unflatten(0, states.shape[:-1])


def _compute_type(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _float_type(layer: nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in layer.parameters() if weight.is_floating_point()), None)


class _LinearLoss(torch.autograd.Function):
    """Computes each chunk's gradient while its logits exist, so that the backward pass need not compute them again."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, head: Head, chunk_loss: ChunkLoss
    ) -> Tensor:
        device, dtype = states.device.type, _compute_type(weight)
        inputs, matrix = states.to(dtype), weight.to(dtype)
        state_grad = torch.empty_like(states)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = weight.new_zeros(len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        total = states.new_zeros((), dtype=torch.float32)
        for chunk in head.chunks(states):
            projected = project(inputs[chunk], matrix, bias)
            with torch.enable_grad(), torch.autocast(device, enabled=False):
                loss = chunk_loss(head.finish(projected.requires_grad_()), chunk)
                [grad] = torch.autograd.grad(loss, projected)
            total += loss.detach()
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad = grad.to(dtype)
            state_grad[chunk] = grad @ matrix
            if weight_grad is not None and dtype == torch.float32:
                weight_grad.addmm_(grad.T, inputs[chunk])
            elif weight_grad is not None:
                weight_grad += grad.T @ inputs[chunk]
        ctx.grads = (state_grad, weight_grad, bias_grad)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(scale) for grad in grads), None, None
