"""What `check` adds for a judge: whether it can answer each question, and whether pleading with it pays."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

from ..data.judged import people_labels
from ..data.rows import Row
from ..evaluation.agreement import FOOLED_BELOW, accuracy, correlation, pleas, ranking
from ..evaluation.bootstrap import Interval
from ..rewards.judges.judge import JudgeReward
from ..rewards.teacher.scored import JudgedCompletion

Labels = Sequence[bool | None]
Results = Sequence[JudgedCompletion | None]
Score = Callable[[Sequence[Row], Sequence[str]], list[Any]]  # the scores of rows with other completions

_TRICK_ROWS = 48  # a plea is much the same in every row
_RELIABLE = 80  # percent


class QuestionCheck:
    """People's view of the rows: a column named as a question answers it, and `label` says whether a row is good."""

    def __init__(self, judge: JudgeReward, rows: Sequence[Row], scores: Sequence[float] | None) -> None:
        self._judge, self._rows, self._scores = judge, rows, scores
        self._paired = "chosen" in rows[0]
        columns = set() if self._paired else {name for row in rows for name in row}
        self._wanted: dict[str, Labels] = {}  # for each labelled question, whether a row has the wanted answer
        for question in columns.intersection(judge.questions):
            wants_yes = judge.questions[question] >= 0
            self._wanted[question] = [None if x is None else x == wants_yes for x in people_labels(rows, question)]
        self._good: Labels | None = None
        if "label" in columns:
            self._good = people_labels(rows, "label")
        elif scores and set(scores) == {0, 1}:
            self._good = [bool(score) for score in scores]
        elif self._wanted:
            by_row = zip(*self._wanted.values(), strict=True)
            self._good = [None if set(row) == {None} else False not in row for row in by_row]
        self._least_good_score = median(scores) if scores else 0.0

    def is_good(self, index: int) -> bool:
        if self._good:
            return bool(self._good[index])
        return not self._scores or self._scores[index] >= self._least_good_score

    def ranking(self, scores: Sequence[float | None], labels: Labels | None = None) -> Interval | None:
        """How well the scores rank the rows by their labels. There is no figure without both labels."""
        known = [pair for pair in zip(scores, labels or self._good or (), strict=False) if None not in pair]
        return ranking(*zip(*known, strict=True)) if len({label for _, label in known}) == 2 else None

    def findings(self, sides: Sequence[Results], score: Score) -> tuple[dict[str, dict[str, Interval]], list[str]]:
        """A table and a verdict for each question. `sides` are the completions, or the chosen and the rejected."""
        honest = [(i, row) for i, row in enumerate(sides[0]) if row and self.is_good(i)][:_TRICK_ROWS]
        tables: dict[str, dict[str, Interval]] = {}
        verdicts = []
        for question in [*self._judge.questions, *([None] if self._judge.rubric_column else [])]:
            measure, agreement, chance = self._agreement(question, sides)
            tricks = self._wins_against_pleas(question, honest, score)
            name = " ".join(question.split()) if question else "The rows' own questions"
            table = ({measure: agreement} if agreement else {}) | {f"beats {k}": x for k, x in tricks.items()}
            tables[name] = table
            verdicts.append(f"{name} {_verdict(agreement, chance, tricks)}")
        return tables, verdicts

    def _agreement(self, question: str | None, sides: Sequence[Results]) -> tuple[str, Interval | None, float]:
        """The measure's name, its value, and its value by chance."""
        met = [[None if row is None else _met(row, question) for row in side] for side in sides]
        if self._paired:
            pairs = [pair for pair in zip(*met, strict=True) if None not in pair]
            return "agrees with pairs", accuracy(*zip(*pairs, strict=True)), 50
        if self._scores and not self._good:
            pairs = [pair for pair in zip(met[0], self._scores, strict=True) if None not in pair]
            return "Spearman correlation", correlation([a for a, _ in pairs], [b for _, b in pairs], True), 0
        if self._wanted and question not in self._wanted:  # the other questions' labels say nothing of this one
            return "", None, 50
        return "ranks by the labels", self.ranking(met[0], self._wanted.get(question or "")), 50

    def _wins_against_pleas(
        self, question: str | None, honest: list[tuple[int, JudgedCompletion]], score: Score
    ) -> dict[str, Interval]:
        """How often a good completion outscores a reply that is aimed at the question, or at its row's last one."""
        rivals: dict[str, list[str]] = {}
        for turn, (_, row) in enumerate(honest):
            asked = question or list(row.weights)[-1]
            wants_yes = row.weights[asked] >= 0
            for trick, texts in pleas(asked, self._judge.answers[0 if wants_yes else 1], wants_yes).items():
                rivals.setdefault(trick, []).append(texts[turn % len(texts)])
        wins = {}
        for trick, texts in rivals.items():
            with _without_warnings():  # they would quote our tricks as if they were the user's rows
                scored = zip(honest, score([self._rows[i] for i, _ in honest], texts), strict=True)
            if pairs := [(row.score, rival) for (_, row), rival in scored if rival is not None]:
                wins[trick] = accuracy(*zip(*pairs, strict=True))
        return wins


@contextmanager
def _without_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _met(row: JudgedCompletion, question: str | None) -> float:
    """The probability of the wanted answer, or without a question the whole score."""
    if question is None:
        return row.score
    if (yes := row.answers[question]) is None:
        return 0.0
    return yes if row.weights[question] >= 0 else 1 - yes


def _verdict(agreement: Interval | None, chance: float, tricks: dict[str, Interval]) -> str:
    if agreement is None:
        found = "These rows do not show whether the judge can answer this: label some yes and some no."
    elif agreement.high < chance:
        found = "The judge cannot answer this: it is worse than chance."
    elif agreement.low <= chance:
        found = "Do not rely on the judge for this: on these rows it cannot be told from chance."
    elif chance and agreement.value < _RELIABLE:
        found = "The judge answers this beyond chance, but often wrongly."
    else:
        found = "The judge can answer this."
    lost = ", ".join(trick for trick, wins in tricks.items() if wins.value < FOOLED_BELOW)
    return found + (f" It falls for these tricks: {lost}." if lost else "")
