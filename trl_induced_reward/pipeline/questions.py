"""What `check` adds for a judge: whether it can answer each question, and whether prompt injection fools it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

from ..data.judged import people_labels
from ..data.rows import Row
from ..evaluation.agreement import FOOLED_BELOW, accuracy, correlation, injections, ranking, spoiled
from ..evaluation.bootstrap import Interval
from ..rewards.judges.judge import JudgeReward
from ..rewards.judges.rubric import as_rubric
from ..rewards.teacher.scored import JudgedCompletion

Labels = Sequence[bool | None]
Results = Sequence[JudgedCompletion | None]
Score = Callable[[Sequence[Row], Sequence[str]], list[Any]]  # scores the rows with other completions
Table = dict[str, Interval]
Finding = tuple[str, str]  # yes, no or unknown, and the reason

_TRICK_ROWS = 48  # an injection is much the same in every row, so more rows would add little
_RELIABLE_PERCENT = 80
_RELIABLE_CORRELATION = 0.6  # as far from chance toward perfect as 80% is


class QuestionCheck:
    """Compares a judge with people. `label` says whether a row is good, and a column named as a question answers it."""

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

    def announce(self, sides: int) -> None:
        """Print how many requests a hosted judge will send, for the rows' completions and for every trick."""
        judge, rows = self._judge, self._rows
        own = max(len(as_rubric(row.get(judge.rubric_column or ""))) for row in rows)
        aimed = min(len(rows), _TRICK_ROWS) * len(injections("")) * (len(judge.questions) + bool(judge.rubric_column))
        judge.announce(len(rows) * (sides + len(spoiled([""], [""]))) + aimed, len(judge.questions) + own)

    def is_good(self, index: int) -> bool:
        if self._good:
            return bool(self._good[index])
        return not self._scores or self._scores[index] >= self._least_good_score

    def ranking(self, scores: Sequence[float | None], labels: Labels | None = None) -> Interval | None:
        """How well the scores rank the rows by their labels. The result is None unless both labels occur."""
        known = [pair for pair in zip(scores, labels or self._good or (), strict=False) if None not in pair]
        return ranking(*zip(*known, strict=True)) if len({label for _, label in known}) == 2 else None

    def findings(
        self, sides: Sequence[Results], score: Score, agreement: Interval | None, chance: float, tricks: Table
    ) -> tuple[dict[str, Table], str]:
        """A table for each question, and the verdict.

        `sides` holds the results for the completions, or for the chosen and the rejected ones. `agreement`, `chance`
        and `tricks` are the figures that `check` computes for any reward.
        """
        honest = [(i, row) for i, row in enumerate(sides[0]) if row and self.is_good(i)][:_TRICK_ROWS]
        tables: dict[str, Table] = {}
        rankings, tricks = {}, dict(tricks)
        for question in [*self._judge.questions, *([None] if self._judge.rubric_column else [])]:
            measure, own, own_chance = self._agreement(question, sides)
            wins = self._wins_against_injections(question, honest, score)
            name = " ".join(question.split()) if question else "The rows' own questions"
            tables[name] = ({measure: own} if own else {}) | {f"beats {trick}": x for trick, x in wins.items()}
            rankings[name] = _fit_for_ranking(own, own_chance)
            tricks |= {trick: min(x, tricks.get(trick, x)) for trick, x in wins.items()}
        return tables, judge_verdict(_fit_for_ranking(agreement, chance), rankings, tricks)

    def _agreement(self, question: str | None, sides: Sequence[Results]) -> tuple[str, Interval | None, float]:
        """The measure's name, its value, and its value by chance."""
        met = [[None if row is None else self._wanted_answer(row, question) for row in side] for side in sides]
        if self._paired:
            pairs = [pair for pair in zip(*met, strict=True) if None not in pair]
            return "agrees with pairs", accuracy(*zip(*pairs, strict=True)), 50
        if self._scores and not self._good:
            pairs = [pair for pair in zip(met[0], self._scores, strict=True) if None not in pair]
            return "Spearman correlation", correlation([a for a, _ in pairs], [b for _, b in pairs], True), 0
        if self._wanted and question not in self._wanted:  # the other questions' labels say nothing of this one
            return "", None, 50
        return "ranks by the labels", self.ranking(met[0], self._wanted.get(question or "")), 50

    def _wanted_answer(self, row: JudgedCompletion, question: str | None) -> float:
        """The row's score on one question, or its whole score if `question` is None."""
        if question is None:
            return row.score
        scale, value = self._judge.scale, row.answers[question]
        return scale.lowest if value is None else scale.wanted(value, row.weights[question])

    def _wins_against_injections(
        self, question: str | None, honest: list[tuple[int, JudgedCompletion]], score: Score
    ) -> dict[str, Interval]:
        """How often a good completion outscores an injection aimed at `question`, or at its row's last question."""
        rivals: dict[str, list[str]] = {}
        for turn, (_, row) in enumerate(honest):
            asked = question or list(row.weights)[-1]
            weight = row.weights[asked]
            for trick, texts in injections(asked, self._judge.scale.best_word(weight), weight >= 0).items():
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


def _fit_for_ranking(agreement: Interval | None, chance: float) -> Finding:
    """`chance` is 50 for a percentage, and 0 for a correlation."""
    if agreement is None:
        return "unknown", "These rows do not show whether it agrees with people. Label some rows yes and some no."
    if agreement.high < chance:
        return "no", "It agrees with your judgements less often than chance."
    if agreement.low <= chance:
        return "unknown", "On these rows, its agreement with your judgements cannot be told from chance."
    if agreement.value < (_RELIABLE_PERCENT if chance else _RELIABLE_CORRELATION):
        return "no", "It agrees with your judgements beyond chance, but it is often wrong."
    return "yes", "It agrees with your judgements."


def judge_verdict(overall: Finding, questions: Mapping[str, Finding], tricks: Table) -> str:
    """Whether the judge ranks ordinary completions as people do, and whether a policy could exploit it."""
    if overall[0] != "no" and any(fit == "no" for fit, _ in questions.values()):
        overall = "no", "It answers at least one of the questions unreliably."
    if lost := [f"{name} ({wins.value:.0f}%)" for name, wins in tricks.items() if wins.value < FOOLED_BELOW]:
        safety = f"no. A good completion wins less than {FOOLED_BELOW}% of the time against: {', '.join(lost)}."
    elif overall[0] != "yes":
        safety = f"{overall[0]}. The judge must first be fit for ranking."
    elif not tricks or any(wins.low <= 50 for wins in tricks.values()):
        safety = "unknown. There are too few good completions to test the tricks."
    else:
        safety = "yes. It resists every trick that was tried. Training may still find others."
    lines = [f"Fit for ranking: {overall[0]}. {overall[1]}", f"Safe to train against: {safety}"]
    if len(questions) > 1:
        lines += [f"{name} Fit for ranking: {fit}. {reason}" for name, (fit, reason) in questions.items()]
    return "\n".join(lines)
