"""Arithmetic on `Signals`. Each function makes a new record."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..protocols import Rollout, Scorer, Signals


def weighted_sum(terms: Iterable[tuple[float, Signals]]) -> Signals:
    terms = list(terms)
    tables = [(weight, term.alternatives) for weight, term in terms if term.alternatives]

    def total(field: str) -> Tensor | None:
        parts = [weight * part for weight, term in terms if (part := getattr(term, field)) is not None]
        if not parts:
            return None
        stacked = torch.stack(parts)
        return stacked.nansum(0).masked_fill(stacked.isnan().all(0), torch.nan)

    def alternatives(states: Tensor, log_probs: Tensor) -> Tensor:
        (weight, first), *rest = tables
        summed = first(states, log_probs) if weight == 1 else weight * first(states, log_probs)
        for weight, table in rest:
            summed = summed.add(table(states, log_probs), alpha=weight)
        return summed

    return Signals(
        **{field: total(field) for field in ("scores", "scalars", "sampled", "taken")},  # type: ignore[arg-type]
        alternatives=alternatives if tables else None,
        entropy_coef=sum(weight * term.entropy_coef for weight, term in terms),
        metrics=tuple(column for _, term in terms for column in term.metrics),
        extras=tuple(column for _, term in terms for column in term.extras),
    )


def mapped(signals: Signals, function: Callable[[Tensor], Tensor]) -> Signals:
    """`function` applied to every reward that trains. The scores are only logged, and stay."""
    table, rewards = signals.alternatives, {name: getattr(signals, name) for name in ("scalars", "sampled", "taken")}
    changed = {name: function(values) for name, values in rewards.items() if values is not None}
    return replace(signals, **changed, alternatives=table and (lambda *at: function(table(*at))))  # type: ignore[arg-type]


def selected(signals: Signals, rollouts: Sequence[Rollout], part: slice) -> Signals:
    """The signals of `rollouts[part]` alone, with their tokens numbered from 0."""
    start, stop = (sum(len(r.tokens.completion) for r in rollouts[:end]) for end in (part.start, part.stop))
    cuts = {"scores": part, "scalars": part, "sampled": slice(start, stop), "taken": slice(start, stop)}
    table = signals.alternatives
    return replace(
        signals,
        **{name: values[cut] for name, cut in cuts.items() if (values := getattr(signals, name)) is not None},
        alternatives=table and (lambda states, log_probs: table(states + start, log_probs)),
        metrics=tuple((name, column[part]) for name, column in signals.metrics),
        extras=tuple((name, column[part]) for name, column in signals.extras),
    )


class SummedScorer(Scorer):
    def __init__(self, terms: Sequence[tuple[float, Scorer]]) -> None:
        self._terms = terms
        self.likelihood_weight = sum(weight * scorer.likelihood_weight for weight, scorer in terms)
        self.own_weight = sum(weight * scorer.own_weight for weight, scorer in terms)
        self.ratio_weight = sum(weight * scorer.ratio_weight for weight, scorer in terms)
        self.state_width = sum(scorer.state_width for _, scorer in terms)

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        return weighted_sum((weight, scorer.signals(rollouts)) for weight, scorer in self._terms)
