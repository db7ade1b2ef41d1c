"""The batch that every loss reads, and its division into forward passes of limited size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..protocols import FullVocabulary, Rollout, Tokens


@dataclass(frozen=True)
class Batch:
    """Completions to learn from. A tensor has an entry for each of their tokens, end to end.

    Attributes:
        rows: The prompts and completions.
        weights: What multiplies each token's `log π`: 1 in fine-tuning, and the return in REINFORCE.
        counts: What each row adds to the divisor of the step's loss. A row with 0 is masked, but still passes through
            the model, so that no process falls out of step.
        behavior_log_probs: The log-probabilities under the policy that sampled the rows. None in fine-tuning.
        full_vocabulary: The rewards of every possible token.
        entropy_coefs: α, the weight of the policy's entropy at each token. It includes the KL penalty's β.
        uses_divergence: Whether each token follows the run's `divergence`. The others follow the reverse KL.
        initial: The initial policy's log-probability of every possible token, for the KL penalty.
        initial_log_probs: The same for the sampled tokens, with NaN in a row that has no penalty.
        beta: The weight of the KL penalty.
        forward_betas: Each token's weight for the KL in the other direction, `KL(π_initial ‖ π)`.
        is_rewarded: Whether anything besides the KL penalty can give these rows a gradient.
        rollouts: The rollouts that the rows came from, which the controllers read.
    """

    rows: Sequence[Tokens]
    weights: Tensor
    counts: Sequence[int]
    behavior_log_probs: Tensor | None = None
    full_vocabulary: FullVocabulary | None = None
    entropy_coefs: Tensor | None = None
    uses_divergence: Tensor | None = None
    initial: FullVocabulary | None = None
    initial_log_probs: Tensor | None = None
    beta: float = 0.0
    forward_betas: Tensor | None = None
    is_rewarded: bool = True
    rollouts: Sequence[Rollout] = ()

    @staticmethod
    def for_likelihood(rows: Sequence[Tokens], weights: Tensor | None = None) -> "Batch":
        lengths = [len(row.completion) for row in rows]
        return Batch(rows, torch.ones(sum(lengths)) if weights is None else weights, lengths)

    @property
    def lengths(self) -> list[int]:
        return [len(row.completion) for row in self.rows]

    @property
    def sizes(self) -> list[int]:
        """The tokens that the model reads for each row."""
        return [sum(len(prompt) + len(completion) for prompt, completion in row.turns) for row in self.rows]

    def positions(self, rows: Sequence[int]) -> Tensor:
        """Where these rows' tokens are in the tensors."""
        by_row = torch.arange(len(self.weights)).split(self.lengths)
        return torch.cat([torch.arange(0), *(by_row[row] for row in rows)])

    def select(self, rows: Sequence[int]) -> "Batch":
        positions = self.positions(rows)
        per_token: dict[str, Any] = {name: x[positions] for name, x in vars(self).items() if isinstance(x, Tensor)}
        per_token |= {name: x.select(positions) for name, x in vars(self).items() if isinstance(x, FullVocabulary)}
        return replace(
            self,
            **per_token,
            rows=[self.rows[row] for row in rows],
            counts=[self.counts[row] for row in rows],
            rollouts=[self.rollouts[row] for row in rows] if self.rollouts else (),
        )


def plan_passes(sizes: Sequence[int], max_tokens: int, at_least: int = 1) -> list[list[int]]:
    """Group the rows into passes. Each holds at most `max_tokens` tokens with padding, or a single longer row."""
    passes: list[list[int]] = []
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        if passes and (len(passes[-1]) + 1) * sizes[passes[-1][0]] <= max_tokens:
            passes[-1].append(row)
        else:
            passes.append([row])
    while len(passes) < at_least:
        passes.append([max(passes, key=len).pop()])
    return [sorted(rows) for rows in passes]
