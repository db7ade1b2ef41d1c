"""The informative score: how much likelier the prompt makes a completion, minus a penalty for unlikely tokens.

Likelihood alone measures how ordinary a text is, so it would favour counting, refusals and copies of the prompt.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ...protocols import Ids, Row, Tokens, TokenStatistics, Turns
from ...text.encoding import Encoder
from ...text.messages import plain, repeats
from ...text.views import Unfilled

# These limits are in nats. The gain and the cost both saturate, so that length alone does not decide a score.
MAX_GAIN = 20.0
MAX_COST = 12.0
COST_WEIGHT = 0.3
LOOP_LENGTH = 8
FREE_LOOP_SHARE = 0.25  # code and tables repeat long runs too, but not for most of their length


def prompt_gains(
    encoder: Encoder,
    statistics: Callable[[Sequence[Tokens]], Sequence[TokenStatistics]],
    rows: Sequence[Row],
    tokens: Sequence[Tokens],
    log_probs: Sequence[Tensor],
) -> list[Tensor]:
    """Return each token's `log p` minus its `log p` after an empty prompt. A repeated token pair gains nothing."""
    encoder = encoder.with_view(Unfilled(encoder.view))
    bare = [
        Turns.of([Tokens(encoder.prompt(row, len(ids)), ids) for _, ids in completion.turns])
        for row, completion in zip(rows, tokens, strict=True)
    ]
    unprompted, gains = statistics(bare), []
    for row, (_, ids), prompted, alone in zip(rows, tokens, log_probs, unprompted, strict=True):
        asked = set(pairwise(encoder.ids(encoder.shortened(plain(row["prompt"])))))
        gain = (prompted - alone.advantages).double()
        seen = torch.tensor(repeats(ids, 2)) | torch.tensor([False, *(pair in asked for pair in pairwise(ids))])
        gains.append(gain.where(~seen, gain.clamp(max=0)))
    return gains


def informative_credits(gains: Tensor, advantages: Tensor, ids: Ids, stopped: bool) -> Tensor:
    """Return per-token rewards that add up to the score. The stop token's cost has no cap, so a cut answer loses."""
    looping = torch.tensor(repeats(ids, LOOP_LENGTH))
    costs = COST_WEIGHT * ((looping & (looping.cumsum(0) > FREE_LOOP_SHARE * len(ids))).double() - advantages)
    words = torch.arange(len(ids)) < len(ids) - stopped
    gain, cost = gains.sum().item(), costs[words].sum().item()
    kept = MAX_GAIN * math.tanh(gain / MAX_GAIN) / gain if gain > 0 else 1.0
    return kept * gains - costs.where(~words, costs * MAX_COST / (MAX_COST + cost))
