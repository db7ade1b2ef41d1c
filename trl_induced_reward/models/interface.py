"""What a reward or a trainer asks of a language model, whether it is in this process or on a server."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from ..protocols import Decoding, Ids, Sample, Tokens, TokenStatistics, View
from ..text.chat_settings import ChatSettings
from ..text.encoding import Encoder


class LocalOrServedModel(ABC):
    encoder: Encoder
    signature: dict[str, Any] | None = None  # what identifies weights that this process cannot read

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def vocabulary_size(self) -> int: ...

    @property
    @abstractmethod
    def checksum(self) -> str:
        """A text that identifies this model's weights."""

    @property
    @abstractmethod
    def state_width(self) -> int:
        """How many numbers `statistics` keeps for each token when it is asked for states."""

    @abstractmethod
    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        """Write a completion for each prompt, each from its own seed."""

    @abstractmethod
    def statistics(
        self, rows: Sequence[Tokens], value: str = "logsumexp", *, keep_states: bool = False, **options: Any
    ) -> list[TokenStatistics]:
        """Score each completion token. With `keep_states`, also keep what gives the scores of all other tokens."""

    @abstractmethod
    def next_token_choices(
        self, groups: Sequence[Sequence[Ids]], choices: Sequence[list[int]], max_batch_tokens: int | None = None
    ) -> dict[Ids, list[float]]:
        """For each sequence, return the likeliest next token's id, followed by the log-probability of each choice.

        A choice is a list of tokens, whose probabilities are added. The sequences of a group begin alike.
        """

    @abstractmethod
    def save_pretrained(self, folder: Path) -> None:
        """Write the tokenizer, with the weights or with what identifies them."""

    @property
    def server_settings(self) -> dict[str, Any]:
        """What a saved reward must record to reach this model again. A local model needs nothing."""
        return {}

    def head_on(self, device: torch.device) -> Any:
        """The `Head` that turns states into logits on `device`. None means that states list the likeliest tokens."""
        return None

    def is_copy_of(self, policy: nn.Module) -> bool:
        """Whether the model is known to have the policy's weights."""
        return False

    def with_view(self, view: View, chat_settings: ChatSettings | None = None) -> Self:
        """Return a model that shares these weights and reads rows in another way."""
        other = copy.copy(self)
        other.encoder = self.encoder.with_view(view, chat_settings)
        return other
