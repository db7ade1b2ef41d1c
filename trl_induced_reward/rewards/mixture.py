"""A trainer's `reward_funcs` as one flat list of terms. It decides which terms apply to a row, and scores the rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..protocols import Rollout, Row, Scorer, Signals
from ..text.messages import plain, printable
from ..text.tool_calls import transcript
from ..trl_internals import print_prompt_completions_sample
from .adapters.calling import require_finite
from .adapters.scorers import DenseScorer, FunctionScorer
from .base import fingerprint, name_of
from .judges.classifier import ClassifierReward
from .kl import KL_PENALTY
from .scoring import Scoring
from .terms import Term, terms_of


def listed(rewards: Any) -> list[Any]:
    return list(rewards) if isinstance(rewards, list | tuple) else [rewards]


class RowTerms(NamedTuple):
    """The terms that apply to a row, and the weight of the language models among them."""

    terms: tuple[Term, ...]
    likelihood_weight: float  # the net weight of their log-likelihoods. Above 0, it keeps the policy's text fluent
    ratio_weight: float  # if the weights cancel, as in a ratio, the sum of the positive weights

    @property
    def has_model(self) -> bool:
        return self.likelihood_weight > 0


class RewardMixture:
    """All of a run's rewards.

    Attributes:
        rewards, names, weights: The entries of `reward_funcs`, and their weights by name.
        terms: All of their terms.
        possible: The terms of each row that the routes allow.
        penalty: The KL penalty's scorer, if the run has one. It trains the policy, and is no part of its score.
    """

    def __init__(
        self, rewards: Any, weights: Sequence[float] | None, scoring: Scoring, processing_classes: Any = None
    ) -> None:
        given = listed(rewards)
        tokenizers = processing_classes if isinstance(processing_classes, list) else [processing_classes] * len(given)
        weights = [1.0] * len(given) if weights is None else weights
        if not given or len(weights) != len(given) or len(tokenizers) != len(given):
            raise ValueError(
                f"There are {len(given)} rewards, {len(weights)} reward_weights and {len(tokenizers)} "
                "reward_processing_classes. The three numbers must be equal, and at least 1."
            )
        self.rewards = [
            ClassifierReward(reward, tokenizer, scoring.device) if isinstance(reward, str | nn.Module) else reward
            for reward, tokenizer in zip(given, tokenizers, strict=True)
        ]
        names = [name_of(reward) for reward in self.rewards]
        self.names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]
        self.fingerprints = [[fingerprint(reward), w] for reward, w in zip(self.rewards, weights, strict=True)]
        self.weights = dict(zip(self.names, weights, strict=True))
        self.encoder, self._scoring = scoring.encoder, scoring
        self.terms = [
            replace(term, name=name, key=f"{place}.{term.key}")
            for place, (name, reward) in enumerate(zip(self.names, self.rewards, strict=True))
            for term in terms_of(name, reward, scoring)
        ]
        self.possible = list(self._possible())
        self.penalty: Scorer | None = None

    # What the rewards are.

    def weight_of(self, term: Term) -> float:
        return self.weights[term.name] * term.weight

    def of(self, row: Row) -> RowTerms:
        terms = tuple(term for term in self.terms if term.applies_to(row))
        shares = [self._scoring.scale * self.weight_of(term) * term.scorer.likelihood_weight for term in terms]
        added = sum(share for share in shares if share > 0)
        net = sum(shares) if sum(shares) > 1e-9 * added else 0.0  # thirds that cancel must not leave a remainder
        return RowTerms(terms, net, 0.0 if net else added)

    def _possible(self) -> Iterator[RowTerms]:
        values: dict[str, set[str]] = defaultdict(set)
        for routes in (routes for term in self.terms for routes in term.routes):
            values[routes.column].update(routes.known)
        for combination in product(*map(sorted, values.values())):
            with suppress(ValueError):  # another RoutedReward on the same column lacks this route
                yield self.of(dict(zip(values, combination, strict=True)))

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds of the rewards. A model with a negative weight is no teacher, and such a verifier is a score."""
        kinds: set[str] = set()
        for row in self.possible:
            for term in filter(self.weight_of, row.terms):  # a reward with weight 0 is only logged
                if term.scorer.likelihood_weight and not row.has_model:
                    kinds.add("ratio")
                elif self.weight_of(term) > 0:
                    kinds |= term.kinds
                elif not term.scorer.likelihood_weight:
                    kinds.add("score")
        return frozenset(kinds)

    def is_penalised(self, row: RowTerms) -> bool:
        """The KL penalty applies to the rows without a teacher. If every row has a teacher, it applies to all rows."""
        return self.penalty is not None and (not row.has_model or all(each.has_model for each in self.possible))

    def is_taught(self, row: RowTerms) -> bool:
        """Whether the distillation settings apply to this row. If no row has a teacher, they apply to all rows."""
        return row.has_model or not any(each.has_model for each in self.possible)

    def is_verifier(self, term: Term) -> bool:
        return "verifier" in term.kinds and self.weight_of(term) > 0

    def teachers(self, row: Row | None = None) -> list[Any]:
        """The language models that teach this row, or any row."""
        rows = self.possible if row is None else [self.of(row)]
        terms = dict.fromkeys(term for each in rows if each.has_model for term in each.terms)
        teaching = [term for term in terms if "teacher" in term.kinds and self.weight_of(term) > 0]
        return [teacher for term in teaching for teacher in term.scorer.teachers(row)]

    @property
    def state_width(self) -> int:
        """The most numbers that the scorers keep for one token."""
        widths = (sum(term.scorer.state_width for term in row.terms) for row in self.possible)
        return max(widths, default=0) + (self.penalty.state_width if self.penalty else 0)

    # Asking the scorers.

    def check(self, rows: Iterable[Row]) -> None:
        """Raise a ValueError for a row that could not be scored. `rows` is read several times."""
        routed: dict[Term, list[Row]] = {term: [] for term in self.terms if term.routes}
        for number, row in enumerate(rows if routed else (), 1):
            try:
                for term in (term for term in routed if term.applies_to(row)):
                    routed[term].append(row)
            except ValueError as error:
                raise ValueError(f"Row {number}: {error}") from None
        for term in self.terms:
            term.scorer.check(routed.get(term, rows))

    def announce(self, completions: int) -> None:
        """Let each reward that costs money say how much it will use for this many completions."""
        for term in self.terms:
            term.scorer.announce(completions)

    def signals(self, rollouts: Sequence[Rollout], penalties: bool = True) -> dict[str, Signals]:
        """Each term's signals by its key, for all the rollouts. A scorer reads only the rows that it applies to."""
        rows, lengths = [self.of(r.row) for r in rollouts], [len(r.tokens.completion) for r in rollouts]

        def asked(scorer: Scorer, applies: list[bool], key: str = "") -> Signals:
            own = [rollout for rollout, is_own in zip(rollouts, applies, strict=True) if is_own]
            if kept := [r.episode.scores[key] for r in own if r.episode and key in r.episode.scores]:
                return _from_kept(kept).spread(applies, lengths)
            return scorer.signals(own).spread(applies, lengths) if own else Signals()

        with self._scoring.precision(self._scoring.device):
            signals = {
                t.key: self._bounded(t, asked(t.scorer, [t in row.terms for row in rows], t.key)) for t in self.terms
            }
            if self.penalty and penalties:
                signals[KL_PENALTY] = asked(self.penalty, [self.is_penalised(row) for row in rows])
        return signals

    def read_environments(self, rollouts: Sequence[Rollout]) -> None:
        """Call the reward functions before the episodes' environments are reused. Each episode keeps its scores."""
        for term in self.terms:
            if type(term.scorer) is FunctionScorer and (own := [r for r in rollouts if term.applies_to(r.row)]):
                with self._scoring.precision(self._scoring.device):
                    signals = term.scorer.signals(own)
                for place, rollout in enumerate(own):
                    assert rollout.episode and signals.scores is not None
                    metrics = {name: column[place] for name, column in signals.metrics}
                    extras = {name: str(column[place]) for name, column in signals.extras}
                    rollout.episode.scores[term.key] = [signals.scores[place].item(), metrics, extras]

    def _bounded(self, term: Term, signals: Signals) -> Signals:
        for rewards in (signals.scalars, signals.sampled, signals.taken):
            if rewards is not None:
                require_finite(term.name, rewards[~rewards.isnan()].tolist())
        if signals.alternatives and not self._scoring.exact:
            raise ValueError(f"The reward {term.name!r} gives alternatives, which need exact_term=True.")
        is_clipped = isinstance(term.scorer, DenseScorer)
        return signals.scaled(self._scoring.scale, None if is_clipped else self._scoring.clip)

    def on_sync(self, rollouts: Sequence[Rollout]) -> None:
        for term in self.terms:
            term.scorer.on_sync([rollout for rollout in rollouts if term.applies_to(rollout.row)])

    def state_dict(self) -> dict[str, Tensor]:
        return {f"{term.key}.{name}": x for term in self.terms for name, x in term.scorer.state_dict().items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for term in self.terms:
            prefix = f"{term.key}."
            if own := {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}:
                term.scorer.load_state_dict(own)

    # The logs.

    def scores(self, signals: Mapping[str, Signals]) -> dict[str, Tensor]:
        """Each reward's score for each rollout. NaN means that the reward did not judge the rollout."""
        sums = {name: _added(signals, {t: t.weight for t in self.terms if t.name == name}) for name in self.names}
        return {name: scores for name, scores in sums.items() if scores is not None}

    def total(self, signals: Mapping[str, Signals]) -> Tensor | None:
        return _added(signals, {term: self.weight_of(term) for term in self.terms})

    def columns(self, signals: Mapping[str, Signals], rollouts: Sequence[Rollout]) -> Iterator[tuple[str, Any]]:
        """What is logged, under TRL's names."""
        if (total := self.total(signals)) is not None:
            yield "reward", total
        yield from ((f"rewards/{name}", column) for name, column in self.scores(signals).items())
        by_route = defaultdict[tuple[str, str], dict[Term, float]](dict)
        for term in self.terms:
            for column, route in ((routes.column, route) for routes in term.routes for route in routes.chosen):
                by_route[column, route][term] = term.weight
        for (column, route), terms in by_route.items():
            if (scores := _added(signals, terms)) is not None:
                yield f"rewards/{route}", scores[torch.tensor([str(r.row.get(column)) == route for r in rollouts])]
        yield from (column for own in signals.values() for column in own.metrics)

    def print(self, rollouts: Sequence[Rollout], signals: Mapping[str, Signals], count: int | None, step: int) -> None:
        total, shown = self.total(signals), rollouts[:count]
        print_prompt_completions_sample(
            [printable(plain(rollout.row["prompt"])) for rollout in shown],
            [printable(transcript(r.episode.messages) if r.episode else r.text) for r in shown],
            {name: column.tolist() for name, column in self.scores(signals).items()},
            [0.0] * len(rollouts) if total is None else (total - total.nanmean()).nan_to_num().tolist(),
            step,
            extra={n: [printable(str(value)) for value in column] for s in signals.values() for n, column in s.extras},
        )


def _from_kept(kept: Sequence[Any]) -> Signals:
    """A reward function's signals, from what `read_environments` left in each episode."""

    def columns(rows: Sequence[Mapping[str, Any]], missing: Any) -> tuple[tuple[str, list[Any]], ...]:
        names = dict.fromkeys(name for row in rows for name in row)
        return tuple((name, [row.get(name, missing) for row in rows]) for name in names)

    values, metrics, extras = zip(*kept, strict=True)
    scores = torch.tensor(values, dtype=torch.float64)
    return Signals(scores, scores, metrics=columns(metrics, []), extras=columns(extras, None))


def _added(signals: Mapping[str, Signals], weights: Mapping[Term, float]) -> Tensor | None:
    """As in TRL, the sum is over the terms that judge a row. A row that none of them judges has NaN."""
    parts = [weight * x.double() for term, weight in weights.items() if (x := signals[term.key].scores) is not None]
    return (stacked := torch.stack(parts)).nansum(0).masked_fill(stacked.isnan().all(0), torch.nan) if parts else None
