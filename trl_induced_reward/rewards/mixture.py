"""A trainer's `reward_funcs`, of whatever kinds, as named scorers with weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ..compute.language_model import LanguageModel
from ..protocols import Rollout, Scorer, Signals
from .base import details, fingerprint, name_of, scorer_of
from .judges.classifier import ClassifierReward
from .scoring import Scoring
from .signals import weighted_sum
from .teacher.induced import InducedRewardModel


def listed(rewards: Any) -> list[Any]:
    return list(rewards) if isinstance(rewards, list | tuple) else [rewards]


class RewardMixture:
    def __init__(
        self,
        rewards: Any,
        weights: Sequence[float] | None,
        scoring: Scoring,
        processing_classes: Any = None,
    ) -> None:
        given = listed(rewards)
        tokenizers = processing_classes if isinstance(processing_classes, list) else [processing_classes] * len(given)
        weights = [1.0] * len(given) if weights is None else weights
        if not given or len(weights) != len(given) or len(tokenizers) != len(given):
            raise ValueError(
                f"There are {len(given)} rewards, {len(weights)} reward_weights and {len(tokenizers)} "
                "reward_processing_classes. They must be as many, and at least one."
            )
        self.rewards = [
            ClassifierReward(reward, tokenizer, scoring.device) if isinstance(reward, str | nn.Module) else reward
            for reward, tokenizer in zip(given, tokenizers, strict=True)
        ]
        names = [name_of(reward) for reward in self.rewards]
        self.names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]
        self.fingerprints = [fingerprint(reward) for reward in self.rewards]
        self.details = [details(reward) for reward in self.rewards]
        self.weights = dict(zip(self.names, weights, strict=True))
        self.scorers = {n: scorer_of(n, reward, scoring) for n, reward in zip(self.names, self.rewards, strict=True)}
        self._scoring = scoring

    def add_penalty(self, name: str, weight: float, scorer: Scorer) -> None:
        """A further scorer, which trains the policy and does not judge it."""
        self.weights[name], self.scorers[name] = weight, scorer

    def total(self, attribute: str) -> float:
        """The weighted sum of one of the scorers' numbers, over the rewards."""
        return sum(self.weights[name] * getattr(self.scorers[name], attribute) for name in self.names)

    @property
    def teacher_weight(self) -> float:
        return self.total("likelihood_weight") - self.total("own_weight")

    def teacher(self) -> LanguageModel | None:
        """The first reward that is another language model than the policy."""
        for name, reward in zip(self.names, self.rewards, strict=True):
            if isinstance(reward, InducedRewardModel) and self.weights[name] > 0 and not self.scorers[name].own_weight:
                return reward.language_model
        return None

    def signals(self, rollouts: Sequence[Rollout], penalties: bool = True) -> dict[str, Signals]:
        with self._scoring.precision(self._scoring.device):
            return {name: self.scorers[name].signals(rollouts) for name in (self.scorers if penalties else self.names)}

    def scores(self, signals: Mapping[str, Signals]) -> dict[str, list[float]]:
        """Each rollout's scores by their names in TRL's logs: each reward's own, and the weighted sum."""
        total = weighted_sum((self.weights[name], signals[name]) for name in self.names).scores
        own = {f"rewards/{name}": s.scores.tolist() for name, s in signals.items() if s.scores is not None}
        return own if total is None else {"reward": total.nan_to_num().tolist(), **own}
