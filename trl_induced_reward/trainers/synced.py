"""Importance-weighted REINFORCE with a periodically synchronised behavior policy: Algorithm 1 of Hao (2023).

`_examples` and `_loss` are the algorithm. By default it departs from the thesis in these ways, each a setting:

- `exact_term`: a token's own advantage is summed over the vocabulary, not sampled.
- `baseline`: V(s) is subtracted and the rest is centred, so stopping early earns nothing.
- `discount`, `ratio_cap`: later tokens' advantages count less, and ratios are capped.
- `entropy_coef`, `target_length`: an entropy bonus, and a bonus for going on that feedback adjusts.
- `limit_copying`: a charge for copying the prompt more than the reward model does, also adjusted by feedback.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerCallback

from ..functional import reinforce_objective
from ..models.copies import LaggedWeights
from ..models.encoding import Ids
from ..models.loading import Model
from ..models.sampling import sample
from ..models.statistics import completion_tokens
from ..rewards.base import fingerprint
from ..rewards.induced import induce_from
from ..rewards.mixture import RewardMixture
from ..storage import PathLike
from . import synced_logs
from .base import Example, TokenTrainer
from .copying import CopyLimit, copying_tokens
from .evaluating import shared_out
from .feed import Row
from .guard import CollapseGuard
from .probe import Probe
from .rollouts import Rollout, RolloutSource, rollout_device
from .steering import typical_length
from .synced_config import SyncedReinforceConfig
from .weights import token_returns, with_entropy_bonus

_REFERENCES_MEASURED = 1000


@dataclass
class _Sampled(Example):
    rollout: Rollout = field(kw_only=True)


class SyncedReinforceTrainer(TokenTrainer):
    """Learns from rewards on unlabeled prompts. It takes the shared arguments, and after `model` these two.

    Args:
        reward_funcs: One reward or a list: dense rewards, TRL reward functions, or sequence classifiers by name or
            object. If left out, or where the list holds `None`, the reward is induced from the starting model.
        reward_processing_classes: The sequence classifiers' tokenizers, as in TRL.
    """

    config_class = SyncedReinforceConfig
    _columns = ("prompt",)
    _name = "Synced REINFORCE"
    _tag_names = ["trl", "synced-reinforce"]  # noqa: RUF012

    def _examples(self, step: int) -> list[_Sampled]:
        args = self.args
        since_sync = step % args.sync_steps if args.sync_steps else step
        if since_sync == 0:
            self._lagged_weights.sync()
        rollouts = self._source.get(self.state)
        active = [not (args.mask_truncated_completions and rollout.truncated) for rollout in rollouts]
        payments = [with_entropy_bonus(r.payment, r.behavior_log_probs, self._entropy_coef) for r in rollouts]
        centred = args.baseline == "centred"
        returns = token_returns(payments, active, self._own, args.num_generations, args.discount, centred)
        self._record(rollouts, since_sync)
        return [_Sampled(r.tokens, g, a, rollout=r) for r, g, a in zip(rollouts, returns, active, strict=True)]

    def _loss(self, examples: Sequence[Any]) -> Tensor:
        args, batch, rollouts = self.args, [e.tokens for e in examples], [e.rollout for e in examples]
        keep = torch.cat([torch.full_like(e.weights, e.active) for e in examples]).nonzero()[:, 0].to(args.device)

        def joined(rows: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(rows)).to(args.device)[keep]

        tokens = completion_tokens(batch, args.device)[keep]
        behavior = joined([rollout.behavior_log_probs for rollout in rollouts])
        returns = joined([example.weights for example in examples])
        copies = copying_tokens(batch, self._policy.encoder.stop_ids).to(args.device)[keep]
        states = [
            [joined(side) for side in zip(*judge, strict=True)]
            for judge in zip(*(r.payment.states for r in rollouts), strict=True)
        ]

        def chunk_loss(logits: Tensor, c: slice) -> Tensor:
            advantages = self._advantages(logits, [(hidden[c], values[c]) for hidden, values in states], copies[c])
            tempered = logits if args.temperature == 1 else logits / args.temperature
            terms = reinforce_objective(
                tempered, tokens[c], behavior[c], returns[c], advantages, self._alpha, args.ratio_cap
            )
            self._meter.add("ratio", terms.ratio)
            self._meter.add("entropy", terms.entropy)
            return -terms.objective.sum()

        return self._policy.loss(batch, chunk_loss, keep)

    @torch.no_grad()
    def _advantages(self, logits: Tensor, states: list[tuple[Tensor, Tensor]], copies: Tensor) -> Tensor | None:
        """`A(s, ·)` for the exact term: what each reward would pay for every token, less the controllers' costs."""
        total = None
        with self._source.precision(logits.device):
            for judge, (hidden, values) in zip(self._source.judges, states, strict=True):
                advantages = judge.advantages(hidden, values, logits.shape[-1])
                total = advantages if total is None else total.add_(advantages)
        per_logit = max(self._alpha, 0.25)  # the policy's logit moves by an advantage / α
        if total is not None and self._limits_copying:
            self._copy_limit.charge(total, logits, copies, per_logit)
        if self._probe.bonus:
            total = torch.zeros_like(logits) if total is None else total
            for stop in self._policy.encoder.stop_ids:
                total[:, stop] -= self._probe.bonus * per_logit
        return total

    def __init__(
        self,
        model: Model | PathLike,
        reward_funcs: Any = None,
        args: SyncedReinforceConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: PeftConfig | None = None,
        callbacks: list[TrainerCallback] | None = None,
        *,
        reward_processing_classes: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, peft_config, callbacks, **kwargs)
        args, device = self.args, rollout_device(self.args)
        assert args is not None
        behavior = self._frozen(device)
        self._lagged_weights: LaggedWeights = LaggedWeights(self.model, behavior.module)
        behavior.encoder.prompt("", dict.fromkeys(behavior.encoder.columns, ""), args.max_completion_length)

        given = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        start: Any = self._frozen(device) if args.beta or any(reward is None for reward in given) else None
        rewards = RewardMixture(
            [induce_from(start, device=device or args.device) if reward is None else reward for reward in given],
            args.reward_weights,
            behavior.encoder,
            reward_processing_classes,
            exact=args.exact_term,
            raw=args.baseline == "none",
            scale=args.reward_scale,
            clip=args.reward_clip,
        )
        self._reward_identity = [[fingerprint(r), w] for r, w in zip(rewards.rewards, rewards.weights, strict=True)]
        sampler, reference = partial(sample, behavior), start if args.beta else None
        self._source = RolloutSource(
            args, self._feed, self._own, sampler, behavior.encoder, rewards, reference, self._meter
        )
        # Half the reward's weight makes the best policy the reward model at a temperature of 0.5.
        default_alpha = max(sum(weight for weight, _ in rewards.induced), 0.0) / 2
        self._entropy_coef = default_alpha if args.entropy_coef is None else args.entropy_coef
        self._alpha = self._entropy_coef + args.beta * args.exact_term

        self._guard = None if args.collapse_guard == "off" else CollapseGuard(stop=args.collapse_guard == "stop")
        rows = self._feed.first(args.probe_size)
        self._probe = Probe(self._readable_policy, rows, self._target_length(), self._guard, self._meter)
        self._copy_limit, self._limits_copying = CopyLimit(self._meter), args.limit_copying and bool(rewards.exact)
        for callback in filter(None, (self._probe, self._guard, self._copy_limit)):
            self.add_callback(callback)
        self._latest: Sequence[Rollout] = ()

    def _prompts_per_step(self, args: Any) -> int:
        args._check_step_size(self._step_size)
        return self._step_size // args.num_generations

    def _loss_units(self, examples: Sequence[Example]) -> int:
        by_tokens = self.args.loss_normalization == "tokens"
        return super()._loss_units(examples) if by_tokens else sum(example.active for example in examples)

    def _target_length(self) -> float | str | None:
        target = self.args.target_length
        if target != "references":
            return target if target in (None, "start") else float(target)
        sources = [feed.first(_REFERENCES_MEASURED) for feed in (self._labeled, self._feed) if feed]
        sources.append(
            [] if self.eval_dataset is None or isinstance(self.eval_dataset, dict) else list(self.eval_dataset)
        )
        pairs = next((rows for rows in sources if rows and "completion" in rows[0]), None)
        if pairs is None:
            raise ValueError("target_length='references' needs a completion column in one of the data sets.")
        return typical_length([len(example.weights) for example in self._references(pairs)])

    def _record(self, rollouts: Sequence[Rollout], since_sync: int) -> None:
        self._latest, self._since_sync = rollouts, since_sync
        synced_logs.record(self._meter, rollouts, self._source.rewards)

    def _summarise(self, values: dict[str, Tensor]) -> dict[str, float]:
        if self.args.log_completions and self.is_world_process_zero():
            shown = self._latest[: self.args.num_completions_to_print]
            synced_logs.print_completions(shown, self._source, self.state.global_step)
        return {**synced_logs.summarise(values, self.args.ratio_cap), "steps_since_sync": self._since_sync}

    def _truncated_prompts(self) -> int:
        return self._source.encoder.truncated_prompts

    def _judge(self, rows: Sequence[Row], completions: Sequence[Ids]) -> dict[str, float]:
        def totals(share: range) -> list[float]:
            parts = [slice(i, min(i + 256, share.stop)) for i in share[::256]]
            return [
                self._source.rewards.total(p) for part in parts for p in self._source.pay(rows[part], completions[part])
            ]

        self._source.wait()
        return {"reward": sum(shared_out(len(rows), totals)) / len(rows)}

    def _run_identity(self) -> dict[str, Any]:
        own = {"sync_steps": self.args.sync_steps or None, "num_generations": self.args.num_generations}
        return super()._run_identity() | own | {"reward": self._reward_identity}

    def _run_state(self) -> dict[str, Any]:
        return {"probe": self._probe.saved(), "copy_limit": self._copy_limit.saved()}

    def _begin_run(self, state: dict[str, Any] | None) -> None:
        self._probe.restore(state["probe"] if state else None)
        self._copy_limit.restore(state["copy_limit"] if state else None)

    def _end_run(self) -> None:
        self._source.clear()
