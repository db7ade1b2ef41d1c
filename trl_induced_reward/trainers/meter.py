"""Statistics gathered between two logs, over all processes."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from accelerate.utils import gather_object
from torch import Tensor


class Meter:
    """Values stay on their device until they are logged. Processes need not record the same names."""

    def __init__(self) -> None:
        self._values: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._on_host: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, name: str, values: Tensor | Sequence[float] | float) -> None:
        added = torch.as_tensor(values).detach().float().flatten()
        if added.device.type == "cpu":  # many small tensors would pin the memory that the logits had
            self._on_host[name].extend(added.tolist())
        else:
            self._values[name].append(added)

    def drain(self) -> dict[str, Tensor]:
        """Every value since the last call, without the NaNs that stand for none. All processes must call it."""
        own, self._values = self._values, defaultdict(list)
        on_host, self._on_host = self._on_host, defaultdict(list)
        columns = [(name, torch.cat(parts).cpu()) for name, parts in own.items()]
        columns += [(name, torch.tensor(values)) for name, values in on_host.items()]
        merged: defaultdict[str, list[Tensor]] = defaultdict(list)
        for name, values in gather_object(columns):
            merged[name].append(values[~values.isnan()])
        return {name: values for name, parts in merged.items() if len(values := torch.cat(parts))}
