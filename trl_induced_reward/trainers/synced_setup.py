"""The synced trainer's parts, built from its settings."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import cached_property
from itertools import product
from typing import Any

import torch
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase, TrainerCallback

from ..callbacks.copying import CopyLimit
from ..callbacks.divergence import KLTarget
from ..callbacks.guard import REMEDIES
from ..callbacks.length import LengthTarget
from ..callbacks.probe import typical_length
from ..compute.language_model import LanguageModel
from ..compute.sampling import derive_seed
from ..models.copies import checksum
from ..models.loading import Model
from ..protocols import Controller, Row, Sampler
from ..rewards.kl import KL_PENALTY, KLScorer
from ..rewards.mixture import RewardMixture, listed
from ..rewards.scoring import Scoring
from ..rewards.teacher.induced import InducedRewardModel
from ..rollouts.local import LaggedCopy
from ..rollouts.vllm import VLLMSampler
from ..rollouts.vllm_engines import ColocatedEngine, ServerEngine
from ..storage.files import PathLike
from .core.guarded import GuardedTrainer
from .core.lookahead import Lookahead
from .core.rollouts import RolloutSource, Scored
from .synced_config import SyncedReinforceConfig
from .synced_defaults import RATIO_TARGET_KL, defaults_for, sync_steps_for

logger = logging.getLogger(__name__)

_REFERENCES_MEASURED = 1000
_ANNOUNCED = ("divergence", "entropy_coef", "discount", "sync_steps", "num_generations", "verifier_likelihood")
_BUFFER_BYTES = 2**29
_CPU_BUFFER_ROWS, _ACCELERATOR_BUFFER_ROWS = 384, 2048


class SyncedSetup(GuardedTrainer):
    config_class = SyncedReinforceConfig
    _columns = ("prompt",)
    _remedy = REMEDIES
    _name = "Synced REINFORCE"
    _tag_names = ["trl", "synced-reinforce"]  # noqa: RUF012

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
        sampler: Sampler | None = None,
        controllers: Sequence[Controller] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, peft_config, callbacks, **kwargs)
        config, policy = self.args, self._policy
        policy.encoder.prompt(
            {**self._feed.first(1)[0], "prompt": ""}, config.max_completion_length
        )  # or it cannot fit
        if config.label_smoothing_factor and not self._labeled:
            logger.warning("label_smoothing_factor has no effect on this trainer without a labeled_dataset.")
        if sampler and config.use_vllm:
            raise ValueError("A sampler takes the place of use_vllm. Give one or the other.")
        self._rewards = rewards = self._mixture(listed(reward_funcs), reward_processing_classes)
        self.sampler: Sampler = sampler or self._sampler()
        self._ratio_weight = max(rewards.total("ratio_weight"), 0.0)
        # Half the reward's weight makes the best policy the reward model at a temperature of 0.5.
        likelihood = rewards.total("likelihood_weight")
        self._entropy_coef = max(likelihood, 0.0) / 2 if config.entropy_coef is None else config.entropy_coef
        self._kl_controllers, self._given_controllers = self._hold_divergence(), controllers or ()
        marks = zip(rewards.fingerprints, rewards.names, strict=True)
        self._identity["reward"] = [[mark, rewards.weights[name]] for mark, name in marks]
        self._identity["reward's settings"] = rewards.details

        self._chosen_for, settings, lag = defaults_for(rewards, config, policy.encoder)
        config.adapt(**settings)  # the number of steps depends on these
        probes = {} if config.target_length else self._cheap_probes()
        config.adapt(**settings, **probes, sync_steps=sync_steps_for(self._planned_steps, lag))
        self._assemble()

    def _assemble(self) -> None:
        """The parts that depend on the adaptive settings."""
        config, rewards = self.args, self._rewards
        tempered = self._entropy_coef > 0 or KL_PENALTY in rewards.scorers
        if config.divergence != "reverse_kl" and not (
            tempered and (self._ratio_weight or rewards.total("likelihood_weight") > 0)
        ):
            raise ValueError(
                f"divergence={config.divergence!r} needs a language model among the rewards, and entropy_coef above 0."
            )
        _ = self._feed.steps_per_epoch  # refuses a step that cannot be filled
        ahead: Any = Lookahead(self._window(), config.sync_steps or None, self._overlap_device)
        sample = lambda *asked: self.sampler.sample(*asked)  # noqa: E731
        self._source: RolloutSource = RolloutSource(
            self._requests,
            sample,
            config.decoding,
            self._policy.encoder,
            rewards,
            ahead,
            self._policy.make_whole if self._policy.lends_base else None,
        )
        controllers = [*self._kl_controllers, *self._steering(), *self._given_controllers]
        self._watch(controllers, rewards.teacher(), length_is_free=config.target_length not in (None, "start"))
        self._identity |= {"sync_steps": config.sync_steps or None, "num_generations": config.num_generations}

    def _resume_settings(self, record: dict[str, Any]) -> None:
        before, state = self.args.adaptive_settings, record["state"]
        self.args.adapt(**record.get("settings", {}))
        if self.args.adaptive_settings != before:
            self._chosen_for = "the checkpoint's run"
            self._assemble()
        if first := state.get("CollapseGuard", {}).get(
            "start"
        ):  # target_length="start" may be new, as the guard advises
            length = typical_length([len(self._policy.encoder.ids(text)) + 1 for text in first])
            if not state.get("LengthTarget", {}).get("started"):
                state["LengthTarget"] = {"started": True, "held": length, "integral": 0.0, "bonus": 0.0}

    def _sampler(self) -> Sampler:
        args, policy = self.args, self._policy
        if not args.use_vllm:
            return LaggedCopy(self.model, policy.frozen(args.own_rollout_device))
        if policy.encoder.is_encoder_decoder or policy.model.has_virtual_tokens:
            raise ValueError("use_vllm takes a causal model, whole or with LoRA.")
        lends, lagged = policy.lends_base, LaggedCopy(self.model, policy.frozen(offload=True))
        policy.lends_base = lends  # this copy never samples
        engine = (ServerEngine if args.vllm_url else ColocatedEngine)(lagged.model, args, self.accelerator)
        policy.encoder.max_length = min(policy.encoder.max_length, engine.max_length or policy.encoder.max_length)
        return VLLMSampler(lagged, engine, args.decoding, policy.make_whole)

    @property
    def _overlap_device(self) -> torch.device | None:
        """Where the next steps are scored during the update, if they are sampled elsewhere than it runs."""
        args = self.args
        return None if self._policy.lends_base else args.own_rollout_device or (args.device if args.vllm_url else None)

    @cached_property
    def _initial(self) -> LanguageModel:
        return self._policy.frozen(self.args.own_rollout_device)

    @cached_property
    def _scoring(self) -> Scoring:
        args, device = self.args, self.args.own_rollout_device or self.args.device
        exact, raw, scale, clip = args.exact_term, args.baseline == "none", args.reward_scale, args.reward_clip
        encoder = copy.deepcopy(self._policy.encoder)  # a tokenizer must not be used by two threads
        return Scoring(
            encoder,
            device,
            args.device,
            args.offload_frozen,
            args.bf16,
            exact,
            raw,
            scale,
            clip,
            initial=tuple(
                checksum(self.model, *way) for way in product((True, False), (None, torch.bfloat16, torch.float16))
            ),
            sampler_url=args.vllm_url,
        )

    def _mixture(self, given: list[Any], processing_classes: Any) -> RewardMixture:
        def own() -> InducedRewardModel:
            reward = InducedRewardModel(self._initial, **self.args.reading, device=self._scoring.device)
            reward.__name__ = "induced"
            return reward

        rewards = [own() if reward is None else reward for reward in given]
        return RewardMixture(rewards, self.args.reward_weights, self._scoring, processing_classes)

    def _hold_divergence(self) -> list[Controller]:
        """Adds the KL penalty, which a ratio needs. At β = its weight, the best policy is the tuned model."""
        args, scale = self.args, self._ratio_weight
        by_itself = scale and args.target_kl is None and not args.beta
        target, beta = RATIO_TARGET_KL if by_itself else args.target_kl, args.beta or (scale or 0.2) / 2
        if target or args.beta:
            self._rewards.add_penalty(KL_PENALTY, beta, KLScorer(self._initial, self._scoring, args.temperature))
        return [KLTarget(target, beta, scale if by_itself else math.inf)] if target else []

    def _window(self) -> int:
        """Optimizer steps in the buffer."""
        args, width = self.args, max(sum(scorer.state_width for scorer in self._rewards.scorers.values()), 1)
        if args.steps_per_generation:
            return max(args.steps_per_generation // args.gradient_accumulation_steps, 1)
        most = _CPU_BUFFER_ROWS if (args.own_rollout_device or args.device).type == "cpu" else _ACCELERATOR_BUFFER_ROWS
        steps = max(min(_BUFFER_BYTES // (4 * args.max_completion_length * width), most) // len(args.own_places), 1)
        if not args.sync_steps:
            return steps
        windows = max(-(-args.sync_steps // steps), 4 if self._overlap_device else 1)  # the first cannot overlap
        return -(-args.sync_steps // windows)

    def _steering(self) -> list[Controller]:
        args, stop_ids, rewards = self.args, self._policy.encoder.stop_ids, self._rewards
        compares = any(rewards.scorers[name].state_width for name in rewards.names)  # with a model's first choice
        copying = [CopyLimit(stop_ids)] if args.limit_copying and compares and not self._ratio_weight else []
        return [*copying, *([LengthTarget(self._target_length(), stop_ids)] if args.target_length else [])]

    def _target_length(self) -> float | None:
        if (target := self.args.target_length) != "references":
            return None if target == "start" else float(target)
        sources = [feed.first(_REFERENCES_MEASURED) for feed in (self._labeled, self._feed) if feed]
        sources.append([] if isinstance(self.eval_dataset, Mapping | None) else list(self.eval_dataset))
        if (pairs := next((rows for rows in sources if rows and "completion" in rows[0]), None)) is None:
            raise ValueError("target_length='references' needs a completion column in one of the data sets.")
        return typical_length([example.units for example in self._references(pairs)])

    def _requests(self, step: int) -> list[tuple[Row, int]]:
        rows, args = self._feed.rows(step), self.args
        return [(rows[place // args.num_generations], derive_seed(args.seed, step, place)) for place in args.own_places]

    def _weights(self) -> Mapping[str, float]:
        weights: Mapping[str, float] = dict(self._rewards.weights)
        for controller in self.controllers:
            weights = controller.weigh(weights)
        return weights

    def _record(self, scored: Scored, since_sync: int) -> None:
        self._latest = scored
        self._meter.add([*scored.columns(), ("steps_since_sync", [since_sync])])
        self._meter.add({"completions/length": [len(rollout.tokens.completion) for rollout in scored.rollouts]})
        self._meter.add({"completions/clipped_ratio": [rollout.truncated for rollout in scored.rollouts]})

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self.args.log_completions and self.is_world_process_zero():
            self._latest.print(self.args.num_completions_to_print, self.state.global_step)
        super().log(logs, start_time)

    def _running(self) -> AbstractContextManager[Any]:
        chosen = self.args.chosen | ({} if self.args.entropy_coef is not None else {"entropy_coef": self._entropy_coef})
        if self.args.should_log and (shown := [f"{name}={chosen[name]!r}" for name in _ANNOUNCED if chosen.get(name)]):
            logger.warning(f"Defaults for {self._chosen_for}: {', '.join(shown)}.")
        return closing(self._source)
