"""Builds and runs a trainer from a run's options, and measures its learning curves and its held-out reward."""

import gc
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from ..compute.inference import generate, map_over_ranks
from ..evaluation import generation_metrics
from ..evaluation.bootstrap import bootstrap
from ..evaluation.degeneration import distinct
from ..models.loading import require_folder
from ..protocols import Decoding, Rollout, Row, Sample
from ..rollouts.buffer import rollout_of
from ..synced_reinforce_trainer import SyncedReinforceTrainer
from ..text.messages import fill
from ..trainers.checkpoints import last_whole_checkpoint
from .configs import TRAINERS, new_adapter, trainer_config
from .folders import Run, saving
from .rewards import columns_read
from .settings import LEARNED_REWARDS, MOST_CURVE_ROWS, Options, given, run_settings
from .splits import Splits, first, with_references
from .tasks import TASKS

EVALUATIONS = 4  # in each run, not counting the one at its start
_FEWEST_CURVE_ROWS, _SAMPLES_FOR_A_CURVE_ROW = 32, 40
_NOT_SHOWN_BY_REFERENCES = {"fitted", "judge", "ratio"}  # these rewards' gain is measured on samples
_SCORED_AT_ONCE = 256


class CurvePoints(TrainerCallback):
    """Logs and evaluates at even intervals up to the last step. Unlike `eval_steps`, it suits an extended run."""

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, steps = state.global_step, state.max_steps
        if step * EVALUATIONS // steps > (step - 1) * EVALUATIONS // steps:
            control.should_log = control.should_evaluate = True


def check_options(kind: str, options: Options, config: Any, data: Splits) -> None:
    """Refuse now what the second stage's trainer would refuse only after the first stage."""
    settings, on_pairs = run_settings(options), _trains_on_pairs(kind, options, data)
    learns = settings.reward in LEARNED_REWARDS and not (settings.reward == "fitted" and data.preferences)
    if not data.pairs and (on_pairs or learns or settings.mix_pairs or settings.after):
        raise ValueError(f"These settings need labeled pairs, and {settings.dataset_name} has no completions.")
    rows = data.pairs if on_pairs else data.unlabeled
    for template in given(options, "template", "system_prompt").values():
        fill(template, rows[0])
    if missing := columns_read(options) - {"reference", *rows.column_names}:
        raise ValueError(f"The reward reads {min(missing)!r}, and the columns are: {', '.join(rows.column_names)}.")
    if settings.routes and (unknown := {*map(str, rows[settings.route_column])} - {*map(str, settings.routes)}):
        raise ValueError(f"Some rows have the {settings.route_column} {min(unknown)!r}, for which there is no route.")
    if settings.after and config.max_steps < 2:
        raise ValueError("A method that follows another needs max_steps to be at least 2.")
    _ = config.prompts_per_step  # refuses a step that cannot be filled
    require_folder(options["model_name_or_path"])
    new_adapter(options["model_name_or_path"], options)  # refuses quantized weights without an adapter


def build_trainer(kind: str, model: str, options: Options, data: Splits, path: Path, rewards: Any, curves: bool) -> Any:
    """With `curves`, a run that has no `eval_strategy` gets a few small evaluations for its learning curves."""
    gc.collect()  # frees the previous trainer's models
    settings = run_settings(options)
    pairs, held_out = first(data.pairs, settings.max_pairs), data.validation
    rows = pairs if _trains_on_pairs(kind, options, data) else first(data.unlabeled, settings.max_unlabeled)
    arguments = {"labeled_dataset": pairs} if settings.mix_pairs else {"reference_dataset": pairs or None}
    if rewards:
        arguments["reward_funcs"], weights = rewards
        options = {"reward_weights": weights} | options
    config, count = trainer_config(kind, options, path), MOST_CURVE_ROWS
    if curves and "eval_strategy" not in options:
        held_out, arguments["callbacks"] = held_out or data.test, [CurvePoints()]
        config.eval_on_start = not last_whole_checkpoint(path)
        samples = config.max_steps * config.completions_per_step if config.max_steps > 0 else len(rows)
        count = min(max(samples // _SAMPLES_FOR_A_CURVE_ROW, _FEWEST_CURVE_ROWS), MOST_CURVE_ROWS)
    return TRAINERS[kind](
        model,
        args=config,
        train_dataset=rows,
        eval_dataset=with_references(first(held_out, settings.curve_rows or count)) or None,
        peft_config=new_adapter(model, options),
        compute_metrics=partial(generation_metrics, metrics=TASKS[settings.task].metrics),
        **arguments,
    )


def train_and_save(trainer: Any, options: Options) -> Run:
    """Train from the folder's last checkpoint, if it has one, and save the model there."""
    folder, source, started = Path(trainer.args.output_dir), options["dataset_name"], time.perf_counter()
    trainer.train(trainer.args.resume_from_checkpoint or last_whole_checkpoint(folder))
    seconds = time.perf_counter() - started
    trainer.create_model_card(dataset_name=None if Path(source).exists() else source)
    with saving(folder) as scratch:
        trainer.save_model(str(scratch))
    warnings = list(trainer.guard.findings.values()) if trainer.guard else []
    return Run(str(folder), folder, seconds, trainer.state.log_history, warnings, trainer.failure, options=options)


def rewarded_samples(trainer: Any, rows: Sequence[Row]) -> list[tuple[Rollout, float]]:
    """A sample for each row, with its reward or NaN. The list is empty if references can show the run's gain."""
    if not (rows and isinstance(trainer, SyncedReinforceTrainer) and trainer.rewards.kinds & _NOT_SHOWN_BY_REFERENCES):
        return []
    policy, rewards, rows = trainer.readable_model(), trainer.rewards, rows[:MOST_CURVE_ROWS]
    if trainer.args.should_log:
        rewards.announce(2 * len(rows))  # the report samples before and after training
    encoder, completions = policy.encoder, generate(policy, rows, Decoding(trainer.settings.max_completion_length, 1.0))
    rollouts = [
        rollout_of(encoder, row, encoder.prompt(row, len(ids)), Sample(ids, torch.zeros(len(ids))), trainer.state)
        for row, ids in zip(rows, completions, strict=True)
    ]

    def score(part: slice) -> list[float]:
        total = rewards.total(rewards.signals(rollouts[part], penalties=False))
        return [np.nan] * len(rollouts[part]) if total is None else total.tolist()

    return list(zip(rollouts, map_over_ranks(len(rows), score, _SCORED_AT_ONCE), strict=True))


def compare_samples(before: Sequence[tuple[Rollout, float]], after: Sequence[tuple[Rollout, float]]) -> dict[str, Any]:
    """The gain in reward, on the rows that the reward judged both times, and the samples' diversity."""
    scores = np.array([[score for _, score in side] for side in (before, after)])
    scores = scores[:, ~np.isnan(scores).any(0)]
    if not (judged := scores.shape[1]):
        return {}
    return {
        "prompts": judged,
        "reward": scores.mean(1).tolist(),
        "gain": bootstrap(lambda rows: (scores[1] - scores[0])[rows].mean(), judged)._asdict(),
        "distinct2": [distinct([rollout.text for rollout, _ in side], 2) for side in (before, after)],
        "cut": [100 * np.mean([rollout.truncated for rollout, _ in side]) for side in (before, after)],
    }


def _trains_on_pairs(kind: str, options: Options, data: Splits) -> bool:
    reads_references = "reference" in columns_read(options) - {*data.unlabeled.column_names}
    return kind in ("teacher_forcing", "gold") or (reads_references and kind != "self_training")
