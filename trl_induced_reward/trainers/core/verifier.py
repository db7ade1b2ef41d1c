"""Rewards of 0 or 1, learned from as verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ...functional import verdict_returns
from ...protocols import Rollout, Signals


def take_verdicts(
    signals: Mapping[str, Signals], weights: Mapping[str, float], rollouts: Sequence[Rollout]
) -> tuple[dict[str, Signals], Tensor]:
    """The signals without the verifiers' scalars, and each rollout's return from those.

    A verifier is a reward for whole completions, of positive weight, whose every score in the step is 0 or 1.
    """
    scores = {name: s.scores for name, s in signals.items() if s.scalars is not None and s.scores is not None}
    graded = gather_object([name for name, x in scores.items() if ((x != 0) & (x != 1) & ~x.isnan()).any()])
    verifiers = {name: x for name, x in scores.items() if name not in graded and weights[name] > 0}
    log_probs = torch.stack([rollout.log_probs.sum() for rollout in rollouts])
    returns = sum((weights[name] * verdict_returns(x, log_probs) for name, x in verifiers.items()), 0 * log_probs)
    return {name: replace(s, scalars=None) if name in verifiers else s for name, s in signals.items()}, returns
