"""The core of every trainer here: ascend `Σ_t w_t · log π(a_t | s_t)` over the tokens that a subclass chooses."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from accelerate.utils import gather_object
from peft import PeftConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback

from ..callbacks.meter import Meter
from ..compute.sampling import derive_seed
from ..compute.statistics import completion_tokens, token_statistics
from ..evaluation import generation_metrics
from ..functional import weighted_likelihood
from ..models.loading import Model
from ..models.modes import WithoutDropout, next_forward
from ..protocols import Row, Tokens
from ..storage.files import PathLike
from .config import TokenTrainerConfig
from .core.evaluating import EvaluatingTrainer
from .core.progress import name_progress
from .feed import Feed, check_dataset
from .policy import Policy, embeddings_in_root, prepare_policy

logger = logging.getLogger(__name__)

PAIR = ("prompt", "completion")


class Example(NamedTuple):
    """A completion to learn from, and the weight of each of its tokens. `_loss` may define another such record."""

    tokens: Tokens
    weights: Tensor

    @property
    def units(self) -> int:
        """Its part of the number that divides the step's loss."""
        return len(self.weights)


class Loss(NamedTuple):
    value: Tensor  # summed over the examples
    metrics: Mapping[str, Tensor] = {}


@dataclass
class _MicroBatch:
    examples: Sequence[Any]
    scale: float
    labeled: Sequence[Example]
    labeled_scale: float
    seed: int


