"""A trainer's `reward_funcs`, of whatever kinds, as named scorers with weights."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..protocols import Rollout, Scorer, Signals
from ..text.messages import plain, printable
from ..trl_internals import print_prompt_completions_sample
from .base import Reward, fingerprint, name_of, scorer_of
from .judges.classifier import ClassifierReward
from .scoring import Scoring
from .signals import SummedScorer


def listed(rewards: Any) -> list[Any]:
    return list(rewards) if isinstance(rewards, list | tuple) else [rewards]


class RewardMixture:
    """
    Attributes:
        scorers: By name. A penalty is among them: it trains the policy, and is no part of its score.
        total: The weighted sum of the rewards, which says what they are together and holds their state.
    """

    def __init__(
        self, rewards: Any, weights: Sequence[float] | None, scoring: Scoring, processing_classes: Any = None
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
        self.fingerprints = [[fingerprint(reward), w] for reward, w in zip(self.rewards, weights, strict=True)]
        self.weights = dict(zip(self.names, weights, strict=True))
        self.scorers = {n: scorer_of(n, reward, scoring) for n, reward in zip(self.names, self.rewards, strict=True)}
        self.total = SummedScorer([(self.weights[name], self.scorers[name]) for name in self.names])
        self.encoder, self._scoring = scoring.encoder, scoring

    def set_penalty(self, name: str, weight: float, scorer: Scorer | None) -> None:
        self.weights.pop(name, None)
        self.scorers.pop(name, None)
        if scorer:
            self.weights[name], self.scorers[name] = weight, scorer

    def verifiers(self) -> set[str]:
        """The rewards that say that they pass or fail a row or, if none does, the functions that say nothing."""
        kinds = {name: self.scorers[name].kinds - {"teacher", "own"} for name in self.names if self.weights[name] > 0}
        return {name for name in kinds if kinds[name] == {"verifier"}} or {
            name
            for name, reward in zip(self.names, self.rewards, strict=True)
            if kinds.get(name) == {"score"} and not (isinstance(reward, Reward) or hasattr(reward, "kind"))
        }

    def signals(self, rollouts: Sequence[Rollout], penalties: bool = True) -> dict[str, Signals]:
        with self._scoring.precision(self._scoring.device):
            return {name: self.scorers[name].signals(rollouts) for name in (self.scorers if penalties else self.names)}

    def scores(self, signals: Mapping[str, Signals]) -> dict[str, Tensor]:
        """Each reward's score for each rollout. NaN is none."""
        return {name: scores for name in self.names if (scores := signals[name].scores) is not None}

    def columns(self, signals: Mapping[str, Signals]) -> Iterator[tuple[str, Any]]:
        """What is logged, under TRL's names."""
        if scores := self.scores(signals):
            yield "reward", self._sum(scores)
        yield from ((f"rewards/{name}", column) for name, column in scores.items())
        yield from (column for own in signals.values() for column in own.metrics)

    def print(self, rollouts: Sequence[Rollout], signals: Mapping[str, Signals], count: int | None, step: int) -> None:
        scores, shown = self.scores(signals), rollouts[:count]
        totals = self._sum(scores) if scores else torch.zeros(len(rollouts))
        print_prompt_completions_sample(
            [printable(plain(rollout.row["prompt"])) for rollout in shown],
            [printable(rollout.text) for rollout in shown],
            {name: column.tolist() for name, column in scores.items()},
            (totals - totals.nanmean()).nan_to_num().tolist(),
            step,
            extra={n: [printable(str(value)) for value in column] for s in signals.values() for n, column in s.extras},
        )

    def _sum(self, scores: Mapping[str, Tensor]) -> Tensor:
        """As in TRL, over the rewards that judge a row. A row that none judges has no sum."""
        weighted = torch.stack([self.weights[name] * column.double() for name, column in scores.items()])
        return weighted.nansum(0).masked_fill(weighted.isnan().all(0), torch.nan)
