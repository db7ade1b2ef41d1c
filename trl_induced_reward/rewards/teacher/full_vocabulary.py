"""A frozen model's advantage for every token of the vocabulary, from its buffered hidden states or top tokens."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...compute.language_model import LanguageModel
from ...functional import filled
from ...models.served import ServedModel
from ...protocols import TokenStatistics
from ...text.vocabularies import SharedVocabulary
from ..scoring import Scoring


class HeadTable:
    def __init__(self, model: LanguageModel, scoring: Scoring, temperature: float = 1.0) -> None:
        here = torch.empty(0, device=scoring.update_device).device
        self._head = model.head.apart(here, model.comes_and_goes or model.head.device != here)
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


class TopTable:
    """The same for a served model. The tokens that it does not list share the mass that is left."""

    def __init__(self, model: ServedModel, scoring: Scoring) -> None:
        self._size, self._device, self.state_width = model.vocabulary_size, scoring.update_device, 2 * model.top_k + 2

    def advantages(self, statistics: Sequence[TokenStatistics]) -> Callable[[Tensor], Tensor]:
        return self._completed(statistics, lambda listed: filled(listed, torch.zeros_like(listed)))

    def over(
        self, statistics: Sequence[TokenStatistics], vocabulary: SharedVocabulary
    ) -> Callable[[Tensor, Tensor], Tensor]:
        return self._completed(statistics, lambda listed, own: filled(vocabulary.table(listed, own), own))

    def _completed(
        self, statistics: Sequence[TokenStatistics], complete: Callable[..., Tensor]
    ) -> Callable[..., Tensor]:
        tops = torch.cat([row.states for row in statistics if row.states is not None])
        values, size = torch.cat([row.values for row in statistics]), max(self._size, int(tops[:, 0].max()) + 1)

        def at(states: Tensor, *policy: Tensor) -> Tensor:
            ids, known = tops[states].to(self._device).unbind(1)
            listed = known.new_full((len(states), size), -torch.inf).scatter_(-1, ids.long(), known)
            return complete(listed, *policy) - values[states, None].to(self._device)

        return at


def table_of(model: LanguageModel | ServedModel, scoring: Scoring) -> HeadTable | TopTable:
    return TopTable(model, scoring) if isinstance(model, ServedModel) else HeadTable(model, scoring)
