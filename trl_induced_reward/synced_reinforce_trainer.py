"""Importance-weighted REINFORCE with a periodically synchronised behavior policy: Algorithm 1 of Hao (2023).

`collect` is one step: it syncs the behavior policy, samples and scores. `trainers/reinforce.py` turns the scores into a
loss, and `functional.py` has the equations. These settings depart from the thesis:

- `exact_term`: a token's own advantage is summed over the vocabulary, not sampled.
- `baseline`: V(s) is subtracted and the rest is centred, so stopping early gains nothing.
- `discount`, `ratio_cap`: later tokens' advantages count less, and ratios are capped.
- `entropy_coef`: an entropy bonus.
- `divergence`: under a teacher, the sum over the vocabulary follows the forward KL too, or alone.
- `whole_output`: the return includes later tokens' log-probabilities, so the policy aims at the likeliest output.
- `score_objective`: scores are divided by their spread, and get a KL penalty at each state.
- `verifier_likelihood`: beside a teacher, training maximises the likelihood of a verifier's verdicts.
"""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerCallback

from .callbacks.guard import FATAL, REMEDIES, typical_length
from .callbacks.targets import KLTarget, LengthTarget, SyncPeriod
from .callbacks.trend import RewardTrend
from .compute.inference import on_every_process
from .compute.language_model import LanguageModel
from .compute.memory import Workload
from .compute.sampling import derive_seed
from .induced_reward_model import InducedRewardModel
from .models.loading import Model
from .protocols import Controller, Rollout, Row, Sampler, Signals, Tokens
from .rewards.kl import KL_PENALTY, KLScorer
from .rewards.mixture import RewardMixture, listed
from .rewards.routed import RoutedReward
from .rewards.scoring import Scoring
from .rollouts.batch import Batch
from .rollouts.buffer import RolloutBuffer
from .rollouts.episodes import Episodes, tool_metrics
from .rollouts.teacher import GAP_ROWS, TeacherRows
from .rollouts.tools import Factory, Toolbox, with_prompts
from .storage.files import PathLike
from .trainers.base import TokenTrainer
from .trainers.feed import checked_rows
from .trainers.memory import with_sampling
from .trainers.reinforce import ScoreFloors, reinforce_loss, with_returns
from .trainers.sampling import make_buffer, make_sampler
from .trainers.settings import RunFacts
from .trainers.synced_config import SyncedReinforceConfig

logger = logging.getLogger(__name__)

_VARIED_KINDS = {"ratio", "fitted", "judge"}  # rewards that never ask for the same reply to every prompt
# In steps. If syncs are rarer, the collapse guard checks greedy outputs instead of samples.
_LONGEST_WATCHED_PERIOD = 100


