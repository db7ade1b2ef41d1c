"""Corpus metrics by name. Each keeps counts for every row and is computed from their sum, so resampling is cheap."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .bleu import bleu, bleu_counts, ibleu
from .degeneration import distinct, is_loop, output_statistics
from .sentences import normalized, sacrebleu_for, sentence_metric, spaced

Texts = Sequence[str]

ADDITIVE = ("bleu2", "bleu4", "self_bleu4", "ibleu4", "sacrebleu", "chrf", "rouge1", "rouge2", "rougeL")


class Tally(NamedTuple):
    counts: np.ndarray  # [rows, statistics]
    score: Callable[[np.ndarray], float]  # takes the counts, summed over the rows


def tally(name: str, predictions: Texts, references: Texts, sources: Texts) -> Tally:
    if name not in ADDITIVE:
        raise ValueError(f"{name!r} is not one of the metrics {', '.join(ADDITIVE)}.")
    if name == "ibleu4":
        counts = np.hstack([bleu_counts(predictions, references), bleu_counts(predictions, sources)])
        return Tally(counts, lambda totals: ibleu(*(bleu(half, 4) for half in np.split(totals, 2))))
    if name in ("bleu2", "bleu4", "self_bleu4"):
        counts = bleu_counts(predictions, sources if name == "self_bleu4" else references)
        return Tally(counts, lambda totals: bleu(totals, int(name[-1])))
    if name.startswith("rouge"):
        scores = [[sentence_metric(name)(p, r), 1] for p, r in zip(predictions, references, strict=True)]
        return Tally(np.array(scores), lambda totals: float(100 * totals[0] / totals[1]))
    from sacrebleu import BLEU, CHRF

    # sacreBLEU's own bootstrap calls the same two private methods.
    rows = []
    metric = BLEU() if name == "sacrebleu" else CHRF()
    for prediction, reference in zip(predictions, references, strict=True):
        reader, prepare = (sacrebleu_for(reference), spaced) if name == "sacrebleu" else (metric, normalized)
        rows += reader._extract_corpus_statistics([prepare(prediction)], [[prepare(reference)]])
    return Tally(np.array(rows), lambda totals: float(metric._compute_score_from_stats(totals.tolist()).score))


def score_rows(names: Sequence[str], predictions: Texts, references: Texts, sources: Texts) -> dict[str, float]:
    if not len(predictions) == len(references) == len(sources) > 0:
        counts = f"{len(predictions)} predictions, {len(references)} references and {len(sources)} sources"
        raise ValueError(f"There are {counts}. The three numbers must be equal, and at least 1.")
    scores = {}
    for name in names:
        if name in ("distinct1", "distinct2"):
            scores[name] = distinct(predictions, int(name[-1]))
        else:
            counted = tally(name, predictions, references, sources)
            scores[name] = counted.score(counted.counts.sum(0))
    return scores


def generation_metrics(
    predictions: Texts,
    references: Texts | None,
    sources: Texts,
    metrics: Sequence[str] = ("bleu2", "bleu4", "self_bleu4", "ibleu4"),
    truncated: Sequence[bool] | None = None,
) -> dict[str, float]:
    """The named metrics from 0 to 100, with `length` in words and the percentages `empty`, `copied` and `looping`.

    Args:
        predictions: The generated texts.
        references: One for each prediction. Without them, only the length and the percentages are returned.
        sources: The prompts.
        metrics: Any of `bleu2`, `bleu4`, `self_bleu4`, `ibleu4`, `sacrebleu`, `chrf`, `rouge1`, `rouge2`, `rougeL`,
            `distinct1` and `distinct2`.
        truncated: Whether each prediction reached the length limit. A prediction that ended is never a loop. If this
            is not given, any prediction may be a loop, unless its reference also ends in a long repetition.
    """
    scores = {} if references is None else score_rows(metrics, predictions, references, sources)
    if truncated is None:
        truncated = [not is_loop(reference, truncated=True) for reference in references or [""] * len(predictions)]
    return {**scores, **output_statistics(predictions, sources, truncated)}
