"""The initial policy's log-probabilities, from which the trainer makes the KL penalty."""

from collections.abc import Sequence

import torch

from ..compute.language_model import LanguageModel
from ..compute.statistics import token_statistics
from ..protocols import Rollout, Scorer, Signals
from .scoring import Scoring
from .teacher.full_vocabulary import Tables

KL_PENALTY = "KL penalty"  # its name among the rewards' weights


class KLScorer(Scorer):
    def __init__(self, initial: LanguageModel, scoring: Scoring, temperature: float) -> None:
        self._initial, self._temperature, self._budget = initial, temperature, scoring.max_batch_tokens
        self._table = Tables(initial, scoring, temperature) if scoring.exact else None
        self.state_width = self._table.state_width if self._table else 0

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        rows = token_statistics(
            self._initial,
            [rollout.tokens for rollout in rollouts],
            max_batch_tokens=self._budget,
            keep_states=bool(self._table),
            temperature=self._temperature,
        )
        table = self._table.of(rows) if self._table else None
        return Signals(alternatives=table, taken=torch.cat([row.advantages for row in rows]))
