"""A reward for each kind of row."""

from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..protocols import Scorer, Text
from ..text.messages import answer
from .adapters.calling import call, call_dense
from .base import Reward, TokenCredit, added_credits, check_rows, is_dense, name_of, rows_of
from .scoring import Scoring
from .terms import Routes, Term, route_of, terms_of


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
        self._routes = {str(route): _flat(rewards) for route, rewards in routes.items()}
        if not self._routes or not all(self._routes.values()):
            raise ValueError("RoutedReward needs at least one route, and a reward for each.")
        for reward in self._parts():
            if isinstance(reward, torch.nn.Module) or not (
                callable(reward) or is_dense(reward) or isinstance(reward, Scorer)
            ):
                raise ValueError(f"A route needs a reward, such as InducedRewardModel(model), not {reward!r:.60}.")

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """Score each row with its route's rewards. A score for a whole completion goes to its last token."""
        check_rows(prompts, completions)
        routes = [route_of(row, self.column, self._routes) for row in rows_of(prompts, columns, [self.column])]
        everything, results = {"prompts": prompts, "completions": completions, **columns}, {}
        for route in dict.fromkeys(routes):
            indices = [index for index, own in enumerate(routes) if own == route]
            own = {name: _rows(column, indices, len(prompts)) for name, column in everything.items()}
            for index, *parts in zip(indices, *(_credits(reward, own) for reward in self._routes[route]), strict=True):
                results[index] = added_credits((1.0, part) for part in parts)
        return [results[index] for index in range(len(prompts))]

    def as_terms(self, name: str, scoring: Scoring) -> list[Term]:
        """A reward that several routes share is one term, so it reads all their rows together and has one baseline."""
        uses: dict[tuple[int, int], tuple[Any, str, set[str]]] = {}
        for number, (route, rewards) in enumerate(self._routes.items()):
            seen = Counter[int]()  # a reward that a route lists twice counts twice
            for place, reward in enumerate(rewards):
                seen[id(reward)] += 1
                uses.setdefault((id(reward), seen[id(reward)]), (reward, f"{number}.{place}", set()))[2].add(route)
        terms = []
        for reward, key, chosen in uses.values():
            routes = Routes(self.column, frozenset(chosen), tuple(self._routes))
            for term in terms_of(name_of(reward), reward, scoring):
                terms.append(replace(term, routes=(routes, *term.routes), key=f"{key}.{term.key}"))
        return terms

    def _parts(self) -> Sequence[Any]:
        return [reward for rewards in self._routes.values() for reward in rewards]

    def _settings(self) -> dict[str, Any]:
        return {"column": self.column, "routes": [[route, len(rewards)] for route, rewards in self._routes.items()]}

    @classmethod
    def _restore(cls, folder: Path, parts: list[Any], settings: dict[str, Any], **kwargs: Any) -> Reward:
        rest = iter(parts)
        return cls({route: [next(rest) for _ in range(size)] for route, size in settings["routes"]}, settings["column"])


def _flat(rewards: Any) -> list[Any]:
    return [reward for part in rewards for reward in _flat(part)] if isinstance(rewards, list | tuple) else [rewards]


def _rows(column: Any, indices: list[int], size: int) -> Any:
    is_column = isinstance(column, Sized) and not isinstance(column, str | Mapping) and len(column) == size
    return [column[index] for index in indices] if is_column else column


def _credits(reward: Any, keywords: dict[str, Any]) -> list[Any]:
    if is_dense(reward):
        return call_dense(name_of(reward), reward, [keywords])
    ends = [len(answer(completion)) for completion in keywords["completions"]]
    scores = zip(call(name_of(reward), reward, [keywords]), ends, strict=True)
    return [None if score is None else TokenCredit([float(score)], [(end, end)]) for score, end in scores]
