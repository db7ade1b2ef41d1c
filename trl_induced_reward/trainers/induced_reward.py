"""A reward from demonstrations, where TRL's `RewardTrainer` would need preferences.

Teacher forcing on the demonstrations gives the tuned side of a ratio, which knows their words and their form. A linear
read-out of the initial model's states, fitted in closed form, knows what sets them apart from its own samples.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import PredictionOutput

from ..compute.inference import generate, shared_out, token_losses
from ..compute.language_model import LanguageModel
from ..compute.statistics import token_statistics
from ..data.demonstrations import demonstrations_and_pairs
from ..evaluation.agreement import accuracy
from ..models.loading import Model
from ..protocols import Decoding, Ids, Row, Tokens
from ..rewards.base import Reward
from ..rewards.fitted.resemblance import Fit, fit_resemblance
from ..rewards.fitted.reward import FittedReward
from ..rollouts.batch import Batch
from ..storage.files import PathLike
from .base import PAIR, TokenTrainer
from .config import TokenTrainerConfig, setting
from .feed import check_dataset
from .settings import RunFacts

_FEWEST_SAMPLES, _MOST_SAMPLES = 128, 4096
_RATIOS_MEASURED = 128


@dataclass
class InducedRewardConfig(TokenTrainerConfig):
    """The shared settings, for tuning on the demonstrations."""

    learning_rates, least_steps = (1e-4, 1e-3), 12

    num_train_epochs: float | None = setting(None, "Passes over the demonstrations. By default, enough for 12 steps.")
    max_completion_length: int | None = setting(None, "The most tokens in a sample. As 19 in 20 demonstrations need.")
    disable_dropout: bool = setting(True, "Train without dropout.")
    num_samples: int | None = setting(None, "Samples to set them against. By default 4 for each, from 128 to 4,096.")

    def check(self) -> None:
        super().check()
        self._require("at least 2", lambda x: x >= 2, "num_samples")


class InducedRewardTrainer(TokenTrainer):
    """Fits `reward`, a dense reward for any trainer. `save_model` writes a folder for `load_reward`.

    Args:
        model: The policy that the reward will later train.
        train_dataset: Demonstrations, with `prompt` and `completion`, and any pairs, with `chosen` and `rejected`.
        eval_dataset: The same. Its `accuracy` sets a demonstration against a sample for the same prompt.
        unlabeled_dataset: Ordinary completions, good and bad, to set the demonstrations against in place of samples.
    """

    config_class = InducedRewardConfig
    _name = "Induced reward"
    _tag_names = ["trl", "induced-reward"]  # noqa: RUF012

    def __init__(
        self,
        model: Model | PathLike,
        args: InducedRewardConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: PeftConfig | None = None,
        callbacks: list[TrainerCallback] | None = None,
        *,
        unlabeled_dataset: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        demonstrations, self._pairs = demonstrations_and_pairs(train_dataset, "train_dataset")
        self._demonstrations = demonstrations or self._pairs[::2]
        if len(self._demonstrations) < 2:
            raise ValueError("A reward needs at least two demonstrations, and is seldom good with fewer than 50.")
        if unlabeled_dataset is not None:
            check_dataset(unlabeled_dataset, "unlabeled_dataset", PAIR)
        self._unlabeled = unlabeled_dataset and demonstrations_and_pairs(unlabeled_dataset, "unlabeled_dataset")[0]
        parts = (
            eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset] * (eval_dataset is not None)
        )
        held_out = [row for part in parts for kind in demonstrations_and_pairs(part, "eval_dataset") for row in kind]
        rows = self._demonstrations
        super().__init__(
            model, args, rows, held_out or None, processing_class, peft_config, callbacks, optimizers=optimizers
        )
        self.eval_dataset, self._initial, self._reward = eval_dataset, self._policy.frozen(rounded=False), None
        if self._unlabeled and self.args.num_samples:
            raise ValueError("unlabeled_dataset takes the samples' place. Leave out num_samples.")
        self._identity["starting model"] = self._initial.checksum
        self._references([*self._pairs, *held_out, *(self._unlabeled or ())])  # refuses what cannot fit
        self._configure()

    def _facts(self) -> RunFacts:
        lengths = [len(pair.completion) for pair in self._references(self._demonstrations)]
        return RunFacts(**self._model_facts, completion_limit=math.ceil(np.quantile(lengths, 0.95)))

    @property
    def reward(self) -> Reward:
        """The reward as `train` left it. Nothing that later happens to the trainer's model changes it."""
        if self._reward is None:
            raise ValueError("There is no reward yet. Call train() first.")
        return self._reward

    def train(self, resume_from_checkpoint: PathLike | bool | None = None, **kwargs: Any) -> Any:
        output = super().train(resume_from_checkpoint, **kwargs)
        self._reward = self._reward_of(self._policy.snapshot())  # type: ignore[assignment]
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The tuned model, and beside it the rest of the reward. A checkpoint needs only the first."""
        if (output_dir is None or not _internal_call) and self.args.should_save:  # a push names no folder
            self.reward.save_pretrained(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)
        self._wait_for_all()

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """`[rows, 2]` scores: of each demonstration and its prompt's sample, and then of each chosen and rejected."""
        scores, metrics = self._measure(test_dataset, "test_dataset", metric_key_prefix)
        return PredictionOutput(np.array(scores), None, metrics)

    def collect(self, step: int) -> Batch:
        return Batch.for_likelihood(self._references(self._own_rows(step)))

    def _samples(self, rows: Sequence[Row]) -> list[Ids]:
        """At the policy's own temperature. Cooler samples are blander, and the reward would learn that instead."""
        return generate(self._initial, rows, Decoding(self.args.max_completion_length, 1.0), seed=self.args.seed)

    def _encoded(self, rows: Sequence[Row]) -> list[tuple[Row, Tokens]]:
        return list(zip(rows, self._references(rows), strict=True))

    @cached_property
    def _others(self) -> list[tuple[Row, Tokens]]:
        if self._unlabeled:
            return self._encoded(self._unlabeled)
        count = self.args.num_samples or min(max(4 * len(self._demonstrations), _FEWEST_SAMPLES), _MOST_SAMPLES)
        prompts = self._feed.first(count)
        rows = [prompts[i % len(prompts)] for i in range(count)]
        drawn = zip(rows, self._samples(rows), strict=True)
        return [(row, Tokens(self._initial.encoder.prompt(row, len(ids)), ids)) for row, ids in drawn]

    @cached_property
    def _fit(self) -> Fit:
        demonstrations, pairs = self._encoded(self._demonstrations), self._encoded(self._pairs)
        return fit_resemblance(self._initial, demonstrations, self._others, pairs)

    def _reward_of(self, tuned: LanguageModel) -> FittedReward:
        """A ratio that varies much more than the demonstrations stand apart is mostly noise, and is scaled down."""
        batch, args = [tokens for _, tokens in self._others[:_RATIOS_MEASURED]], self.args

        def ratios(part: slice) -> list[float]:
            sides = zip(*(token_statistics(model, batch[part]) for model in (tuned, self._initial)), strict=True)
            return [(ours.advantages - theirs.advantages).sum().item() for ours, theirs in sides]

        weight = min(self._fit.separation / (float(np.std(shared_out(len(batch), ratios))) + 1e-9), 1.0)
        view = {**args.reading, "max_length": args.max_length}
        return FittedReward(tuned, self._initial, self._fit.weights, self._fit.norms, weight, view)

    def _measure(self, dataset: Any, name: str, prefix: str) -> tuple[list[Any], dict[str, float]]:
        started, tuned = time.perf_counter(), self._policy.readable()
        demonstrations, pairs = demonstrations_and_pairs(dataset, name)
        losses = token_losses(tuned, demonstrations or pairs[::2], self.args.per_device_eval_batch_size)
        metrics, scores = {"loss": float(np.concatenate(losses).mean())}, np.zeros((0, 2))
        if not self.args.prediction_loss_only:
            reward, encoder = self._reward_of(tuned), tuned.encoder
            rows = [
                candidate
                for row, ids in zip(demonstrations, self._samples(demonstrations), strict=True)
                for candidate in (
                    row,
                    {**row, "completion": encoder.decode(ids), "completion_truncated": encoder.is_truncated(ids)},
                )
            ] + pairs
            scores = np.reshape(shared_out(len(rows), lambda part: reward(**_call(rows[part]))), (-1, 2))
            value, low, high = (percent / 100 for percent in accuracy(*scores.T.tolist()))
            metrics |= {"accuracy": value, "accuracy_low": low, "accuracy_high": high}
            metrics["margin"] = float(np.mean(scores[:, 0] - scores[:, 1]))
        metrics["runtime"] = time.perf_counter() - started
        return scores.tolist(), {f"{prefix}_{key}": value for key, value in metrics.items()}


def _call(rows: Sequence[Row]) -> dict[str, Any]:
    columns = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
    return {"prompts": columns.pop("prompt"), "completions": columns.pop("completion"), **columns}
