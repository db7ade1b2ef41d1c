"""A reward for each kind of row."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..protocols import FullVocabulary, Rollout, Row, Scorer, Signals, Term, Text
from ..text.messages import answer
from .adapters.calling import call, call_dense
from .base import Reward, TokenCredit, check_rows, is_dense, name_of, rows_of, scorer_of
from .scoring import Scoring
from .signals import SummedScorer, kinds_of


class RoutedReward(Reward):
    """Gives each row to the reward that one of its columns names. Each reward reads only its own rows.

    Args:
        routes: For each value of the column, a reward of any kind, or a list of rewards to add up.
        column: The data set's column that holds each row's route.
    """

    _read_only = ("column",)

    def __init__(self, routes: Mapping[Any, Any], column: str) -> None:
        super().__init__("routed")
        self.column = column
        self._routes = {str(key): list(own) if isinstance(own, list | tuple) else [own] for key, own in routes.items()}
        if not self._routes or not all(self._routes.values()):
            raise ValueError("RoutedReward needs at least one route, and a reward for each.")
        for reward in self._parts():
            if isinstance(reward, torch.nn.Module) or not (
                callable(reward) or is_dense(reward) or isinstance(reward, Scorer)
            ):
                raise ValueError(f"A route needs a reward, such as InducedRewardModel(model), not {reward!r:.60}.")

    def route_of(self, row: Row) -> str:
        if (value := row.get(self.column)) is None:
            raise ValueError(f"A row has no {self.column!r}, the column that names its route.")
        if str(value) not in self._routes:
            raise ValueError(f"The route {value!r:.60} is unknown. The routes are: {', '.join(self._routes)}.")
        return str(value)

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """Each row's rewards from its route. A scalar reward stands at the completion's end."""
        check_rows(prompts, completions)
        routes = [self.route_of(row) for row in rows_of(prompts, columns, [self.column])]
        everything, results = {"prompts": prompts, "completions": completions, **columns}, {}
        for route, indices in _grouped(routes).items():
            own = {name: _rows(column, indices, len(prompts)) for name, column in everything.items()}
            for index, *parts in zip(indices, *(_credits(reward, own) for reward in self._routes[route]), strict=True):
                results[index] = _added(parts)
        return [results[index] for index in range(len(prompts))]

    def as_scorer(self, name: str, scoring: Scoring) -> Scorer:
        return RoutedScorer(
            self,
            {
                route: SummedScorer([(1.0, scorer_of(name_of(reward), reward, scoring)) for reward in rewards])
                for route, rewards in self._routes.items()
            },
        )

    def _parts(self) -> Sequence[Any]:
        return [reward for rewards in self._routes.values() for reward in rewards]

    def _settings(self) -> dict[str, Any]:
        return {"column": self.column, "routes": [[route, len(rewards)] for route, rewards in self._routes.items()]}

    @classmethod
    def _restore(cls, folder: Path, parts: list[Any], settings: dict[str, Any], **kwargs: Any) -> Reward:
        rest = iter(parts)
        return cls({route: [next(rest) for _ in range(size)] for route, size in settings["routes"]}, settings["column"])


class RoutedScorer(SummedScorer):
    def __init__(self, reward: RoutedReward, scorers: Mapping[str, Scorer]) -> None:
        super().__init__([(1.0, scorer) for scorer in scorers.values()])
        self._route_of, self._scorers, self.kinds = reward.route_of, scorers, kinds_of(self._terms)
        for name in ("likelihood_weight", "own_weight", "ratio_weight", "state_width"):  # a row takes only one route
            setattr(self, name, max(getattr(scorer, name) for scorer in scorers.values()))

    def check(self, rows: Iterable[Row]) -> None:
        by_route: dict[str, list[Row]] = {route: [] for route in self._scorers}
        for number, row in enumerate(rows, 1):
            try:
                by_route[self._route_of(row)].append(row)
            except ValueError as error:
                raise ValueError(f"Row {number}: {error}") from None
        for route, own in by_route.items():
            self._scorers[route].check(own)

    def teachers(self, row: Row | None = None) -> list[Any]:
        return super().teachers() if row is None else self._scorers[self._route_of(row)].teachers(row)

    def on_sync(self, rollouts: Sequence[Rollout]) -> None:
        for route, scorer in self._scorers.items():
            scorer.on_sync([rollout for rollout in rollouts if self._route_of(rollout.row) == route])

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        lengths = [len(rollout.tokens.completion) for rollout in rollouts]
        by_row, fields = torch.arange(sum(lengths)).split(lengths), dict[str, Any]()
        untaught = torch.full((sum(lengths),), float(self.likelihood_weight))
        terms, metrics, extras = list[Term](), [], []

        def place(name: str, indices: Any, values: Tensor | None, size: int, elsewhere: float) -> None:
            if values is not None:
                fields.setdefault(name, torch.full((size,), elsewhere))[indices] = values.float()

        for route, rows in _grouped([self._route_of(rollout.row) for rollout in rollouts]).items():
            scorer, tokens = self._scorers[route], torch.cat([by_row[row] for row in rows])
            own = scorer.signals([rollouts[row] for row in rows])
            place("scores", rows, own.scores, len(rollouts), torch.nan)
            place("scalars", rows, own.scalars, len(rollouts), torch.nan)
            place("sampled", tokens, own.sampled, sum(lengths), torch.nan)
            place("taken", tokens, own.taken, sum(lengths), 0.0)
            untaught[tokens] -= scorer.likelihood_weight - (0.0 if own.untaught is None else own.untaught)
            if table := own.full_vocabulary:
                index = torch.full((sum(lengths),), -1).index_copy_(0, tokens, torch.arange(len(tokens)))
                terms += table.select(index).terms
            logged = [*own.metrics, *([] if own.scores is None else [(f"rewards/{route}", own.scores.tolist())])]
            metrics += [(name, _spread(column, rows, len(rollouts), torch.nan)) for name, column in logged]
            extras += [(name, _spread(column, rows, len(rollouts), None)) for name, column in own.extras]
        # Every process must bring the same fields to the baselines, whichever routes its rows took.
        fields.setdefault("scalars", torch.full((len(rollouts),), torch.nan))
        fields.setdefault("sampled", torch.full((sum(lengths),), torch.nan))
        return Signals(
            **fields,
            alternatives=FullVocabulary(tuple(terms)) if terms else None,
            metrics=tuple(metrics),
            extras=tuple(extras),
            untaught=untaught,
        )


def _grouped(routes: Sequence[str]) -> dict[str, list[int]]:
    return {route: [i for i, own in enumerate(routes) if own == route] for route in dict.fromkeys(routes)}


def _rows(column: Any, indices: list[int], size: int) -> Any:
    is_column = isinstance(column, Sized) and not isinstance(column, str | Mapping) and len(column) == size
    return [column[index] for index in indices] if is_column else column


def _spread(column: Sequence[Any], rows: list[int], size: int, elsewhere: Any) -> list[Any]:
    values = dict(zip(rows, column, strict=True))
    return [values.get(row, elsewhere) for row in range(size)]


def _credits(reward: Any, keywords: dict[str, Any]) -> list[Any]:
    if is_dense(reward):
        return call_dense(name_of(reward), reward, [keywords])
    ends = [len(answer(completion)) for completion in keywords["completions"]]
    scores = zip(call(name_of(reward), reward, [keywords]), ends, strict=True)
    return [None if score is None else TokenCredit([float(score)], [(end, end)]) for score, end in scores]


def _added(parts: list[Any]) -> Any:
    if len(parts) == 1 or None in parts:
        return None if None in parts else parts[0]
    return TokenCredit([x for part in parts for x in part.credits], [span for part in parts for span in part.spans])
