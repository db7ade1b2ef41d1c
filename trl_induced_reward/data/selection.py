"""Some rows of Arrow data sets, as a sequence that copies none of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from datasets import Dataset

from .rows import Row

_BATCH_ROWS = 1000


class Selection(Sequence[Row]):
    """It is sliced, added and compared as a list is. `change` is applied to each row as it is read."""

    def __init__(self, *parts: tuple[Dataset, np.ndarray, Callable[[Row], Row]]) -> None:
        self._parts = parts

    @classmethod
    def of(cls, dataset: Dataset | None) -> "Selection":
        return cls() if dataset is None else cls((dataset, np.arange(len(dataset)), dict))

    def at(self, places: Sequence[int] | np.ndarray) -> "Selection":
        """These of its rows. They keep their order within each part."""
        chosen, parts = np.asarray(places, dtype=int), []
        for dataset, indices, change in self._parts:
            parts.append((dataset, indices[chosen[(chosen >= 0) & (chosen < len(indices))]], change))
            chosen = chosen - len(indices)
        return Selection(*parts)

    def where(self, holds: Callable[[Row], Any]) -> "Selection":
        return self.at([place for place, row in enumerate(self) if holds(row)])

    def changed(self, change: Callable[[Row], Row]) -> "Selection":
        return Selection(*((data, indices, _then(first, change)) for data, indices, first in self._parts))

    def __len__(self) -> int:
        return sum(len(indices) for _, indices, _ in self._parts)

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        return (
            self.at(np.arange(places.start, places.stop, places.step))
            if isinstance(places, range)
            else next(iter(self.at([places])))
        )

    def __iter__(self) -> Iterator[Row]:
        for dataset, indices, change in self._parts:
            for start in range(0, len(indices), _BATCH_ROWS):
                batch = dataset[indices[start : start + _BATCH_ROWS].tolist()]
                yield from (change(dict(zip(batch, row, strict=True))) for row in zip(*batch.values(), strict=True))

    def __add__(self, other: Sequence[Row]) -> Sequence[Row]:
        return Selection(*self._parts, *other._parts) if isinstance(other, Selection) else [*self, *other]

    def __radd__(self, other: Sequence[Row]) -> Sequence[Row]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Sequence)
            and len(self) == len(other)
            and all(a == b for a, b in zip(self, other, strict=True))
        )


def _then(first: Callable[[Row], Row], second: Callable[[Row], Row]) -> Callable[[Row], Row]:
    return lambda row: second(first(row))
