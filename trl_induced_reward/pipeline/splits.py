"""Splits a user's data into labeled pairs, unlabeled prompts and held-out rows, without copying Arrow data."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset, concatenate_datasets

from ..data.layouts import Columns
from ..data.loading import desirable, load_all_rows
from ..data.rows import Row
from ..storage.runs import Digest, rows_digest, shuffled_order
from ..text.messages import as_messages, plain, template_fields, words
from .settings import RunSettings

logger = logging.getLogger(__name__)

_MAX_HELD_BACK = 2000
_BATCH_ROWS = 1000
_SPLITS = ("train", "unlabeled", "validation", "test")


@dataclass
class Splits:
    """The pairs and the unlabeled prompts are shuffled, so their first rows are a fair sample."""

    pairs: Dataset
    unlabeled: Dataset
    validation: Dataset
    test: Dataset
    preferences: Dataset  # training rows that have `chosen` and `rejected`, but no `completion`


def split_dataset(dataset_name: str, max_pairs: int | None = None, seed: int = 0, **settings: Any) -> Splits:
    """A file, a folder of splits or a Hub name, divided as `induced-reward train` divides it.

    The result has the data sets `pairs`, `unlabeled`, `validation` and `test`. `settings` are the command's flags for
    data, such as `prompt_column` and `validation_fraction`.
    """
    splits = load_splits(RunSettings(dataset_name=str(dataset_name), max_pairs=max_pairs, **settings), seed)
    return replace(splits, pairs=first(splits.pairs, max_pairs))


def load_splits(settings: RunSettings, seed: int, templated: tuple[str, ...] = ()) -> Splits:
    assert settings.dataset_name
    source = (settings.dataset_name, settings.completions_file) if settings.completions_file else settings.dataset_name
    hub = {"name": settings.dataset_config} if settings.dataset_config else {}
    loaded = load_all_rows(source, Columns(settings.prompt_column, settings.completion_column, templated), **hub)
    if settings.unlabeled_dataset_name:
        loaded["unlabeled"] = load_unlabeled(settings.unlabeled_dataset_name, templated)
    if unused := loaded.keys() - _SPLITS:
        if not loaded.keys() & {"train", "unlabeled"}:
            raise ValueError(f"{settings.dataset_name} has no split named train. It has: {', '.join(loaded)}.")
        logger.warning(f"{settings.dataset_name}: these splits are not used: {', '.join(sorted(unused))}.")
    for name in loaded.keys() & {"train", "unlabeled"}:  # held-out splits are scored whole
        rows = desirable(loaded[name], f"{settings.dataset_name} ({name})")
        loaded[name] = rows.select(shuffled_order(len(rows), seed))
    train, unlabeled, validation, test = (
        as_chats(loaded[name]) if settings.chat and name in loaded else loaded.get(name, Dataset.from_list([]))
        for name in _SPLITS
    )

    if not validation and settings.validation_fraction:
        count = min(max(round(settings.validation_fraction * len(train or unlabeled)), 1), _MAX_HELD_BACK)
        held = set(_keys(first(train or unlabeled, count)))  # by prompt, since one may have several completions
        validation = _where(train or unlabeled, lambda row: _key(row) in held)
        train, unlabeled = (_where(split, lambda row: _key(row) not in held) for split in (train, unlabeled))
    pairs = _where(train, lambda row: row.get("completion") is not None)
    preferences = _where(train, lambda row: row.get("completion") is None and row.get("rejected") is not None)
    if not unlabeled and (not pairs or settings.teacher_forcing_steps == 0 or not settings.unlabeled_fraction):
        unlabeled = train
    elif not unlabeled:
        kept = min(len(pairs) - int(settings.unlabeled_fraction * len(pairs)), settings.max_pairs or len(pairs))
        pairs, unlabeled = first(pairs, kept), pairs.select(range(kept, len(pairs))) if kept < len(pairs) else pairs
    if not unlabeled or not (validation or test):
        raise ValueError(f"{settings.dataset_name} has too few rows for both training and evaluation.")

    prompts = unlabeled.select_columns([name for name in unlabeled.column_names if name != "completion"])
    splits = Splits(pairs, prompts, validation, test, preferences)
    _warn_of_overlap(splits, settings)
    return splits


def templated_columns(options: Mapping[str, Any]) -> tuple[str, ...]:
    """The columns that the policy's templates name. Such a column is not also added to the prompt."""
    return tuple(name for key in ("template", "system_prompt") for name in template_fields(options.get(key) or ""))


def load_unlabeled(name: str, templated: tuple[str, ...] = ()) -> Dataset:
    splits = load_all_rows(name, Columns(templated=templated))
    return splits["unlabeled" if "unlabeled" in splits else "train"]


def first(rows: Dataset, count: int | None) -> Dataset:
    return rows if count is None or count >= len(rows) else rows.take(count)


def joined(*parts: Dataset) -> Dataset:
    """Concatenate selections from one split."""
    filled = [part for part in parts if part]
    return concatenate_datasets(filled) if len(filled) > 1 else next(iter(filled), parts[0])


def as_chats(rows: Dataset) -> Dataset:
    """Each text prompt is read as a user's message."""
    return rows.with_transform(_as_chats)


def with_references(rows: Dataset) -> list[Row]:
    """The rows as a list. In a data set that has completions, a preference pair's reference is its chosen side."""
    return [{**row, "completion": row["chosen"]} if row.get("completion", "") is None else row for row in rows]


def digest(*splits: Dataset | None) -> Digest:
    return rows_digest(_rows, *splits)


def with_test_rows(data: Splits) -> Splits:
    """Without a test split, make one from every second validation prompt.

    A checkpoint that was chosen on some rows scores too well on them, so it must be reported on others.
    """
    if data.test:
        return data
    test = set(list(dict.fromkeys(_keys(data.validation)))[1::2])
    if not test:
        raise ValueError("Choosing a checkpoint needs two held-out prompts or more. Raise validation_fraction.")
    validation = _where(data.validation, lambda row: _key(row) not in test)
    return replace(data, validation=validation, test=_where(data.validation, lambda row: _key(row) in test))


def _as_chats(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: list(map(as_messages, values)) if name == "prompt" else values for name, values in batch.items()}


def _rows(rows: Dataset) -> Iterator[Row]:
    """A shuffled data set is read many times faster in batches than row by row."""
    for batch in rows.iter(_BATCH_ROWS):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _where(rows: Dataset, holds: Callable[[Row], bool]) -> Dataset:
    """`Dataset.filter` would pickle `holds` for its cache, and draw a progress bar."""
    return rows.select([place for place, row in enumerate(_rows(rows)) if holds(row)]) if rows else rows


def _key(row: Row) -> tuple[str, ...]:
    return tuple(words(plain(row["prompt"]) or plain(row.get("completion") or ""))[0])


def _keys(rows: Dataset) -> Iterator[tuple[str, ...]]:
    return map(_key, _rows(rows))


def _warn_of_overlap(splits: Splits, settings: RunSettings) -> None:
    held, seen = {*_keys(splits.validation), *_keys(splits.test)}, set()
    for rows in (first(splits.pairs, settings.max_pairs), first(splits.unlabeled, settings.max_unlabeled)):
        seen |= held.intersection(_keys(rows))
    for name, rows in (("validation", splits.validation), ("test", splits.test)):
        if seen and (leaked := _where(rows, lambda row: _key(row) in seen)):
            logger.warning(
                f"{len(leaked):,} of {len(rows):,} {name} prompts occur in the training data, which may inflate the "
                f"scores. One is {plain(leaked[0]['prompt'])[:80]!r}."
            )
