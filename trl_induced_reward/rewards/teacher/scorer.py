"""Scorers for an induced reward. One reads the sampled token ids, and one reads their text with another tokenizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...compute.language_model import LanguageModel
from ...functional import induced_rewards
from ...protocols import Rollout, Row, Scorer, Signals, Tokens, TokenStatistics
from ...text.tool_calls import read_episode
from ...text.vocabularies import SharedVocabulary
from ..adapters.scorers import DenseScorer
from ..scoring import Scoring
from .full_vocabulary import Tables


class AlignedScorer(DenseScorer):
    """Scores with a teacher that has another tokenizer, when `exact_term` is off. Only sampled tokens get rewards."""

    likelihood_weight = 1.0

    def __init__(self, name: str, reward: Any, model: LanguageModel, scoring: Scoring) -> None:
        super().__init__(name, reward, scoring)
        self._model = model
        self.field = "rewards" if scoring.raw else "advantages"

    def teachers(self, row: Row | None = None) -> list[Any]:
        return [self._model]


class InducedScorer(Scorer):
    likelihood_weight = 1.0

    def __init__(
        self,
        model: LanguageModel,
        statistics: Callable[..., list[TokenStatistics]],
        credits: Callable[..., list[list[float]]],
        scoring: Scoring,
        vocabulary: SharedVocabulary,
    ) -> None:
        self._model, self._statistics, self._credits, self._raw = model, statistics, credits, scoring.raw
        self._vocabulary = vocabulary
        if model.encoder.view == scoring.encoder.view and scoring.policy and model.is_copy_of(scoring.policy):
            self.kinds = frozenset({"own"})
        self._table = Tables(model, scoring) if scoring.exact else None
        self.state_width = self._table.state_width if self._table else 0

    def teachers(self, row: Row | None = None) -> list[Any]:
        return [self._model]

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        tokens = [self._read(rollout) for rollout in rollouts]
        value = {"value": "logsumexp"} if self.gives_log_probs else {}
        rows = self._statistics(tokens, keep_states=bool(self._table), log_probs=True, **value)
        credits = self._credits([rollout.row for rollout in rollouts], tokens, rows)
        scores = torch.tensor([sum(shares) for shares in credits], dtype=torch.float64)
        rewards = torch.cat([induced_rewards(row.taken, row.values) if self._raw else row.advantages for row in rows])
        gaps = [r.log_probs - row.log_probs for r, row in zip(rollouts, rows, strict=True) if row.log_probs is not None]
        metrics = () if "own" in self.kinds else (("kl/teacher", gaps),)
        if self._table is None:
            return Signals(scores, sampled=rewards, metrics=metrics)
        return Signals(scores, alternatives=self._table.of(rows, self._vocabulary), taken=rewards, metrics=metrics)

    def _read(self, rollout: Rollout) -> Tokens:
        """The sampled ids, after this model's own rendering of the prompt and of any tools' results."""
        row, size = rollout.row, self._model.vocabulary_size
        replies = [self._vocabulary.read(row, turn.completion, size) for turn in rollout.tokens.turns]
        return read_episode(self._model.encoder, row, rollout.episode.messages if rollout.episode else [], replies)
