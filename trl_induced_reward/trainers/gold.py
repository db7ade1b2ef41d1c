"""GOLD (Pang and He, 2021) trains on the references, and weights each token by `max(u, b(a_t | s_t)) · Q_t`.

`u` is `weight_floor`, `b` is a lagged copy of the policy, and `Q_t` is the token's return under the initial policy.
"""

from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..compute.inference import map_over_ranks
from ..compute.statistics import token_statistics
from ..functional import gold_returns
from ..protocols import Tokens
from ..rollouts.batch import Batch
from ..rollouts.local import LaggedCopy
from .base import TokenTrainer
from .config import GuardedConfig, setting


@dataclass
class OfflineGOLDConfig(GuardedConfig):
    """GOLD's settings, beside the shared ones. `p` is the probability that the initial policy gives a token."""

    gold_reward: str = setting("s", "A token's reward: p for 's' (GOLD-s), or log p + reward_shift for 'p' (GOLD-p).")
    reward_shift: float = setting(10.0, "Added to log p in GOLD-p, whose returns would otherwise never be positive.")
    reward_floor: float = setting(0.0, "The lowest reward that a token can get.")
    return_window: int | None = setting(6, "How many tokens' rewards a return adds up. None or 0: all that remain.")
    weight_floor: float = setting(0.1, "The lowest importance weight, which the paper calls u.")
    sync_steps: int | None = setting(100, "Optimizer steps between syncs of the lagged copy. None or 0: never.")

    def check(self) -> None:
        super().check()
        self._choose("gold_reward", "s", "p")
        self._require("0 or more", lambda x: x >= 0, "return_window", "sync_steps")
        self._require("in [0, 1]", lambda x: 0 <= x <= 1, "weight_floor")


class OfflineGOLDTrainer(TokenTrainer):
    """Offline RL on the references. Start it from a fine-tuned model, which also gives the rewards.

    GOLD raises perplexity on purpose, so choose checkpoints by a generation metric and not by `eval_loss`.
    """

    config_class = OfflineGOLDConfig
    _remedy = "Lower learning_rate, train for fewer steps or raise weight_floor"
    _name = "GOLD"
    _tag_names = ["trl", "offline-gold"]  # noqa: RUF012
    _paper = {"title": "Text Generation by Learning from Demonstrations", "id": "2009.07839"}  # noqa: RUF012

    @wraps(TokenTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sampler: LaggedCopy = LaggedCopy(self.model, self._policy.frozen())
        self._initial_log_probs: dict[Tokens, Tensor] = {}
        self._identity["starting model"] = self.sampler.model.checksum
        self._configure()

    def collect(self, step: int) -> Batch:
        args, references = self.args, self._references(self._own_rows(step))
        initial = [self._initial_log_probs[tokens] for tokens in references]
        if args.sync_steps and step % args.sync_steps == 0:
            self.sampler.sync(self.model)
        has_synced = args.sync_steps and step >= args.sync_steps
        self._policy.gather_base()
        lagged = self._lagged_log_probs(references) if has_synced else initial
        importance = torch.cat(lagged).exp().clamp(min=args.weight_floor)
        reward = args.gold_reward, args.reward_shift, args.reward_floor, args.return_window or None
        returns = torch.cat([gold_returns(log_probs, *reward) for log_probs in initial])
        self._meter.add({"gold/return": returns, "gold/importance": importance})
        return Batch.for_likelihood(references, importance * returns)

    def _build(self) -> None:
        self._identity["sync_steps"] = self.settings.sync_steps or None
        self._watch()

    def _begin(self) -> None:
        """Score the references that the run will see, once, while the lagged copy is still the initial policy."""
        steps, epoch = self._planned_steps, self._feed.steps_per_epoch
        if epoch and not self.args.dataloader_drop_last:  # that option drops other rows in each epoch
            steps = min(steps, epoch)
        seen = [pair for step in range(steps) for pair in self._references(self._feed.rows(step))]
        new = [tokens for tokens in dict.fromkeys(seen) if tokens not in self._initial_log_probs]
        self._policy.gather_base()
        scored = map_over_ranks(len(new), lambda part: self._lagged_log_probs(new[part]))
        self._initial_log_probs.update(zip(new, scored, strict=True))

    def _lagged_log_probs(self, references: list[Tokens]) -> list[Tensor]:
        rows = token_statistics(self.sampler.model, references, max_batch_tokens=self.args.max_batch_tokens)
        return [row.advantages for row in rows]