class SyncedReinforceTrainer(TokenTrainer):
    """Trains a policy on unlabeled prompts, with samples from a lagged copy of itself. Its own arguments follow.

    Args:
        reward_funcs: One reward or a list of dense rewards, scorers, TRL reward functions, or sequence
            classifiers. `None` stands for the reward that is induced from the initial policy.
        reward_processing_classes: The sequence classifiers' tokenizers, as in TRL.
        sampler: A `Sampler` in place of the lagged copy in this process.
        controllers: `Controller`s beside those that the config asks for.
        teacher_model: A teacher, as in `DistillationTrainer`: a model or its name, or a dictionary of them from which
            each row's `teacher_id` chooses. It uses the policy's tokenizer, and has weight 1 beside `reward_funcs`.
        tools: Functions, synchronous or async, that the policy may call over several turns, as in `GRPOTrainer`.
        environment_factory: Makes each episode's environment, as in `GRPOTrainer`. Its public methods are tools, and
            its `get_reward`, if it has one, is a further reward with weight 1.
    """

    config_class = SyncedReinforceConfig
    sampler: Sampler
    rewards: RewardMixture
    buffer: RolloutBuffer
    _latest: tuple[Sequence[Rollout], dict[str, Signals]] | None  # for `log_completions`
    _skipped_rows = 0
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
        teacher_model: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        **kwargs: Any,
    ) -> None:
        if environment_factory is not None:
            if train_dataset is None:  # the environment supplies the tasks
                if not (args and args.max_steps > 0):
                    raise ValueError("Without a train_dataset, max_steps must be set.")
                train_dataset = [{}] * args.completions_per_step
            train_dataset, eval_dataset = with_prompts(train_dataset), with_prompts(eval_dataset)
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, peft_config, callbacks, **kwargs)
        if self.args.label_smoothing_factor and not self._labeled:
            logger.warning("label_smoothing_factor has no effect on this trainer without a labeled_dataset.")
        if sampler and self.args.use_vllm:
            raise ValueError("A sampler takes the place of use_vllm. Give one or the other.")
        if tools or environment_factory is not None:
            self.episodes = Episodes(
                Toolbox(tools, environment_factory, self.args),
                self._policy.encoder,
                self.args.max_tool_calling_iterations,
                lambda rollouts: self.rewards.read_environments(rollouts),
            )
        self.rewards = self._make_rewards(reward_funcs, reward_processing_classes, teacher_model)
        self._given_controllers = [(each, copy.deepcopy(each.state_dict())) for each in controllers or ()]
        self._configure()
        self.sampler = sampler or make_sampler(self.model, self._policy, self.args, self.accelerator)

    def collect(self, step: int) -> Batch | None:
        period = self._period.around(step, self.state.max_steps)
        if step == period.start:
            self.buffer.clear()
            if self.episodes:
                self.episodes.forget()
            self.sampler.sync(self.model)
        if self._teacher_writes(step, period):
            batch = self._teacher_rows.batch(step, period, self._requests)
            self._record_teachers_rows(batch)
            return batch
        rollouts = self.buffer.rollouts(self.state, period)  # samples the whole period at once
        if step == period.start:
            self._feedback.read_samples(step, self.buffer.waiting)
            if self._feedback.must_stop:
                return None
            self.rewards.on_sync(self.buffer.waiting)
        signals, weights = self.buffer.signals(step), self._weights()
        self._record(rollouts, signals, step - period.start)
        self._check_verifiers(signals)
        batch = with_returns(rollouts, signals, self.rewards, weights, self._floors, self.args)
        if not (self._had_gradient or self._labeled or self._given_controllers):
            self._is_rewarded = any(gather_object([batch.is_rewarded]))
        return batch

    def loss(self, batch: Batch) -> Tensor:
        if batch.behavior_log_probs is None:
            return super().loss(batch)
        loss, metrics = reinforce_loss(self._policy.model, batch, self.args, self.controllers)
        self._meter.add(metrics)
        return loss

    def _requests(self, step: int) -> list[tuple[Row, int]]:
        """This process's rows for a step, each with the seed of its sample."""
        rows, args = self._feed.rows(step), self.args
        return [(rows[index // args.num_generations], derive_seed(args.seed, step, index)) for index in args.own_places]

    def _teacher_writes(self, step: int, period: range) -> bool:
        source = self._teacher_rows
        if source.writes and step == period.start:
            gap = source.measure_gap(self.readable_model(), self._feed.first(GAP_ROWS), self.args.seed, step)
            self._meter.keep({"teacher/gap": gap})
            if self.args.should_log and (source.writes != bool(step)):
                writer = "The teacher writes the rows" if source.writes else "The student's own samples take over"
                logger.warning(f"Step {step}: the student is {gap:.1f} nats a token from its teacher. {writer}.")
        if self.settings.teacher_rows:
            self._meter.keep({"teacher/rows": float(source.writes)})
        return source.writes

    def _weights(self) -> Mapping[str, float]:
        weights: Mapping[str, float] = self.rewards.weights | ({KL_PENALTY: self.args.beta} if self.args.beta else {})
        for controller in self.controllers:
            weights = controller.weigh(weights)
        return weights

    def _check_verifiers(self, signals: Mapping[str, Signals]) -> None:
        verifiers = filter(self.rewards.is_verifier, self.rewards.terms if self.args.verifier_likelihood else ())
        verdicts = [
            (term.name, x / self.args.reward_scale)
            for term in verifiers
            if (x := signals[term.key].scalars) is not None
        ]
        if graded := gather_object([name for name, x in verdicts if ((x * (1 - x)).abs() > 1e-6).any()]):
            raise ValueError(
                f"The reward {graded[0]!r} has the kind 'verifier', but gave a score other than 0 or 1. "
                "Set its attribute `kind` to 'score'."
            )

    def _record(self, rollouts: Sequence[Rollout], signals: Mapping[str, Signals], since_sync: int) -> None:
        self._meter.add([*self.rewards.columns(signals, rollouts), ("steps_since_sync", [since_sync])])
        self._meter.add({"completions/length": [len(rollout.tokens.completion) for rollout in rollouts]})
        self._meter.add({"completions/clipped_ratio": [rollout.truncated for rollout in rollouts]})
        self._meter.add(tool_metrics(rollouts))
        if self.args.log_completions:
            self._latest = rollouts, {name: replace(each, alternatives=None) for name, each in signals.items()}

    def _record_teachers_rows(self, batch: Batch) -> None:
        self._meter.add(tool_metrics(batch.rollouts))
        skipped = sum(gather_object([list(batch.counts).count(0)]))
        self._meter.keep({"teacher/skipped_rows": skipped})
        if skipped and not self._skipped_rows and self.args.should_log:
            logger.warning(
                f"Step {self.state.global_step}: {skipped} of the teacher's outputs are left out of training, because "
                "they loop until the length limit or their row has no teacher. teacher/skipped_rows counts such rows."
            )
        self._skipped_rows += skipped

    def _finish(self, saves: bool) -> None:
        super()._finish(saves)
        if not self.failure and (rise := self._trend.rise()) and self.args.should_log:
            advice = "save the model and start a longer run from it"
            if saves:
                advice = "run it again with a higher max_steps and train(resume_from_checkpoint=True)"
            logger.warning(
                f"The reward was still rising at the end, from {rise[0]:.3g} to {rise[1]:.3g} between the last two "
                f"thirds of the run. The run was probably too short. To continue, {advice}."
            )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._latest and self.is_world_process_zero():
            self.rewards.print(*self._latest, self.args.num_completions_to_print, self.state.global_step)
        super().log(logs, start_time)

    # Building the rewards, the controllers and the buffer.

    def _make_rewards(self, reward_funcs: Any, tokenizers: Any, teacher_model: Any) -> RewardMixture:
        """`reward_funcs`, followed by `teacher_model` and the environments' own rewards."""
        more: list[Any] = [] if teacher_model is None else [self._as_teacher(teacher_model)]
        more += self.episodes.toolbox.rewards() if self.episodes else []
        given = [] if reward_funcs is None and more else listed(reward_funcs)
        rewards, weights = [self._own_reward() if each is None else each for each in given], self.args.reward_weights
        tokenizers = tokenizers if isinstance(tokenizers, list) else [tokenizers] * len(given)
        if more and weights is not None and len(weights) != len(given):
            raise ValueError(
                f"There are {len(given)} reward_funcs and {len(weights)} reward_weights. teacher_model and an "
                "environment's get_reward have weight 1, and take no entry in reward_weights."
            )
        weights = None if weights is None else [*weights, *[1.0] * len(more)]
        return RewardMixture(rewards + more, weights, self._scoring, tokenizers + [None] * len(more))

    def _as_teacher(self, model: Any) -> Any:
        if isinstance(model, Mapping):
            return RoutedReward({name: self._as_teacher(each) for name, each in model.items()}, "teacher_id")
        if isinstance(model, InducedRewardModel):
            return model
        return InducedRewardModel(model, self.processing_class, **self.args.reading)

    def _own_reward(self) -> InducedRewardModel:
        reward = InducedRewardModel(self._initial, **self.args.reading, device=self._scoring.device)
        reward.__name__ = "induced"
        return reward

    @cached_property
    def _initial(self) -> LanguageModel:
        return self._policy.frozen(self.args.own_rollout_device)

    @cached_property
    def _scoring(self) -> Scoring:
        args = self.args
        return Scoring(
            encoder=copy.deepcopy(self._policy.encoder),  # a tokenizer must not be used by two threads
            device=args.own_rollout_device or args.device,
            update_device=args.device,
            offload=args.offload_frozen,
            bf16=args.bf16,
            exact=args.exact_term,
            raw=args.baseline == "none",
            scale=args.reward_scale,
            clip=args.reward_clip,
            policy=self.model,
            sampler_url=args.vllm_url,
            has_tools=self.episodes is not None,
            max_batch_tokens=args.max_batch_tokens,
        )

    def _facts(self) -> RunFacts:
        rows = self.rewards.possible
        return replace(
            super()._facts(),
            kinds=self.rewards.kinds,
            likelihood_weight=max(row.likelihood_weight for row in rows),
            penalised_ratio_weights=tuple(row.ratio_weight for row in rows if not row.has_model),
        )

    def _build(self) -> None:
        args, settings, rewards = self.args, self.settings, self.rewards
        if args.should_log:
            rewards.announce(self._planned_steps * args.completions_per_step)
        self._check_settings()
        for term in rewards.terms:
            term.scorer.gives_log_probs = settings.whole_output
        rewards.penalty = KLScorer(self._initial, self._scoring, args.temperature) if settings.beta else None
        self._period = SyncPeriod(settings.sync_steps, settings.min_effective_sample_size)
        self._latest, self._trend = None, RewardTrend()
        self.buffer = make_buffer(
            self._requests,
            lambda *call: self.sampler.sample(*call),
            rewards,
            self._policy,
            self._feed,
            self.episodes,
            args,
        )
        self._teacher_rows = TeacherRows(
            rewards.teachers, self._policy.model, settings.max_completion_length, self.episodes
        )
        self._teacher_rows.writes = settings.teacher_rows and all(map(rewards.teachers, self._some_rows()))
        self._floors = ScoreFloors()
        self._run_state = [self._teacher_rows, self._floors]
        ignored = set() if settings.target_length in ("none", "start") else {"shorter", "longer"}
        if self.episodes:  # tool calls share most of their text, however healthy the policy is
            ignored |= {"are alike", "one phrase"}
        self._opened_rows: list[Row] = []
        has_fixed_penalty = settings.beta and not settings.target_kl
        self._watch(
            self._controllers(),
            rewards.teachers if rewards.teachers() else None,
            # Similar outputs count as a collapse only where no reward can want them. A reward function may want the
            # same answer to many prompts, and a fixed KL penalty restores diversity by itself.
            fatal=FATAL if has_fixed_penalty or not rewards.kinds & _VARIED_KINDS else FATAL | {"are alike"},
            ignored=ignored,
            has_samples=0 < settings.sync_steps <= _LONGEST_WATCHED_PERIOD and settings.collapse_guard != "stop",
        )
        self._identity["reward"] = self.rewards.fingerprints
        self._identity |= {"sync_steps": settings.sync_steps or None, "num_generations": settings.num_generations}

    def _check_settings(self) -> None:
        """Refuse settings that do not suit the rewards or the data, before the run starts."""
        args, settings, rewards = self.args, self.settings, self.rewards
        # Fail early if the template leaves no room for a completion.
        self._policy.encoder.prompt({**self._feed.first(1)[0], "prompt": ""}, settings.max_completion_length)
        if self.episodes:
            for row in checked_rows(self.train_dataset):
                self.episodes.with_tools(row)
            self.episodes.forget()
        elif args.max_tool_calling_iterations is not None:
            logger.warning("max_tool_calling_iterations has no effect without the trainer's tools or an environment.")
        has_model = any(row.has_model or row.ratio_weight for row in rewards.possible)
        has_optimum = has_model and (settings.entropy_coef or settings.beta)
        if self._given.divergence not in (None, "reverse_kl") and not (has_optimum and args.exact_term):
            raise ValueError(
                f"divergence={settings.divergence!r} needs a language model among the rewards, exact_term, and "
                "entropy_coef above 0."
            )
        if self._given.verifier_likelihood and "verifier" not in rewards.kinds:
            raise ValueError(
                "verifier_likelihood needs a verifier. Mark your function with `function.kind = 'verifier'`."
            )

    def _controllers(self) -> list[Controller]:
        settings, controllers = self.settings, list[Controller]([self._period, self._trend])
        if settings.target_kl:
            controllers.append(KLTarget(settings.target_kl, settings.beta))
        if settings.target_length != "none":
            controllers.append(LengthTarget(self._target_length(), self._policy.encoder.stop_ids))
        for controller, first_state in self._given_controllers:
            controller.load_state_dict(copy.deepcopy(first_state))
            controllers.append(controller)
        return controllers

    def _target_length(self) -> float | None:
        if (target := self.settings.target_length) != "references":
            return None if target == "start" else float(target)
        rows = self._reference_rows + self._some_rows()
        if not (pairs := [row for row in rows if row.get("completion") is not None][:1000]):
            raise ValueError(
                "target_length='references' needs a completion column in train_dataset, or a labeled_dataset or "
                "reference_dataset. It does not read eval_dataset."
            )
        return typical_length([len(pair.completion) for pair in self._references(pairs)])

    # What the shared trainer does differently with sampling and tools.

    def _workload(self) -> Workload:
        work = super()._workload()
        if self.episodes:  # the tools' schemas lengthen the prompts
            [row], encoder = self._feed.first(1), self._policy.encoder
            added = len(encoder.prompt(self.episodes.with_tools(row))) - len(encoder.prompt(row))
            work = replace(work, longest_row=min(work.longest_row + added, encoder.max_length))
        return with_sampling(work, self.args, self.sampler, self.buffer, self.rewards.state_width, self._planned_steps)

    def _probe_rows(self) -> list[Row]:
        """With tools, the greedy check decodes only the first reply. Its environments are reset once for the run."""
        if self.episodes and not self._opened_rows:
            self._opened_rows = on_every_process(partial(self.episodes.opened, super()._probe_rows()))
        return self._opened_rows or super()._probe_rows()

    def _save_rng_state(self, output_dir: str) -> None:
        """The Trainer calls this on every process, for the state that differs between processes."""
        super()._save_rng_state(output_dir)
        if self.episodes:
            self.episodes.save(Path(output_dir), self.args.process_index, self.args.world_size)

    def _load_parts(self, checkpoint: Path) -> None:
        super()._load_parts(checkpoint)
        if self.episodes:
            self.episodes.load(checkpoint)

    def _references(self, rows: Sequence[Row]) -> list[Tokens]:
        """With tools, a demonstration's prompt shows the tools' schemas, as an episode's prompt does."""
        return super()._references([self.episodes.with_tools(row) for row in rows] if self.episodes else rows)
