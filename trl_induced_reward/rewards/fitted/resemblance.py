"""How much a completion resembles the demonstrations, as a frozen model sees both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...compute.inference import shared_out
from ...compute.language_model import LanguageModel
from ...compute.statistics import token_statistics
from ...protocols import Row, Text, Tokens
from ...text.messages import repeats
from ..base import TokenCredit
from ..model_reward import ModelReward
from ..teacher.information import prompt_gains
from .readout import fit_direction

# In nats. A saved reward's scores depend on these, so changing one changes the format.
SPREAD = 3.0  # the read-out's standard deviation among completions
SOFTNESS = 1.5  # of the bend at the demonstrations' own level
SLOPE_BEYOND = 0.25  # outdoing them gains little, so training mends bad completions before it exaggerates good ones
REPEAT_COST = 0.25  # for each repeated run beyond the demonstrations' share

REPEAT_LENGTH = 3
_ROWS_AT_ONCE = 128
_GAINS_MEASURED = 256

Example = tuple[Row, Tokens]


@dataclass(frozen=True)
class Norms:
    """What is usual."""

    offset: float  # the read-out of the other completions
    level: float  # the demonstrations' read-out, less that
    length: float  # the demonstrations' median, in tokens
    least_gain: float  # nine in ten demonstrations owe their prompt this much
    shortfall_cost: float  # for each nat less
    most_repeats: float  # three in four repeat no larger a share of their tokens


class Fit(NamedTuple):
    weights: Tensor
    norms: Norms
    separation: float  # in standard deviations


def fit_resemblance(
    model: LanguageModel, demonstrations: Sequence[Example], others: Sequence[Example], pairs: Sequence[Example]
) -> Fit:
    """`pairs` holds each chosen completion and then its rejected one. All processes must call it."""

    def mean_states(examples: Sequence[Example]) -> Tensor:
        def work(part: slice) -> list[list[float]]:
            rows = token_statistics(model, [tokens for _, tokens in examples[part]], keep_states=True)
            return [_after_each_token(row.states).mean(0).tolist() for row in rows]

        return torch.tensor(shared_out(len(examples), work, _ROWS_AT_ONCE))

    def gains(part: slice) -> list[float]:
        return [gain.sum().item() for _, gain in _read(model, measured[part])]

    measured, ordinary, judged = (
        demonstrations[:: -(-len(demonstrations) // _GAINS_MEASURED)],
        mean_states(others),
        mean_states(pairs),
    )
    good = mean_states(demonstrations)
    weights, separation = fit_direction(good, ordinary, judged[::2] - judged[1::2])
    completions = [tokens.completion for _, tokens in demonstrations]
    norms = Norms(
        offset=(ordinary.mean(0) @ weights).item(),
        level=((good.mean(0) - ordinary.mean(0)) @ weights).item(),
        length=float(np.median([len(ids) - 1 for ids in completions])),
        least_gain=float(np.quantile(shared_out(len(measured), gains), 0.1)),
        shortfall_cost=max(separation / SPREAD, 0.5),  # a strong style must not make up for a wrong answer
        most_repeats=float(np.quantile([np.mean(repeats(ids, REPEAT_LENGTH)) for ids in completions], 0.75)),
    )
    return Fit(weights, norms, separation)


class Resemblance(ModelReward):
    """A linear read-out of the model's states, less penalties for ignoring the prompt and for repeating oneself."""

    def __init__(self, model: LanguageModel, weights: Tensor, norms: Norms, device: Any = None) -> None:
        super().__init__("resemblance", model, device)
        self.weights, self.norms = weights, norms

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[TokenCredit]:
        rows, located = self._encode(prompts, completions, columns, locate=True)
        examples = [(row, tokens) for row, (tokens, _) in zip(rows, located, strict=True)]
        return [
            TokenCredit(self._credits(states, gains, tokens).tolist(), spans)
            for (states, gains), (tokens, spans) in zip(_read(self._placed(), examples), located, strict=True)
        ]

    def _credits(self, states: Tensor, gains: Tensor, tokens: Tokens) -> Tensor:
        """The read-out is a mean, so length gains nothing. A short completion gets only its share of it."""
        norms, count = self.norms, len(tokens.completion)
        readings = (states[1:].float() @ self.weights.to(states.device)).cpu() - norms.offset
        so_far = SPREAD * F.pad(readings, (1, 1)).double().cumsum(0) / max(count - 1, norms.length, 1)
        credits = (so_far - (1 - SLOPE_BEYOND) * F.softplus(so_far - SPREAD * norms.level, beta=1 / SOFTNESS)).diff()
        repeated = torch.tensor(repeats(tokens.completion, REPEAT_LENGTH))
        excess = repeated * (repeated.cumsum(0) - norms.most_repeats * count).clamp(0, 1)
        return (
            credits
            - REPEAT_COST * excess
            - norms.shortfall_cost * (norms.least_gain - gains.sum()).clamp(min=0) / count
        )

    def _identity(self) -> object:
        return super()._identity(), round(self.weights.abs().sum().item(), 2)


def _read(model: LanguageModel, examples: Sequence[Example]) -> Iterator[tuple[Any, Tensor]]:
    """Each completion's states, and what each of its tokens owes to the prompt."""
    for start in range(0, len(examples), _ROWS_AT_ONCE):
        rows, batch = zip(*examples[start : start + _ROWS_AT_ONCE], strict=True)
        statistics = token_statistics(model, batch, keep_states=True)
        gains = prompt_gains(
            model.encoder, partial(token_statistics, model), rows, batch, [row.advantages for row in statistics]
        )
        yield from zip((row.states for row in statistics), gains, strict=True)


def _after_each_token(states: Any) -> Tensor:
    """The first state has seen only the prompt. It stands in for an empty completion's."""
    return (states[1:] if len(states) > 1 else states).float()
