"""Reduces a completion's advantages to per-token rewards whose sum is its score."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from ...text.messages import repeats

Reduction = Literal["informative", "balanced", "sum", "mean", "discounted"] | Callable[[Tensor], float | Tensor]
NAMES = ("informative", "balanced", "sum", "mean", "discounted")

# The balanced score, in logits. The allowance lets a likely token beat stopping. Repeats have a cost because a model
# finds its own loops likely.
ALLOWANCE = 0.5
REPEAT_LENGTH = 4
REPEAT_COST = 4.0
EMPTY_SCORE = -100.0


def check_reduction(reduction: Reduction, discount: float) -> None:
    if not callable(reduction) and reduction not in NAMES:
        raise ValueError(f"reduction must be a function or one of {', '.join(NAMES)}, not {reduction!r}.")
    if not 0 <= discount <= 1:
        raise ValueError(f"discount must be between 0 and 1, not {discount}.")


def credits_of(advantages: Tensor, ids: Sequence[int], empty: bool, reduction: Reduction, discount: float) -> Tensor:
    """Per-token rewards that add up to the score. The informative ones are in `information.py`."""
    if callable(reduction):
        return advantages + (float(reduction(advantages.clone())) - advantages.sum()) / len(advantages)
    if reduction == "mean":
        return advantages / len(advantages)
    if reduction == "discounted":
        return advantages * discount ** torch.arange(len(advantages), dtype=advantages.dtype)
    return advantages if reduction == "sum" else _balanced(advantages, ids, empty)


def _balanced(advantages: Tensor, ids: Sequence[int], empty: bool) -> Tensor:
    """Give each token a small bonus, so that stopping early loses. A repeated token always gets a penalty."""
    if empty:
        return torch.full_like(advantages, EMPTY_SCORE / len(advantages))
    repeated = torch.tensor(repeats(ids, REPEAT_LENGTH))
    return advantages.where(~repeated, advantages.clamp(max=-REPEAT_COST)) + ALLOWANCE
