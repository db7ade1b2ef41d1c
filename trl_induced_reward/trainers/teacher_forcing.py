"""Teacher forcing, or supervised fine-tuning: it trains on the references and gives each token the weight 1."""

from dataclasses import dataclass
from functools import wraps
from typing import Any

from ..rollouts.batch import Batch
from .base import TokenTrainer
from .config import TokenTrainerConfig, setting


@dataclass
class TeacherForcingConfig(TokenTrainerConfig):
    """The shared settings, with label smoothing on by default as in the thesis (Hao, 2023)."""

    learning_rates = (3e-4, 6e-4)

    label_smoothing_factor: float = setting(
        0.1, "The share of each target's probability that is spread over the vocabulary."
    )


class TeacherForcingTrainer(TokenTrainer):
    """Fine-tunes a causal or encoder-decoder model to write each row's `completion` after its `prompt`."""

    config_class = TeacherForcingConfig
    _name = "Teacher forcing"
    _tag_names = ["trl", "teacher-forcing"]  # noqa: RUF012

    @wraps(TokenTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._configure()

    def collect(self, step: int) -> Batch:
        return Batch.for_likelihood(self._references(self._own_rows(step)))
