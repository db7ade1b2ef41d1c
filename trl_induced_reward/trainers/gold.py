"""GOLD (Pang and He, 2021): the references, each token weighted by `max(u, b(a_t | s_t)) · Q_t`."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..functional import gold_returns
from ..models.copies import LaggedWeights, checksum
from ..models.encoding import Tokens
from ..models.statistics import token_statistics
from .base import Example, TokenTrainer
from .config import TokenTrainerConfig, setting
from .evaluating import shared_out


@dataclass
class OfflineGOLDConfig(TokenTrainerConfig):
    """The shared settings, and GOLD's. `p` is the starting model's probability of a reference's token."""

    learning_rate: float = setting(1e-4, "The peak learning rate.")
    gold_reward: str = setting("s", "'s' pays a token p; 'p' pays it log p + reward_shift.")
    reward_shift: float = setting(10.0, "Added to log p in GOLD-p, whose returns would otherwise never be positive.")
    reward_floor: float = setting(0.0, "The least that a token earns.")
    return_window: int | None = setting(
        6, "Tokens summed into a return, as the authors do. None or 0: all that remain."
    )
    weight_floor: float = setting(0.1, "The least importance weight, u.")
    sync_steps: int | None = setting(100, "Optimizer steps between syncs of the lagged copy. None or 0: never.")

    def _check(self) -> None:
        super()._check()
        self._choose("gold_reward", "s", "p")
        self._require("0 or more", lambda x: x >= 0, "return_window", "sync_steps")
        self._require("in [0, 1]", lambda x: 0 <= x <= 1, "weight_floor")


class OfflineGOLDTrainer(TokenTrainer):
    """Offline RL from the references. Start it from a teacher-forced model, which also serves as its reward.

    GOLD raises perplexity on purpose, so choose checkpoints by a generation metric and not by `eval_loss`.
    """

    config_class = OfflineGOLDConfig
    _name = "GOLD"
    _tag_names = ["trl", "offline-gold"]  # noqa: RUF012
    _paper = {"title": "Text Generation by Learning from Demonstrations", "id": "2009.07839"}  # noqa: RUF012

    def _hold_copies(self) -> None:
        self._lagged = self._frozen()
        self._lagged_weights: LaggedWeights = LaggedWeights(self.model, self._lagged.module)
        self._start_checksum = checksum(self._lagged.module)
        self._start_log_probs: dict[Tokens, Tensor] = {}

    def _examples(self, step: int) -> list[Example]:
        args = self.args
        references = [example.tokens for example in self._references(self._feed.rows(step)[self._own])]
        start = [self._start_log_probs[tokens] for tokens in references]
        if args.sync_steps and step % args.sync_steps == 0:
            self._lagged_weights.sync()
        has_synced = args.sync_steps and step >= args.sync_steps
        lagged = [row.advantages for row in token_statistics(self._lagged, references)] if has_synced else start

        examples = []
        for tokens, log_p, log_b in zip(references, start, lagged, strict=True):
            returns = gold_returns(
                log_p, args.gold_reward, args.reward_shift, args.reward_floor, args.return_window or None
            )
            importance = log_b.exp().clamp(min=args.weight_floor)
            self._meter.add("gold/return", returns)
            self._meter.add("gold/importance", importance)
            examples.append(Example(tokens, importance * returns))
        return examples

    def _begin_run(self, state: dict[str, Any] | None) -> None:
        """Score the references that the run will see, once, while the lagged copy is still the starting model."""
        epoch = self._feed.steps_per_epoch or math.inf
        steps = int(min(epoch, self.args.max_steps if self.args.max_steps > 0 else epoch))
        seen = [example.tokens for step in range(steps) for example in self._references(self._feed.rows(step))]
        new = [tokens for tokens in dict.fromkeys(seen) if tokens not in self._start_log_probs]

        def score(share: range) -> list[Tensor]:
            return [row.advantages for row in token_statistics(self._lagged, [new[i] for i in share])]

        self._start_log_probs.update(zip(new, shared_out(len(new), score), strict=True))

    def _run_identity(self) -> dict[str, Any]:
        own = {"sync_steps": self.args.sync_steps or None, "starting model": self._start_checksum}
        return super()._run_identity() | own
