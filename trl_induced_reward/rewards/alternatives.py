"""A frozen model's advantage for every token of the vocabulary, computed again from its buffered hidden states."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..models.language_model import LanguageModel
from ..models.statistics import TokenStatistics
from ..models.vocabularies import SharedVocabulary
from .scoring import Scoring


class HeadTable:
    def __init__(self, model: LanguageModel, scoring: Scoring, temperature: float = 1.0) -> None:
        here = torch.empty(0, device=scoring.update_device).device
        self._head = model.head.apart(here, own_weights=model.resting_device is not None or model.device != here)
        self._scoring, self._temperature = scoring, temperature
        self.state_width: int = model.config.hidden_size if model.separates_head else model.config.vocab_size

    def advantages(self, statistics: Sequence[TokenStatistics]) -> Callable[[Tensor], Tensor]:
        """From some states' numbers to `A(s, ·)` in the model's own vocabulary."""
        hidden = torch.cat([row.states for row in statistics if row.states is not None])
        values, device = torch.cat([row.values for row in statistics]), self._scoring.update_device

        def at(states: Tensor) -> Tensor:
            with self._scoring.precision(device):
                logits = self._head(hidden[states].to(device))
            return (logits if self._temperature == 1 else logits / self._temperature) - values[states, None].to(device)

        return at

    def over(
        self, statistics: Sequence[TokenStatistics], vocabulary: SharedVocabulary | None = None
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The same as a scorer's `alternatives`. Without a `vocabulary`, the model is a copy of the policy."""
        at = self.advantages(statistics)
        return lambda states, log_probs: vocabulary.table(at(states), log_probs) if vocabulary else at(states)
