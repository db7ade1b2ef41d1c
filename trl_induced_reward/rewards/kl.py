"""The KL penalty toward the initial policy, as one more dense reward: `log π_initial − log π`."""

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
        tokens = [rollout.tokens for rollout in rollouts]
        rows = token_statistics(
            self._initial,
            tokens,
            max_batch_tokens=self._budget,
            keep_states=bool(self._table),
            temperature=self._temperature,
        )
        divergences = [rollout.log_probs - row.advantages for rollout, row in zip(rollouts, rows, strict=True)]
        metrics = (("kl", [row.tolist() for row in divergences]),)
        if self._table is None:
            return Signals(sampled=-torch.cat(divergences), metrics=metrics)
        taken = torch.cat([row.advantages for row in rows])
        return Signals(alternatives=self._table.of(rows), taken=taken, entropy_coef=1.0, metrics=metrics)
