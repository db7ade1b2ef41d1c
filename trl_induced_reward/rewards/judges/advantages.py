"""A judge's reward for each sentence, as the weight that each of the sentence's tokens trains with."""

from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from scipy.special import expit

from ...protocols import Span, Text
from ...text.encoding import Encoder
from ..teacher.scored import JudgedCompletion

SENTENCE_DISCOUNT = 0.5  # a sentence shares in the next one's reward, since it may prepare the way
_FIRMNESS = 3.0


def sharpened_probability(log_odds: float) -> float:
    """The probability of an answer, pushed toward 0 or 1.

    A judge is less sure of a no when a text says little. On plain probabilities a policy learns to write fragments.
    """
    return float(expit(_FIRMNESS * log_odds))


class TokenAdvantages(NamedTuple):
    credits: list[float]
    spans: list[Span]
    score: float


class SentenceAdvantages:
    """The judge sees a sentence whole, so it is one action: every token gets all of its reward, and not a share.

    The trainer calls it once for each step. It discounts by tokens, so a judge's default `discount` is 0.
    """

    def __init__(self, judge: Any, policy: Encoder) -> None:
        self._judge, self._policy = judge, policy

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        rows = (self._judge.score if self._judge.dense else self._judge.judge)(prompts, completions, **columns)
        returns = {index: _discounted(row.firm_credits) for index, row in enumerate(rows) if row}
        results: list[TokenAdvantages | None] = [None] * len(rows)
        for index, (first, *later) in returns.items():
            # The first sentence's reward is a whole score, and later ones are changes, so it alone needs a baseline:
            # the prompt's other samples, with the step's mean as one more of them.
            others = {other: found[0] for other, found in returns.items() if other != index}
            siblings = [value for other, value in others.items() if prompts[other] == prompts[index]]
            baseline = fmean([*siblings, fmean(others.values())]) if others else 0.0
            results[index] = self._by_token(rows[index], [first - baseline, *later], columns["completion_ids"][index])
        return results

    def _by_token(self, row: JudgedCompletion, advantages: list[float], ids: Sequence[int]) -> TokenAdvantages:
        spans, ends = self._policy.spans(ids, row.text), [end for _, end in row.spans]
        credits = [advantages[min(bisect_left(ends, end), len(ends) - 1)] for _, end in spans]
        is_finished = any(map(str.isalnum, row.text)) and not row.text.rstrip()[-1].isalnum()
        if self._judge.dense and is_finished and not self._policy.is_truncated(ids):
            credits[-1] = 0.0  # stopping after a finished sentence changes no answer
        return TokenAdvantages(credits, spans, row.score)


def _discounted(credits: Sequence[float]) -> list[float]:
    returns = [0.0]
    for credit in reversed(credits):
        returns.append(credit + SENTENCE_DISCOUNT * returns[-1])
    return returns[:0:-1]
