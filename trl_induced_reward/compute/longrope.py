"""Support for LongRoPE. transformers chooses its frequencies for a whole batch, by the batch's longest row."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..protocols import Tokens


def split_at_switch(row: Tokens, switch: int) -> list[Tokens]:
    """Split a row into the tokens that were sampled with the short frequencies, and those with the long ones."""
    early = switch - len(row.prompt) + 1
    if not 0 < early < len(row.completion):
        return [row]
    first, rest = row.completion[:early], row.completion[early:]
    return [Tokens(row.prompt, first), Tokens(row.prompt + first, rest)]


@contextmanager
def frequencies_by_row(model: nn.Module, is_long: Tensor, switch: int) -> Iterator[None]:
    """Within the block, the short rows of a padded batch keep the short frequencies."""

    def choose(rotary: nn.Module, args: Any, kwargs: Any, long: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        states, positions = args + tuple(kwargs.values())
        short = rotary.forward(states, positions.clamp(max=switch - 1))
        return tuple(torch.where(is_long.to(a.device)[:, None, None], a, b) for a, b in zip(long, short, strict=True))

    with ExitStack() as hooks:
        for module in model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                hooks.enter_context(module.register_forward_hook(choose, with_kwargs=True))
        yield
