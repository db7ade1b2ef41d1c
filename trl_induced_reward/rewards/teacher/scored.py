"""The results of `score` for an induced reward and for a judge."""

from dataclasses import dataclass
from typing import Any

from ..base import TokenCredit


class _Displayed(TokenCredit):
    def _repr_html_(self: Any) -> str:
        from .display import html_fragment  # which imports this module

        return html_fragment(self)


@dataclass
class ScoredCompletion(_Displayed):
    """A scored completion. Each list has an entry for each token, including the stop token. A notebook displays it.

    Attributes:
        credits: Each token's share of `score`, under the reward's `reduction`.
        token_ids: The completion in the reward's vocabulary.
        tokens: The tokenizer's name for each token.
        rewards: `r_t = f(s_t, a_t) − V(s_{t+1})`, equation 3.12 of Hao (2023), where `f` is the logit.
        advantages: `f(s_t, a_t) − V(s_t)`, the reward without the logits' offset. It is never positive.
        first_choices: The text of the token that the reward model itself would have written.
        text: The completion's text, which `spans` index.
    """

    token_ids: list[int]
    tokens: list[str]
    rewards: list[float]
    advantages: list[float]
    first_choices: list[str]
    text: str


@dataclass
class JudgedCompletion(_Displayed):
    """A completion with a judge's answers. `credits` and `spans` have an entry for each sentence. A notebook draws it.

    Attributes:
        text: The completion's text, which `spans` index.
        answers: For each question, the probability of yes, or the expected value on a graded scale. It is None if the
            completion says nothing, and the completion then gets the lowest score.
        weights: Each question's weight.
        firm_credits: The credits with unsure answers discounted, on which `SyncedReinforceTrainer` trains.
        is_graded: Whether the answers are on a graded scale.
    """

    text: str
    answers: dict[str, float | None]
    weights: dict[str, float]
    firm_credits: list[float]
    is_graded: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether the judge scored the text to its end."""
        return self.spans[-1][1] == len(self.text)
