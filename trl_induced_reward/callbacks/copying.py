"""Copying held at the reward model's own rate by feedback.

Most likely tokens are tokens of the prompt, so the quickest way for a policy to please its reward is to copy more.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..protocols import Chunk, Controller, Ids, Report
from .gains import bound, in_advantages

NO_COPY = -1

# In logits of the policy, for each unit of excess copying.
PROPORTIONAL_GAIN = 10.0
INTEGRAL_GAIN = 10.0
MAX_PENALTY = 4.0


class CopyLimit(Controller):
    """Penalises copying while the policy's first choice copies more often than the reward's. It never rewards it."""

    def __init__(self, stop_ids: Ids) -> None:
        self.integral = self.penalty = 0.0
        self._stop_ids = stop_ids

    def measure(self, advantages: Tensor, chunk: Chunk) -> Mapping[str, Tensor]:
        copies = self._copies(chunk)
        by_policy, by_reward = ((table.argmax(-1) == copies).float() for table in (chunk.log_probs, advantages))
        return {"copying/excess": by_policy - by_reward}

    def shape(self, advantages: Tensor, chunk: Chunk) -> Tensor:
        if not self.penalty:
            return advantages
        copies = self._copies(chunk)[:, None]
        cost = (copies != NO_COPY).to(advantages.dtype) * in_advantages(self.penalty, chunk)
        return advantages.scatter_add(-1, copies.clamp(min=0), -cost)

    def observe(self, report: Report) -> Mapping[str, float]:
        if (excess := report.metrics.get("copying/excess")) is None:
            return {}
        self.integral = bound(self.integral + INTEGRAL_GAIN * excess, 0.0, MAX_PENALTY)
        self.penalty = bound(self.integral + PROPORTIONAL_GAIN * excess, 0.0, MAX_PENALTY)
        return {"copying/penalty": self.penalty}

    def state_dict(self) -> dict[str, Any]:
        return {"integral": self.integral, "penalty": self.penalty}

    def _copies(self, chunk: Chunk) -> Tensor:
        """At each state, the token that follows the last one in the prompt, or `NO_COPY`."""
        copies = [
            _followers(r.tokens.prompt, self._stop_ids).get(r.tokens.completion[t - 1], NO_COPY) if t else NO_COPY
            for r, t in chunk.states
        ]
        return torch.tensor(copies, device=chunk.log_probs.device)


@lru_cache(maxsize=64)
def _followers(prompt: Ids, stop_ids: Ids) -> dict[int, int]:
    return {first: second for first, second in pairwise(prompt) if second not in stop_ids}  # stopping is no copy
