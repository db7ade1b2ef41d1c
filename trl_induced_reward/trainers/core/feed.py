"""The rows of each optimizer step, as a function of the step alone.

Drawing ahead, resuming and changing the number of processes then need no state of their own.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from datasets import IterableDataset
from torch.utils.data import IterableDataset as TorchIterableDataset

from ...models.encoding import Encoder
from ...text import Row, plain
from .config import TokenTrainerConfig

_CHECKED_STREAM_ROWS = 64


class Feed:
    """`size` rows a step. A map-style data set is shuffled anew for each epoch; a stream is read in its own order."""

    def __init__(self, dataset: Any, name: str, columns: Sequence[str], size: int, args: TokenTrainerConfig) -> None:
        check_dataset(dataset, name, columns)
        self._dataset, self._columns, self._size = dataset, columns, size
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self._shuffles, spare = args.train_sampling_strategy == "random", 0 if args.dataloader_drop_last else size - 1
        self.steps_per_epoch = None if _is_stream(dataset) else (len(dataset) + spare) // size
        if self.steps_per_epoch == 0:
            raise ValueError(f"dataloader_drop_last leaves nothing of {name}, which has fewer than {size} rows.")
        self._epoch, self._order = -1, np.arange(0)
        self._stream: Iterator[Row] = iter(())
        self._next_step: int | None = None

    def rows(self, step: int) -> list[Row]:
        if self.steps_per_epoch is None:
            return self._streamed(step)
        epoch, place = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            arrange: Any = np.random.default_rng([self._seed, epoch]).permutation if self._shuffles else np.arange
            self._epoch, self._order = epoch, arrange(len(self._dataset))
        # An epoch's last step is filled up from its first, so that every step is whole.
        indices = self._order.take(range(place * self._size, (place + 1) * self._size), mode="wrap")
        return [self._dataset[index] for index in indices.tolist()]

    def first(self, count: int) -> list[Row]:
        """A fixed sample of different rows."""
        if self.steps_per_epoch is None:
            return list(islice(self._dataset, count))
        order = np.random.default_rng(self._seed).permutation(len(self._dataset))
        return [self._dataset[index] for index in order[:count].tolist()]

    def check_encodable(self, encoder: Encoder) -> None:
        """Find now what would stop the run later: a column that a template lacks, a completion that cannot fit."""
        for row in _checked_rows(self._dataset):
            encoder.view(row)
            # A token holds at least a byte, so most completions need not be tokenised to be cleared.
            if "completion" in self._columns and len(plain(row["completion"]).encode()) + 8 > encoder.max_length:
                encoder.pair({**row, "prompt": ""}, row["completion"])

    def _streamed(self, step: int) -> list[Row]:
        if self._next_step is None or step < self._next_step:
            self._stream, self._next_step = self._cycle(), 0
        skip, self._next_step = (step - self._next_step) * self._size, step + 1
        return list(islice(self._stream, skip, skip + self._size))

    def _cycle(self) -> Iterator[Row]:
        while True:
            row = None
            for row in self._dataset:
                yield row
            if row is None:
                raise ValueError("The iterable data set ran out, and cannot be read again.")


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | TorchIterableDataset) or not hasattr(dataset, "__len__")


def _checked_rows(dataset: Any) -> Iterator[Row]:
    return islice(dataset, _CHECKED_STREAM_ROWS if _is_stream(dataset) else len(dataset))


def check_dataset(dataset: Any, name: str, columns: Sequence[str]) -> None:
    """Every row of a map-style data set, and the first rows of a stream, must have these columns."""
    if dataset is None or isinstance(dataset, Mapping):
        raise ValueError(f"{name} {'is missing' if dataset is None else 'must be one split, such as train'}.")
    number = 0
    for number, row in enumerate(_checked_rows(dataset), 1):
        if not isinstance(row, Mapping):
            raise ValueError(f"The rows of {name} must be dictionaries with a 'prompt', not {row!r:.60}.")
        for column in columns:
            if row.get(column) is None:
                raise ValueError(f"Row {number} of {name} has no {column!r}. The columns are: {', '.join(row)}.")
            if column in ("prompt", "completion"):
                plain(row[column])
    if not number:
        raise ValueError(f"{name} is empty.")
