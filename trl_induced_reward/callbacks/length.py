"""Length held at a target by feedback. A fixed bonus ends in silence or in loops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..protocols import Chunk, Controller, Report
from .gains import bound, in_advantages

# In logits of the policy, for each unit of log(target / length).
PROPORTIONAL_GAIN = 2.0
INTEGRAL_GAIN = 3.0
MAX_ERROR = 0.5
MAX_BONUS = 8.0


class LengthTarget(Controller):
    """Makes stopping cost more or less. Without a `target`, it holds the greedy length of the first probe."""

    reads_probe = True

    def __init__(self, target: float | None, stop_ids: Sequence[int]) -> None:
        self._given, self._stop_ids = target, list(stop_ids)
        self.started, self.held, self.integral, self.bonus = False, target, 0.0, 0.0

    def shape(self, advantages: Tensor, chunk: Chunk) -> Tensor:
        if not self.bonus:
            return advantages
        cost = advantages.new_zeros(advantages.shape[-1])
        cost[self._stop_ids] = in_advantages(self.bonus, chunk)
        return advantages - cost

    def observe(self, report: Report) -> Mapping[str, float]:
        if (probe := report.probe) is None:
            return {}
        if not self.started and probe.truncated < 0.5 and probe.length > 1:  # else it has no length worth holding
            self.held = probe.length
        self.started, target = True, self._given or self.held
        if target is None:
            return {}
        error = bound(math.log(target / probe.length), -MAX_ERROR, MAX_ERROR)
        self.integral = bound(self.integral + INTEGRAL_GAIN * error, -MAX_BONUS, MAX_BONUS)
        self.bonus = self.integral + PROPORTIONAL_GAIN * error
        return {"length/target": target, "length/bonus": self.bonus}

    def state_dict(self) -> dict[str, Any]:
        return {"started": self.started, "held": self.held, "integral": self.integral, "bonus": self.bonus}
