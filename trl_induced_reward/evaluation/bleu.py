"""BLEU as in the thesis: NLTK's corpus score on lowercased `wordpunct` tokens, from counts that add up over rows."""

from collections.abc import Sequence

import numpy as np
from nltk import wordpunct_tokenize
from nltk.translate.bleu_score import brevity_penalty, modified_precision

from .sentences import spaced

ORDERS = 4
SELF_WEIGHT = 0.1


def tokenize(text: str) -> list[str]:
    return wordpunct_tokenize(spaced(text).lower())


def bleu_counts(predictions: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """For each row: both lengths, then the matched and the total n-grams of each order."""
    rows = []
    for prediction, reference in zip(map(tokenize, predictions), map(tokenize, references), strict=True):
        precisions = [modified_precision([reference], prediction, n) for n in range(1, ORDERS + 1)]
        rows.append([len(prediction), len(reference), *(x for p in precisions for x in (p.numerator, p.denominator))])
    return np.array(rows, dtype=float)


def bleu(totals: np.ndarray, order: int) -> float:
    """From 0 to 100, from the sum of `bleu_counts` over a corpus."""
    matched, possible = totals[2 : 2 + 2 * order].reshape(order, 2).T
    if not matched.all():
        return 0.0
    return float(100 * brevity_penalty(totals[1], totals[0]) * np.exp(np.log(matched / possible).mean()))


def ibleu(against_references: float, against_sources: float) -> float:
    return (1 - SELF_WEIGHT) * against_references - SELF_WEIGHT * against_sources
