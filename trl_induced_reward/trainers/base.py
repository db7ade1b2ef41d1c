"""The base of this package's trainers. It connects them to the `Trainer`'s loop, evaluation and checkpoints."""

import copy
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import gather_object
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import PredictionOutput

from ..callbacks.feedback import Feedback, HealthyWeights
from ..callbacks.guard import FATAL, LEAST_SAMPLES, CollapseGuard, Outputs
from ..callbacks.meter import Meter
from ..compute.inference import generate, on_every_process
from ..compute.language_model import LanguageModel
from ..compute.memory import MemoryPlan, Workload, plan_memory
from ..compute.packing import pad
from ..compute.sampling import derive_seed
from ..compute.statistics import completion_tokens, token_statistics
from ..devices import to_device
from ..evaluation import generation_metrics
from ..functional import weighted_likelihood
from ..models.loading import Model
from ..models.modes import WithoutDropout, next_forward
from ..protocols import Controller, Decoding, Row, Sampler, Tokens
from ..rewards.mixture import RewardMixture
from ..rewards.teacher.served import require_same_servers, server_signatures
from ..rollouts.batch import Batch, plan_passes
from ..rollouts.buffer import RolloutBuffer
from ..rollouts.episodes import Episodes
from ..rollouts.local import LAGGED_FILE, LaggedCopy
from ..rollouts.teacher import teachers_outputs
from ..storage.files import PathLike, sole_use
from ..text.chat_settings import POLICY_SETTINGS
from . import checkpoints, evaluation
from .config import TokenTrainerConfig
from .corrections import CorrectedTrainer
from .feed import Feed, check_dataset, checked_rows, parts_of
from .memory import optimizer_bytes, shards_of
from .policy import Policy, prepare_policy, require_same_names
from .settings import RunFacts, Settings, completion_limit, resolve

logger = logging.getLogger(__name__)

PAIR = ("prompt", "completion")
_ROWS_MEASURED = 1000
_PERIODS_PER_PROBE = 4  # so that the guard's probes cost little beside sampling
_SECONDS_BETWEEN_SAVES = 1800


@dataclass
class _Pass:
    """One forward and backward pass."""

    batch: Batch
    scale: float  # multiplies the pass's summed loss, to give its share of the step's loss
    seed: int


