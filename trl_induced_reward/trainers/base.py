"""The core of every trainer here: ascend `Σ_t w_t · log π(a_t | s_t)` over the tokens that a subclass chooses."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from accelerate.utils import gather_object
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback

from ..evaluation import generation_metrics
from ..functional import weighted_likelihood
from ..models.copies import LaggedWeights
from ..models.encoding import Encoder, Ids, Tokens
from ..models.language_model import LanguageModel
from ..models.loading import Model
from ..models.modes import WithoutDropout, next_forward
from ..models.sampling import Decoding, derive_seed
from ..models.statistics import completion_tokens
from ..storage import PathLike
from ..text import plain
from .config import TokenTrainerConfig
from .evaluating import generate, token_losses
from .feed import Feed, Row, check_dataset
from .meter import Meter
from .policy import autocast_dtype, check_sharding, embeddings_in_root, prepare_policy
from .resuming import ResumableTrainer

PAIR = ("prompt", "completion")


@dataclass
class Example:
    """A completion to learn from, and the weight of each of its tokens."""

    tokens: Tokens
    weights: Tensor
    active: bool = True  # an inactive one still passes through the model, so that no process falls out of step


@dataclass
class _MicroBatch:
    examples: Sequence[Example]
    scale: float
    labeled: Sequence[Example]
    labeled_scale: float
    seed: int


class TokenTrainer(ResumableTrainer):
    """A subclass defines `_examples`. All trainers take these arguments.

    Args:
        model: A causal or encoder-decoder model, a PEFT model, or a name or folder.
        args: The trainer's config.
        train_dataset: Map-style or iterable. `prompt` and `completion` are text or chat messages.
        eval_dataset: Prompts to decode greedily at each evaluation, with references if it has `completion`.
        processing_class: The tokenizer. By default, the one saved with the model.
        peft_config: Train an adapter. The frozen copies then share the base weights.
        callbacks: As for any Trainer.
        optimizers: As for any Trainer.
        labeled_dataset: Pairs for teacher forcing beside the main loss, a batch of them in every step.
        compute_metrics: A function of `predictions`, `references` and `sources`, lists of text, in place of
            `generation_metrics`.
    """

    config_class: ClassVar[type[TokenTrainerConfig]]
    loss_is_scaled_for_ga = True
    _columns: ClassVar[Sequence[str]] = PAIR
    args: Any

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
        compute_metrics: Callable[..., dict[str, float]] | None = None,
    ) -> None:
        args = args or self.config_class(output_dir=type(self).__name__)
        if not isinstance(args, self.config_class):
            raise ValueError(
                f"{type(self).__name__} takes a {self.config_class.__name__}, not a {type(args).__name__}."
            )
        self._own_size = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self._step_size = self._own_size * args.world_size
        seed = args.seed if args.data_seed is None else args.data_seed
        self._feed = Feed(train_dataset, "train_dataset", self._columns, self._prompts_per_step(args), seed)
        self._labeled = (
            None if labeled_dataset is None else Feed(labeled_dataset, "labeled_dataset", PAIR, self._step_size, seed)
        )
        for dataset in eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]:
            if dataset is not None:
                check_dataset(dataset, "eval_dataset", ["prompt"])
        if self._feed.steps_per_epoch is None and args.max_steps <= 0:
            raise ValueError("An iterable train_dataset has no length, so max_steps must be set.")

        module, tokenizer = prepare_policy(model, processing_class, peft_config, args)
        args._n_gpu = min(args.n_gpu, 1)  # several GPUs take several processes, not DataParallel
        super().__init__(
            module,
            args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        check_sharding(self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None)
        module.add_model_tags(self._tag_names)
        encoder = Encoder(module, tokenizer, args.template, args.system_prompt, args.max_length)
        self._policy = LanguageModel(module, encoder, autocast_dtype(self.accelerator.mixed_precision))
        _ = self._policy.packs  # tried now, while the model is whole
        for feed in filter(None, (self._feed, self._labeled)):
            feed.check_encodable(encoder)
        self._dropout = WithoutDropout(module) if args.disable_dropout else nullcontext()
        self._meter = Meter()
        self._metrics_of = compute_metrics or generation_metrics
        self._whole_policy: tuple[LanguageModel, LaggedWeights] | None = None
        if self.is_fsdp_enabled:
            whole = self._frozen(offload=True)
            self._whole_policy = whole, LaggedWeights(module, whole.module)
        self._hold_copies()

    def _hold_copies(self) -> None:
        """For a subclass that needs frozen copies of the starting model, and no arguments of its own."""

    def _examples(self, step: int) -> Sequence[Example]:
        """This process's share of an optimizer step."""
        raise NotImplementedError

    def _loss(self, examples: Sequence[Example]) -> Tensor:
        """Summed over the tokens."""
        return self._likelihood_loss(examples)

    def _loss_units(self, examples: Sequence[Example]) -> int:
        """What the step's summed loss is divided by, once added up over the processes."""
        return sum(len(example.tokens.completion) for example in examples if example.active)

    def _prompts_per_step(self, args: Any) -> int:
        return self._step_size

    @property
    def _own(self) -> slice:
        """Which of a step's completions this process trains on."""
        return slice(self.args.process_index * self._own_size, (self.args.process_index + 1) * self._own_size)

    def _references(self, rows: Sequence[Row]) -> list[Example]:
        pairs = [self._policy.encoder.pair(row["prompt"], row["completion"], row) for row in rows]
        return [Example(pair, torch.ones(len(pair.completion))) for pair in pairs]

    def _likelihood_loss(self, examples: Sequence[Example]) -> Tensor:
        batch, smoothing = [example.tokens for example in examples], self.args.label_smoothing_factor
        tokens = completion_tokens(batch, self.args.device)
        weights = torch.cat([example.weights for example in examples]).to(self.args.device)
        return self._policy.loss(
            batch, lambda logits, c: -weighted_likelihood(logits, tokens[c], weights[c], smoothing).sum()
        )

    def _frozen(self, device: torch.device | None = None, offload: bool = False) -> LanguageModel:
        """A frozen copy of the policy as it is now, in the precision and the place that the config asks for."""
        dtype = self.args.frozen_dtype and getattr(torch, self.args.frozen_dtype)
        shares_weights = isinstance(self.model, PeftModel)
        if (offload or self.args.offload_frozen) and not shares_weights:
            copied = self._policy.frozen(dtype, torch.device("cpu"))
            copied.rest_on_cpu(device or self.args.device)
            return copied
        copied = self._policy.frozen(dtype, device)
        if self.is_fsdp_enabled:
            copied.module.to(device or self.args.device)
        return copied

    def _readable_policy(self) -> LanguageModel:
        """The policy, such that each process can decode with it at its own pace."""
        if self._whole_policy is None:
            return self._policy
        self._whole_policy[1].sync()
        return self._whole_policy[0]

    def _run_identity(self) -> dict[str, Any]:
        return {"trainer": self._name, "number of completions in a step": self._step_size, "seed": self.args.seed}

    # What follows connects the above to the Trainer's loop.

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        with embeddings_in_root(self._policy.module) if self.is_fsdp_enabled else nullcontext():
            return super()._prepare_for_training(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        """Only its length is used: `get_batch_samples` asks for each step's examples by number."""
        steps = self._feed.steps_per_epoch or self.args.max_steps
        places: Any = range(steps * self._step_size)
        return DataLoader(places, batch_size=self._step_size // self.args.gradient_accumulation_steps)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, None]:
        step, size, processes = self.state.global_step, self.args.per_device_train_batch_size, self.args.world_size
        examples = self._examples(step)
        labeled = self._references(self._labeled.rows(step)[self._own]) if self._labeled else []
        counts = gather_object([(self._loss_units(examples), TokenTrainer._loss_units(self, labeled))])
        # The processes' gradients are averaged, so each is scaled up by their number.
        scale, labeled_scale = (processes / max(sum(column), 1) for column in zip(*counts, strict=True))
        batches = [
            _MicroBatch(
                examples[start : start + size],
                scale,
                labeled[start : start + size],
                labeled_scale * self.args.labeled_weight,
                derive_seed(self.args.seed, step, self._own.start + start),
            )
            for start in range(0, self._own_size, size)
        ]
        return [{"batch": batch} for batch in batches], None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        torch.manual_seed(inputs["batch"].seed)
        with self._dropout:
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        batch: _MicroBatch = inputs["batch"]

        def loss(_: Tensor) -> Tensor:
            with self._policy.precision():
                main = batch.scale * self._loss(batch.examples)
                return main + batch.labeled_scale * self._likelihood_loss(batch.labeled) if batch.labeled else main

        with next_forward(self._policy.module, loss):
            return model(torch.empty(0, device=self.args.device))

    def _summarise(self, values: dict[str, Tensor]) -> dict[str, float]:
        return {name: column.mean().item() for name, column in values.items()}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs = {**logs, **self._summarise(self._meter.drain())}
            if cut := sum(gather_object([self._truncated_prompts()])):
                logs["prompts/truncated"] = cut
        super().log(logs, start_time)

    def _truncated_prompts(self) -> int:
        return self._policy.encoder.truncated_prompts

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Decode greedily and log the generation metrics, with the references' loss where there are references."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, Mapping):
            parts = [self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in dataset.items()]
            return {name: value for part in parts for name, value in part.items()}
        check_dataset(dataset, "eval_dataset", ["prompt"])
        started, rows, policy = time.perf_counter(), list(dataset), self._readable_policy()
        limit = min(self.args.max_completion_length, policy.encoder.max_length // 2)
        completions = generate(policy, rows, Decoding(limit))
        labeled = all(row.get("completion") is not None for row in rows)
        metrics = self._metrics_of(
            predictions=[policy.encoder.decode(ids) for ids in completions],
            references=[plain(row["completion"]) for row in rows] if labeled else None,
            sources=[plain(row["prompt"]) for row in rows],
        )
        if labeled:
            losses = [loss for row in token_losses(policy, rows) for loss in row]
            metrics["loss"] = sum(losses) / len(losses)
        metrics |= {**self._judge(rows, completions), "runtime": time.perf_counter() - started}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)  # type: ignore[has-type]
        return metrics

    def _judge(self, rows: Sequence[Row], completions: Sequence[Ids]) -> dict[str, float]:
        """Further metrics of an evaluation's completions."""
        return {}
