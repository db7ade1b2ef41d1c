"""Gives each optimizer step its rows, which depend only on the step's number.

So a run can sample ahead, resume, or change its number of processes without saving the data's position.
"""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
from datasets import IterableDataset
from torch.utils.data import IterableDataset as TorchIterableDataset

from ..protocols import Row
from ..text.encoding import Encoder
from ..text.messages import plain
from .config import TokenTrainerConfig

_CHECKED_STREAM_ROWS, _CHECKED_UNUSUAL_ROWS = 64, 512
UNKNOWN_DATA = "rows that change at each reading"


class Feed:
    """Gives `size()` rows for each step. A map-style data set is shuffled for each epoch. A stream keeps its order."""

    def __init__(
        self, dataset: Any, name: str, columns: Sequence[str], size: Callable[[], int], args: TokenTrainerConfig
    ) -> None:
        check_dataset(dataset, name, columns)
        self._dataset, self._name, self._columns, self._size = dataset, name, columns, size
        self.is_stream = _is_stream(dataset)
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self._shuffles, self._drops = args.train_sampling_strategy == "random", args.dataloader_drop_last
        self._epoch, self._order = -1, np.arange(0)
        self._stream: Iterator[Row] = iter(())
        self._next_step: int | None = None
        self.longest_row = 0  # in tokens, once `check_encodable` has run
        self.fingerprint = UNKNOWN_DATA  # a digest of the rows, once `check_encodable` has run

    @property
    def steps_per_epoch(self) -> int | None:
        size = self._size()
        steps = None if self.is_stream else (len(self._dataset) + (0 if self._drops else size - 1)) // size
        if steps == 0:
            raise ValueError(f"dataloader_drop_last leaves nothing of {self._name}, which has fewer than {size} rows.")
        return steps

    def rows(self, step: int) -> list[Row]:
        if self.steps_per_epoch is None:
            return self._streamed(step)
        epoch, place = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            arrange: Any = np.random.default_rng([self._seed, epoch]).permutation if self._shuffles else np.arange
            self._epoch, self._order = epoch, arrange(len(self._dataset))
        # An epoch's last step is filled up with its first rows, so that every step has the same size.
        indices = self._order.take(range(place * self._size(), (place + 1) * self._size()), mode="wrap")
        return [self._dataset[index] for index in indices.tolist()]

    def first(self, size: int) -> list[Row]:
        """A fixed sample of the rows, without repeats."""
        if self.is_stream:
            return list(islice(self._in_epoch(0), size))
        order = np.random.default_rng(self._seed).permutation(len(self._dataset))
        return [self._dataset[index] for index in order[:size].tolist()]

    def check_encodable(self, encoder: Encoder) -> None:
        """Raise an error now for a row that would stop the run later, such as a completion that is too long."""
        encoder, labeled = copy.copy(encoder), "completion" in self._columns
        encoder.truncated_prompts = 1  # the run itself reports and counts the prompts that it cuts
        unusual, longest = count(), (-1, dict[str, Any]())
        digest, number = hashlib.blake2b(digest_size=6), 0
        for number, row in enumerate(checked_rows(self._in_epoch(0) if self.is_stream else self._dataset)):
            digest.update(_contents(row))
            if number < _CHECKED_STREAM_ROWS or (_is_unusual(row) and next(unusual) < _CHECKED_UNUSUAL_ROWS):
                _ = encoder.pair(row, row["completion"]) if labeled else encoder.prompt(row)
            encoder.view(row)
            if (size := len(str([row[name] for name in self._columns]).encode())) > longest[0]:
                longest = size, dict(row)
            # A token holds at least one byte, so a completion with few bytes fits without being tokenised.
            if labeled and len(plain(row["completion"]).encode()) + 8 > encoder.max_length:
                encoder.pair({**row, "prompt": ""}, row["completion"])
        row = longest[1]
        self.longest_row = sum(map(len, encoder.pair(row, row["completion"]) if labeled else [encoder.prompt(row)]))
        # Random tasks or augmentations differ at each reading, so a resumed run cannot be compared with them.
        once, again = ([*map(_contents, self.first(_CHECKED_STREAM_ROWS))] for _ in range(2))
        if once == again:
            rows = "a stream" if self.is_stream else f"{number + 1:,} rows"
            self.fingerprint = f"{rows} with the digest {digest.hexdigest()}"

    def _streamed(self, step: int) -> list[Row]:
        if self._next_step is None or step < self._next_step:
            self._stream, self._next_step = self._cycle(), 0
        skip, self._next_step = (step - self._next_step) * self._size(), step + 1
        return list(islice(self._stream, skip, skip + self._size()))

    def _cycle(self) -> Iterator[Row]:
        for epoch in count():
            row = None
            for row in self._in_epoch(epoch):
                yield row
            if row is None:
                raise ValueError("The iterable data set ran out, and cannot be read again.")

    def _in_epoch(self, epoch: int) -> Any:
        """A shuffled stream takes its order from the epoch."""
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        return self._dataset


def _contents(row: Row) -> bytes:
    """The row's values, the same from a list as from a `Dataset`, which fills missing keys with None.

    Of an object that is not JSON data, only the type counts.
    """

    def given(value: Any) -> Any:
        if isinstance(value, Mapping):
            return sorted((str(key), given(each)) for key, each in value.items() if each is not None)
        return [*map(given, value)] if isinstance(value, list | tuple) else value

    return json.dumps(given(row), default=lambda value: type(value).__name__).encode()


def _is_unusual(row: Row) -> bool:
    """Whether the row has tools or chat settings, which a chat template may refuse."""
    messages = [m for name in ("prompt", "completion") if isinstance(row.get(name), list) for m in row[name]]
    return bool(row.get("chat_template_kwargs") or row.get("tools")) or any(m.get("tool_calls") for m in messages)


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | TorchIterableDataset) or not hasattr(dataset, "__len__")


def parts_of(dataset: Any) -> list[Any]:
    """The data sets in an `eval_dataset`, which may be one data set, a dictionary of them, or None."""
    return [] if dataset is None else list(dataset.values()) if isinstance(dataset, Mapping) else [dataset]


def checked_rows(dataset: Any) -> Iterable[Row]:
    """All of a map-style data set, or a stream's first rows."""
    return list(islice(dataset, _CHECKED_STREAM_ROWS)) if _is_stream(dataset) else _Rows(dataset)


class _Rows:
    """Iterates over a data set up to its length. One with only `__getitem__` may not stop by itself."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Row]:
        return islice(self._dataset, len(self._dataset))


def check_dataset(dataset: Any, name: str, columns: Sequence[str]) -> None:
    """Every row of a map-style data set, and the first rows of a stream, must have these columns."""
    if dataset is None or isinstance(dataset, Mapping):
        raise ValueError(f"{name} {'is missing' if dataset is None else 'must be one split, such as train'}.")
    number = 0
    for number, row in enumerate(checked_rows(dataset), 1):
        if not isinstance(row, Mapping):
            raise ValueError(f"The rows of {name} must be dictionaries with a 'prompt', not {row!r:.60}.")
        for column in columns:
            if row.get(column) is None:
                raise ValueError(f"Row {number} of {name} has no {column!r}. The columns are: {', '.join(row)}.")
            if column in ("prompt", "completion"):
                plain(row[column])
    if not number:
        raise ValueError(f"{name} is empty.")
