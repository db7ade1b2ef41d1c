"""`evaluate` and `predict`, by greedy decoding."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from transformers.trainer_utils import PredictionOutput

from ...callbacks.meter import Meter
from ...compute.inference import generate, on_every_process, own_share, token_losses
from ...compute.packing import pad
from ...protocols import Decoding, Ids, Row
from ...text.messages import answer, plain
from ..feed import check_dataset
from ..policy import Policy
from .resuming import ResumableTrainer
from .rollouts import RolloutSource

_SCORED_AT_ONCE = 256


class EvaluatingTrainer(ResumableTrainer):
    _policy: Policy
    _metrics_of: Callable[..., dict[str, float]]
    _source: RolloutSource | None = None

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
        """`evaluate`'s metrics, with the completions' and the references' ids, padded for `batch_decode`."""
        completions, metrics = self._measure(test_dataset, "test_dataset", metric_key_prefix)
        encoder, rows = self._policy.encoder, list(test_dataset)
        references = [encoder.pair(row, row["completion"]).completion for row in rows] if _is_labeled(rows) else []
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        padded = [pad(ids, encoder.pad_id).numpy() if ids else None for ids in (completions, references)]
        return PredictionOutput(*padded, metrics)

    def _measure(self, dataset: Any, name: str, prefix: str) -> tuple[list[Ids], dict[str, float]]:
        check_dataset(dataset, name, ["prompt", "completion"] if self.args.prediction_loss_only else ["prompt"])
        started, rows, policy = time.perf_counter(), list(dataset), self._policy.readable()
        size, metrics, completions = self.args.per_device_eval_batch_size, {}, []
        if not self.args.prediction_loss_only:
            limit = min(self.args.max_completion_length, policy.encoder.max_length // 2)
            completions = generate(policy, rows, Decoding(limit), at_once=size)
            metrics = self._rewards_of(rows, completions) | self._metrics_of(
                predictions=[policy.encoder.decode(ids) for ids in completions],
                references=[answer(row["completion"]) for row in rows] if _is_labeled(rows) else None,
                sources=[plain(row["prompt"]) for row in rows],
            )
        if _is_labeled(rows):
            metrics["loss"] = fmean(loss for row in token_losses(policy, rows, at_once=size) for loss in row)
        metrics["runtime"] = time.perf_counter() - started
        return completions, {f"{prefix}_{key}": value for key, value in metrics.items()}

    def _rewards_of(self, rows: Sequence[Row], completions: Sequence[Ids]) -> dict[str, float]:
        meter, size = Meter(), min(self.args.per_device_eval_batch_size, _SCORED_AT_ONCE)

        def score(source: RolloutSource) -> None:
            for part in own_share(len(rows), size):
                scored = source.evaluate(rows[part], completions[part], self.state)
                meter.add(scored.columns())
                if part.start == 0 and getattr(self.args, "log_completions", False):
                    scored.print(self.args.num_completions_to_print, self.state.global_step)

        if self._source is not None:
            on_every_process(partial(score, self._source))
        return meter.drain()


def _is_labeled(rows: Sequence[Row]) -> bool:
    return all(row.get("completion") is not None for row in rows)
