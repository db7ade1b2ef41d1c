"""Choosing among scored rows: each prompt's best, preference pairs, or the best share of a file.

A row whose score is None was not judged, so it is neither the best nor the worst.
"""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from statistics import fmean

from ..protocols import Text
from ..text.messages import answer, as_messages
from .judged import with_columns
from .rows import Row

logger = logging.getLogger(__name__)

TRUNCATED = "prompt_truncated"  # the column that marks a row whose prompt was cut to fit the model


def reranked(groups: Sequence[Row], scored: Iterable[Row], pairs: bool, min_margin: float, chat: bool) -> Iterator[Row]:
    """`scored` holds every group's candidates in turn."""
    scored, close, unjudged, shortest, by_chance = iter(scored), 0, 0, [], []
    candidates = [(row, group["candidates"][0]) for group in groups for row in group["candidates"]]
    varying = {name for row, first in candidates for name in row | first if row.get(name) != first.get(name)}
    varying |= {f"original_{name}" for name in varying}
    for group in groups:
        if not (ranked := _best_first(list(islice(scored, len(group["candidates"]))))):
            unjudged += 1
            continue
        best, worst, lengths = ranked[0], ranked[-1], [_length(row) for row in ranked]
        margin = best["score"] - worst["score"]
        if pairs and (not margin or margin < min_margin or best["completion"] == worst["completion"]):
            close += 1
            continue
        if min(lengths) < max(lengths):
            shortest.append(lengths[0] == min(lengths))
            by_chance.append(lengths.count(min(lengths)) / len(lengths))
        if any(row.get(TRUNCATED) for row in ranked):  # the choice depends on every candidate's score
            best = {**best, TRUNCATED: True}
        yield _pair(as_messages(best["prompt"]) if chat else best["prompt"], best, worst, varying) if pairs else best
    next(scored, None)  # lets the scoring generator finish and report
    if unjudged:
        logger.warning(f"{unjudged:,} prompts are left out, because the reward judged none of their candidates.")
    if close:
        cause = f"{min_margin:g} or more" if min_margin else "anything"
        logger.warning(f"{close:,} prompts gave no pair, because no candidate scored {cause} below another.")
    if shortest:
        logger.warning(
            f"The shortest candidate was chosen for {sum(shortest):,} of {len(shortest):,} prompts "
            f"({fmean(shortest):.0%}). By chance that would be {fmean(by_chance):.0%}."
        )


def best_share(scored: Iterable[Row], share: float) -> list[Row]:
    """That share of the judged rows, in their own order. Of equal scores, the earlier is kept."""
    rows = [row for row in scored if row["score"] is not None]
    order = sorted(range(len(rows)), key=lambda index: -rows[index]["score"])
    kept = [rows[index] for index in sorted(order[: max(math.ceil(round(share * len(rows), 6)), 1)])]
    if not kept:
        raise ValueError("The reward judged none of the rows.")
    logger.warning(
        f"Kept {len(kept):,} of {len(rows):,} rows, those that score {min(row['score'] for row in kept):.2f} or more. "
        f"They average {fmean(map(_length, kept)):.0f} characters, and all rows {fmean(map(_length, rows)):.0f}."
    )
    return kept


def _best_first(rows: list[Row]) -> list[Row]:
    return sorted((row for row in rows if row["score"] is not None), key=lambda row: -row["score"])


def _length(row: Row) -> int:
    return len(answer(row["completion"]))


def _pair(prompt: Text, best: Row, worst: Row, varying: Collection[str]) -> Row:
    """The other columns are the chosen one's. Those that vary by candidate are kept for the rejected one too."""
    chosen, rejected = (
        answer(row["completion"]) if isinstance(prompt, str) else as_messages(row["completion"], "assistant")
        for row in (best, worst)
    )
    pair: Row = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for name in (name for name in best | worst if name not in ("prompt", "completion", "score")):
        pair[name] = best.get(name)
        if name in varying:
            pair[f"{name}_rejected"] = worst.get(name)
    return with_columns(pair, {"score_chosen": best["score"], "score_rejected": worst["score"]})