class TokenTrainer(CorrectedTrainer):
    """The base of the trainers in this package. They all take the arguments below.

    A subclass defines `collect`, which gives a step's tokens and weights, and ends its `__init__` with `_configure`.

    Args:
        model: A causal or encoder-decoder model, a PEFT model, or a name or folder.
        args: The trainer's config. It is never changed: `trainer.args` is a copy with the defaults filled in.
        train_dataset: A map-style or iterable data set. `prompt` and `completion` are text or chat messages.
        eval_dataset: Prompts to decode greedily at each evaluation. A `completion` column gives the references.
        processing_class: The tokenizer. By default, the one saved with the model.
        peft_config: The adapter to train. Frozen copies of the policy then share its base weights.
        callbacks: As for any Trainer.
        optimizers: As for any Trainer.
        labeled_dataset: Prompts with completions. Every step adds the fine-tuning loss on a batch of them.
        reference_dataset: Prompts with completions that are not trained on. Their lengths set the default
            `max_completion_length`, and the target of `target_length="references"`.
        compute_metrics: Replaces `generation_metrics`. It gets `predictions`, `references` and `sources`, which are
            lists of text, and also `truncated` if it has that parameter.

    Attributes:
        settings: The values of the settings whose defaults depend on the run.
        memory_plan: The memory that the run expects to use, and the size of its passes. `train` sets it.
        failure: Why the run collapsed or learned nothing, or None if it ended well. `train` sets it.
    """

    config_class: ClassVar[type[TokenTrainerConfig]]
    loss_is_scaled_for_ga = True
    args: Any
    settings: Settings
    memory_plan: MemoryPlan
    failure: str | None = None
    sampler: Sampler | None = None
    rewards: RewardMixture | None = None
    buffer: RolloutBuffer | None = None
    episodes: Episodes | None = None
    guard: CollapseGuard | None = None
    controllers: Sequence[Controller] = ()
    _run_state: Sequence[checkpoints.Stateful] = ()  # other parts whose state a checkpoint keeps
    _is_rewarded = True  # False if this step has no reward, so that its gradient is only rounding error
    _columns: ClassVar[Sequence[str]] = PAIR
    _remedy: str | Mapping[str, str] = ""  # the guard's advice

    def __init__(
        self,
        model: Model | PathLike,
        args: TokenTrainerConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: PeftConfig | None = None,
        callbacks: list[TrainerCallback] | None = None,
        *,
        optimizers: tuple[Any, Any] = (None, None),
        labeled_dataset: Any = None,
        reference_dataset: Any = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
    ) -> None:
        given = args or self.config_class(output_dir=type(self).__name__)
        if not isinstance(given, self.config_class):
            raise ValueError(f"This trainer takes a {self.config_class.__name__}, not a {type(given).__name__}.")
        self._given = copy.copy(given)
        self._given.check()  # values may have been assigned since the config was built
        args = copy.copy(self._given)
        args.warn_of_idle_settings()
        self._feed = Feed(train_dataset, "train_dataset", self._columns, lambda: args.prompts_per_step, args)
        self._labeled = None
        if labeled_dataset is not None:
            self._labeled = Feed(labeled_dataset, "labeled_dataset", PAIR, lambda: args.completions_per_step, args)
        elif args.labeled_weight != 1:
            logger.warning("labeled_weight has no effect without a labeled_dataset.")
        self._reference_rows: list[Row] = []
        if reference_dataset is not None:
            references = Feed(reference_dataset, "reference_dataset", PAIR, lambda: 1, args)
            self._reference_rows = references.first(_ROWS_MEASURED)
        for dataset in parts_of(eval_dataset):
            check_dataset(dataset, "eval_dataset", ["prompt"])
        if self._feed.is_stream and args.max_steps <= 0:
            raise ValueError("An iterable train_dataset has no length, so max_steps must be set.")

        module, tokenizer = prepare_policy(model, processing_class, peft_config, args)
        self._model_facts: dict[str, Any] = {
            "rows": None if self._feed.is_stream else len(train_dataset),
            "parameters": module.num_parameters(),
            "has_adapter": isinstance(module, PeftModel),
            "is_t5": module.config.model_type.endswith("t5"),
        }
        # The Trainer's __init__ already reads some of the settings.
        self.settings = resolve(self._given, RunFacts(**self._model_facts))
        args.fill(self.settings.of(args))
        args.set_checkpointing(bool(args.checkpointing))
        if args.ddp_find_unused_parameters is None:  # text never reaches a multimodal model's other towers
            args.ddp_find_unused_parameters = bool(module.config.sub_configs)
        args._n_gpu = min(args.n_gpu, 1)  # each GPU needs its own process, so DataParallel is off
        super().__init__(
            module,
            args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        # Older versions of the Trainer, and through it Accelerate, would divide our loss by the accumulation again.
        self.compute_loss_func = self.compute_loss
        if not self.is_deepspeed_enabled:
            self.accelerator.gradient_accumulation_steps = 1
        module.add_model_tags(self._tag_names)
        self._policy = Policy(module, tokenizer, args, self.accelerator)
        for feed in filter(None, (self._feed, self._labeled)):
            feed.check_encodable(self._policy.encoder)
        self._dropout = WithoutDropout(module) if args.disable_dropout else nullcontext()
        self._meter, self._cut_prompts, self._losses = Meter(), 0, list[Tensor]()
        self._trained = {name for name, weight in module.named_parameters() if weight.requires_grad}
        self._metrics_of = compute_metrics or generation_metrics
        self._feedback = Feedback((), None, self._outputs, self._meter)
        self._saves, self._interrupt = checkpoints.Saves(), checkpoints.DeferredInterrupt(args.world_size)
        self._resumed: dict[str, Any] = {}  # the record of the checkpoint that the run began from
        # What a resumed run must share with the run that wrote the checkpoint.
        self._identity: dict[str, Any] = {
            "trainer": self._name,
            "number of completions in a step": args.completions_per_step,
            "seed": args.seed,
            "train_dataset": self._feed.fingerprint,
            "labeled_dataset": self._labeled.fingerprint if self._labeled else "not given",
        }

    # What a subclass defines.

    def collect(self, step: int) -> Batch | None:
        """This process's rows for an optimizer step, or None to end the run."""
        raise NotImplementedError

    def loss(self, batch: Batch) -> Tensor:
        """`−Σ_t w_t · log π(a_t | s_t)`."""
        tokens, weights = completion_tokens(batch.rows, self.args.device), to_device(batch.weights, self.args.device)
        smoothing = self.args.label_smoothing_factor
        return self._policy.model.loss(
            batch.rows, lambda logits, c: -weighted_likelihood(logits, tokens[c], weights[c], smoothing).sum()
        )

    def _facts(self) -> RunFacts:
        limit = completion_limit(self._policy.encoder, self._some_rows() + self._reference_rows)
        return RunFacts(**self._model_facts, completion_limit=limit)

    def _build(self) -> None:
        """Build the parts that depend on `settings`, in their initial state."""

    def _begin(self) -> None:
        """Called before a run starts or resumes, while the policy still has its initial weights."""

    # Settings and shared parts.

    def _configure(self, stored: Mapping[str, Any] | None = None) -> None:
        # A value that the user assigned to `trainer.args` counts as given. A default that was filled in does not.
        before, self._given = self._given, copy.copy(self.args)
        self._given.set_checkpointing(before.checkpointing)
        for name, value in self.settings.of(self.args).items():
            if getattr(before, name) is None and getattr(self.args, name) == value:
                setattr(self._given, name, None)
        self._given.check()
        if self.rewards:
            for dataset in (self.train_dataset, *parts_of(self.eval_dataset)):
                self.rewards.check(checked_rows(dataset))
        self._run_facts = self._facts()
        self.settings = resolve(self._given, self._run_facts, stored)
        self.args.fill(self.settings.of(self.args))
        _ = self._feed.steps_per_epoch  # refuses a step that cannot be filled
        self._build()

    def _workload(self) -> Workload:
        args, policy, encoder = self.args, self._policy.model, self._policy.encoder
        longest = self._feed.longest_row + (0 if "completion" in self._columns else args.max_completion_length)
        longest = max(longest, self._labeled.longest_row if self._labeled else 0)
        teachers = self.rewards.teachers() if self.rewards else []
        has_buckets = args.world_size > 1 and not (self.is_fsdp_enabled or self.is_deepspeed_enabled)  # DDP copies
        return Workload(
            policy,
            longest_row=min(longest, encoder.max_length * (2 if encoder.is_encoder_decoder else 1)),
            rows=args.per_device_train_batch_size,
            optimizer_bytes=optimizer_bytes(args, self.optimizer),
            shards=shards_of(self.accelerator),
            accumulates=args.gradient_accumulation_steps > 1 or self._labeled is not None,
            frozen={
                "behavior policy": [self.sampler.model] if isinstance(self.sampler, LaggedCopy) else [],
                "teachers": [teacher for teacher in teachers if isinstance(teacher, LanguageModel)],
            },
            other_copies=has_buckets + bool(self._feedback.healthy and args.device.type == "cpu" and args.should_save),
        )

    def _plan_memory(self) -> None:
        """All processes use the plan of the process that has the least free memory."""
        args, work, readable = self.args, self._workload(), self._policy.readable()
        states = self.optimizer.state.values() if self.optimizer else ()
        held = [value for state in states for value in state.values() if isinstance(value, Tensor)]
        own = on_every_process(
            lambda: plan_memory(work, readable, held, args.max_batch_tokens, self._given.checkpointing)
        )
        self.memory_plan = plan = min(
            gather_object([own]), key=lambda each: (not each.activation_checkpointing, each.max_batch_tokens)
        )
        args.set_checkpointing(plan.activation_checkpointing)
        if work.samples_meanwhile and isinstance(self.sampler, LaggedCopy):
            self.sampler.memory = own.sampler_memory
        if args.should_log:
            logger.warning(plan)

    def _watch(
        self,
        controllers: Sequence[Controller] = (),
        teachers: Callable[[Row], Sequence[Any]] | None = None,
        fatal: Collection[str] = FATAL,
        ignored: Collection[str] = (),
        has_samples: bool = False,
    ) -> None:
        """Set up the controllers and the collapse guard. `CollapseGuard` and `Feedback` describe the arguments."""
        args, mode = self.args, self.settings.collapse_guard

        def teachers_probe(limit: int) -> Outputs:
            assert teachers
            if self.buffer:
                self.buffer.wait()
            rows = [{POLICY_SETTINGS: args.chat_settings, **row} for row in self._probe_rows()]
            return Outputs(*teachers_outputs(teachers, rows, limit or args.max_completion_length))

        guard = CollapseGuard(self._remedy, teachers and teachers_probe, ignored, None if mode == "stop" else fatal)
        self.guard, self.controllers = None if mode == "off" else guard, controllers
        healthy = HealthyWeights(self.model, self._trained) if mode in ("auto", "stop") else None
        interval = self._given.probe_steps or max(
            self.settings.probe_steps, _PERIODS_PER_PROBE * self.settings.sync_steps
        )
        if self.episodes:  # the greedy check calls no tools, so it would not show what the policy writes in an episode
            interval = 0
        self._feedback = Feedback(controllers, self.guard, self._outputs, self._meter, healthy, has_samples, interval)
        self.remove_callback(Feedback)
        self.add_callback(self._feedback)

    def _outputs(self, decoding: Decoding) -> Outputs:
        """The policy's outputs for the fixed prompts that the guard checks. All processes must call it."""
        policy, rows = self._policy.readable(), self._probe_rows()
        if decoding.temperature:
            rows = [rows[i % len(rows)] for i in range(LEAST_SAMPLES)]
        written = generate(policy, rows, decoding, seed=self.args.seed)
        return Outputs.of(policy.encoder, rows, written, 0 if decoding.temperature else decoding.max_new_tokens)

    def _probe_rows(self) -> list[Row]:
        return self._feed.first(self.args.probe_size)

    def _some_rows(self) -> list[Row]:
        """A fixed sample of the training data. `eval_dataset` must never change a run, so it is left out."""
        return [row for feed in (self._labeled, self._feed) if feed for row in feed.first(_ROWS_MEASURED)]

    @property
    def _planned_steps(self) -> int:
        args = self.args
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self._feed.steps_per_epoch)

    def _own_rows(self, step: int, feed: Feed | None = None) -> list[Row]:
        return (feed or self._feed).rows(step)[self.args.own_places.start : self.args.own_places.stop]

    def _references(self, rows: Sequence[Row]) -> list[Tokens]:
        return [self._policy.encoder.pair(row, row["completion"]) for row in rows]

    # A run.

    def train(self, resume_from_checkpoint: PathLike | bool | None = None, **kwargs: Any) -> Any:
        """Train. `resume_from_checkpoint=True` resumes from the last whole checkpoint. Ctrl-C saves a checkpoint."""
        args, checkpoint = self.args, checkpoints.choose(self.args.output_dir, resume_from_checkpoint)
        self._resumed = record = checkpoints.read(checkpoint) if checkpoint else {}
        self._configure(record.get("settings"))
        if checkpoint:
            checkpoints.require_same_run(checkpoint, record["identity"], self._identity)
            require_same_names(self._policy.model.module, checkpoint)
            require_same_servers(self.rewards.rewards if self.rewards else [], record.get("servers", []))
        self.failure, self._had_gradient = None, record.get("had_gradient", bool(checkpoint))
        saves_at_probes = self.settings.collapse_guard == "stop"
        saves = args.save_strategy != "no" or saves_at_probes
        with ExitStack() as stack:
            if saves:
                on_every_process(lambda: args.should_save and stack.enter_context(sole_use(args.output_dir)))
                on_every_process(lambda: checkpoints.require_own_folder(args.output_dir, checkpoint))
            # The Trainer would delete old checkpoints before a new one is whole, so it is not told the limit.
            self._saves = checkpoints.Saves(args.save_total_limit or (2 if saves_at_probes else None), checkpoint)
            stack.callback(setattr, args, "save_total_limit", args.save_total_limit)
            args.save_total_limit = None
            if self.buffer:
                stack.callback(self.buffer.clear)
            self._announce()
            self._plan_memory()
            self._begin()
            if self._feedback.healthy:
                self._feedback.healthy.keep(0)
            if checkpoint:
                self._load_parts(checkpoint)
            try:
                with self._interrupt:
                    output = super().train(checkpoint and os.fspath(checkpoint), **kwargs)
            except ConnectionError as error:  # it is raised between steps and on every process, so saving is safe
                if not self.state.global_step:
                    raise
                self._save_checkpoint(self.model_wrapped, None)
                raise ConnectionError(f"{error} The run can resume from {self._saves.last}.") from error
            self._finish(saves)
        return output

    def _announce(self) -> None:
        off = (None, False, "none", "off")
        shown = [f"{name}={value!r}" for name, value in self.settings.of(self.args).items() if value not in off]
        if self.args.should_log:
            logger.warning(f"{self._name} into {self.args.output_dir}, with {', '.join(shown)}.")

    def _load_parts(self, checkpoint: Path) -> None:
        checkpoints.load_parts(checkpoint, self._resumed, self.sampler, self.rewards, self._stateful)
        if self._feedback.healthy and "healthy" in self._resumed:
            self._feedback.healthy.load(checkpoint, self._resumed["healthy"])

    @property
    def _stateful(self) -> list[checkpoints.Stateful]:
        return [*self._run_state, *self.controllers, *filter(None, [self.guard])]

    def _finish(self, saves: bool) -> None:
        if self._feedback.must_stop:
            assert self.guard and self._feedback.healthy
            self._feedback.healthy.restore()
            step, saved = self._feedback.healthy.step, ""
            if saves:
                folder = os.path.join(self.args.output_dir, f"healthy-{step}")
                self.save_model(folder, _internal_call=True)
                saved = f", which are saved in {folder}"
            self.failure = (
                f"The run collapsed and was stopped. {self.guard.collapse} "
                f"The model is back at its last healthy weights, those of step {step}{saved}."
            )
        elif self.state.global_step and not self._had_gradient:
            self.failure = (
                "No step had a gradient, so nothing was learned: the samples were masked or had equal rewards."
            )
        if self.failure and self.args.should_log:
            logger.error(self.failure)
        self._require_sound_weights()
        if self.args.should_save:
            self._saves.rotate(self.args.output_dir, self.state.best_model_checkpoint, finished=True)

    # A step.

    def get_train_dataloader(self) -> DataLoader:
        """The Trainer uses only this loader's length. `get_batch_samples` gets the rows from the step's number."""
        size = self.args.completions_per_step
        indices: Any = range((self._feed.steps_per_epoch or self.args.max_steps) * size)
        return DataLoader(indices, batch_size=size // self.args.gradient_accumulation_steps)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, None]:
        """A step's micro-batches. Each is split into passes of at most `max_batch_tokens` tokens."""
        args, step, cut_before = self.args, self.state.global_step, self._policy.encoder.truncated_prompts
        if step >= self.state.max_steps or self._feedback.must_stop or (collected := self.collect(step)) is None:
            self.control.should_training_stop = True
            return [], None
        batches = [(1.0, collected)]
        if self._labeled:
            pairs = self._references(self._own_rows(step, self._labeled))
            batches.append((args.labeled_weight, Batch.for_likelihood(pairs)))
        size, budget = args.per_device_train_batch_size, self.memory_plan.max_batch_tokens
        inputs: list[dict[str, Any]] = [{"passes": []} for _ in range(args.gradient_accumulation_steps)]
        self._cut_prompts += sum(gather_object([self._policy.encoder.truncated_prompts - cut_before]))
        for weight, batch in batches:
            parts = [batch.select(range(start, start + size)) for start in range(0, len(batch.rows), size)]
            own = [sum(batch.counts), *(len(plan_passes(part.sizes, budget)) for part in parts)]
            everyones = torch.tensor(gather_object([own]))
            # Gradients are averaged over the processes, so the number of processes is multiplied back in.
            scale = weight * args.world_size / max(int(everyones[:, 0].sum()), 1)
            # A sharded model needs every process in every pass, so all processes make equally many passes.
            for number, (part, count) in enumerate(zip(parts, everyones[:, 1:].amax(0).tolist(), strict=True)):
                for rows in plan_passes(part.sizes, budget, count):
                    seed = derive_seed(args.seed, step, args.own_places[number * size + rows[0]])
                    inputs[number]["passes"].append(_Pass(part.select(rows), scale, seed))
        for micro_batch in inputs:  # the Trainer counts the tokens seen from these keys
            seen = torch.ones(sum(sum(each.batch.sizes) for each in micro_batch["passes"]))
            micro_batch.update(input_ids=seen, attention_mask=seen)
        return inputs, None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self._policy.release_base()
        passes, ends_step, losses = inputs.pop("passes"), self.accelerator.sync_gradients, []
        for each in passes:
            is_last = each is passes[-1]
            self.accelerator.sync_gradients = ends_step and is_last  # DeepSpeed steps when this is set
            # FSDP reduces after every pass, or it would hold whole gradients.
            defers = not (is_last or self.is_fsdp_enabled or self.is_deepspeed_enabled)
            torch.manual_seed(each.seed)
            with self._dropout, self.accelerator.no_sync(model) if defers else nullcontext():
                losses.append(super().training_step(model, {"pass": each}, num_items_in_batch))
        self._losses += losses
        return torch.stack(losses).sum()

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        """The loss runs in place of the model's `forward`, because DDP and FSDP hook into that call."""

        def loss(_: Tensor) -> Tensor:
            with self._policy.model.precision():
                return inputs["pass"].scale * self.loss(inputs["pass"].batch)

        with next_forward(self._policy.model.module, loss):
            return model(torch.empty(0, device=self.args.device))

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """Called before each optimizer step. Under fp16 a gradient may overflow, and the scaler skips that step."""
        norm, losses, self._losses = super()._get_grad_norm(model, grad_norm), self._losses, []
        self._had_gradient |= self._is_rewarded and (norm is None or float(norm) > 0)
        figures = {"loss": float(sum(losses)), "gradient": 0.0 if self.args.fp16 or norm is None else float(norm)}
        if broken := gather_object([name for name, value in figures.items() if not math.isfinite(value)]):
            raise self._diverged(f"The {broken[0]} of step {self.state.global_step + 1} is not finite")
        return norm

    def _require_sound_weights(self) -> None:
        """Check that the weights and logits are finite, so that a diverged model is never saved."""
        policy = self._policy.readable()
        with policy.inference(layer_by_layer=True):
            [row] = token_statistics(policy, policy.examples()[:1])
        weights = [weight for name, weight in policy.module.named_parameters() if name in self._trained]
        if not (row.advantages.isfinite().all() and all(weight.isfinite().all() for weight in weights)):
            raise self._diverged(f"After step {self.state.global_step} the model's weights or logits are not finite")

    def _diverged(self, finding: str) -> FloatingPointError:
        advice = f"Lower learning_rate ({self.args.learning_rate:g}), or scale down a very large reward"
        if self.args.fp16 or self.args.frozen_dtype == "float16" or self.model.dtype == torch.float16:
            advice += ", or use bfloat16 in place of float16"
        return FloatingPointError(f"{finding}, so the run stopped and kept its checkpoints. {advice}.")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs = logs | self._meter.drain() | ({"prompts/truncated": self._cut_prompts} if self._cut_prompts else {})
        super().log(logs, start_time)

    # Evaluation.

    def readable_model(self) -> LanguageModel:
        """The unsharded policy, with which each process can decode on its own. All processes must call it."""
        return self._policy.readable()

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Log the generation metrics, each reward's mean, and the references' loss where there are references."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            if not isinstance(self.eval_dataset, Mapping) or dataset not in self.eval_dataset:
                raise ValueError(f"eval_dataset has no part named {dataset!r}. Give it as a dictionary of data sets.")
            dataset = self.eval_dataset[dataset]
        if isinstance(dataset, Mapping):
            parts = [self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in dataset.items()]
            return {name: value for part in parts for name, value in part.items()}
        _, metrics = self._measure(dataset, "eval_dataset", metric_key_prefix)
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)  # type: ignore[has-type]
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """The metrics of `evaluate`, and the padded token ids of the completions and of the references."""
        completions, metrics = self._measure(test_dataset, "test_dataset", metric_key_prefix)
        rows = list(test_dataset)
        references = [pair.completion for pair in self._references(rows)] if evaluation.is_labeled(rows) else []
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        padded = [pad(ids, self._policy.encoder.pad_id).numpy() if ids else None for ids in (completions, references)]
        return PredictionOutput(*padded, metrics)

    @evaluation.keeping_random_state()
    def _measure(self, dataset: Any, name: str, prefix: str) -> tuple[list[Any], dict[str, float]]:
        check_dataset(dataset, name, PAIR if self.args.prediction_loss_only else ["prompt"])
        if self.buffer:
            self.buffer.wait()
        started, policy = time.perf_counter(), self._policy.readable()
        outputs, metrics = evaluation.measure(
            policy, list(dataset), self.rewards, self._metrics_of, self.args, self.state, self.episodes
        )
        metrics["runtime"] = time.perf_counter() - started
        return outputs, {f"{prefix}_{key}": value for key, value in metrics.items()}

    # Checkpoints.

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Called between steps. It also saves after Ctrl-C, and when the last checkpoint is half an hour old."""
        saves, step = self._saves, self.state.global_step
        if self.args.should_save and saves.step == step - 1:  # the newest checkpoint has now given a finite loss
            saves.rotate(self.args.output_dir, self.state.best_model_checkpoint)
        own = [self._interrupt.requested, time.monotonic() - saves.time > _SECONDS_BETWEEN_SAVES]
        interrupted, overdue = map(any, zip(*gather_object([own]), strict=True))
        by_clock = (
            overdue and self.args.save_strategy != "no" and not (self.control.should_save or self._feedback.must_stop)
        )
        if interrupted:
            self.control.should_evaluate = False
        self.control.should_save |= interrupted or by_clock
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if by_clock and saves.last:
            saves.temporary.append(saves.last)
        if interrupted:
            self._wait_for_all()
            raise KeyboardInterrupt

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, push, step = self.args, self.args.push_to_hub, self.state.global_step
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{step}"
        if folder.resolve() == self._saves.last:  # this checkpoint exists, and writing it again could damage it
            return
        if self._saves.last is None:  # with save_strategy="no", the folder has not been checked yet
            on_every_process(lambda: checkpoints.require_own_folder(folder.parent, None))
        self._require_sound_weights()
        if args.should_save:
            checkpoints.begin(folder, None if args.save_only_model else self.sampler, self.rewards)
            self.create_model_card(model_name=(args.hub_model_id or Path(args.output_dir).name).rpartition("/")[2])
        self._wait_for_all()
        args.push_to_hub = False  # the Trainer would push before every process has written its part
        try:
            super()._save_checkpoint(model, trial)
        finally:
            args.push_to_hub = push
        self._wait_for_all()
        if args.should_save:
            record: dict[str, Any] = {"identity": self._identity, "settings": self.settings.of(args)}
            record["servers"] = server_signatures(self.rewards.rewards if self.rewards else [])
            record["had_gradient"] = self._had_gradient
            if self._feedback.healthy and not args.save_only_model:
                record["healthy"] = self._feedback.healthy.save(folder / LAGGED_FILE, step)
            checkpoints.finish(folder, record, self._stateful)
        self._saves.add(folder, step)
        if push:
            self._push_from_checkpoint(os.fspath(folder))

    def _wait_for_all(self) -> None:
        if torch.distributed.is_initialized():
            self.accelerator.wait_for_everyone()
