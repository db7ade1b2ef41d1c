"""A frozen model's advantage for every token of the vocabulary, from its hidden states or its top tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compute.head import Head
from ...devices import take_rows
from ...functional import filled
from ...models.interface import LocalOrServedModel
from ...protocols import TokenStatistics
from ...text.vocabularies import SharedVocabulary
from ..scoring import Scoring


@dataclass(frozen=True)
class HeadLogits:
    """`A(s, ·) = head(hidden) − V(s)`. Without a `vocabulary`, the model has the policy's."""

    hidden: Tensor  # [tokens, width]
    head: Head
    values: Tensor  # [tokens]
    scoring: Scoring
    temperature: float = 1.0
    vocabulary: SharedVocabulary | None = None

    def __call__(self, positions: Tensor, log_probs: Tensor) -> Tensor:
        advantages = self.in_own_vocabulary(positions)
        return self.vocabulary.table(advantages, log_probs) if self.vocabulary else advantages

    def in_own_vocabulary(self, positions: Tensor) -> Tensor:
        device = self.scoring.update_device
        with self.scoring.precision(device):
            logits = self.head(take_rows(self.hidden, positions, device))
        values = take_rows(self.values, positions, device)[:, None]
        return (logits if self.temperature == 1 else logits / self.temperature) - values


@dataclass(frozen=True)
class TopLogProbs:
    """A served model's advantages. The tokens that it does not list share the remaining probability."""

    listed: Tensor  # [tokens, 2, k]: ids, and their log-probabilities
    vocabulary_size: int
    values: Tensor
    device: torch.device
    vocabulary: SharedVocabulary | None = None

    def __call__(self, positions: Tensor, log_probs: Tensor) -> Tensor:
        assert self.vocabulary
        table = filled(self.vocabulary.table(self._table(positions), log_probs), log_probs)
        return table - take_rows(self.values, positions, self.device)[:, None]

    def in_own_vocabulary(self, positions: Tensor) -> Tensor:
        table = self._table(positions)
        return filled(table, torch.zeros_like(table)) - take_rows(self.values, positions, self.device)[:, None]

    def _table(self, positions: Tensor) -> Tensor:
        ids, known = take_rows(self.listed, positions, self.device).unbind(1)
        return known.new_full((len(positions), self.vocabulary_size), -torch.inf).scatter_(-1, ids.long(), known)


class Tables:
    """Turns a model's statistics into `HeadLogits` or, for a served model, `TopLogProbs`."""

    def __init__(self, model: LocalOrServedModel, scoring: Scoring, temperature: float = 1.0) -> None:
        self._size, self._scoring, self._temperature = model.vocabulary_size, scoring, temperature
        self._head, self.state_width = model.head_on(scoring.update_device), model.state_width

    def of(
        self, statistics: Sequence[TokenStatistics], vocabulary: SharedVocabulary | None = None
    ) -> HeadLogits | TopLogProbs:
        states = torch.cat([row.states for row in statistics if row.states is not None])
        values = torch.cat([row.values for row in statistics])
        if self._head:
            return HeadLogits(states, self._head, values, self._scoring, self._temperature, vocabulary)
        size = max(self._size, int(states[:, 0].max()) + 1)
        return TopLogProbs(states, size, values, self._scoring.update_device, vocabulary)
