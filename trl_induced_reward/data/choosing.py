"""Chooses among scored rows: each prompt's best, preference pairs, or the best share of a file.

A row whose score is None was not judged, so it is neither the best nor the worst.
"""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from statistics import fmean

from ..protocols import Text
from ..text.messages import answer, as_messages, replies
from .judged import with_columns
from .rows import Row

logger = logging.getLogger(__name__)

TRUNCATED = "prompt_truncated"  # the column that marks a row whose prompt was cut to fit the model


def reranked(groups: Sequence[Row], scored: Iterable[Row], pairs: bool, min_margin: float, chat: bool) -> Iterator[Row]:
    """Yield each prompt's best candidate, or a preference pair. `scored` holds all the candidates, in order."""
    scored, close, unjudged, blank, shortest, by_chance = iter(scored), 0, 0, 0, [], []
    candidates = [(row, group["candidates"][0]) for group in groups for row in group["candidates"]]
    varying = {name for row, first in candidates for name in row | first if row.get(name) != first.get(name)}
    varying |= {f"original_{name}" for name in varying}
    for group in groups:
        if not (ranked := _best_first(list(islice(scored, len(group["candidates"]))))):
            unjudged += 1
            continue
        if pairs:  # an empty side teaches DPO nothing about the other side, and no reader takes it for a pair
            blank += sum(map(_is_blank, ranked))
            ranked = [row for row in ranked if not _is_blank(row)] or ranked[:1]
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
    if blank:
        logger.warning(f"{blank:,} empty candidates are left out of the pairs.")
    if close:
        cause = f"{min_margin:g} or more " if min_margin else ""
        logger.warning(f"{close:,} prompts gave no pair, because no candidate scored {cause}below another.")
    if shortest:
        logger.warning(
            f"The shortest candidate was chosen for {sum(shortest):,} of {len(shortest):,} prompts "
            f"({fmean(shortest):.0%}). By chance that would be {fmean(by_chance):.0%}."
        )


def best_share(scored: Iterable[Row], share: float) -> list[Row]:
    """The best-scoring share of the judged rows, in their original order. A tie goes to the earlier row."""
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


def _is_blank(row: Row) -> bool:
    calls_a_tool = any(message.get("tool_calls") for message in replies(row["completion"]))
    return not calls_a_tool and not answer(row["completion"]).strip()


def _is_plain_text(completion: Text) -> bool:
    """Whether nothing is lost when it is written as a string. Tool calls and reasoning fields would be."""
    messages = as_messages(completion, "assistant")
    return len(messages) == 1 and not any(value for key, value in messages[0].items() if key not in ("role", "content"))


def _pair(prompt: Text, best: Row, worst: Row, varying: Collection[str]) -> Row:
    """Other columns come from the chosen row. Those that vary are also kept for the rejected row, with a suffix."""
    if not all(_is_plain_text(row["completion"]) for row in (best, worst)):
        prompt = as_messages(prompt)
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
