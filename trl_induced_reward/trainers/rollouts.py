"""The behavior policy's samples, drawn and scored many steps at once."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..models.encoding import Encoder, Tokens
from ..models.head import Head
from ..models.language_model import LanguageModel
from ..models.sampling import Sampler, derive_seed
from ..models.statistics import token_statistics
from ..rewards.base import parts_within
from ..rewards.classifier import ClassifierReward
from ..rewards.mixture import Payment, RewardMixture
from ..rewards.model_reward import ModelReward
from .feed import Feed, Row
from .lookahead import Lookahead
from .meter import Meter
from .synced_config import SyncedReinforceConfig

_BUFFER_BYTES = 2**29
_BUFFER_ROWS = {"cpu": 384}
_ACCELERATOR_BUFFER_ROWS = 2048


@dataclass
class Rollout:
    row: Row
    tokens: Tokens
    behavior_log_probs: Tensor
    truncated: bool
    payment: Payment
    extra: dict[str, Any] = field(default_factory=dict)  # what rewards passed to `log_extra`


@dataclass
class Judge:
    """A frozen head that gives, from buffered states, the advantage of every token in the vocabulary."""

    head: Head
    weight: float
    temperature: float = 1.0
    clip: float | None = None

    def advantages(self, states: Tensor, values: Tensor, width: int) -> Tensor:
        logits = self.head(states)
        advantages = (logits if self.temperature == 1 else logits / self.temperature) - values[:, None]
        if advantages.shape[-1] < width:  # the policy's embeddings have more padding rows, which no text uses
            advantages = torch.cat([advantages, advantages.amin(-1, True).expand(-1, width - advantages.shape[-1])], -1)
        advantages = advantages[:, :width] if self.clip is None else advantages[:, :width].clamp(min=-self.clip)
        return advantages if self.weight == 1 else advantages.mul_(self.weight)


class RolloutSource:
    """This process's rollouts for each step. Each is seeded by the step and its place in it, and by nothing else."""

    def __init__(
        self,
        args: SyncedReinforceConfig,
        feed: Feed,
        own: slice,
        sampler: Sampler,
        encoder: Encoder,
        rewards: RewardMixture,
        reference: LanguageModel | None,
        meter: Meter,
    ) -> None:
        self.sampler, self.encoder, self.rewards = sampler, encoder, rewards
        self.seconds: Counter[str] = Counter()
        self._args, self._feed, self._own, self._reference, self._meter = args, feed, own, reference, meter
        self._device = rollout_device(args) or args.device
        self._trainer_state: Any = None
        self._place_rewards()

        clip = args.reward_clip and args.reward_clip / args.reward_scale
        judged = [(reward._placed(), Judge(reward._model.head, weight, clip=clip)) for weight, reward in rewards.exact]
        if reference is not None and args.exact_term:
            judged.append((reference, Judge(reference.head, args.beta, args.temperature)))
        for model, judge in judged:
            elsewhere = model.resting_device is not None or model.device != torch.empty(0, device=args.device).device
            judge.head = model.head.apart(args.device, own_weights=elsewhere)
        self.judges = [judge for _, judge in judged]
        width = sum(m.config.hidden_size if m.separates_head else m.config.vocab_size for m, _ in judged)
        self._ahead = Lookahead(self._prepare, self._window(width), args.sync_steps or None, bool(args.rollout_device))

    def get(self, trainer_state: Any) -> list[Rollout]:
        self._trainer_state = trainer_state
        return self._ahead.get(trainer_state.global_step, trainer_state.max_steps)

    def wait(self) -> None:
        self._ahead.wait()

    def clear(self) -> None:
        self._ahead.clear()

    def pay(self, rows: Sequence[Row], samples: Sequence[Any], extra: dict[str, list] | None = None) -> list[Payment]:
        log_extra = ({} if extra is None else extra).__setitem__
        with self.precision(self._device):
            return self.rewards(
                rows, samples, trainer_state=self._trainer_state, log_metric=self._meter.add, log_extra=log_extra
            )

    def precision(self, device: torch.device) -> AbstractContextManager[Any]:
        """Rewards follow the run into bf16, but not into fp16, where T5 overflows."""
        return torch.autocast(device.type, torch.bfloat16) if self._args.bf16 else nullcontext()

    def _place_rewards(self) -> None:
        for reward in (part for given in self.rewards.rewards for part in parts_within(given)):
            if isinstance(reward, ClassifierReward):
                reward.model.to(self._device)
            elif isinstance(reward, ModelReward) and reward._device is None:
                reward._device = self._device
                if self._args.offload_frozen:
                    reward._model.rest_on_cpu(self._device)

    def _window(self, state_width: int) -> int:
        """Optimizer steps in the buffer."""
        args = self._args
        if args.steps_per_generation:
            return max(args.steps_per_generation // args.gradient_accumulation_steps, 1)
        fitting = _BUFFER_BYTES // (4 * args.max_completion_length * max(state_width, 1))
        rows = min(fitting, _BUFFER_ROWS.get(self._device.type, _ACCELERATOR_BUFFER_ROWS))
        steps = max(rows // (self._own.stop - self._own.start), 1)
        if not args.sync_steps:
            return steps
        windows = max(-(-args.sync_steps // steps), 4 if args.rollout_device else 1)  # the first cannot overlap
        return -(-args.sync_steps // windows)

    def _prepare(self, steps: range) -> Callable[[], list[list[Rollout]]]:
        places, rows = range(self._own.start, self._own.stop), []
        for step in steps:
            prompts = self._feed.rows(step)
            rows += [prompts[place // self._args.num_generations] for place in places]
        return partial(self._roll_out, rows, [derive_seed(self._args.seed, s, i) for s in steps for i in places])

    def _roll_out(self, rows: list[Row], seeds: list[int]) -> list[list[Rollout]]:
        decoding, started = self._args._decoding(), time.perf_counter()
        prompts = [self.encoder.prompt(row["prompt"], row, decoding.max_new_tokens) for row in rows]
        samples = self.sampler(prompts, decoding, seeds)
        sampled = time.perf_counter()

        extra: dict[str, list] = {}
        payments = self.pay(rows, [drawn.ids for drawn in samples], extra)
        rollouts = [
            Rollout(row, Tokens(prompt, ids), log_probs, self.encoder.is_truncated(ids), payment)
            for row, prompt, (ids, log_probs), payment in zip(rows, prompts, samples, payments, strict=True)
        ]
        for name, column in extra.items():
            for rollout, value in zip(rollouts, column, strict=False):
                rollout.extra[name] = value
        if self._reference is not None:
            self._charge_for_divergence(self._reference, rollouts)
        self.seconds.update(sampling=sampled - started, scoring=time.perf_counter() - sampled)  # type: ignore[call-overload]
        size = self._own.stop - self._own.start
        return [rollouts[first : first + size] for first in range(0, len(rollouts), size)]

    def _charge_for_divergence(self, reference: LanguageModel, rollouts: list[Rollout]) -> None:
        """The KL penalty is one more dense reward, `β · (log π_start − log b)`."""
        args = self._args
        tokens = [rollout.tokens for rollout in rollouts]
        statistics = token_statistics(reference, tokens, keep_states=args.exact_term, temperature=args.temperature)
        for rollout, row in zip(rollouts, statistics, strict=True):
            divergence = rollout.behavior_log_probs - row.advantages
            self._meter.add("kl", divergence)
            if row.states is None:
                rollout.payment.sampled -= args.beta * divergence
            else:
                rollout.payment.exact -= args.beta * divergence
                rollout.payment.states.append((row.states, row.values))


def rollout_device(args: SyncedReinforceConfig) -> torch.device | None:
    """With several processes on a machine, each takes the next device after the one named."""
    if not args.rollout_device:
        return None
    device = torch.device(args.rollout_device)
    if device.type != "cuda":
        return device
    index = (device.index or 0) + args.local_process_index
    if index >= torch.cuda.device_count():
        raise ValueError(f"rollout_device needs cuda:{index}, and this machine has {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", index)
