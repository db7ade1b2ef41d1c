"""Choosing among scored rows: each prompt's best, preference pairs, or the best share of a file."""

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


def reranked(groups: Sequence[Row], scored: Iterable[Row], pairs: bool, min_margin: float, chat: bool) -> Iterator[Row]:
    """`scored` holds every group's candidates in turn."""
    scored, close, shortest, by_chance = iter(scored), 0, [], []
    candidates = [(row, group["candidates"][0]) for group in groups for row in group["candidates"]]
    varying = {name for row, first in candidates for name in row | first if row.get(name) != first.get(name)}
    varying |= {f"original_{name}" for name in varying}
    for group in groups:
        ranked = sorted(islice(scored, len(group["candidates"])), key=lambda row: -row["score"])
        best, worst, lengths = ranked[0], ranked[-1], [_length(row) for row in ranked]
        margin = best["score"] - worst["score"]
        if pairs and (not margin or margin < min_margin or best["completion"] == worst["completion"]):
            close += 1
            continue
        if min(lengths) < max(lengths):
            shortest.append(lengths[0] == min(lengths))
            by_chance.append(lengths.count(min(lengths)) / len(lengths))
        yield _pair(as_messages(best["prompt"]) if chat else best["prompt"], best, worst, varying) if pairs else best
    next(scored, None)  # so that it may end
    if close:
        cause = f"{min_margin:g} or more" if min_margin else "anything"
        logger.warning(f"{close:,} prompts gave no pair, because no candidate scored {cause} below another.")
    if shortest:
        logger.warning(
            f"The shortest candidate was chosen for {sum(shortest):,} of {len(shortest):,} prompts "
            f"({fmean(shortest):.0%}). By chance that would be {fmean(by_chance):.0%}."
        )


def best_share(scored: Iterable[Row], share: float) -> list[Row]:
    """In their own order. Of equal scores, the earlier is kept."""
    rows = list(scored)
    order = sorted(range(len(rows)), key=lambda place: -rows[place]["score"])
    kept = [rows[place] for place in sorted(order[: max(math.ceil(round(share * len(rows), 6)), 1)])]
    logger.warning(
        f"Kept {len(kept):,} of {len(rows):,} rows, those that score {min(row['score'] for row in kept):.2f} or more. "
        f"They average {fmean(map(_length, kept)):.0f} characters, and all rows {fmean(map(_length, rows)):.0f}."
    )
    return kept


def _length(row: Row) -> int:
    return len(answer(row["completion"]))


def _pair(prompt: Text, best: Row, worst: Row, varying: Collection[str]) -> Row:
    """The other columns are the chosen one's. Those that belong to each candidate are kept for the rejected one too."""
    sides, others = {"chosen": best, "rejected": worst}, Row()
    for name in (name for name in best | worst if name not in ("prompt", "completion", "score")):
        others |= {name: best.get(name)} | ({f"{name}_rejected": worst.get(name)} if name in varying else {})
    like = answer if isinstance(prompt, str) else lambda text: as_messages(text, "assistant")
    pair = {side: like(row["completion"]) for side, row in sides.items()}
    scores = {f"score_{side}": row["score"] for side, row in sides.items()}
    return with_columns({"prompt": prompt, **pair, **others}, scores)
