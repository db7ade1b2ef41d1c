"""Fine-tunes a model on demonstrations and fits a reward to them, without the preferences of TRL's `RewardTrainer`.

RL then starts from the fine-tuned model. The reward's classifiers tell the demonstrations from the initial model's
samples, from the fine-tuned model's greedy outputs, and from demonstrations that are given the wrong prompt.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from peft import PeftConfig
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import PredictionOutput

from ..compute.inference import generate, map_over_ranks, token_losses
from ..compute.statistics import token_statistics
from ..data.demonstrations import demonstrations_and_pairs
from ..evaluation.agreement import accuracy
from ..models.loading import Model
from ..protocols import Decoding, Ids, Row, Tokens, Turns
from ..rewards.base import Reward
from ..rewards.fitted.features import Example, Features, read
from ..rewards.fitted.reward import DemonstrationReward, fit_classifiers, kept_for_refitting, with_variety
from ..rollouts.batch import Batch
from ..storage.files import PathLike
from .base import PAIR, TokenTrainer
from .config import TokenTrainerConfig, setting
from .feed import check_dataset, parts_of
from .settings import RunFacts

_FEWEST_SAMPLES, _MOST_SAMPLES = 128, 2048
_MOST_READ, _MOST_MISMATCHED, _MOST_GREEDY = 4096, 128, 128  # more rows help the classifiers little
_ROWS_AT_ONCE = 128  # on each process, between two updates of the progress bar


@dataclass
class InducedRewardConfig(TokenTrainerConfig):
    """The shared settings, which apply to fine-tuning on the demonstrations, and the number of samples."""

    learning_rates, least_steps, least_epochs = (1e-4, 1e-3), 24, 2
    t5_factor = 3.0

    num_train_epochs: float | None = setting(
        None, "Passes over the demonstrations. By default 2, or enough for 24 steps."
    )
    max_completion_length: int | None = setting(
        None, "The most tokens in a sample. Default: the 95th percentile of the demonstrations' lengths."
    )
    disable_dropout: bool = setting(True, "Train without dropout.")
    num_samples: int | None = setting(
        None, "How many samples to compare with the demonstrations. By default as many, but from 128 to 2,048."
    )

    def check(self) -> None:
        super().check()
        self._require("at least 2", lambda x: x >= 2, "num_samples")


class InducedRewardTrainer(TokenTrainer):
    """Fine-tunes the model, and fits `reward`. `save_model` writes one folder that is both the model and the reward.

    Args:
        model: The model to fine-tune. RL then starts from the result.
        train_dataset: Demonstrations, with `prompt` and `completion`, and optional pairs, with `chosen` and `rejected`.
        eval_dataset: Rows of the same form. `accuracy` is how often a demonstration outscores a sample for its prompt.
        unlabeled_dataset: Ordinary completions, good and bad, which are used in place of the model's samples.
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
        parts = parts_of(eval_dataset)
        held_out = [row for part in parts for kind in demonstrations_and_pairs(part, "eval_dataset") for row in kind]
        rows = self._demonstrations
        super().__init__(
            model, args, rows, held_out or None, processing_class, peft_config, callbacks, optimizers=optimizers
        )
        self.eval_dataset, self._initial = eval_dataset, self._policy.frozen(rounded=False)
        self._reward: Reward | None = None
        if self._unlabeled and self.args.num_samples:
            raise ValueError("With an unlabeled_dataset no samples are drawn. Leave out num_samples.")
        self._identity["starting model"] = self._initial.checksum
        self._references([*self._pairs, *held_out, *(self._unlabeled or ())])  # raises now if a row is too long
        self._configure()

    def _facts(self) -> RunFacts:
        lengths = [len(pair.completion) for pair in self._references(self._demonstrations)]
        limit = math.ceil(np.quantile(lengths, 0.95))
        return RunFacts(**self._model_facts, completion_limit=limit)

    @property
    def reward(self) -> Reward:
        """The reward that `train` fitted. Later changes to the trainer's model do not affect it."""
        if self._reward is None:
            raise ValueError("There is no reward yet. Call train() first.")
        return self._reward

    def train(self, resume_from_checkpoint: PathLike | bool | None = None, **kwargs: Any) -> Any:
        output = super().train(resume_from_checkpoint, **kwargs)
        reward, tuned = self._fitted, self._policy.readable()
        rows = self._feed.first(len(reward.demonstrations.states))
        count, decoding = min(len(rows), _MOST_GREEDY), Decoding(self.args.max_completion_length)
        with self._bar("Fitting the variety classifier", 2 * count) as bar:
            greedy = self._drawn(rows, count, partial(generate, tuned, decoding=decoding), bar)
            self._reward = with_variety(reward, self._features(greedy, bar))
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the fine-tuned model and the reward into one folder. A checkpoint holds only the model."""
        if (output_dir is None or not _internal_call) and self.args.should_save:  # a push names no folder
            self.reward.save_pretrained(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)
        self._wait_for_all()

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """Scores of shape `[rows, 2]`: each demonstration beside a sample, and then each chosen beside its rejected."""
        scores, metrics = self._measure(test_dataset, "test_dataset", metric_key_prefix)
        return PredictionOutput(np.array(scores), None, metrics)

    def collect(self, step: int) -> Batch:
        return Batch.for_likelihood(self._references(self._own_rows(step)))

    @cached_property
    def _fitted(self) -> DemonstrationReward:
        """The part of the reward that does not depend on the fine-tuning. Every process must call it."""
        args, demonstrations = self.args, self._encoded(self._feed.first(_MOST_READ))
        matched, count = demonstrations[:_MOST_MISMATCHED], len(self._unlabeled or ())
        count = count or args.num_samples or min(max(len(demonstrations), _FEWEST_SAMPLES), _MOST_SAMPLES)
        total = len(demonstrations) + len(matched) + len(self._pairs) + count
        if not self._unlabeled:  # the samples are also drawn, and compared in fluency with some demonstrations
            total += 2 * count + len(matched)
        with self._bar("Fitting the reward", total) as bar:
            rows = self._feed.first(_MOST_READ)
            others = self._encoded(self._unlabeled) if self._unlabeled else self._drawn(rows, count, self._samples, bar)
            good = self._features(matched, bar, gains=True)
            mismatched = self._features(self._mismatched(matched), bar, gains=True)
            if rest := demonstrations[len(matched) :]:
                good = Features.joined([good, self._features(rest, bar)])
            pairs = self._features(self._encoded(self._pairs), bar) if self._pairs else None
            ordinary = self._features(others, bar)
            if not self._unlabeled:  # otherwise the style classifier learns to tell people's text from a model's
                ordinary = ordinary.at_fluency(self._fluency(others, bar), float(self._fluency(matched, bar).mean()))
            [classifiers] = map_over_ranks(1, lambda _: [fit_classifiers(good, ordinary, mismatched, pairs)])
        view = {**args.reading, "max_length": args.max_length}
        return DemonstrationReward(self._initial, classifiers, kept_for_refitting(good), view)

    def _bar(self, title: str, total: int) -> tqdm:
        hidden = self.args.disable_tqdm or not self.is_world_process_zero()
        return tqdm(desc=title, total=total, unit="row", disable=hidden)

    def _encoded(self, rows: Sequence[Row]) -> list[Example]:
        return list(zip(rows, self._references(rows), strict=True))

    def _mismatched(self, examples: Sequence[Example]) -> list[Example]:
        """Pair each completion with the previous example's prompt."""
        rows, prompt = [row for row, _ in (examples[-1], *examples[:-1])], self._initial.encoder.prompt
        return [
            (row, Turns.of([Tokens(prompt(row, len(ids)), ids) for _, ids in tokens.turns]))
            for row, (_, tokens) in zip(rows, examples, strict=True)
        ]

    def _samples(self, rows: Sequence[Row], seed: int = 0) -> list[Ids]:
        """Sample at temperature 1. Colder samples are blander, and the classifier would learn that difference."""
        return generate(self._initial, rows, Decoding(self.args.max_completion_length, 1.0), seed=self.args.seed + seed)

    def _drawn(self, prompts: Sequence[Row], count: int, write: Callable[..., list[Ids]], bar: tqdm) -> list[Example]:
        """Generate in the demonstrations' order, so that each prompt stays in one cross-validation fold."""
        drawn = []
        for part in self._parts(count):
            rows = [prompts[i * len(prompts) // count] for i in range(count)[part]]
            for row, ids in zip(rows, write(rows, seed=part.start), strict=True):
                drawn.append((row, Tokens(self._initial.encoder.prompt(row, len(ids)), ids)))
            bar.update(len(rows))
        return drawn

    def _features(self, examples: Sequence[Example], bar: tqdm, gains: bool = False) -> Features:
        summaries: list[Features] = []
        for some in (examples[part] for part in self._parts(len(examples))):
            summaries += map_over_ranks(len(some), partial(self._summaries, some, gains))
            bar.update(len(some))
        return Features.joined(summaries)

    def _summaries(self, examples: Sequence[Example], gains: bool, part: slice) -> list[Features]:
        return [each.summary() for each in read(self._initial, examples[part], gains, self.args.max_batch_tokens)]

    def _fluency(self, examples: Sequence[Example], bar: tqdm) -> torch.Tensor:
        """Each completion's mean log-probability per token under the initial model."""

        def measure(batch: Sequence[Tokens], part: slice) -> list[float]:
            rows = token_statistics(self._initial, batch[part], max_batch_tokens=self.args.max_batch_tokens)
            return [float(row.advantages.mean()) for row in rows]

        means: list[float] = []
        for batch in ([tokens for _, tokens in examples[part]] for part in self._parts(len(examples))):
            means += map_over_ranks(len(batch), partial(measure, batch))
            bar.update(len(batch))
        return torch.tensor(means)

    def _parts(self, count: int) -> list[slice]:
        size = _ROWS_AT_ONCE * self.args.world_size
        return [slice(start, start + size) for start in range(0, count, size)]

    def _measure(self, dataset: Any, name: str, prefix: str) -> tuple[list[Any], dict[str, float]]:
        started, tuned = time.perf_counter(), self._policy.readable()
        demonstrations, pairs = demonstrations_and_pairs(dataset, name)
        losses = token_losses(tuned, demonstrations or pairs[::2], self.args.per_device_eval_batch_size)
        metrics, scores = {"loss": float(np.concatenate(losses).mean())}, np.zeros((0, 2))
        if not self.args.prediction_loss_only:
            reward, encoder = self._reward or self._fitted, tuned.encoder
            rows = [
                candidate
                for row, ids in zip(demonstrations, self._samples(demonstrations), strict=True)
                for candidate in (
                    row,
                    {**row, "completion": encoder.decode(ids), "completion_truncated": encoder.is_truncated(ids)},
                )
            ] + pairs
            scores = np.reshape(map_over_ranks(len(rows), lambda part: reward(**_call(rows[part]))), (-1, 2))
            value, low, high = (percent / 100 for percent in accuracy(*scores.T.tolist()))
            metrics |= {"accuracy": value, "accuracy_low": low, "accuracy_high": high}
            metrics["margin"] = float(np.mean(scores[:, 0] - scores[:, 1]))
        metrics["runtime"] = time.perf_counter() - started
        return scores.tolist(), {f"{prefix}_{key}": value for key, value in metrics.items()}


def _call(rows: Sequence[Row]) -> dict[str, Any]:
    columns = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
    return {"prompts": columns.pop("prompt"), "completions": columns.pop("completion"), **columns}
