"""Flattens lists, averages, contrasts, ratios and routes of rewards into terms, which the trainer then adds up."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..protocols import Row, Scorer
from .adapters.scorers import DenseScorer, FunctionScorer
from .base import is_dense
from .scoring import Scoring


def route_of(row: Row, column: str, known: Collection[str]) -> str:
    if (value := row.get(column)) is None:
        raise ValueError(f"A row has no {column!r}, the column that names its route.")
    if str(value) not in known:
        raise ValueError(f"The route {value!r:.60} is unknown. The routes are: {', '.join(known)}.")
    return str(value)


class Routes(NamedTuple):
    """The rows whose `column` holds one of the `chosen` values. A value that is not `known` is an error."""

    column: str
    chosen: frozenset[str]
    known: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Term:
    """A scorer, its weight, and the rows that it applies to.

    Attributes:
        kinds: The scorer's kinds, unless the reward that holds it makes it something else, as a ratio does.
        weight: The weight inside one entry of `reward_funcs`. That entry's own weight may change during a run.
        routes: One condition for each `RoutedReward` around the scorer, from the outermost in.
        name: The name of that entry of `reward_funcs`.
        key: The scorer's place in the tree of rewards, under which a checkpoint stores its state.
    """

    scorer: Scorer
    kinds: frozenset[str]
    weight: float = 1.0
    routes: tuple[Routes, ...] = ()
    name: str = ""
    key: str = "0"

    def applies_to(self, row: Row) -> bool:
        return all(route_of(row, column, known) in chosen for column, chosen, known in self.routes)


def terms_of(name: str, reward: Any, scoring: Scoring) -> list[Term]:
    if isinstance(reward, list | tuple):
        return weighted_terms(name, [(1.0, part) for part in reward], scoring)
    if hasattr(reward, "as_terms"):
        return reward.as_terms(name, scoring)
    if hasattr(reward, "as_scorer"):
        scorer = reward.as_scorer(name, scoring)
    elif isinstance(reward, Scorer):
        scorer = reward
    elif callable(reward) or is_dense(reward):
        scorer = (DenseScorer if is_dense(reward) else FunctionScorer)(name, reward, scoring)
    else:
        raise ValueError(f"{reward!r} is not a reward: it is not callable, has no score method and is not a Scorer.")
    return [Term(scorer, frozenset(scorer.kinds))]


def weighted_terms(name: str, parts: Iterable[tuple[float, Any]], scoring: Scoring) -> list[Term]:
    return [
        replace(term, weight=weight * term.weight, key=f"{place}.{term.key}")
        for place, (weight, part) in enumerate(parts)
        for term in terms_of(name, part, scoring)
    ]
