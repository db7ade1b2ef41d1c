"""Scorers made of other scorers: scaled, and added up."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from ..protocols import FullVocabulary, Rollout, Row, Scorer, Signals

_MODEL_KINDS = {"teacher", "own"}


def scaled(signals: Signals, weight: float, clip: float | None = None) -> Signals:
    """Every reward that trains, multiplied and then bounded. The scores are only logged, and stay."""

    def bounded(rewards: Tensor | None) -> Tensor | None:
        return None if rewards is None else weight * rewards if clip is None else (weight * rewards).clamp(-clip, clip)

    table = signals.full_vocabulary
    return replace(
        signals,
        scalars=bounded(signals.scalars),
        sampled=bounded(signals.sampled),
        taken=bounded(signals.taken),
        untaught=None if signals.untaught is None else weight * signals.untaught,
        alternatives=table and table.scaled(weight, clip),
    )


def weighted_sum(terms: Iterable[tuple[float, Signals]]) -> Signals:
    """A row that one term does not judge has no sum."""
    terms = list(terms)

    def total(field: str) -> Any:
        parts = [weight * part for weight, term in terms if (part := getattr(term, field)) is not None]
        return sum(parts) if parts else None

    tables = [table.scaled(weight) for weight, term in terms if (table := term.full_vocabulary)]
    return Signals(
        **{field: total(field) for field in ("scores", "scalars", "sampled", "taken", "untaught", "entropy_coef")},
        alternatives=FullVocabulary(tuple(term for table in tables for term in table.terms)) if tables else None,
        metrics=tuple(column for _, term in terms for column in term.metrics),
        extras=tuple(column for _, term in terms for column in term.extras),
    )


def kinds_of(terms: Iterable[tuple[float, Scorer]]) -> frozenset[str]:
    """A model that is subtracted teaches nothing, and a verifier that is subtracted is a plain score."""
    kinds: set[str] = set()
    for weight, scorer in terms:
        if weight > 0:
            kinds |= scorer.kinds
        elif weight < 0 and scorer.gives_scalars:
            kinds.add("score")
    return frozenset(kinds)


class SummedScorer(Scorer):
    def __init__(self, terms: Sequence[tuple[float, Scorer]]) -> None:
        self._terms = terms
        self.likelihood_weight = sum(weight * scorer.likelihood_weight for weight, scorer in terms)
        self.own_weight = sum(weight * scorer.own_weight for weight, scorer in terms)
        self.ratio_weight = sum(weight * scorer.ratio_weight for weight, scorer in terms)
        self.state_width = sum(scorer.state_width for _, scorer in terms)
        self.gives_scalars = any(scorer.gives_scalars for _, scorer in terms)

    @cached_property
    def kinds(self) -> frozenset[str]:
        kinds = kinds_of(self._terms)
        is_ratio = self.ratio_weight > 0 and kinds <= _MODEL_KINDS
        return frozenset({"ratio"}) if is_ratio else kinds

    def check(self, rows: Iterable[Row]) -> None:
        for _, scorer in self._terms:
            scorer.check(rows)

    def teachers(self, row: Row | None = None) -> list[Any]:
        held = [teacher for weight, scorer in self._terms if weight > 0 for teacher in scorer.teachers(row)]
        return held if "teacher" in self.kinds else []

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        return weighted_sum((weight, scorer.signals(rollouts)) for weight, scorer in self._terms)

    def on_sync(self, rollouts: Sequence[Rollout]) -> None:
        for _, scorer in self._terms:
            scorer.on_sync(rollouts)

    def state_dict(self) -> dict[str, Tensor]:
        states = (scorer.state_dict() for _, scorer in self._terms)
        return {f"{index}.{name}": tensor for index, state in enumerate(states) for name, tensor in state.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for index, (_, scorer) in enumerate(self._terms):
            if own := {name.partition(".")[2]: x for name, x in state.items() if name.startswith(f"{index}.")}:
                scorer.load_state_dict(own)
