"""A user's data as labeled pairs, unlabeled prompts, and held-out rows."""

import hashlib
import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass

from ..data.loading import load_text_dataset
from ..data.rows import Row
from ..data.selection import Selection
from ..text.messages import as_messages, plain, words
from .settings import RunSettings

logger = logging.getLogger(__name__)

_MAX_HELD_BACK = 2000
_SPLITS = ("train", "unlabeled", "validation", "test")


@dataclass
class Splits:
    pairs: Selection
    unlabeled: Selection
    validation: Selection
    test: Selection
    preferences: Selection  # training rows with a chosen and a rejected completion, and no other


def load_splits(settings: RunSettings, seed: int) -> Splits:
    """Pairs and prompts come shuffled, so that any opening part of them is a fair sample."""
    assert settings.dataset_name
    source = (settings.dataset_name, settings.completions_file) if settings.completions_file else settings.dataset_name
    hub = {"name": settings.dataset_config} if settings.dataset_config else {}
    loaded = load_text_dataset(source, settings.prompt_column, settings.completion_column, **hub)
    if settings.unlabeled_dataset_name:
        other = load_text_dataset(settings.unlabeled_dataset_name)
        loaded["unlabeled"] = other["unlabeled" if "unlabeled" in other else "train"]
    train, unlabeled, validation, test = (
        Selection.of(loaded.get(name)).changed(as_chat if settings.chat else dict) for name in _SPLITS
    )
    if unused := loaded.keys() - _SPLITS:
        if not (train or unlabeled):
            raise ValueError(f"{settings.dataset_name} has no split named train. It has: {', '.join(loaded)}.")
        logger.warning(f"{settings.dataset_name}: these splits are not used: {', '.join(sorted(unused))}.")
    train, unlabeled = _shuffled(train, seed), _shuffled(unlabeled, seed)

    if not validation and settings.validation_fraction:
        count = min(max(round(settings.validation_fraction * len(train or unlabeled)), 1), _MAX_HELD_BACK)
        held = {_key(row) for row in (train or unlabeled)[:count]}  # by prompt, since one may have several completions
        validation = (train or unlabeled).where(lambda row: _key(row) in held)
        train, unlabeled = (split.where(lambda row: _key(row) not in held) for split in (train, unlabeled))
    pairs = train.where(lambda row: row.get("completion") is not None)
    preferences = train.where(lambda row: row.get("completion") is None and row.get("rejected") is not None)
    if not unlabeled and (not pairs or settings.teacher_forcing_steps == 0 or not settings.unlabeled_fraction):
        unlabeled = train
    elif not unlabeled:
        kept = min(len(pairs) - int(settings.unlabeled_fraction * len(pairs)), settings.max_pairs or len(pairs))
        pairs, unlabeled = pairs[:kept], pairs[kept:] or pairs
    if not unlabeled or not (validation or test):
        raise ValueError(f"{settings.dataset_name} has too few rows for both training and evaluation.")

    prompts = unlabeled.changed(lambda row: {name: value for name, value in row.items() if name != "completion"})
    splits = Splits(pairs, prompts, validation, test, preferences)
    _warn_of_overlap(splits, settings)
    return splits


def as_chat(row: Row) -> Row:
    return {**row, "prompt": as_messages(row["prompt"])}


def digest(*splits: Sequence[Row] | None) -> str:
    """That of the lists' `repr`, which is what run folders record, without building it."""
    hashed = hashlib.blake2b(b"(", digest_size=7)
    for place, rows in enumerate(splits):
        hashed.update(b", " * bool(place) + (b"None" if rows is None else b"["))
        for number, row in enumerate(rows or ()):
            hashed.update(b", " * bool(number) + repr(row).encode())
        hashed.update(b"" if rows is None else b"]")
    hashed.update(b",)" if len(splits) == 1 else b")")
    return f"{int.from_bytes(hashed.digest()):x}"


def _shuffled(rows: Selection, seed: int) -> Selection:
    order = list(range(len(rows)))
    random.Random(seed).shuffle(order)
    return rows.at(order)


def _key(row: Row) -> tuple[str, ...]:
    return tuple(words(plain(row["prompt"]) or plain(row.get("completion") or ""))[0])


def _warn_of_overlap(splits: Splits, settings: RunSettings) -> None:
    held = {_key(row) for row in splits.validation + splits.test}
    seen = held.intersection(map(_key, splits.pairs[: settings.max_pairs] + splits.unlabeled[: settings.max_unlabeled]))
    for name, rows in (("validation", splits.validation), ("test", splits.test)) if seen else ():
        if leaked := rows.where(lambda row: _key(row) in seen):
            logger.warning(
                f"{len(leaked):,} of {len(rows):,} {name} prompts occur in the training data, which may flatter the "
                f"scores. One is {plain(leaked[0]['prompt'])[:80]!r}."
            )
