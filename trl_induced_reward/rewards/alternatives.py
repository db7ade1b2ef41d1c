"""A frozen model's advantage for every token of the vocabulary, computed again from its buffered hidden states."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..models.language_model import LanguageModel
from ..models.statistics import TokenStatistics
from .scoring import Scoring


class HeadTable:
    def __init__(self, model: LanguageModel, scoring: Scoring, temperature: float = 1.0) -> None:
        here = torch.empty(0, device=scoring.update_device).device
        self._head = model.head.apart(here, own_weights=model.resting_device is not None or model.device != here)
        self._scoring, self._temperature = scoring, temperature
        self._stops = model.encoder.stops_for(scoring.encoder)
        self.state_width: int = model.config.hidden_size if model.separates_head else model.config.vocab_size

    def over(self, statistics: Sequence[TokenStatistics]) -> Callable[[Tensor, Tensor], Tensor]:
        hidden = torch.cat([row.states for row in statistics if row.states is not None])
        values = torch.cat([row.values for row in statistics])

        def alternatives(states: Tensor, log_probs: Tensor) -> Tensor:
            device, width = log_probs.device, log_probs.shape[-1]
            with self._scoring.precision(device):
                logits = self._head(hidden[states].to(device))
            tempered = logits if self._temperature == 1 else logits / self._temperature
            advantages = tempered - values[states, None].to(device)
            if self._stops:
                advantages[:, list(self._stops)] = advantages[:, list(self._stops.values())]
            if (missing := width - advantages.shape[-1]) > 0:  # the policy has more padding rows, which no text uses
                return torch.cat([advantages, advantages.amin(-1, True).expand(-1, missing)], -1)
            return advantages[:, :width]

        return alternatives
