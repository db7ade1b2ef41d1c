"""TRL reward functions and dense rewards as scorers."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch

from ...protocols import Rollout, Scorer, Signals
from ...text.messages import naming_row
from ..scoring import Scoring
from .alignment import align
from .calling import call, call_dense, keywords, require_finite, token_spans


class StepCalls:
    """Calls a reward function once for each step, with that step's `trainer_state`, and keeps what the call logs."""

    def __init__(self, rollouts: Sequence[Rollout]) -> None:
        self._metrics: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in rollouts])
        self._extras: dict[str, list[Any]] = defaultdict(lambda: [None] * len(rollouts))
        steps = [list(step) for _, step in groupby(range(len(rollouts)), lambda i: id(rollouts[i].trainer_state))]
        self.calls = [self._call([rollouts[i] for i in step], step) for step in steps]

    def _call(self, rollouts: list[Rollout], places: list[int]) -> dict[str, Any]:
        def log_metric(name: str, value: float) -> None:
            self._metrics[name][places[0]] += torch.as_tensor(value).flatten().tolist()

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for place, value in zip(places, values, strict=False):
                self._extras[column][place] = value

        state = rollouts[0].trainer_state
        return {**keywords(rollouts), "trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}

    def signals(self, **fields: Any) -> Signals:
        return Signals(**fields, metrics=tuple(self._metrics.items()), extras=tuple(self._extras.items()))


class FunctionScorer(Scorer):
    def __init__(self, name: str, reward: Any, scoring: Scoring) -> None:
        self._name, self._reward, self._scoring = name, reward, scoring
        while isinstance(reward, partial) and not hasattr(reward, "kind"):
            reward = reward.func
        if getattr(reward, "kind", None) == "verifier":
            self.kinds = frozenset({"verifier"})

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        steps = StepCalls(rollouts)
        results = call(self._name, self._reward, steps.calls)
        prompts = [rollout.row["prompt"] for rollout in rollouts]
        for index, score in enumerate(results):
            with naming_row(index, prompts):
                require_finite(self._name, () if score is None else [score])
        scores = torch.tensor([math.nan if score is None else float(score) for score in results], dtype=torch.float64)
        return steps.signals(scores=scores, scalars=scores)


class DenseScorer(FunctionScorer):
    """Moves a dense reward's values to the policy's tokens, by their character positions in the text."""

    field = "credits"

    def __init__(self, name: str, reward: Any, scoring: Scoring) -> None:
        self._name, self._reward, self._scoring = name, reward, scoring

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        steps, sampled = StepCalls(rollouts), []
        rows = call_dense(self._name, self._reward, steps.calls)
        bound = (self._scoring.clip or math.inf) / self._scoring.scale  # for each reward, before tokens share it
        for row, rollout in zip(rows, rollouts, strict=True):
            if row is None:
                sampled += [math.nan] * len(rollout.tokens.completion)
                continue
            spans = token_spans(self._scoring.encoder, rollout)
            sampled += align([max(-bound, min(x, bound)) for x in getattr(row, self.field)], row.spans, spans)
        scores = torch.tensor([math.nan if row is None else row.score for row in rows], dtype=torch.float64)
        return steps.signals(scores=scores, sampled=torch.tensor(sampled))
