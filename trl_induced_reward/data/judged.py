"""Reads the columns that the scoring commands need: candidates, people's scores and labels, and predictions."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..storage.tables import key
from ..text.messages import plain
from .lines import kind_of, text_lines
from .readers import reader_for
from .rows import REPLIES, Placed, Row, place_of

_PREDICTION_COLUMNS = ("prediction", "predictions", "output", "completion")
_YES, _NO = ("yes", "y", "true", "1", "1.0"), ("no", "n", "false", "0", "0.0")
_LABELS = {"": None, **dict.fromkeys(_YES, True), **dict.fromkeys(_NO, False)}
_CANDIDATE_COLUMNS = ("candidates", "completions", "chosen", "rejected")


def require_columns(rows: Iterable[Row], columns: Sequence[str], source: str) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        for column in columns:
            if row.get(column) is None:
                place = getattr(row, "place", f"{source}, row {number}")
                raise ValueError(f"{place} has no {column!r}. The columns are: {', '.join(map(repr, row))}.")
        yield row


def candidate_groups(rows: Iterable[Row], context: Sequence[str] = ()) -> list[Row]:
    """Make one row for each prompt, with its `candidates`. Rows join if their prompt and `context` columns match."""
    groups: dict[str, Row] = {}
    for number, row in enumerate(rows, 1):
        if "candidates" in row or "completions" in row:
            candidates = row.get("candidates", row.get("completions"))
        else:
            candidates = [row[name] for name in REPLIES if row.get(name) is not None]
            candidates = candidates[1:] if candidates[:1] == candidates[1:2] and len(candidates) > 2 else candidates
        if not isinstance(candidates, list) or not candidates or not all(isinstance(c, str | list) for c in candidates):
            raise ValueError(
                f"{place_of(row, number)} has neither a list of candidates nor a completion. "
                f"The columns are: {', '.join(map(repr, row))}."
            )
        identity = json.dumps(
            [row["prompt"], *(row.get(name) for name in (*context, "tools", "chat_template_kwargs"))], default=str
        )
        group = groups.setdefault(identity, {"prompt": row["prompt"], "candidates": []})
        others = {name: value for name, value in row.items() if name not in _CANDIDATE_COLUMNS}
        group["candidates"] += [Placed({**others, "completion": x}, place_of(row, number)) for x in candidates]
    return list(groups.values())


def people_scores(rows: Sequence[Row]) -> list[float]:
    scores = []
    for number, row in enumerate(rows, 1):
        try:
            scores.append(float(row.get("score", "")))
        except (TypeError, ValueError):
            scores.append(math.nan)
        if not math.isfinite(scores[-1]):
            raise ValueError(f"{place_of(row, number)}: the score {row.get('score')!r} is not a number such as 0.75.")
    return scores


def people_labels(rows: Sequence[Row], column: str) -> list[bool | None]:
    """A column of yes and no, as files spell them. An empty cell is None."""
    labels = []
    for number, row in enumerate(rows, 1):
        cell = "" if row.get(column) is None else str(row[column]).strip().casefold()
        if cell not in _LABELS:
            raise ValueError(f"{place_of(row, number)}: {column!r} must be yes or no, not {row[column]!r:.40}.")
        labels.append(_LABELS[cell])
    return labels


def read_predictions(path: Path, expected: int) -> list[str]:
    """Read one prediction for each reference. In a text file, an empty line is an empty prediction."""
    if kind_of(path) == ".txt":
        predictions = list(text_lines(path))
        if not any(line.strip() for line in predictions[expected:]):
            predictions = predictions[:expected]
    else:
        predictions = []
        for number, row in reader_for(path)(path, set(_PREDICTION_COLUMNS)):
            columns = {key(name): value for name, value in row.items()} if isinstance(row, dict) else {"output": row}
            found = [columns[name] for name in _PREDICTION_COLUMNS if columns.get(name) is not None]
            if not found:
                raise ValueError(f"{path}, row {number} has no 'prediction'. The columns are: {', '.join(columns)}.")
            predictions.append(plain(found[0]))
    if len(predictions) != expected:
        raise ValueError(f"{path} has {len(predictions):,} predictions for {expected:,} references.")
    return predictions


def with_columns(row: Row, added: Row) -> Row:
    """Add columns to a row. If the row already has one of their names, its value moves to `original_<name>`."""
    for name in (name for name in added if name in row):
        row = with_columns({k: v for k, v in row.items() if k != name}, {f"original_{name}": row[name]})
    return {**row, **added}
