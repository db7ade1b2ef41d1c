"""From what the rewards paid for a step's samples to the return that multiplies each token's ratio."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..functional import baselined_scores, centre, discounted_returns
from ..rewards.mixture import Payment


def with_entropy_bonus(payment: Payment, behavior_log_probs: Tensor, entropy_coef: float) -> Payment:
    """Later tokens earn the bonus too. Without it the return favours predictable futures: copies and loops."""
    return replace(payment, exact=payment.exact - entropy_coef * behavior_log_probs)


def token_returns(
    payments: Sequence[Payment], active: Sequence[bool], own: slice, group: int, discount: float, centred: bool
) -> list[Tensor]:
    """Baselines come from the whole step, so the returns do not depend on how it is split over processes."""
    step = gather_object(
        [(p.sampled.tolist(), p.exact.tolist(), p.scalar, a) for p, a in zip(payments, active, strict=True)]
    )
    sampled, exact = (pad_sequence([torch.tensor(row[k]) for row in step], batch_first=True) for k in (0, 1))
    scalars = torch.tensor([scalar if is_active else torch.nan for _, _, scalar, is_active in step])
    mask = torch.arange(sampled.shape[1]) < torch.tensor([len(row[0]) * row[3] for row in step])[:, None]
    if centred:
        sampled, exact = centre(sampled, mask), centre(exact, mask)
        scalars = baselined_scores(scalars.view(-1, group)).flatten()
    # The exact term pays a token's own advantage, so only the later ones are left to sample.
    returns = discounted_returns(sampled + exact, discount) - exact + scalars.nan_to_num()[:, None]
    return [row[: len(payment.exact)] for row, payment in zip(returns[own], payments, strict=True)]
