"""The log-ratio of a fine-tuned model to its base model, as a reward."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...induced_reward_model import InducedRewardModel
from ...models.loading import Model
from ...models.server import is_url
from ...protocols import Text
from ...storage.files import PathLike
from ..base import Reward, TokenCredit
from ..combined import WeightedSum
from ..scoring import Scoring
from ..teacher.scored import ScoredCompletion
from ..teacher.served import ServedRewardModel
from ..terms import Term


class RatioReward(WeightedSum):
    """Rewards what fine-tuning taught a model. Each token gets `log p_tuned − log p_base`. Training adds a KL penalty.

    Args:
        tuned: An induced reward, a model, or a name, folder or server's address. Only a reward's model and its view of
            the prompt are used: its `value` and `reduction` are not.
        base: The same for the model that it was tuned from, or any other.
    """

    def __init__(
        self, tuned: InducedRewardModel | Model | PathLike, base: InducedRewardModel | Model | PathLike
    ) -> None:
        self.tuned, self.base = _log_probability(tuned), _log_probability(base)
        super().__init__("ratio", [(1.0, self.tuned), (-1.0, self.base)])

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[TokenCredit]:
        """A `ScoredCompletion` for each row that the models tokenise alike. Its advantages are the rewards."""
        weights, parts = zip(
            *((w, part.score(prompts, completions, **columns)) for w, part in self._terms), strict=True
        )
        return [_added(weights, rows) for rows in zip(*parts, strict=True)]

    def as_terms(self, name: str, scoring: Scoring) -> list[Term]:
        """The tuned model does not count as a teacher, because the policy should surpass it rather than imitate it."""
        return [replace(term, kinds=frozenset({"ratio"})) for term in super().as_terms(name, scoring)]

    def _parts(self) -> Sequence[Any]:
        return [reward for _, reward in self._terms]

    @classmethod
    def _restore(cls, folder: Path, parts: list[Any], settings: dict[str, Any], **kwargs: Any) -> Reward:
        refuse_single_model_settings(kwargs)
        return cls(*parts)


def refuse_single_model_settings(settings: dict[str, Any]) -> None:
    for name in settings.keys() & {"value", "reduction"}:
        raise ValueError(f"{name} is a setting of a single model's reward. A ratio sums log-probabilities.")


def _log_probability(model: Any) -> InducedRewardModel:
    if is_url(model):
        model = ServedRewardModel(model)
    elif isinstance(model, str | os.PathLike):
        model = InducedRewardModel.from_pretrained(model)
    elif isinstance(model, Reward) and not isinstance(model, InducedRewardModel):
        raise ValueError(f"A ratio needs two language models, and {type(model).__name__} is not one.")
    reward = model if isinstance(model, InducedRewardModel) else InducedRewardModel(model)
    return reward.variant(value="logsumexp", reduction="sum")


def _added(weights: Sequence[float], rows: Sequence[TokenCredit]) -> TokenCredit:
    credits, first = [weight * np.array(row.credits) for weight, row in zip(weights, rows, strict=True)], rows[0]
    if not isinstance(first, ScoredCompletion) or any(row.spans != first.spans for row in rows):
        return TokenCredit(np.concatenate(credits).tolist(), [span for row in rows for span in row.spans])
    total = np.sum(credits, 0).tolist()
    return replace(first, credits=total, rewards=total, advantages=total)
