"""A reward applied to the rows of a file."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import sub
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from ..data.judged import people_scores, with_columns
from ..data.rows import Placed, Row, place_of
from ..evaluation.agreement import accuracy, balanced_accuracy, correlation, spoiled, verdict
from ..evaluation.bootstrap import Interval
from ..protocols import Text
from ..rewards.base import is_dense
from ..rewards.teacher.scored import ScoredCompletion
from ..text.chat_settings import POLICY_SETTINGS
from ..text.messages import as_messages, plain
from .opening import open_ratio, open_reward

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ROWS_AT_ONCE = 128
_NOT_COLUMNS = {"prompt", "completion", "prompts", "completions", "self", "trainer_state", POLICY_SETTINGS}
_NOT_COLUMNS |= {"completion_ids", "completion_mask", "completion_truncated"}


class Findings(NamedTuple):
    figures: dict[str, dict[str, Interval]]
    balanced_accuracy: Interval | None
    verdict: str


class FileJudge:
    def __init__(self, model: str, chat: bool, base_model: str | None = None, **settings: Any) -> None:
        self._reward: Any = (
            open_reward(model, **settings) if base_model is None else open_ratio(model, base_model, **settings)
        )
        self._chat = chat

    def scored(self, rows: Iterable[Row], tokens: bool = True) -> Iterator[Row]:
        """Each row with its `score` and, from a dense reward, each token's reward."""
        dense = tokens and is_dense(self._reward)
        for chunk in _chunks(rows, _ROWS_AT_ONCE):
            for row, result in zip(
                chunk, self._results(chunk, self._reward.score if dense else self._reward), strict=True
            ):
                if isinstance(result, ScoredCompletion):
                    added = {name: getattr(result, name) for name in ("score", "tokens", "rewards", "advantages")}
                else:
                    added = {"score": result.score, **vars(result)} if dense else {"score": result}
                yield with_columns(row, added)
        self._count_truncated()

    def tokens(self, rows: Sequence[Row]) -> list[ScoredCompletion]:
        scored = list(self._results(rows, self._reward.score)) if is_dense(self._reward) else [None]
        if not all(isinstance(row, ScoredCompletion) for row in scored):
            raise ValueError(
                "Only an induced reward, or a ratio with one tokenizer, has tokens and first choices to show."
            )
        return scored  # type: ignore[return-value]

    def checked(self, rows: Sequence[Row], source: str) -> Findings:
        """Agreement with people where the rows record it, and how often a completion beats its spoiled versions."""
        paired = "chosen" in rows[0]
        people = people_scores(rows, source) if not paired and "score" in rows[0] else None
        good = [row["chosen" if paired else "completion"] for row in rows]
        scores, lengths, figures = self._scores(rows, good), [len(plain(text)) for text in good], {}
        agreement = balanced = None
        if paired:
            bad = [row["rejected"] for row in rows]
            rivals, others = self._scores(rows, bad), [len(plain(text)) for text in bad]
            agreement, asked = accuracy(scores, rivals), [plain(row["prompt"]) for row in rows]
            balanced = balanced_accuracy(list(map(sub, scores, rivals)), list(map(sub, lengths, others)), asked)
            figures["Accuracy on the preferences, percent"] = {
                "the reward": agreement,
                "the longer one wins": accuracy(lengths, others),
            }
        for name, ranks in (("Pearson", False), ("Spearman", True)) if people else ():
            agreement = correlation(scores, people or (), ranks)
            figures[f"{name} correlation with the scores"] = {
                "the reward": agreement,
                "length": correlation(lengths, people or (), ranks),
            }
        tricks = {}
        for name, texts in tqdm(spoiled([row["prompt"] for row in rows], good).items(), unit="trick", disable=None):
            if differ := [i for i, text in enumerate(texts) if text != plain(good[i])]:
                rivals = self._scores([rows[i] for i in differ], [texts[i] for i in differ])
                tricks[name] = accuracy([scores[i] for i in differ], rivals)
        figures["How often a completion beats a spoiled version, percent"] = tricks
        self._count_truncated()
        if paired and balanced is None:
            logger.warning("Length alone decides all these pairs, so they cannot show what else the reward knows.")
        return Findings(figures, balanced, verdict(balanced if paired else agreement, 50 if paired else 0, tricks))

    def _scores(self, rows: Sequence[Row], completions: Sequence[Text]) -> list[float]:
        changed = [Placed(row, completion=text) for row, text in zip(rows, completions, strict=True)]
        for number, (new, row) in enumerate(zip(changed, rows, strict=True), 1):
            new.place = place_of(row, number)
        return list(self._results(changed, self._reward))

    def _results(self, rows: Sequence[Row], judge: Callable[..., Any]) -> Iterator[Any]:
        """If the rows fail together, halves are tried, until the first bad one can be named."""
        try:
            results = judge(**self._call(rows))
        except ValueError as error:
            if len(rows) == 1:
                raise ValueError(f"{place_of(rows[0], 1)}: {error}") from error
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                yield from self._results(half, judge)
            return
        for number, (row, result) in enumerate(zip(rows, results, strict=True), 1):
            if not math.isfinite(score := sum(result.credits) if hasattr(result, "credits") else result):
                raise ValueError(
                    f"{place_of(row, number)}: the score is {score}. The model's weights are damaged, or it overflows "
                    "in this dtype: try float32 or bfloat16."
                )
            yield result

    def _call(self, rows: Sequence[Row]) -> dict[str, Any]:
        names = {name for row in rows for name in row} - _NOT_COLUMNS
        columns = {name: [row.get(name) for row in rows] for name in names}
        return {
            **columns,
            "prompts": [self._prompt(row) for row in rows],
            "completions": [row.get("completion") for row in rows],
        }

    def _prompt(self, row: Row) -> Text:
        return as_messages(row["prompt"]) if self._chat else row["prompt"]

    def _count_truncated(self) -> None:
        if cut := getattr(self._reward, "truncated_prompts", 0):
            logger.warning(f"{cut:,} prompts were cut to fit the model.")


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
