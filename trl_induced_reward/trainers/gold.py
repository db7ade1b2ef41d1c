"""GOLD (Pang and He, 2021): the references, each token weighted by `max(u, b(a_t | s_t)) · Q_t`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

from torch import Tensor

from ..compute.inference import shared_out
from ..compute.statistics import token_statistics
from ..functional import gold_returns
from ..protocols import Tokens
from ..rollouts.local import LaggedCopy
from .base import Example, TokenTrainer
from .config import GuardedConfig, setting
from .core.guarded import GuardedTrainer


@dataclass
class OfflineGOLDConfig(GuardedConfig):
    """The shared settings, and GOLD's. `p` is the initial policy's probability of a reference's token."""

    learning_rate: float = setting(1e-4, "The peak learning rate.")
    gold_reward: str = setting("s", "'s' rewards a token with p; 'p' with log p + reward_shift.")
    reward_shift: float = setting(10.0, "Added to log p in GOLD-p, whose returns would otherwise never be positive.")
    reward_floor: float = setting(0.0, "A token's least reward.")
    return_window: int | None = setting(6, "Tokens summed into a return. None or 0: all that remain.")
    weight_floor: float = setting(0.1, "The least importance weight, u.")
    sync_steps: int | None = setting(100, "Optimizer steps between syncs of the lagged copy. None or 0: never.")

    def _check(self) -> None:
        super()._check()
        self._choose("gold_reward", "s", "p")
        self._require("0 or more", lambda x: x >= 0, "return_window", "sync_steps")
        self._require("in [0, 1]", lambda x: 0 <= x <= 1, "weight_floor")


class OfflineGOLDTrainer(GuardedTrainer):
    """Offline RL from the references. Start it from a teacher-forced model, which also serves as its reward.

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
        initial = self.sampler.model.checksum
        self._identity |= {"sync_steps": self.args.sync_steps or None, "starting model": initial}
        self.args.adapt(**self._cheap_probes())
        self._watch()

    def _examples(self, step: int) -> list[Example]:
        args, window = self.args, self.args.return_window or None
        references = [example.tokens for example in self._references(self._own_rows(step))]
        initial = [self._initial_log_probs[tokens] for tokens in references]
        if args.sync_steps and step % args.sync_steps == 0:
            self.sampler.sync(self.model)
        has_synced = args.sync_steps and step >= args.sync_steps
        self._policy.make_whole()
        lagged = self._lagged_log_probs(references) if has_synced else initial

        examples = []
        for tokens, log_p, log_b in zip(references, initial, lagged, strict=True):
            returns = gold_returns(log_p, args.gold_reward, args.reward_shift, args.reward_floor, window)
            importance = log_b.exp().clamp(min=args.weight_floor)
            self._meter.add({"gold/return": returns, "gold/importance": importance})
            examples.append(Example(tokens, importance * returns))
        return examples

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Score the references that the run will see, once, while the lagged copy is still the initial policy."""
        epoch = self._feed.steps_per_epoch or math.inf
        steps = min(
            self._planned_steps, math.inf if self.args.dataloader_drop_last else epoch
        )  # each epoch drops other rows
        seen = [example.tokens for step in range(int(steps)) for example in self._references(self._feed.rows(step))]
        new = [tokens for tokens in dict.fromkeys(seen) if tokens not in self._initial_log_probs]
        self._policy.make_whole()
        scored = shared_out(len(new), lambda part: self._lagged_log_probs(new[part]))
        self._initial_log_probs.update(zip(new, scored, strict=True))
        yield

    def _lagged_log_probs(self, references: list[Tokens]) -> list[Tensor]:
        return [row.advantages for row in token_statistics(self.sampler.model, references)]
