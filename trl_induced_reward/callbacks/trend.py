"""Notices that a run ended while its reward was still rising."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import stats

from ..protocols import Controller, Report

_SIGNIFICANCE = 0.01
_LEAST_SHARE_OF_GAIN = 0.1  # a long run's last rise may be certain and still too small to matter


class RewardTrend(Controller):
    """Keeps each step's mean reward, and compares the last third of the run with the third before it."""

    stored_as = "RewardTrend"

    def __init__(self) -> None:
        self.rewards: list[float] = []

    def observe(self, report: Report) -> Mapping[str, float]:
        if "reward" in report.metrics:
            self.rewards.append(report.metrics["reward"])
        return {}

    def rise(self) -> tuple[float, float] | None:
        """The mean rewards of those two thirds, if the last is clearly higher."""
        rewards, third = np.array(self.rewards), len(self.rewards) // 3
        if third < 2:
            return None
        before, last = rewards[-2 * third : -third].mean(), rewards[-third:].mean()
        noise = np.diff(rewards[-2 * third :]).std(ddof=1) / 2**0.5  # differences leave out the trend itself
        chance = stats.t.isf(_SIGNIFICANCE, third) * noise * (2 / third) ** 0.5
        gain = last - rewards[: max(third // 3, 1)].mean()
        return (before, last) if last - before > max(chance, _LEAST_SHARE_OF_GAIN * gain, 1e-9 * abs(last)) else None

    def state_dict(self) -> dict[str, Any]:
        return {"rewards": self.rewards}
