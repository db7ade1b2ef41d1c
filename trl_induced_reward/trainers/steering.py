"""Length held at a target by feedback. A fixed bonus ends in silence or in loops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

# In logits of the policy, for each unit of log(target / length).
PROPORTIONAL_GAIN = 2.0
INTEGRAL_GAIN = 3.0
MAX_ERROR = 0.5
MAX_BONUS = 8.0


def typical_length(lengths: Sequence[int]) -> float:
    """The mean, with outliers capped: a few loops must not pass for longer answers."""
    cap = 3 * median(lengths)
    return fmean(min(length, cap) for length in lengths)


@dataclass
class LengthSteering:
    """A proportional-integral controller. Its `bonus` is earned by going on, and so lost by stopping."""

    target: float
    integral: float = 0.0
    bonus: float = 0.0

    def observe(self, length: float) -> None:
        error = _bound(math.log(self.target / length), MAX_ERROR)
        self.integral = _bound(self.integral + INTEGRAL_GAIN * error, MAX_BONUS)
        self.bonus = self.integral + PROPORTIONAL_GAIN * error


def _bound(value: float, limit: float) -> float:
    return max(-limit, min(value, limit))
