"""A linear classifier that tells good completions from others, using features that were already computed.

Its logits are calibrated by cross-validation. If the two classes do not differ, the logits stay near 0, so a classifier
that has learned only noise does not steer a policy.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .features import NO_MARK, Features, Reading

RIDGE = 0.04  # the L2 penalty for each dimension. A weaker one mostly learns to tell people's text from a model's
_FOLDS = 5
_LEAST_Z = 3.0  # a difference between the classes counts only if it is this many standard errors
_MOST_MARKS = 256


class Classifier(NamedTuple):
    """The field names are the keys in a saved reward."""

    centre: Tensor  # subtracted from the hidden states
    state_weights: Tensor
    marks: Tensor
    mark_weights: Tensor
    gain_weights: Tensor
    bias: Tensor

    def mean_shares(self, reading: Reading) -> Tensor:
        """What each token adds to the logit through the mean hidden state."""
        shares = (reading.states - self.centre.chunk(2)[0]).double() @ self.state_weights.chunk(2)[0].double()
        if len(shares) > 1:  # a token first affects the state that follows it
            shares = F.pad(shares[1:], (0, 1)) / (len(shares) - 1)
        return shares

    def running_logits(self, reading: Reading) -> Tensor:
        """The logit before the first token and after each token. The last one is for the whole completion."""
        shares = self.mean_shares(reading)
        shares[-1] += (reading.states[-1] - self.centre.chunk(2)[1]).double() @ self.state_weights.chunk(2)[1].double()
        weight_of = dict(zip(self.marks.tolist(), self.mark_weights.tolist(), strict=True))
        shares += torch.tensor([sum(weight_of.get(mark, 0.0) for mark in own) for own in reading.marks])
        shares += reading.gains.double() @ self.gain_weights.double()
        return self.bias + F.pad(shares.cumsum(0), (1, 0))


def fit_classifier(good: Features, others: Features, ridge: float = RIDGE, least_spread: float = 0.0) -> Classifier:
    """Logistic regression on a linear probe of the hidden states, on selected marks, and on the prompt gains.

    Both classes have the same total weight. A fold is a range of rows, so related rows must be in the same order in
    both classes. A probe that clearly separates the classes gets a standard deviation of at least `least_spread`.
    """
    sizes = [len(good.states), len(others.states)]
    both = Features.joined([good, others])
    signs = torch.tensor([1.0, -1.0]).double().repeat_interleave(torch.tensor(sizes))
    folds = torch.cat([torch.arange(size) * _FOLDS // size for size in sizes])
    held_out = torch.zeros(len(signs))
    for left_out in (folds == fold for fold in folds.unique()):
        if len(signs[~left_out].unique()) == 2:
            centre, direction = _fit_probe(both.states[~left_out], signs[~left_out], ridge)
            held_out[left_out] = (both.states[left_out] - centre) @ direction
    centre, direction = _fit_probe(both.states, signs, ridge)
    marks = select_features(good.marks, others.marks)
    present = torch.stack([torch.isin(marks, row) for row in both.marks])
    numbers = torch.cat([held_out[:, None], both.gains], 1).double()
    spread = numbers.std(0).clamp(min=1e-6)
    gap = 2 * numbers[:, 0] @ (signs * _balanced(signs))
    if gap <= 0:  # a probe that is wrong on held-out rows is only noise
        numbers[:, 0] = 0
    weights, bias = _logistic(torch.cat([numbers / spread, present.double()], 1), signs)
    if least_spread and gap > _LEAST_Z * spread[0] * (1 / sizes[0] + 1 / sizes[1]) ** 0.5:
        weights[0] = weights[0].clamp(min=least_spread)
    factors = weights[:3] / spread
    state_weights = factors[0] * direction
    return Classifier(centre, state_weights.float(), marks, weights[3:].float(), factors[1:].float(), bias)


def _balanced(signs: Tensor) -> Tensor:
    """Row weights that sum to one half in each class."""
    return 0.5 / torch.where(signs > 0, (signs > 0).sum(), (signs < 0).sum()).double()


def _fit_probe(states: Tensor, signs: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Ridge regression of the signs on standardised states. Returns the centre and the weights."""
    balance = _balanced(signs).float()
    centre, scale = balance @ states, states.std(0, correction=0).clamp(min=1e-6)
    x, y = (states - centre) / scale * balance.sqrt()[:, None], signs.float() * balance.sqrt()
    penalty = ridge * x.shape[1] * torch.eye(min(x.shape))
    if len(x) < x.shape[1]:  # the dual form gives the same solution from a smaller system
        return centre, torch.linalg.solve(x @ x.T + penalty, y) @ x / scale
    return centre, torch.linalg.solve(x.T @ x + penalty, y @ x) / scale


def select_features(good: Tensor, others: Tensor) -> Tensor:
    """The marks whose frequencies differ most clearly, by the z-test for two proportions."""
    marks, places = torch.cat([good.flatten(), others.flatten()]).unique(return_inverse=True)
    first, second = (side.bincount(minlength=len(marks)) for side in places.split([good.numel(), others.numel()]))
    pooled = (first + second) / (len(good) + len(others))
    error = (pooled * (1 - pooled) * (1 / len(good) + 1 / len(others))).sqrt()
    z = ((first / len(good) - second / len(others)).abs() / error).nan_to_num(0.0).masked_fill(marks == NO_MARK, 0.0)
    best = z.argsort(descending=True, stable=True)[:_MOST_MARKS]
    return marks[best[z[best] >= _LEAST_Z]]


@torch.enable_grad()
def _logistic(inputs: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Logistic regression with a standard normal prior on the weights. Returns the weights and the bias."""
    counts = _balanced(signs) * 2 * min((signs > 0).sum(), (signs < 0).sum())
    mean = inputs.mean(0)
    point = inputs.new_zeros(1 + inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([point], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = counts @ F.softplus(-signs * ((inputs - mean) @ point[1:] + point[0])) + point[1:].square().sum() / 2
        value.backward()
        return value

    optimizer.step(loss)
    bias, weights = point.detach()[0], point.detach()[1:]
    return weights, bias - mean @ weights
