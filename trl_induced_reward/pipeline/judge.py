"""A reward applied to the rows of a file."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import sub
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from ..chat_settings import POLICY_SETTINGS
from ..data.judged import people_scores
from ..data.layouts import Row
from ..evaluation.agreement import accuracy, balanced_accuracy, correlation, spoiled, verdict
from ..evaluation.bootstrap import Interval
from ..rewards.base import is_dense
from ..rewards.scored import ScoredCompletion
from ..text import Text, as_messages, plain
from .reward_choice import open_ratio, open_reward

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ROWS_AT_ONCE = 256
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

    def scored(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Each row with its `score` and, from a dense reward, what each token earned."""
        for chunk in _chunks(rows, _ROWS_AT_ONCE):
            results = (self._reward.score if is_dense(self._reward) else self._reward)(**self._call(chunk))
            for row, result in zip(chunk, results, strict=True):
                if isinstance(result, ScoredCompletion):
                    added = {name: getattr(result, name) for name in ("score", "tokens", "rewards", "advantages")}
                else:
                    added = {"score": result} if isinstance(result, float) else {"score": result.score, **vars(result)}
                yield _with(row, added)
        self._count_truncated()

    def tokens(self, rows: Sequence[Row]) -> list[ScoredCompletion]:
        scored = self._reward.score(**self._call(rows)) if is_dense(self._reward) else [None]
        if not all(isinstance(row, ScoredCompletion) for row in scored):
            raise ValueError(
                "Only an induced reward, or a ratio with one tokenizer, has tokens and first choices to show."
            )
        return scored  # type: ignore[return-value]

    def reranked(self, groups: Iterable[Row], pairs: bool) -> Iterator[Row]:
        tied = 0
        for chunk in _chunks(groups, _ROWS_AT_ONCE // 8):
            scores = iter(self._scores([row for group in chunk for row in group["candidates"]]))
            for group in chunk:
                ranked = sorted(((next(scores), row) for row in group["candidates"]), key=lambda entry: -entry[0])
                (high, best), (low, worst) = ranked[0], ranked[-1]
                if not pairs:
                    lists = ("candidates", "completions", "chosen", "rejected")
                    yield _with({name: value for name, value in best.items() if name not in lists}, {"score": high})
                elif high > low and best["completion"] != worst["completion"]:
                    prompt = self._prompt(group)
                    chosen, rejected = (_like(prompt, row["completion"]) for row in (best, worst))
                    yield {
                        "prompt": prompt,
                        "chosen": chosen,
                        "rejected": rejected,
                        "score_chosen": high,
                        "score_rejected": low,
                    }
                else:
                    tied += 1
        if tied:
            logger.warning(f"{tied:,} prompts gave no pair, because no candidate scored below another.")
        self._count_truncated()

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

    def _scores(self, rows: Sequence[Row], completions: Sequence[Text] | None = None) -> list[float]:
        call = self._call(rows)
        return self._reward(**{**call, "completions": completions or call["completions"]})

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


def _with(row: Row, added: Row) -> Row:
    """The row with new columns. One of its own that has such a name is kept as `original_<name>`."""
    for name in added.keys() & row.keys():
        row = _with({k: v for k, v in row.items() if k != name}, {f"original_{name}": row[name]})
    return {**row, **added}


def _like(prompt: Text, completion: Text) -> Text:
    return plain(completion) if isinstance(prompt, str) else as_messages(completion, "assistant")
