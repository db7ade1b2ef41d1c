"""Controllers that hold a run at a target: its KL, its length, and the freshness of its samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..devices import to_device
from ..protocols import Chunk, Controller, Report
from ..rewards.kl import KL_PENALTY


def _bound(value: float, limit: float) -> float:
    return max(-limit, min(value, limit))


class KLTarget(Controller):
    """Adjusts β to hold a completion's KL at a target. `max_beta` caps β, and only a resumed checkpoint sets it."""

    stored_as = "KLTarget"
    # The gains are changes in log β for each unit of log(KL / target). Every run starts below its target, so β must
    # fall slowly.
    PROPORTIONAL_GAIN, RISING_GAIN, FALLING_GAIN = 1.0, 0.06, 0.02
    MAX_ERROR = 1.0
    MAX_DRIFT = 3.0  # in log β. It stops the integral from growing without end when the target is out of reach
    SMOOTHING = 0.7  # one step's estimate is noisy

    def __init__(self, target: float, beta: float) -> None:
        self._target, self._first = target, beta
        self.max_beta: float | None = None
        self.kl, self.integral, self.beta = 0.0, 0.0, beta

    def weigh(self, weights: Mapping[str, float]) -> Mapping[str, float]:
        return {**weights, KL_PENALTY: self.beta}

    def observe(self, report: Report) -> Mapping[str, float]:
        if (measured := report.metrics.get("kl/completion")) is None:
            return {}
        self.kl = self.SMOOTHING * self.kl + (1 - self.SMOOTHING) * measured
        error = _bound(math.log(max(self.kl, 1e-9) / self._target), self.MAX_ERROR)
        self.integral = _bound(self.integral + max(self.RISING_GAIN * error, self.FALLING_GAIN * error), self.MAX_DRIFT)
        self.beta = min(
            self._first * math.exp(self.integral + self.PROPORTIONAL_GAIN * error), self.max_beta or math.inf
        )
        return {"kl/beta": self.beta}

    def state_dict(self) -> dict[str, Any]:
        return {"kl": self.kl, "integral": self.integral, "beta": self.beta, "max_beta": self.max_beta}


class LengthTarget(Controller):
    """Holds the greedy length by rewarding or penalising the stop token. The default target is the initial length."""

    stored_as, reads_probe = "LengthTarget", True
    # The gains are in logits, for each unit of log(target / length).
    PROPORTIONAL_GAIN, INTEGRAL_GAIN = 2.0, 3.0
    MAX_ERROR, MAX_BONUS = 0.5, 8.0

    def __init__(self, target: float | None, stop_ids: Sequence[int]) -> None:
        self._given, self._stop_ids = target, list(stop_ids)
        self.started, self.held, self.integral, self.bonus = False, target, 0.0, 0.0

    def shape(self, advantages: Tensor, chunk: Chunk) -> Tensor:
        if not self.bonus:
            return advantages
        cost = self.bonus * max(chunk.entropy_coef, 0.25)  # an advantage of α moves a logit by 1
        stops = to_device(self._stop_ids, advantages.device)
        return advantages - advantages.new_zeros(advantages.shape[-1]).index_fill_(0, stops, cost)

    def observe(self, report: Report) -> Mapping[str, float]:
        if (probe := report.probe) is None:
            return {}
        # Mostly truncated or empty outputs give no useful target.
        if not self.started and probe.truncated < 0.5 and probe.length > 1:
            self.held = probe.length
        self.started, target = True, self._given or self.held
        if target is None:
            return {}
        error = _bound(math.log(target / probe.length), self.MAX_ERROR)
        self.integral = _bound(self.integral + self.INTEGRAL_GAIN * error, self.MAX_BONUS)
        self.bonus = self.integral + self.PROPORTIONAL_GAIN * error
        return {"length/target": target, "length/bonus": self.bonus}

    def state_dict(self) -> dict[str, Any]:
        return {"started": self.started, "held": self.held, "integral": self.integral, "bonus": self.bonus}


class SyncPeriod(Controller):
    """Decides when to sync the behavior policy. If the samples go stale, it syncs early and shortens the period.

    The effective sample size is measured against the period's first step, since `top_k` and `top_p` lower it too.
    """

    stored_as = "SyncPeriod"
    PATIENCE = 2  # steps in a row, because one large ratio can spoil one step's estimate

    def __init__(self, longest: int, least_size: float) -> None:
        self._longest, self._least_size = longest, least_size
        self.start, self.length, self.first_size, self.stale_steps = 0, longest, 1.0, 0

    def around(self, step: int, max_steps: int) -> range:
        """The steps that use the same behavior policy as this step."""
        if not self.length:
            return range(max_steps)
        start = step - (step - self.start) % self.length
        return range(start, min(start + self.length, max_steps))

    def observe(self, report: Report) -> Mapping[str, float]:
        if not (self.length and report.step):
            return {}
        taken, size = (report.step - 1 - self.start) % self.length + 1, report.metrics.get("effective_sample_size", 1.0)
        if taken == 1:
            self.first_size, self.stale_steps = size, 0
        self.stale_steps = self.stale_steps + 1 if size < self._least_size * self.first_size else 0
        if self.stale_steps >= self.PATIENCE:
            self.start, self.length = report.step, taken - 1
        elif taken == self.length:
            self.start, self.length = report.step, min(taken if self.stale_steps else 2 * taken, self._longest)
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("start", "length", "first_size", "stale_steps")}
