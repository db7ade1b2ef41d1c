"""Tests for degenerate outputs, which BLEU and many rewards miss: empty, copied, looping, or all alike."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, pairwise

from ..text.messages import ngrams, words

_PHRASE_WORDS = 4
_TWINS_OVERLAP = 0.6
_PASSAGE_TWICE = re.compile(r"(?<!\S)((?:\S+ ){3,20}?)\1")


@lru_cache(maxsize=256)  # each test below asks for the same texts
def content_words(text: str) -> tuple[str, ...]:
    """The text's words in lower case, without punctuation and markup."""
    return tuple(word for word in words(text)[0] if word[0].isalnum())


def is_empty(text: str) -> bool:
    """Whether the text has no letter, digit or emoji."""
    return not any(char.isalnum() or (unicodedata.category(char) == "So" and char != "\ufffd") for char in text)


def is_copy(text: str, source: str) -> bool:
    """Whether the text has the source's words in the source's order. Letter case and punctuation are ignored."""
    return bool(content_words(text)) and content_words(text) == content_words(source)


def is_loop(text: str, truncated: bool, characters: int = 256) -> bool:
    """Whether an output reached the length limit while it was repeating one passage, character for character.

    JSON, tables and code repeat by nature, but they come to an end. So an output that reached its stop token is never
    a loop. The repetition must fill the second half of the text, or the last `characters` of a longer one.
    `examples/benchmarks/loops.py` measures the false alarms and the misses.
    """
    text = text.rstrip("\ufffd")  # the limit may fall inside a character
    if not truncated or len(text) < 2:
        return False
    end = text[-min(len(text) // 2, characters) :]
    earlier = text.rfind(end, 0, len(text) - 1)
    period = len(text) - len(end) - earlier
    return earlier >= 0 and text.endswith(2 * text[-period:])


def repeats_itself(text: str) -> bool:
    """Whether a passage of 3 to 20 words comes twice in a row. Punctuation and markup are ignored.

    Healthy text does this now and then, so only a rise in its share during a run means something.
    """
    return bool(_PASSAGE_TWICE.search(" ".join((*content_words(text), ""))))


def have_twins(texts: Sequence[str]) -> list[bool]:
    """For each text, whether another one has most of its pairs of words.

    Punctuation and markup do not count, so tables or JSON of the same shape are twins only if their contents are.
    """
    pairs = [set(pairwise(("", *content, ""))) if content else set() for content in map(content_words, texts)]
    twins: set[int] = set()
    for (i, first), (j, second) in combinations(enumerate(pairs), 2):
        shared = len(first & second)
        if shared > _TWINS_OVERLAP * (len(first) + len(second) - shared):
            twins |= {i, j}
    return [i in twins for i in range(len(texts))]


def commonest_phrase(texts: Sequence[str]) -> tuple[str, float]:
    """The four-word phrase that is in most texts, and the share that have it. A shorter text is one phrase."""
    contents = [content for content in map(content_words, texts) if content]
    counts = Counter(gram for c in contents for gram in dict.fromkeys(ngrams(c, min(_PHRASE_WORDS, len(c)))))
    phrase, count = counts.most_common(1)[0] if counts else ((), 0)
    return " ".join(map(str, phrase)), count / len(texts)


def distinct(texts: Sequence[str], n: int) -> float:
    """The percentage of the corpus's n-grams that are different."""
    grams = [gram for text in texts for gram in ngrams(words(text)[0], n)]
    return 100 * len(set(grams)) / max(len(grams), 1)


def output_statistics(
    predictions: Sequence[str], sources: Sequence[str], truncated: Sequence[bool]
) -> dict[str, float]:
    """The mean length in words, and the percentages of empty, copied and looping outputs."""
    count = len(predictions)
    return {
        "length": sum(len(words(text)[0]) for text in predictions) / count,
        "empty": 100 * sum(map(is_empty, predictions)) / count,
        "copied": 100 * sum(map(is_copy, predictions, sources)) / count,
        "looping": 100 * sum(is_loop(*output) for output in zip(predictions, truncated, strict=True)) / count,
    }
