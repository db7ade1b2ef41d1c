"""The words that a judge may answer with, and the value of each."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import yaml

Answers = Sequence[str] | Mapping[str, float]

_LEAST_DOUBT = 0.01  # limits what a judge's certainty is worth in training
_LEAST_PROBABILITY = 0.05  # when all the answers together are less likely than this, their proportions are noise


class Answer(NamedTuple):
    """What a judge predicts as the first token of its answer."""

    probabilities: tuple[float, ...]  # of each word of the scale
    other: str | None  # the likeliest token, if it is not a word of the scale

    @property
    def is_on_scale(self) -> bool:
        return sum(self.probabilities) >= _LEAST_PROBABILITY


class Scale:
    """Two words mean yes and no, with the values 1 and 0. A mapping gives each of its words a value."""

    def __init__(self, answers: Answers) -> None:
        if any(isinstance(word, bool) for word in answers):
            raise ValueError("The answers must be text. In a YAML file, put yes and no in quotation marks.")
        self.is_graded = isinstance(answers, Mapping)
        self.words = [str(word).strip() for word in answers]
        values = list(answers.values()) if isinstance(answers, Mapping) else [1.0, 0.0]
        distinct = {word.lower() for word in self.words if word}
        if isinstance(answers, str) or not 2 <= len(distinct) == len(self.words) == len(values):
            raise ValueError(
                "answers must be two different words for yes and no, or a mapping from different words to their "
                f"values such as {{'1': 0, '2': 0.5, '3': 1}}, not {answers!r}."
            )
        if not all(isinstance(x, int | float) and math.isfinite(x) for x in values) or len(set(values)) < 2:
            raise ValueError(f"The values in answers must be numbers, and not all the same: {answers!r}.")
        self.values = [float(value) for value in values]
        self.lowest, self.highest = min(self.values), max(self.values)

    def __str__(self) -> str:
        return f"{', '.join(self.words[:-1])} or {self.words[-1]}"

    def best_word(self, weight: float) -> str:
        """The answer that scores highest on a question with this weight."""
        return self.words[self.values.index(self.highest if weight >= 0 else self.lowest)]

    def expected(self, answer: Answer) -> float:
        return float(np.average(self.values, weights=answer.probabilities))

    def wanted(self, value: float, weight: float) -> float:
        """A negative weight turns the scale upside down, so that the lowest answer scores highest."""
        return value if weight >= 0 else self.lowest + self.highest - value

    def training_score(self, answer: Answer, weight: float) -> float:
        """The score from 0 to 1 that training uses. A certain answer has its own value, and an unsure one has less.

        Each step up the scale counts by the judge's `confidence` that the answer is at least that high.
        """
        values, probabilities = np.array(self.values), np.array(answer.probabilities) / sum(answer.probabilities)
        steps = pairwise(sorted(set(self.values)))
        value = self.lowest + sum((high - low) * confidence(probabilities[values >= high].sum()) for low, high in steps)
        return min(max((self.wanted(value, weight) - self.lowest) / (self.highest - self.lowest), 0.0), 1.0)


def parse_answers(given: str | Answers) -> Answers:
    """The command's `--answers`, which is like `ja,nein` or `1=0,2=0.5,3=1`, or is a YAML list or mapping."""
    if not isinstance(given, str):
        return given
    with suppress(TypeError, ValueError, yaml.YAMLError):
        if given.startswith(("[", "{")):
            parsed = yaml.load(given, yaml.BaseLoader)
            return parsed if isinstance(parsed, list) else {word: float(value) for word, value in parsed.items()}
        if "=" not in given:
            return given.split(",")
        pairs = [(word, float(value)) for word, value in (part.split("=") for part in given.split(","))]
        if len(dict(pairs)) == len(pairs):
            return dict(pairs)
    raise ValueError(f"answers must be like ja,nein or like 1=0,2=0.5,3=1, with each word once, not {given!r}.")


def confidence(probability: float) -> float:
    """`−log(1 − p)`, scaled to lie between 0 and 1. It grows by the same amount each time that the doubt halves.

    A judge is often half sure about fragments and nonsense. On plain probabilities, a policy learns to write those.
    """
    return math.log1p(-(1 - _LEAST_DOUBT) * probability) / math.log(_LEAST_DOUBT)