class TokenTrainer(EvaluatingTrainer):
    """A subclass defines `_examples`, and `_loss` if they are more than weighted tokens.

    All trainers take these arguments.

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
            raise ValueError(f"This trainer takes a {self.config_class.__name__}, not a {type(args).__name__}.")
        self._feed = Feed(train_dataset, "train_dataset", self._columns, lambda: args.prompts_per_step, args)
        self._labeled = None
        if labeled_dataset is not None:
            self._labeled = Feed(labeled_dataset, "labeled_dataset", PAIR, lambda: args.completions_per_step, args)
        elif args.labeled_weight != 1:
            logger.warning("labeled_weight has no effect without a labeled_dataset.")
        for dataset in eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]:
            if dataset is not None:
                check_dataset(dataset, "eval_dataset", ["prompt"])
        if self._feed.is_stream and args.max_steps <= 0:
            raise ValueError("An iterable train_dataset has no length, so max_steps must be set.")

        module, tokenizer = prepare_policy(model, processing_class, peft_config, args)
        if args.ddp_find_unused_parameters is None:  # text never reaches a multimodal model's other towers
            args.ddp_find_unused_parameters = bool(module.config.sub_configs)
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
        # Older versions of the Trainer, and through it Accelerate, would divide our loss by the accumulation again.
        self.compute_loss_func = self.compute_loss
        if not self.is_deepspeed_enabled:
            self.accelerator.gradient_accumulation_steps = 1
        name_progress(self, self._name)
        module.add_model_tags(self._tag_names)
        self._policy = Policy(module, tokenizer, args, self.accelerator)
        for feed in filter(None, (self._feed, self._labeled)):
            feed.check_encodable(self._policy.encoder)
        self._dropout = WithoutDropout(module) if args.disable_dropout else nullcontext()
        self._meter, self._cut_prompts, self._losses = Meter(), 0, list[Tensor]()
        self._trained = {name for name, weight in module.named_parameters() if weight.requires_grad}
        self._metrics_of = compute_metrics or generation_metrics
        size = {"number of completions in a step": args.completions_per_step}
        self._identity = {"trainer": self._name, **size, "seed": args.seed}

    def _examples(self, step: int) -> Sequence[Any]:
        """This process's share of an optimizer step."""
        raise NotImplementedError

    def _loss(self, examples: Sequence[Any]) -> Loss:
        return Loss(self._likelihood_loss(examples))

    @property
    def _planned_steps(self) -> int:
        args = self.args
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self._feed.steps_per_epoch)

    def _own_rows(self, step: int, feed: Feed | None = None) -> list[Row]:
        return (feed or self._feed).rows(step)[self.args.own_places.start : self.args.own_places.stop]

    def _references(self, rows: Sequence[Row]) -> list[Example]:
        pairs = [self._policy.encoder.pair(row, row["completion"]) for row in rows]
        return [Example(pair, torch.ones(len(pair.completion))) for pair in pairs]

    def _likelihood_loss(self, examples: Sequence[Example]) -> Tensor:
        batch, smoothing = [example.tokens for example in examples], self.args.label_smoothing_factor
        tokens = completion_tokens(batch, self.args.device)
        weights = torch.cat([example.weights for example in examples]).to(self.args.device)
        return self._policy.model.loss(
            batch, lambda logits, c: -weighted_likelihood(logits, tokens[c], weights[c], smoothing).sum()
        )

    # What follows connects the above to the Trainer's loop.

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        with embeddings_in_root(self._policy.model.module) if self.is_fsdp_enabled else nullcontext():
            return super()._prepare_for_training(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        """Only its length is used: `get_batch_samples` asks for each step's examples by number."""
        size = self.args.completions_per_step
        places: Any = range((self._feed.steps_per_epoch or self.args.max_steps) * size)
        return DataLoader(places, batch_size=size // self.args.gradient_accumulation_steps)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, None]:
        args, step, cut_before = self.args, self.state.global_step, self._policy.encoder.truncated_prompts
        if step >= self.state.max_steps:  # resumed from the last step's checkpoint
            self.control.should_training_stop = True
            return [], None
        examples = self._examples(step)
        labeled = self._references(self._own_rows(step, self._labeled)) if self._labeled else []
        own = [sum(example.units for example in kind) for kind in (examples, labeled)]
        *units, cut = torch.tensor(gather_object([[*own, self._policy.encoder.truncated_prompts - cut_before]])).sum(0)
        self._cut_prompts += int(cut)
        # The processes' gradients are averaged, so each is scaled up by their number.
        scale, labeled_scale = (args.world_size / max(int(count), 1) for count in units)
        inputs = []
        for start in range(0, len(examples), args.per_device_train_batch_size):
            part = slice(start, start + args.per_device_train_batch_size)
            seed = derive_seed(args.seed, step, args.own_places[start])
            batch = _MicroBatch(examples[part], scale, labeled[part], labeled_scale * args.labeled_weight, seed)
            seen = torch.ones(
                sum(len(p) + len(c) for e in (*examples[part], *labeled[part]) for p, c in e.tokens.turns)
            )
            inputs.append({"batch": batch, "input_ids": seen, "attention_mask": seen})  # the Trainer counts these
        return inputs, None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        torch.manual_seed(inputs["batch"].seed)
        self._policy.make_room()
        with self._dropout:
            self._losses.append(super().training_step(model, {"batch": inputs["batch"]}, num_items_in_batch))
        return self._losses[-1]

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """Called before each optimizer step. Under fp16 a gradient may overflow, and the scaler skips that step."""
        norm, losses, self._losses = super()._get_grad_norm(model, grad_norm), self._losses, []
        figures = {"loss": float(sum(losses)), "gradient": 0.0 if self.args.fp16 or norm is None else float(norm)}
        for name in gather_object([name for name, value in figures.items() if not math.isfinite(value)]):
            raise self._diverged(f"The {name} of step {self.state.global_step + 1} is not finite")
        return norm

    def _require_sound_weights(self) -> None:
        """The last step before a save has no later loss to show what it did."""
        policy = self._policy.readable()
        [row] = token_statistics(policy, policy.examples()[:1])
        weights = [weight for name, weight in policy.module.named_parameters() if name in self._trained]
        if not (row.advantages.isfinite().all() and all(weight.isfinite().all() for weight in weights)):
            raise self._diverged(f"After step {self.state.global_step} the model's weights or logits are not finite")

    def _diverged(self, finding: str) -> FloatingPointError:
        causes = f"Lower learning_rate ({self.args.learning_rate:g}), or scale down a very large reward"
        halved = self.args.fp16 or self.args.frozen_dtype == "float16" or self.model.dtype == torch.float16
        causes += ", or use bfloat16 in place of float16" * halved
        return FloatingPointError(f"{finding}, so the run stopped and kept its checkpoints. {causes}.")

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        batch: _MicroBatch = inputs["batch"]
        metrics: dict[str, Tensor] = {}

        def loss(_: Tensor) -> Tensor:
            with self._policy.model.precision():
                main = self._loss(batch.examples)
                metrics.update(main.metrics)
                mixed_in = batch.labeled_scale * self._likelihood_loss(batch.labeled) if batch.labeled else 0
                return batch.scale * main.value + mixed_in

        with next_forward(self._policy.model.module, loss):
            value = model(torch.empty(0, device=self.args.device))
        self._meter.add(metrics)
        return value

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs = logs | self._meter.drain() | ({"prompts/truncated": self._cut_prompts} if self._cut_prompts else {})
        super().log(logs, start_time)
