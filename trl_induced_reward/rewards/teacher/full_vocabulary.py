"""A frozen model's advantage for every token of the vocabulary, from its hidden states or its top tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compute.head import Head
from ...compute.language_model import LanguageModel
from ...functional import filled
from ...models.served import ServedModel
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
            logits = self.head(self.hidden[positions].to(device))
        return (logits if self.temperature == 1 else logits / self.temperature) - self.values[positions, None].to(
            device
        )


@dataclass(frozen=True)
class TopLogProbs:
    """The same for a served model. The tokens that it does not list share the mass that is left."""

    listed: Tensor  # [tokens, 2, k]: ids, and their log-probabilities
    vocabulary_size: int
    values: Tensor
    device: torch.device
    vocabulary: SharedVocabulary | None = None

    def __call__(self, positions: Tensor, log_probs: Tensor) -> Tensor:
        assert self.vocabulary
        table = filled(self.vocabulary.table(self._table(positions), log_probs), log_probs)
        return table - self.values[positions, None].to(self.device)

    def in_own_vocabulary(self, positions: Tensor) -> Tensor:
        table = self._table(positions)
        return filled(table, torch.zeros_like(table)) - self.values[positions, None].to(self.device)

    def _table(self, positions: Tensor) -> Tensor:
        ids, known = self.listed[positions].to(self.device).unbind(1)
        return known.new_full((len(positions), self.vocabulary_size), -torch.inf).scatter_(-1, ids.long(), known)


class Tables:
    """Makes one of the two records from a model's statistics."""

    def __init__(self, model: LanguageModel | ServedModel, scoring: Scoring, temperature: float = 1.0) -> None:
        self._size, self._scoring, self._temperature, self._head = model.vocabulary_size, scoring, temperature, None
        if isinstance(model, ServedModel):
            self.state_width: int = 2 * model.top_k + 2
        else:
            here = torch.empty(0, device=scoring.update_device).device
            self._head = model.head.apart(here, model.is_offloaded or model.head.device != here)
            self.state_width = model.config.hidden_size if model.separates_head else model.config.vocab_size

    def of(
        self, statistics: Sequence[TokenStatistics], vocabulary: SharedVocabulary | None = None
    ) -> HeadLogits | TopLogProbs:
        states = torch.cat([row.states for row in statistics if row.states is not None])
        values = torch.cat([row.values for row in statistics])
        if self._head:
            return HeadLogits(states, self._head, values, self._scoring, self._temperature, vocabulary)
        size = max(self._size, int(states[:, 0].max()) + 1)
        return TopLogProbs(states, size, values, self._scoring.update_device, vocabulary)
