"""Metrics of one sentence against its reference."""

from collections.abc import Callable
from functools import cache


@cache
def sentence_metric(name: str) -> Callable[[str, str], float]:
    """A function of a prediction and a reference, from 0 to 1."""
    if name.startswith("rouge"):
        from rouge_score.rouge_scorer import RougeScorer

        rouge = RougeScorer([name], use_stemmer=True)
        return lambda prediction, reference: rouge.score(reference, prediction)[name].fmeasure
    from sacrebleu import BLEU, CHRF

    metric = BLEU(lowercase=True, effective_order=True) if name == "bleu" else CHRF()
    return lambda prediction, reference: metric.sentence_score(prediction, [reference]).score / 100
