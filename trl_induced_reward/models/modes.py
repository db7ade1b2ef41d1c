"""Temporary states of a model: evaluation mode, training without dropout, and a replaced forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

_RATE_NAMES = ("dropout", "layerdrop", "jitter")
# Other libraries' modules, such as quantised layers, may pass no gradient in evaluation mode.
_DIFFERENTIABLE_IN_EVALUATION = ("torch.", "transformers.models.", "peft.")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = model.training
    if training:
        model.eval()
    try:
        yield
    finally:
        if training:
            model.train()


@contextmanager
def next_forward(module: nn.Module, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Make the module's next call run `function`. DDP and FSDP work around it as they do around any forward pass."""
    patched = module.__dict__.get("forward")

    def restore() -> None:
        module.__dict__.pop("forward", None)
        if patched is not None:
            module.__dict__["forward"] = patched

    def forward(value: Tensor) -> Tensor:
        restore()
        return function(value)

    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        restore()


class WithoutDropout:
    """A reusable context in which a model trains, but computes the probabilities that it samples with.

    Everything inside a transformer layer is in evaluation mode, which turns off dropout, noisy routing and any other
    behavior that a family has only in training. The layers themselves stay in training mode, because activation
    checkpointing needs that, so their dropout rates are set to 0.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self._parts = [part for layer in layers for part in layer.children()]
        inner = (module for part in self._parts for module in part.modules())
        self._evaluated = {each for each in inner if type(each).__module__.startswith(_DIFFERENTIABLE_IN_EVALUATION)}
        self._rates = [
            (module, name, rate)
            for module in model.modules()
            if module not in self._evaluated  # PhiMoE's router uses its jitter in evaluation mode too
            for name, rate in vars(module).items()
            if isinstance(rate, float)
            and rate > 0
            and (isinstance(module, nn.Dropout) or any(kind in name for kind in _RATE_NAMES))
        ]

    def __enter__(self) -> None:
        self._model.train()
        for module in self._evaluated:
            vars(module)["training"] = False
        for part in self._parts:
            vars(part)["train"] = lambda mode=True: None  # the Trainer calls `train()` again before each pass
        for module, name, _ in self._rates:
            setattr(module, name, 0.0)

    def __exit__(self, *_: object) -> None:
        for module in self._evaluated:
            vars(module)["training"] = True
        for part in self._parts:
            vars(part).pop("train", None)
        for module, name, rate in self._rates:
            setattr(module, name, rate)
