"""Applies a reward to the rows of a file, for `score`, `rerank`, `filter`, `check` and `show`."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from operator import sub
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from ..data.choosing import TRUNCATED
from ..data.journal import Conditions
from ..data.judged import people_scores, with_columns
from ..data.rows import Placed, Row, place_of
from ..evaluation.agreement import accuracy, balanced_accuracy, correlation, spoiled, verdict
from ..evaluation.bootstrap import Interval
from ..protocols import Text
from ..rewards.base import fingerprint, is_dense
from ..rewards.judges.judge import JudgeReward
from ..rewards.teacher.scored import JudgedCompletion, ScoredCompletion
from ..rewards.teacher.served import require_same_servers, server_signatures
from ..text.chat_settings import POLICY_SETTINGS
from ..text.messages import as_messages, plain
from .questions import QuestionCheck
from .rewards import open_reward

logger = logging.getLogger(__name__)

T = TypeVar("T")
Judge = Callable[..., Any]  # a reward, or its `score`

_ROWS_AT_ONCE = 128
_NOT_COLUMNS = {"prompt", "completion", "prompts", "completions", "self", "trainer_state", POLICY_SETTINGS}
_NOT_COLUMNS |= {"completion_ids", "completion_mask", "completion_truncated"}


class Findings(NamedTuple):
    figures: dict[str, dict[str, Interval]]
    balanced_accuracy: Interval | None
    verdict: str
    rows: int  # those that the reward judged
    truncated: list[str]  # the places of the rows whose prompt was cut to fit the model


class FileJudge:
    def __init__(self, model: str, chat: bool, **flags: Any) -> None:
        self._reward = open_reward(model, **flags)
        self._chat = chat
        self._truncated: dict[str, None] = {}  # the places of the rows whose prompt was cut, in order

    def conditions(self, settings: object) -> Conditions:
        """What must stay the same for finished rows to be reused: the settings, and the reward's actual weights."""

        def same_servers(signatures: list[Any]) -> bool:
            try:
                require_same_servers([self._reward], signatures)
            except ValueError:
                return False
            return True

        return Conditions((settings, fingerprint(self._reward)), server_signatures([self._reward]), same_servers)

    def announce(self, completions: int, own_questions: int) -> None:
        """Print how many requests a hosted judge will send, if a row's rubric has up to `own_questions` questions."""
        if isinstance(self._reward, JudgeReward):
            self._reward.announce(completions, len(self._reward.questions) + own_questions)

    def scored(self, rows: Iterable[Row], tokens: bool = True) -> Iterator[Row]:
        """Add a `score` to each row, and token rewards if the reward is dense. An unjudged row's score is None."""
        dense, unjudged = tokens and is_dense(self._reward), 0
        judge = self._reward.score if dense else self._reward
        for chunk in _chunks(rows, _ROWS_AT_ONCE):
            for row, (result, truncated) in zip(chunk, self._results(chunk, judge), strict=True):
                if isinstance(result, ScoredCompletion):
                    added = {name: getattr(result, name) for name in ("score", "tokens", "rewards", "advantages")}
                elif isinstance(result, JudgedCompletion):
                    sentences = [result.text[start:end] for start, end in result.spans]
                    added = {"score": result.score, "answers": result.answers}
                    added |= {"sentences": sentences, "rewards": result.credits}
                else:
                    added = {"score": result.score, **vars(result)} if dense and result else {"score": result}
                if truncated or TRUNCATED in row:  # replace a mark that an earlier run left
                    added[TRUNCATED] = truncated
                unjudged += result is None
                yield with_columns(row, added)
        self._report(unjudged)
        self._report_usage()

    def tokens(self, rows: Sequence[Row]) -> list[tuple[str, ScoredCompletion | JudgedCompletion]]:
        """The prompt and the scored tokens or sentences of each row that the reward judges."""
        refusal = "Only an induced reward, a ratio with one tokenizer or a judge has tokens or sentences to show."
        if not is_dense(self._reward):
            raise ValueError(refusal)
        shown: list[tuple[str, ScoredCompletion | JudgedCompletion]] = []
        for row, (result, truncated) in zip(rows, self._results(rows, self._reward.score), strict=True):
            if isinstance(result, ScoredCompletion | JudgedCompletion):
                shown.append((("[cut to fit the model] " if truncated else "") + plain(row["prompt"]), result))
            elif result is not None:
                raise ValueError(refusal)
        self._report(len(rows) - len(shown))
        self._report_usage()
        return shown

    def checked(self, given: Sequence[Row]) -> Findings:
        """Agreement with people where the rows record it, and how often a completion beats its spoiled versions."""
        paired = "chosen" in given[0]
        people = people_scores(given) if not paired and "score" in given[0] else None
        questions = QuestionCheck(self._reward, given, people) if isinstance(self._reward, JudgeReward) else None
        sides = ("chosen", "rejected") if paired else ("completion",)
        if questions:
            questions.announce(len(sides))
        ask = self._reward.judge if questions else self._reward
        results = [self._scores(given, [row[side] for row in given], judge=ask) for side in sides]
        by_side = [[getattr(result, "score", result) for result in side] for side in results]
        judged = [i for i, found in enumerate(zip(*by_side, strict=True)) if None not in found]
        if not judged:
            raise ValueError("The reward judged none of the rows.")
        rows, people = [given[i] for i in judged], people and [people[i] for i in judged]
        scores, rivals = ([side[i] for i in judged] for side in (by_side[0], by_side[-1]))
        good = [row["chosen" if paired else "completion"] for row in rows]
        lengths, figures = [len(plain(text)) for text in good], {}
        agreement = balanced = None
        if paired:
            others = [len(plain(row["rejected"])) for row in rows]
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
        chance, honest = 50 if paired else 0, list(range(len(rows)))
        if questions:
            # A spoiled completion is compared only with completions that people found good.
            honest = [place for place, i in enumerate(judged) if questions.is_good(i)]
            if labelled := questions.ranking(by_side[0]):
                agreement, chance = labelled, 50
                figures["How often a good completion ranks above a bad one, percent"] = {"the reward": labelled}
        self._report(len(given) - len(rows))
        truncated, tricks = list(self._truncated), {}
        for name, texts in tqdm(spoiled([row["prompt"] for row in rows], good).items(), unit="trick", disable=None):
            differ = [i for i in honest if texts[i] != plain(good[i])]
            rivals = self._scores([rows[i] for i in differ], [texts[i] for i in differ], strict=False)
            if unscored := rivals.count(None):
                logger.warning(f"The trick {name!r} leaves out {unscored:,} rows, which the reward cannot score.")
            if both := [(scores[i], rival) for i, rival in zip(differ, rivals, strict=True) if rival is not None]:
                tricks[name] = accuracy([score for score, _ in both], [rival for _, rival in both])
        figures["How often a completion beats a spoiled version, percent"] = tricks
        if paired and balanced is None:
            logger.warning("Length alone decides all these pairs, so they cannot show what else the reward knows.")
        agreement = balanced if paired else agreement
        if questions:
            tables, sentence = questions.findings(
                results, partial(self._scores, strict=False), agreement, chance, tricks
            )
        else:
            tables, sentence = {}, verdict(agreement, chance, tricks)
        self._report_usage()
        return Findings(figures | tables, balanced, sentence, len(rows), truncated)

    def _scores(
        self, rows: Sequence[Row], completions: Sequence[Text], strict: bool = True, judge: Judge | None = None
    ) -> list[Any]:
        changed = [
            Placed({**row, "completion": text}, place_of(row, number))
            for number, (row, text) in enumerate(zip(rows, completions, strict=True), 1)
        ]
        chunks = _chunks(changed, _ROWS_AT_ONCE)
        return [score for chunk in chunks for score, _ in self._results(chunk, judge or self._reward, strict)]

    def _results(self, rows: Sequence[Row], judge: Judge, strict: bool = True) -> Iterator[tuple[Any, bool]]:
        """Each row's result, and whether its prompt was truncated.

        When a batch fails, it is halved until the bad row is alone. With `strict`, the error then names that row.
        Otherwise the row's result is None.
        """
        try:
            results, cuts = self._ask(rows, judge)
        except ValueError as error:
            if len(rows) > 1:
                for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                    yield from self._results(half, judge, strict)
            elif strict:
                raise ValueError(f"{place_of(rows[0], 1)}: {error}") from error
            else:
                yield None, False
            return
        truncated = self._find_truncated(rows, judge, cuts)
        for index, (row, result) in enumerate(zip(rows, results, strict=True)):
            score = sum(result.credits) if hasattr(result, "credits") else result
            if score is not None and not math.isfinite(score):
                raise ValueError(
                    f"{place_of(row, index + 1)}: the score is {score}. The model's weights are damaged, or it "
                    "overflows in this dtype: try float32 or bfloat16."
                )
            if index in truncated:
                self._truncated[place_of(row, index + 1)] = None
            yield result, index in truncated

    def _ask(self, rows: Sequence[Row], judge: Judge) -> tuple[Sequence[Any], int]:
        """The rows' results, and the number of truncations that the reward made for them."""
        before = getattr(self._reward, "truncated_prompts", 0)
        results = judge(**self._call(rows))
        return results, getattr(self._reward, "truncated_prompts", 0) - before

    def _find_truncated(self, rows: Sequence[Row], judge: Judge, cuts: int) -> set[int]:
        """Find which rows were truncated. A reward only counts truncations, so the longest rows are scored alone."""
        found = set()
        for index in sorted(range(len(rows)), key=lambda index: -len(str(rows[index]))):
            if cuts <= 0:
                break
            if own := cuts if len(rows) == 1 else self._ask([rows[index]], judge)[1]:
                found.add(index)
                cuts -= own
        return found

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

    def _report_usage(self) -> None:
        if isinstance(self._reward, JudgeReward) and (api := self._reward.api):
            logger.warning(f"The judge has sent {api.requests:,} requests, which used {api.tokens:,} tokens.")

    def _report(self, unjudged: int) -> None:
        if self._truncated:
            first = next(iter(self._truncated))
            logger.warning(f"{len(self._truncated):,} rows' prompts were cut to fit the model. The first: {first}.")
        if unjudged:
            logger.warning(f"The reward did not judge {unjudged:,} rows. They have no score, and are not ranked.")


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
