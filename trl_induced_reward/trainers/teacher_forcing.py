"""Teacher forcing: the references, each token with weight 1."""

from dataclasses import dataclass
from functools import wraps
from typing import Any

from ..rollouts.batch import Batch
from .base import TokenTrainer
from .config import TokenTrainerConfig, setting


@dataclass
class TeacherForcingConfig(TokenTrainerConfig):
    """The shared settings, with the thesis's label smoothing."""

    learning_rates = (3e-4, 6e-4)

    label_smoothing_factor: float = setting(0.1, "The share of each target spread over the whole vocabulary.")


class TeacherForcingTrainer(TokenTrainer):
    """The first stage, for causal and encoder-decoder models: learn each `completion` from its `prompt`."""

    config_class = TeacherForcingConfig
    _name = "Teacher forcing"
    _tag_names = ["trl", "teacher-forcing"]  # noqa: RUF012

    @wraps(TokenTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._configure()

    def collect(self, step: int) -> Batch:
        return Batch.for_likelihood(self._references(self._own_rows(step)))
