"""Metrics of one sentence against its reference."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import SimpleNamespace


@cache
def sentence_metric(name: str) -> Callable[[str, str], float]:
    """A function of a prediction and a reference, from 0 to 1."""
    if name.startswith("rouge"):
        return _rouge(name)
    from sacrebleu import BLEU, CHRF

    metric = BLEU(lowercase=True, effective_order=True) if name == "bleu" else CHRF()
    return lambda prediction, reference: metric.sentence_score(prediction, [reference]).score / 100


def _rouge(name: str) -> Callable[[str, str], float]:
    """The F-measure of `rouge_score` with stemming, without its two slow parts."""
    from nltk.stem.porter import PorterStemmer
    from rapidfuzz.distance import LCSseq
    from rouge_score import rouge_scorer, scoring, tokenize

    stemmer = SimpleNamespace(stem=lru_cache(2**16)(PorterStemmer().stem))
    words = partial(tokenize.tokenize, stemmer=stemmer)
    if name != "rougeL":
        rouge = rouge_scorer.RougeScorer([name], tokenizer=SimpleNamespace(tokenize=words))
        return lambda prediction, reference: rouge.score(reference, prediction)[name].fmeasure

    def rouge_l(prediction: str, reference: str) -> float:
        ours, theirs = words(prediction), words(reference)
        common = LCSseq.similarity(ours, theirs)
        return scoring.fmeasure(common / len(ours), common / len(theirs)) if common else 0.0

    return rouge_l
