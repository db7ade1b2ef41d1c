"""Separates a data set's demonstrations from its preference pairs."""

from collections.abc import Mapping, Sized
from typing import Any

from ..text.messages import plain
from .rows import Row, is_undesirable, shared_turns


def demonstrations_and_pairs(dataset: Any, name: str) -> tuple[list[Row], list[Row]]:
    """Return both as rows of `prompt` and `completion`. Each chosen completion is followed by its rejected one."""
    if isinstance(dataset, Mapping) or not isinstance(dataset, Sized) or not len(dataset):
        raise ValueError(f"{name} must be one split with rows, such as data['train'], and not a stream.")
    demonstrations, pairs = [], []
    for number, given in enumerate(dataset, 1):  # type: ignore[arg-type, var-annotated]
        row = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
        if {"chosen", "rejected"} <= row.keys():
            pairs += _pair(row)
        elif {"chosen", "rejected"} & row.keys() or not {"prompt", "completion"} <= row.keys():
            raise ValueError(
                f"Row {number} of {name} needs a 'prompt' and a 'completion', or a 'chosen' and a 'rejected'. "
                f"It has: {', '.join(row)}."
            )
        if is_undesirable(row):
            raise ValueError(
                f"Row {number} of {name} has a false label, so it is not a demonstration. Filter such rows out."
            )
        if {"prompt", "completion"} <= row.keys():
            demonstrations.append(row)
    for row in demonstrations + pairs:
        plain(row["prompt"]), plain(row["completion"])
    return demonstrations, pairs


def _pair(row: Row) -> list[Row]:
    """If both conversations begin with the same turns, those turns are the prompt. Two texts are compared whole."""
    sides, prompt = [row["chosen"], row["rejected"]], row.get("prompt", "")
    if all(isinstance(side, list) for side in sides):
        shared = shared_turns(sides)
        if shared and (isinstance(prompt, str) or sides[0][: len(prompt)] == prompt):
            prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
    return [{**row, "prompt": prompt, "completion": side} for side in sides]
