"""Statistics gathered over all processes, and their summaries. A metric that TRL also logs has TRL's name."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from torch import Tensor

from ..functional import effective_sample_size

Columns = Iterable[tuple[str, Any]]  # names, each with a tensor or with a list of numbers or of lists of them


class Meter:
    """Collects metrics. Values stay on their device until the step ends. Processes may record different names."""

    def __init__(self) -> None:
        self._step: list[tuple[str, Any]] = []
        self._since_log: defaultdict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, columns: Columns | Mapping[str, Any]) -> None:
        self._step += columns.items() if isinstance(columns, Mapping) else columns

    def keep(self, logs: Mapping[str, float]) -> None:
        """Add values to the next log without gathering them. They must be the same on all processes."""
        for name, value in logs.items():
            self._since_log[name].append(np.array([value]))

    def end_step(self) -> dict[str, float]:
        """The summary of what was added since the last call. All processes must call it."""
        own, self._step, merged = self._step, [], defaultdict(list)
        for name, column in gather_object([(name, _flat(column)) for name, column in own]):
            merged[name].append(column)
            self._since_log[name].append(column)
        return _summarise(merged)

    def drain(self) -> dict[str, float]:
        """The summary of every step since the last call. All processes must call it."""
        self.end_step()
        columns, self._since_log = self._since_log, defaultdict(list)
        return _summarise(columns)


def _flat(column: Any) -> np.ndarray:
    """The column as a flat array, without NaN, which stands for a missing value."""
    values = column.detach().float().cpu().numpy() if isinstance(column, Tensor) else np.hstack([[], *column])
    return values[~np.isnan(values)].astype(float)


def _summarise(columns: Mapping[str, list[np.ndarray]]) -> dict[str, float]:
    logs: dict[str, Any] = {"tools/failure_frequency": 0.0} if "tools/failure_frequency" in columns else {}
    for name, parts in columns.items():
        if not len(values := np.concatenate(parts)):
            continue
        mean, spread = values.mean(), values.std(ddof=1) if len(values) > 1 else 0.0
        extent = {"mean": mean, "min": values.min(), "max": values.max()}
        if name == "completions/length":
            logs |= {f"completions/{kind}_length": value for kind, value in extent.items()}
        elif name == "ratio":
            logs |= {f"ratio/{kind}": value for kind, value in extent.items()}
            logs["effective_sample_size"] = effective_sample_size(mean, np.square(values).mean())
        elif name == "reward":
            logs |= {"reward": mean, "reward_std": spread}
        elif name.startswith("rewards/") and name.count("/") == 1:
            logs |= {f"{name}/mean": mean, f"{name}/std": spread}
        else:
            logs[name] = values[-1] if name == "steps_since_sync" else mean
    return {name: float(value) for name, value in logs.items()}
