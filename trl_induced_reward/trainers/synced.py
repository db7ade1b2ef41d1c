"""Importance-weighted REINFORCE with a periodically synchronised behavior policy: Algorithm 1 of Hao (2023).

By default it departs from the thesis in these ways, each a setting. `functional.py` has the equations.

- `exact_term`: a token's own advantage is summed over the vocabulary, not sampled.
- `baseline`: V(s) is subtracted and the rest is centred, so stopping early gains nothing.
- `discount`, `ratio_cap`: later tokens' advantages count less, and ratios are capped.
- `entropy_coef`: an entropy bonus.
- `divergence`: under a teacher, the sum over the vocabulary follows the forward KL too, or alone.
- `verifier_likelihood`: beside a teacher, rewards of 0 or 1 are verdicts, whose likelihood is ascended.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..functional import reinforce_objective
from ..rewards.signals import weighted_sum
from .base import Loss
from .core.episodes import Episode, States, episodes_of
from .core.verifier import take_verdicts
from .synced_setup import SyncedSetup


class SyncedReinforceTrainer(SyncedSetup):
    """Learns from rewards on unlabeled prompts. It takes the shared arguments, and these.

    Args:
        reward_funcs: After `model`, one reward or a list: dense rewards, scorers, TRL reward functions, or sequence
            classifiers. If left out, or where the list holds `None`, the reward is induced from the initial policy.
        reward_processing_classes: The sequence classifiers' tokenizers, as in TRL.
        sampler: A `Sampler` in place of the lagged copy in this process.
        controllers: `Controller`s beside those that the config asks for.
    """

    def _examples(self, step: int) -> list[Episode]:
        since_sync = step % self.args.sync_steps if self.args.sync_steps else step
        if since_sync == 0:
            self.sampler.sync(self.model)
        scored = self._source.get(self.state, self._feed.steps_per_epoch)  # sampled and scored, many steps at once
        args, weights, signals = self.args, self._weights(), scored.signals
        verdicts = torch.zeros(len(scored.rollouts))
        if args.verifier_likelihood:
            signals, verdicts = take_verdicts(signals, weights, scored.rollouts)
        total = weighted_sum((weight, signals[name]) for name, weight in weights.items())
        self._record(scored, since_sync)
        if total.scalars is not None and args.verifier_likelihood and args.chosen.get("num_generations") == 1:
            self._policy.encoder.warn("A reward is not always 0 or 1. Set num_generations=4 to compare its scores.")
        entropy_coef = self._entropy_coef + total.entropy_coef
        return episodes_of(scored.rollouts, total, entropy_coef, args.reward_scale * verdicts, args)

    def _loss(self, episodes: Sequence[Episode]) -> Loss:
        args, states = self.args, States(episodes, self.args.device)
        metrics: dict[str, Tensor] = defaultdict(lambda: torch.empty_like(states.returns))

        def chunk_loss(logits: Tensor, c: slice) -> Tensor:
            log_probs = (logits if args.temperature == 1 else logits / args.temperature).log_softmax(-1)
            advantages, measured = states.advantages(c, log_probs.detach(), self.controllers)
            drawn = states.tokens[c], states.behavior_log_probs[c], states.returns[c]
            objective, logged = reinforce_objective(
                log_probs, *drawn, advantages, states.entropy_coef, args.ratio_cap, args.divergence
            )
            for name, values in (logged | measured).items():
                metrics[name][c] = values
            return -objective.sum()

        return Loss(self._policy.model.loss([episode.tokens for episode in episodes], chunk_loss, states.kept), metrics)
