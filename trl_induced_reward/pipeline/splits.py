"""A user's data as labeled pairs, unlabeled prompts, and held-out rows."""

import logging
import random
from dataclasses import dataclass

from ..data.layouts import Row
from ..data.loading import load_text_dataset
from ..text import as_messages, plain, words
from .settings import RunSettings

logger = logging.getLogger(__name__)

_MAX_HELD_BACK = 2000


@dataclass
class Splits:
    pairs: list[Row]
    unlabeled: list[Row]
    validation: list[Row]
    test: list[Row]
    preferences: list[Row]  # training rows with a chosen and a rejected completion, and no other


def load_splits(settings: RunSettings, seed: int) -> Splits:
    """Pairs and prompts come shuffled, so that any opening part of them is a fair sample."""
    assert settings.dataset_name
    source = (settings.dataset_name, settings.completions_file) if settings.completions_file else settings.dataset_name
    hub = {"name": settings.dataset_config} if settings.dataset_config else {}
    loaded = load_text_dataset(source, settings.prompt_column, settings.completion_column, **hub)
    rows = {name: split.to_list() for name, split in loaded.items()}
    if settings.unlabeled_dataset_name:
        other = load_text_dataset(settings.unlabeled_dataset_name)
        rows["unlabeled"] = other["unlabeled" if "unlabeled" in other else "train"].to_list()
    if settings.chat:
        rows = {name: [{**row, "prompt": as_messages(row["prompt"])} for row in split] for name, split in rows.items()}
    train, unlabeled = rows.get("train", []), rows.get("unlabeled", [])
    for split in (train, unlabeled):
        random.Random(seed).shuffle(split)

    validation = rows.get("validation", [])
    if not validation and settings.validation_fraction:
        count = min(max(round(settings.validation_fraction * len(train or unlabeled)), 1), _MAX_HELD_BACK)
        held = {_key(row) for row in (train or unlabeled)[:count]}  # by prompt, since one may have several completions
        validation = [row for row in train or unlabeled if _key(row) in held]
        train, unlabeled = ([row for row in split if _key(row) not in held] for split in (train, unlabeled))
    pairs = [row for row in train if row.get("completion") is not None]
    preferences = [row for row in train if row.get("completion") is None and row.get("rejected") is not None]
    if not unlabeled and (not pairs or settings.teacher_forcing_steps == 0 or not settings.unlabeled_fraction):
        unlabeled = train
    elif not unlabeled:
        kept = min(len(pairs) - int(settings.unlabeled_fraction * len(pairs)), settings.max_pairs or len(pairs))
        pairs, unlabeled = pairs[:kept], pairs[kept:] or pairs
    if not unlabeled or not (validation or rows.get("test")):
        raise ValueError(f"{settings.dataset_name} has too few rows for both training and evaluation.")

    prompts = [{name: value for name, value in row.items() if name != "completion"} for row in unlabeled]
    splits = Splits(pairs, prompts, validation, rows.get("test", []), preferences)
    _warn_of_overlap(splits, settings)
    return splits


def _key(row: Row) -> tuple[str, ...]:
    return tuple(words(plain(row["prompt"]))[0])


def _warn_of_overlap(splits: Splits, settings: RunSettings) -> None:
    seen = {_key(row) for row in splits.pairs[: settings.max_pairs] + splits.unlabeled[: settings.max_unlabeled]}
    for name, rows in (("validation", splits.validation), ("test", splits.test)):
        if leaked := [row for row in rows if _key(row) in seen]:
            logger.warning(
                f"{len(leaked):,} of {len(rows):,} {name} prompts occur in the training data, which may flatter the "
                f"scores. One is {plain(leaked[0]['prompt'])[:80]!r}."
            )
