"""Teacher forcing: the references, each token with weight 1."""

from dataclasses import dataclass

from .base import Example, TokenTrainer
from .config import TokenTrainerConfig, setting


@dataclass
class TeacherForcingConfig(TokenTrainerConfig):
    """The shared settings, with the thesis's label smoothing."""

    learning_rate: float = setting(3e-4, "The peak learning rate.")
    label_smoothing_factor: float = setting(0.1, "The share of each target spread over the whole vocabulary.")


class TeacherForcingTrainer(TokenTrainer):
    """The first stage, for causal and encoder-decoder models: learn each `completion` from its `prompt`."""

    config_class = TeacherForcingConfig
    _name = "Teacher forcing"
    _tag_names = ["trl", "teacher-forcing"]  # noqa: RUF012

    def _examples(self, step: int) -> list[Example]:
        return self._references(self._own_rows(step))
