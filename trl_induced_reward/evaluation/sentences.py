"""Metrics of one text against its reference, and the tokenization that lets them read every script.

The libraries' tokenizers split at spaces and punctuation. Chinese, Japanese, Thai and some other languages have no
spaces between words, so each of their characters counts as one token, as in sacreBLEU's tokenizer for Chinese.
"""

import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import regex

# Unicode's line-breaking class SA holds the scripts of Southeast Asia, such as Thai, Lao, Khmer and Burmese.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Yi}\p{Javanese}\p{Balinese}\p{Line_Break=SA}]\p{M}*")
_ROUGE_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*")


def normalized(text: str) -> str:
    """An accented letter is the same whether it is stored as one code point or as two."""
    return unicodedata.normalize("NFC", text)


def spaced(text: str) -> str:
    """Put spaces around each character of a script that is written without them."""
    return _UNSPACED.sub(r" \g<0> ", normalized(text))


@cache
def _sacrebleu(tokenize: str, **settings: Any) -> Any:
    from sacrebleu import BLEU

    return BLEU(tokenize=tokenize, **settings)


def sacrebleu_for(reference: str, **settings: Any) -> Any:
    """sacreBLEU's metric, with its tokenizer for Chinese if the reference needs that, and otherwise its default one."""
    return _sacrebleu("zh" if _UNSPACED.search(reference) else "13a", **settings)


@cache
def sentence_metric(name: str) -> Callable[[str, str], float]:
    """A function of a prediction and a reference, from 0 to 1."""
    if name.startswith("rouge"):
        return _rouge(name)
    from sacrebleu import CHRF

    chrf = CHRF()

    def score(prediction: str, reference: str) -> float:
        if name == "chrf":
            return chrf.sentence_score(normalized(prediction), [normalized(reference)]).score / 100
        bleu = sacrebleu_for(reference, lowercase=True, effective_order=True)
        return bleu.sentence_score(spaced(prediction), [spaced(reference)]).score / 100

    return score


def _rouge(name: str) -> Callable[[str, str], float]:
    """`rouge_score`'s F-measure with stemming. For speed, stems are cached and rapidfuzz finds common subsequences."""
    from nltk.stem.porter import PorterStemmer
    from rapidfuzz.distance import LCSseq
    from rouge_score import rouge_scorer, scoring, tokenize

    stemmer = SimpleNamespace(stem=lru_cache(2**16)(PorterStemmer().stem))

    def words(text: str) -> list[str]:
        """The library's tokenizer deletes every character outside ASCII, so it gets only the words that have none."""
        found = _ROUGE_WORD.findall(spaced(text).lower())
        return [token for word in found for token in (tokenize.tokenize(word, stemmer) if word.isascii() else [word])]

    if name != "rougeL":
        rouge = rouge_scorer.RougeScorer([name], tokenizer=SimpleNamespace(tokenize=words))
        return lambda prediction, reference: rouge.score(reference, prediction)[name].fmeasure

    def rouge_l(prediction: str, reference: str) -> float:
        ours, theirs = words(prediction), words(reference)
        common = LCSseq.similarity(ours, theirs)
        return scoring.fmeasure(common / len(ours), common / len(theirs)) if common else 0.0

    return rouge_l
