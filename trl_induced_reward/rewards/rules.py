"""Rewards that follow a simple rule. Beside a teacher, a rule's `value` is in the teacher's unit, which is logits."""

import re
from collections.abc import Sequence
from typing import Any

import regex as interruptible

from ..protocols import Span, Text
from ..text.messages import WORD_CHARACTER, answer, ngrams, plain, repeats, words
from .base import Reward, TokenCredit, check_rows

_MATCH_SECONDS = 2
_MAY_BACKTRACK = re.compile(r"[*+?{|].*[*+?{|]", re.DOTALL)  # a pattern with one repeat or choice is always fast


class _Rule(Reward):
    _read_only = ("pattern", "regex", "ignore_case")

    def __init__(self, name: str, value: float) -> None:
        super().__init__(name)
        self.value = value

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[TokenCredit]:
        """A reward of `value` for each place that the rule matches."""
        check_rows(prompts, completions)
        found = [self._matches(plain(p), answer(c)) for p, c in zip(prompts, completions, strict=True)]
        return [TokenCredit([self.value] * len(spans), spans) for spans in found]

    def _matches(self, prompt: str, completion: str) -> list[Span]:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


class PatternReward(_Rule):
    """A bonus or penalty for each match of a phrase or pattern, shared by the tokens that it covers.

    Args:
        pattern: A phrase, matched as whole words, or a regular expression if `regex`.
        value: The reward for a match. Negative for a penalty.
        regex: Whether `pattern` is a regular expression.
        ignore_case: Whether letter case is ignored.
    """

    def __init__(self, pattern: str, value: float = -1.0, regex: bool = False, ignore_case: bool = True) -> None:
        super().__init__("pattern", value)
        self.pattern, self.regex, self.ignore_case = pattern, regex, ignore_case
        if not pattern.strip():
            raise ValueError("PatternReward needs a phrase or a pattern.")
        engine: Any = re if regex and not _MAY_BACKTRACK.search(pattern) else interruptible
        try:
            self._compiled = engine.compile(pattern if regex else _phrase(pattern), re.IGNORECASE if ignore_case else 0)
        except engine.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None

    def _matches(self, prompt: str, completion: str) -> list[Span]:
        limit = {} if isinstance(self._compiled, re.Pattern) else {"timeout": _MATCH_SECONDS}
        try:
            return [match.span() for match in self._compiled.finditer(completion, **limit) if match.group()]
        except TimeoutError:
            raise ValueError(
                f"The pattern {self.pattern!r} took over {_MATCH_SECONDS} s on {completion[:60]!r}. "
                "Write it without nested repeats, such as (a+)+."
            ) from None


def _phrase(phrase: str) -> str:
    """A pattern for the phrase as whole words. Punctuation and scripts without spaces have no word boundary."""
    parts = phrase.split()
    starts, ends = (interruptible.match(f"(?V1){WORD_CHARACTER}", char) for char in (parts[0][0], parts[-1][-1]))
    before, after = f"(?<!{WORD_CHARACTER})" if starts else "", f"(?!{WORD_CHARACTER})" if ends else ""
    return "(?V1-f)" + before + r"\s+".join(map(interruptible.escape, parts)) + after


class _NgramRule(_Rule):
    def __init__(self, name: str, value: float, n: int) -> None:
        super().__init__(name, value)
        if n < 1:
            raise ValueError(f"n must be at least 1, not {n}.")
        self.n = n


class CopyReward(_NgramRule):
    """A penalty, or a bonus, for each word that completes a run of `n` words from the prompt.

    Args:
        value: The reward for such a word.
        n: The length of the run. Punctuation marks count as words, and letter case is ignored.
    """

    def __init__(self, value: float = -1.0, n: int = 4) -> None:
        super().__init__("copy", value, n)

    def _matches(self, prompt: str, completion: str) -> list[Span]:
        source = set(ngrams(words(prompt)[0], self.n))
        written, spans = words(completion)
        return [span for gram, span in zip(ngrams(written, self.n), spans[self.n - 1 :], strict=True) if gram in source]


class RepetitionReward(_NgramRule):
    """A penalty for each word that completes a run of `n` words that the completion already has.

    Punctuation marks count as words, and so does each character of a script without spaces, such as Chinese or Thai.
    Tables, JSON and code repeat short runs by nature, so they need a larger `n`, and so do those scripts.

    Args:
        value: The reward for such a word.
        n: The length of the run.
    """

    def __init__(self, value: float = -1.0, n: int = 3) -> None:
        super().__init__("repetition", value, n)

    def _matches(self, prompt: str, completion: str) -> list[Span]:
        written, spans = words(completion)
        return [span for span, repeated in zip(spans, repeats(written, self.n), strict=True) if repeated]


class LengthReward(Reward):
    """One score for a completion: `value` times the number of words by which its length differs from `target`.

    A fixed penalty tends to end in empty outputs, and a fixed bonus in loops. In `SyncedReinforceTrainer`, prefer the
    setting `target_length`, which adapts its strength during the run.

    Args:
        value: The reward for a word.
        target: A length in words.
    """

    def __init__(self, value: float = -0.1, target: int = 0) -> None:
        super().__init__("length")
        self.value, self.target = value, target

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        return [self.value * abs(len(words(answer(completion))[0]) - self.target) for completion in completions]

    def _settings(self) -> dict[str, Any]:
        return {"value": self.value, "target": self.target}
