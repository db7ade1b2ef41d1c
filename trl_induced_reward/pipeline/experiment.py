"""Teacher forcing on pairs, then any method from the SFT model."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import PartialState
from trl import ModelConfig

from ..storage.runs import fine_tuned_reading
from .configs import READING, trainer_config
from .first_stage import FirstStage
from .fitting import learn_reward
from .folders import RESULTS_FILE, Folders, Run, RunFolder, delete_replaced, holding
from .options import Options, check_names, field_names, given, parse_options, require_model_and_folder, run_settings
from .results import Scoreboard
from .rewards import START, check_reward_models, needs_start, reward_models, rubrics, training_rewards
from .settings import INCIDENTAL, METHODS, SHARED, RunSettings
from .sources import weights_digest
from .splits import digest, load_splits, templated_columns
from .training import build_trainer, check_options, compare_samples, rewarded_samples, train_and_save

logger = logging.getLogger(__name__)


class Experiment(Scoreboard):
    """Runs that share their data and their SFT model. A finished run is skipped and a broken one is resumed.

    Args:
        options: Any settings of `induced-reward train`, by the names of its flags.
    """

    def __init__(self, **options: Any) -> None:
        self.arms: dict[str, Options] = options.pop("arms", {})
        check_names(options)
        require_model_and_folder(options := _with_fitted_defaults(options))
        settings = run_settings(options)
        self._folders = Folders(Path(options["output_dir"]), settings.overwrite, RESULTS_FILE)
        self._first, self._owns_output_dir = FirstStage(options, self._folders), False
        skips = self._first.is_skipped(options)
        splitting = replace(settings, teacher_forcing_steps=0) if skips else settings
        data = load_splits(splitting, options.get("data_seed") or 0, templated_columns(options))
        super().__init__(options, settings, data)
        self._first.pairs, self._data_digest = data.pairs, digest(data.pairs, data.unlabeled)
        if skips and data.pairs and settings.teacher_forcing_steps is None and PartialState().is_main_process:
            logger.warning("A chat model is not fine-tuned on the pairs first, unless --teacher_forcing_steps asks.")

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None, **defaults: Any) -> "Experiment":
        """Settings from flags and `--config file.yaml`, as in TRL's scripts, over these defaults."""
        return cls(**defaults | parse_options(argv))

    def start(self, **overrides: Any) -> Run:
        """The first stage: teacher forcing on the pairs. Where that is skipped, the model as it was given."""
        options = self._with(overrides)
        with holding(self.output_dir):
            return self._first.run(options, _reads(options))

    def train(self, name: str | None = None, **overrides: Any) -> Run:
        """The second stage, in `output_dir/name`, or in `output_dir` itself. `overrides` are any settings."""
        with holding(self.output_dir):
            kind, options, folder = self._plan(name, overrides)
            if name is not None and not self._owns_output_dir:
                self._claim_for_named_runs()
            self._owns_output_dir = True
            if run := folder.finished(options):
                return run
            if (options.get("after") or kind == "self_training") and not options.get("routes"):
                options["reward_model"] = options.get("reward_model") or [START]  # not the trainer's own copy

            # A reward that can be opened before the first stage is, so that a mistake in it costs no training.
            takes_rewards = kind in ("synced", "thesis") or options.get("best_of", 1) > 1
            rewards = training_rewards(options) if takes_rewards and not needs_start(options) else None
            start, fine_tuned = self.start(**overrides), None
            folder.claim({"starting weights": weights_digest(start.model)})
            if takes_rewards and not rewards:
                learned = learn_reward(start, options, self.data, folder.path, self._folders)
                rewards = training_rewards(options, start.model, learned)
                fine_tuned = learned if learned and fine_tuned_reading(learned) is not None else None

            if after := options.get("after"):
                half = {"method": after, "after": None, "max_steps": options["max_steps"] // 2}
                earlier = self.train(f"{name or 'first'}-{after}", **overrides | half)
                options["max_steps"] -= half["max_steps"]
                trainer = build_trainer(kind, earlier.model, options, self.data, folder.path, rewards, name is None)
                run = train_and_save(trainer, options)
                run = replace(run, seconds=run.seconds + earlier.seconds, failure=run.failure or earlier.failure)
                return folder.finish(run)

            baseline = _baseline(start, fine_tuned)
            trainer = build_trainer(kind, baseline.model, options, self.data, folder.path, rewards, name is None)
            if name is not None:
                return folder.finish(replace(train_and_save(trainer, options), fine_tuned=fine_tuned))
            # What the report needs is decoded while each model is in memory.
            self._outputs(baseline, self.decodings, model=trainer.readable_model())
            before = rewarded_samples(trainer, self.rows())
            run = train_and_save(trainer, options)
            run.fine_tuned, run.samples = fine_tuned, compare_samples(before, rewarded_samples(trainer, self.rows()))
            folder.finish(run, extendable=True)
            self._outputs(run, self.decodings, model=trainer.readable_model())
            return run

    def check(self, name: str | None = None, **overrides: Any) -> tuple[str, Options, Path]:
        """Refuse a run that could not finish, before any long work. Returns its trainer, settings and folder."""
        kind, options, folder = self._plan(name, overrides)
        return kind, options, folder.path

    def report(self, runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
        """Score each method's runs against the SFT model, print a table, and write `results.json` and `report.html`."""
        fine_tuned = {run.fine_tuned for seeds in runs.values() for run in seeds}
        with holding(self.output_dir):
            results = self._write_results(
                _baseline(self.start(), fine_tuned.pop() if len(fine_tuned) == 1 else None), runs
            )
            if PartialState().is_main_process and not results["failures"]:
                delete_replaced(self.output_dir)
        return results

    def _plan(self, name: str | None, overrides: Options) -> tuple[str, Options, RunFolder]:
        if name is not None and not re.fullmatch(r"\w[\w.=+ -]*", name):
            raise ValueError(f"{name!r} cannot name a run's folder.")
        kind, preset = METHODS[run_settings(self._with(overrides)).method]
        options, path = self._with(preset | overrides), self.output_dir / (name or "")
        config = trainer_config(kind, options, path)
        check_options(kind, options, config, self.data)
        if options.get("start_dir") and self._first.path.resolve() == path.resolve():
            raise ValueError("start_dir is output_dir, so the second stage would replace the first. Choose another.")

        names = field_names(RunSettings) | field_names(ModelConfig) | field_names(config) | {"num_samples"}
        identity = given(options, *sorted(names - INCIDENTAL)) | {
            "completions in a step": config.completions_per_step,
            "training data": self._data_digest,
            "questions": rubrics(options) or None,
            "model's weights": weights_digest(options["model_name_or_path"]),
            "starting weights": weights_digest(self._first.model(options)),
            "rewards' weights": weights_digest(*reward_models(options)),
        }
        folder = self._folders.open(path, identity, [*_reads(options), options.get("start_dir")])
        if not folder.finished():
            check_reward_models(options)
        return kind, options, folder

    def _with(self, overrides: Options) -> Options:
        check_names(overrides)
        settings = run_settings(options := self.options | overrides)
        for name in sorted(SHARED & overrides.keys()):
            if getattr(settings, name, options[name]) != getattr(self.settings, name, self.options.get(name)):
                raise ValueError(f"All runs of an experiment share {name}. For another, make another experiment.")
        return options

    def _claim_for_named_runs(self) -> None:
        """Their results go in `output_dir`, and must not replace those of a run that was made there."""
        shared = given(self.options, "model_name_or_path") | {"training data": self._data_digest, "runs": "in folders"}
        self._folders.open(self.output_dir, shared, _reads(self.options)).claim()


def _baseline(start: Run, fine_tuned: str | None) -> Run:
    """The model that the second stage begins from, and is compared with."""
    return Run(fine_tuned, Path(fine_tuned), options=start.options) if fine_tuned else start


def _with_fitted_defaults(options: Options) -> Options:
    """Fitting a reward fine-tunes the policy, so it takes the first stage's place. A saved one brings its policy."""
    names = run_settings(options).reward_model or []
    reading = fine_tuned_reading(names[0]) if len(names) == 1 else None
    if reading is not None and options.get("model_name_or_path", names[0]) == names[0]:
        return {"model_name_or_path": names[0], "teacher_forcing_steps": 0} | given(reading, *READING) | options
    if "fitted" in (options.get("method"), options.get("reward")):
        return {"teacher_forcing_steps": 0} | options
    return options


def _reads(options: Options) -> list[object]:
    """The names of all that a run reads."""
    sources = given(options, "model_name_or_path", "dataset_name", "completions_file", "unlabeled_dataset_name")
    return [*sources.values(), *reward_models(options)]
