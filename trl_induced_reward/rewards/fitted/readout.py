"""The direction, in a frozen model's final states, that leads from other completions to the demonstrations.

Each row is one completion's mean state. A classifier with freedom would learn to tell people's text from a model's. The
heavy ridge keeps to the directions in which completions really vary, such as their tone.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

RIDGE = 0.04  # for each dimension
PAIR_VARIANCES = (0.0, 0.03, 0.3, 3.0)  # how far preference pairs may move the direction; cross-validation chooses
FOLDS = 4


class Direction(NamedTuple):
    weights: Tensor  # scores have a standard deviation of 1 within either kind of row
    separation: float  # the demonstrations' mean score less the others', before any pairs


def fit_direction(demonstrations: Tensor, others: Tensor, preferred: Tensor) -> Direction:
    """Shrunken linear discriminant analysis, then logistic regression on the `preferred` rows: chosen less rejected."""
    demonstrations, others, preferred = demonstrations.double(), others.double(), preferred.double()
    within = torch.cat([demonstrations - demonstrations.mean(0), others - others.mean(0)])
    scale = within.std(0).clamp(min=1e-6)
    _, singular, axes = torch.linalg.svd(within / scale, full_matrices=False)
    shrinkage = 1 - (1 + singular.square() / (len(within) * RIDGE * len(scale))).rsqrt()

    def whiten(rows: Tensor) -> Tensor:
        return rows - (rows @ axes.T * shrinkage) @ axes

    def normalised(direction: Tensor) -> Tensor:
        return direction / (within @ direction).std().clamp(min=1e-9)

    gap = demonstrations.mean(0) - others.mean(0)
    weights = normalised(whiten(whiten(gap / scale)) / scale)
    separation = (gap @ weights).item()
    if len(preferred):
        features = whiten(preferred / scale)
        size = features.square().sum(1).mean().sqrt().clamp(min=1e-9)
        trust, shift = _refit(preferred @ weights, features / size)
        weights = normalised(trust * weights + whiten(shift) / scale / size)
    return Direction(weights.float(), separation)


def _refit(margins: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """A factor for the demonstrations' direction, and what to add to it."""
    folds = torch.arange(len(margins)) * FOLDS // len(margins)  # in runs, since a prompt's pairs stand together

    def held_out_loss(variance: float) -> float:
        total = 0.0
        for held in (folds == fold for fold in folds.unique()):
            trust, shift = _logistic(margins[~held], features[~held], variance)
            total += F.softplus(-(trust * margins[held] + features[held] @ shift)).sum().item()
        return total

    return _logistic(margins, features, min(PAIR_VARIANCES, key=held_out_loss))


@torch.enable_grad()
def _logistic(margins: Tensor, features: Tensor, variance: float) -> tuple[Tensor, Tensor]:
    """The Bradley-Terry fit. The factor stays positive: a few pairs must not turn the demonstrations upside down."""
    point = features.new_zeros(1 + features.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([point], max_iter=100, line_search_fn="strong_wolfe")

    def fitted() -> tuple[Tensor, Tensor]:
        return point[0].exp(), variance**0.5 * point[1:]

    def loss() -> Tensor:
        optimizer.zero_grad()
        trust, shift = fitted()
        value = F.softplus(-(trust * margins + features @ shift)).sum() + point.square().sum() / 2
        value.backward()
        return value

    optimizer.step(loss)
    trust, shift = fitted()
    return trust.detach(), shift.detach()
