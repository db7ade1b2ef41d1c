"""Copying held at the reward model's own rate by feedback.

Most likely tokens are tokens of the prompt, so the quickest way for a policy to please its reward is to copy more.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from ..models.encoding import Tokens
from .meter import Meter

NO_COPY = -1

# In logits of the policy, for each unit of excess copying.
PROPORTIONAL_GAIN = 10.0
INTEGRAL_GAIN = 10.0
MAX_PENALTY = 4.0


def copying_tokens(batch: Sequence[Tokens], stop_ids: Collection[int]) -> Tensor:
    """At each state, the token that follows the last one in the prompt, or `NO_COPY`. Stopping is no copy."""
    tokens = []
    for prompt, completion in batch:
        follower = {first: second for first, second in pairwise(prompt) if second not in stop_ids}
        tokens += [NO_COPY, *(follower.get(token, NO_COPY) for token in completion[:-1])]
    return torch.tensor(tokens)


class CopyLimit(TrainerCallback):
    """Charges for copying while the policy's first choice copies more often than the reward's. It never pays for it."""

    def __init__(self, meter: Meter) -> None:
        self.integral = self.penalty = 0.0
        self._meter, self._step = meter, Meter()

    def charge(self, advantages: Tensor, logits: Tensor, copies: Tensor, scale: float) -> None:
        """Compare the two first choices at these states, then lower the copies' `advantages` in place."""
        self._step.add("excess", (logits.argmax(-1) == copies).float() - (advantages.argmax(-1) == copies).float())
        cost = (copies != NO_COPY).to(advantages.dtype) * (self.penalty * scale)
        advantages.scatter_add_(-1, copies.clamp(min=0)[:, None], -cost[:, None])

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if (measured := self._step.drain().get("excess")) is None:
            return
        excess = measured.mean().item()
        self.integral = _bound(self.integral + INTEGRAL_GAIN * excess)
        self.penalty = _bound(self.integral + PROPORTIONAL_GAIN * excess)
        self._meter.add("copying/excess", excess)
        self._meter.add("copying/penalty", self.penalty)

    def saved(self) -> list[float]:
        return [self.integral, self.penalty]

    def restore(self, saved: list[float] | None) -> None:
        self.integral, self.penalty = saved or (0.0, 0.0)
        self._step = Meter()


def _bound(penalty: float) -> float:
    return max(0.0, min(penalty, MAX_PENALTY))
