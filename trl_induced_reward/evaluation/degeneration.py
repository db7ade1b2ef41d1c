"""The ways in which generated text goes wrong while its BLEU may rise: empty, copied, looping, all alike."""

from collections import Counter
from collections.abc import Sequence

from ..text.messages import ngrams, repeats, words

_LOOP_WORDS = 6
_LOOP_SHARE = 0.3
_PHRASE_WORDS = 4


def _content(text: str) -> list[str]:
    return [word for word in words(text)[0] if word[0].isalnum()]


def is_empty(text: str) -> bool:
    """No letter and no digit."""
    return not _content(text)


def is_copy(text: str, source: str) -> bool:
    """The source's words in the source's order, apart from letter case and punctuation."""
    return not is_empty(text) and _content(text) == _content(source)


def is_loop(text: str) -> bool:
    """At least six words, and three in ten, complete a run of three that the text already has."""
    repeated = repeats(words(text)[0], 3)
    return sum(repeated) >= max(_LOOP_WORDS, _LOOP_SHARE * len(repeated))


def commonest_phrase(texts: Sequence[str]) -> tuple[str, float]:
    """The run of four words, or the whole shorter text, that most texts contain, and their share."""
    contents = [content for content in map(_content, texts) if content]
    counts = Counter(gram for c in contents for gram in dict.fromkeys(ngrams(c, min(_PHRASE_WORDS, len(c)))))
    phrase, count = counts.most_common(1)[0] if counts else ((), 0)
    return " ".join(map(str, phrase)), count / len(texts)


def distinct(texts: Sequence[str], n: int) -> float:
    """The percentage of the corpus's n-grams that are different."""
    grams = [gram for text in texts for gram in ngrams(words(text)[0], n)]
    return 100 * len(set(grams)) / max(len(grams), 1)


def shape(predictions: Sequence[str], sources: Sequence[str]) -> dict[str, float]:
    """Mean length in words, and the percentages of empty, copied and looping outputs."""
    count = len(predictions)
    return {
        "length": sum(len(words(text)[0]) for text in predictions) / count,
        "empty": 100 * sum(map(is_empty, predictions)) / count,
        "copied": 100 * sum(map(is_copy, predictions, sources)) / count,
        "looping": 100 * sum(map(is_loop, predictions)) / count,
    }
