"""Rollouts with their returns, and a batch of them as one list of states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...compute.statistics import completion_tokens
from ...functional import token_returns
from ...protocols import Chunk, Controller, Rollout, Signals, Tokens


class Episode(NamedTuple):
    rollout: Rollout
    tokens: Tokens
    returns: Tensor
    units: int  # 0 if it is masked. It still passes through the model, so that no process falls out of step
    signals: Signals  # the step's
    states: Tensor  # its states' numbers in them
    entropy_coef: float


def episodes_of(
    rollouts: Sequence[Rollout], signals: Signals, entropy_coef: float, verdicts: Tensor, args: Any
) -> list[Episode]:
    """Baselines come from the whole step, so the returns do not depend on how it is split over processes."""
    lengths = [len(rollout.tokens.completion) for rollout in rollouts]
    trained = [0 if args.mask_truncated_completions and r.truncated else len(r.tokens.completion) for r in rollouts]
    behavior = torch.cat([rollout.log_probs for rollout in rollouts])
    sampled = torch.zeros_like(behavior) if signals.sampled is None else signals.sampled
    exact = (0 if signals.taken is None else signals.taken) - entropy_coef * behavior
    if args.divergence != "reverse_kl":  # whose gradient at a state is bounded, so later states must not drown it
        exact = exact.clamp(-entropy_coef, entropy_coef)
    scalars = [torch.nan] * len(rollouts) if signals.scalars is None else signals.scalars.tolist()

    dense = [row.tolist() for row in torch.stack([sampled, exact], -1).split(lengths)]
    dense, scalars, counts = zip(*gather_object(list(zip(dense, scalars, trained, strict=True))), strict=True)  # type: ignore[assignment]
    sampled, exact = pad_sequence([torch.tensor(row) for row in dense], batch_first=True).unbind(-1)
    mask = torch.arange(sampled.shape[1]) < torch.tensor(counts)[:, None]
    groups = torch.tensor(scalars).view(-1, args.num_generations)
    returns = token_returns(sampled, exact, groups, mask, args.discount, args.baseline == "centred")

    units = trained if args.loss_normalization == "tokens" else [min(count, 1) for count in trained]
    returns = returns[args.own_places] + verdicts[:, None]
    own = zip(rollouts, returns, units, torch.arange(sum(lengths)).split(lengths), strict=True)
    return [Episode(r, r.tokens, g[: len(states)], n, signals, states, entropy_coef) for r, g, n, states in own]


class States:
    """The states of a batch that are trained on, end to end. `kept` says which of all its states they are."""

    def __init__(self, episodes: Sequence[Episode], device: torch.device) -> None:
        kept = torch.cat([torch.full_like(episode.states, episode.units) for episode in episodes]).nonzero()[:, 0]
        self.kept, self.entropy_coef = kept.to(device), episodes[0].entropy_coef
        self.tokens = completion_tokens([episode.tokens for episode in episodes], device)[self.kept]
        self.behavior_log_probs = torch.cat([episode.rollout.log_probs for episode in episodes])[kept].to(device)
        self.returns = torch.cat([episode.returns for episode in episodes])[kept].to(device)
        self._numbers = torch.cat([episode.states for episode in episodes])[kept]
        self._places = [
            (episode.rollout, t) for episode in episodes if episode.units for t in range(len(episode.states))
        ]
        self._alternatives = episodes[0].signals.alternatives

    @torch.no_grad()
    def advantages(
        self, part: slice, log_probs: Tensor, controllers: Sequence[Controller]
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """`A(s, ·)` as the controllers shape it, or None if it is 0 everywhere, and what they measure of it."""
        chunk, zero = (
            Chunk(self._places[part], log_probs, self.entropy_coef),
            log_probs.new_zeros(()).expand_as(log_probs),
        )
        advantages = self._alternatives(self._numbers[part], log_probs) if self._alternatives else zero
        measured = {name: values for each in controllers for name, values in each.measure(advantages, chunk).items()}
        for controller in controllers:
            advantages = controller.shape(advantages, chunk)
        return None if advantages is zero else advantages, measured
