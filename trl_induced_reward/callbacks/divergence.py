"""The KL from the initial policy held at a target, by feedback on its penalty's weight."""

import math
from collections.abc import Mapping
from typing import Any

from ..protocols import Controller, Report
from ..rewards.kl import KL_PENALTY
from .gains import bound

# In the logarithm of β, for each unit of log(KL / target).
PROPORTIONAL_GAIN = 1.0
RISING_GAIN, FALLING_GAIN = 0.06, 0.02  # of the integral. Every run starts below its target, whatever β is
MAX_ERROR = 1.0
SMOOTHING = 0.7  # one step's estimate is noisy
MAX_DRIFT = 3.0  # from the first β, so that a target out of reach does not wind the integral up


class KLTarget(Controller):
    """With a `most` for β, the KL may pass the target: imitating what the reward describes is always allowed."""

    def __init__(self, target: float, beta: float, most: float = math.inf) -> None:
        self._target, self._first, self._most = target, beta, most
        self.kl, self.integral, self.beta = 0.0, 0.0, beta

    def weigh(self, weights: Mapping[str, float]) -> Mapping[str, float]:
        return {**weights, KL_PENALTY: self.beta}

    def observe(self, report: Report) -> Mapping[str, float]:
        if "kl" not in report.metrics:
            return {}
        measured = report.metrics["kl"] * report.metrics["completions/mean_length"]
        self.kl = SMOOTHING * self.kl + (1 - SMOOTHING) * measured
        error = bound(math.log(max(self.kl, 1e-9) / self._target), -MAX_ERROR, MAX_ERROR)
        self.integral = bound(self.integral + max(RISING_GAIN * error, FALLING_GAIN * error), -MAX_DRIFT, MAX_DRIFT)
        self.beta = min(self._first * math.exp(self.integral + PROPORTIONAL_GAIN * error), self._most)
        return {"kl/completion": measured, "kl/beta": self.beta}

    def state_dict(self) -> dict[str, Any]:
        return {"kl": self.kl, "integral": self.integral, "beta": self.beta}
