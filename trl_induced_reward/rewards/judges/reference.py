"""A sequence metric against references as a reward: the online baseline of GOLD (Pang and He)."""

from collections.abc import Sequence
from typing import Any

from ...evaluation.sentences import sentence_metric
from ...protocols import Text
from ...text.messages import answer, naming_row
from ..base import Reward

_METRICS = ("bleu", "chrf", "rouge1", "rouge2", "rougeL")


class ReferenceReward(Reward):
    """Scores each completion from 0 to 1 by its sentence BLEU, chrF or ROUGE against the row's reference.

    Args:
        metric: `"bleu"`, `"chrf"`, `"rouge1"`, `"rouge2"` or `"rougeL"`.
        column: The column that holds the references. Our trainers pass a data set's `completion` column under the name
            `reference`. TRL's trainers drop that column, so rename it to `reference` for them.
    """

    def __init__(self, metric: str = "bleu", column: str = "reference") -> None:
        if metric not in _METRICS:
            raise ValueError(f"metric must be one of {', '.join(_METRICS)}, not {metric!r}.")
        super().__init__(metric)
        self.metric, self.column = metric, column

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        if self.column not in columns:
            raise ValueError(f"ReferenceReward needs references in a column named {self.column!r}.")
        measure, scores = sentence_metric(self.metric), []
        for index, (completion, reference) in enumerate(zip(completions, columns[self.column], strict=True)):
            with naming_row(index, prompts):
                scores.append(measure(answer(completion), answer(reference)))
        return scores

    def _settings(self) -> dict[str, Any]:
        return {"metric": self.metric, "column": self.column}
