"""Temporary states of a model: evaluation mode, training without dropout, a borrowed forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn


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
    """The module's next call runs `function`, with DDP or FSDP doing their work around it as for any forward pass."""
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
    """A reusable context in which no dropout acts.

    Evaluation mode would also turn off activation checkpointing, and T5 and BART keep rates outside `nn.Dropout`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._rates = [
            (module, name, rate)
            for module in model.modules()
            for name, rate in vars(module).items()
            if isinstance(rate, float)
            and rate > 0
            and (isinstance(module, nn.Dropout) or any(kind in name for kind in ("dropout", "layerdrop", "jitter")))
        ]

    def __enter__(self) -> None:
        for module, name, _ in self._rates:
            setattr(module, name, 0.0)

    def __exit__(self, *_: object) -> None:
        for module, name, rate in self._rates:
            setattr(module, name, rate)
