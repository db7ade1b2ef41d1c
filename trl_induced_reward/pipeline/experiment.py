"""A two-stage run: teacher forcing on labeled pairs gives an SFT model, and then any method trains it further."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import PartialState
from trl import ModelConfig

from ..storage.runs import fine_tuned_reading
from .configs import trainer_config
from .first_stage import FirstStage
from .fitting import learn_reward
from .folders import RESULTS_FILE, Folders, Run, delete_replaced, holding, weights_digest
from .options import check_names, parse_options, require_model_and_folder
from .results import Scoreboard
from .rewards import START, check_reward_models, needs_start, reward_models, rubrics, training_rewards
from .settings import INCIDENTAL, METHODS, READING, SHARED, Options, RunSettings, field_names, given, run_settings
from .splits import digest, load_splits, templated_columns, with_test_rows
from .training import build_trainer, check_options, compare_samples, rewarded_samples, train_and_save

logger = logging.getLogger(__name__)


class _Plan(NamedTuple):
    """A second stage whose settings and folder have been checked."""

    trainer: str
    options: Options
    path: Path
    finished: Run | None

    @property
    def takes_rewards(self) -> bool:
        return self.trainer in ("synced", "thesis") or self.options.get("best_of", 1) > 1

    @property
    def reward_options(self) -> Options:
        """The default reward is the SFT model. A trainer that does not start from that model must be given it."""
        if (self.options.get("after") or self.trainer == "self_training") and not self.options.get("routes"):
            return self.options | {"reward_model": self.options.get("reward_model") or [START]}
        return self.options


class Experiment(Scoreboard):
    """Runs that share their data and their SFT model. A finished run is skipped, and an interrupted one is resumed.

    Args:
        options: Any settings of `induced-reward train`, by the names of its flags.
    """

    def __init__(self, **options: Any) -> None:
        self.arms: dict[str, Options] = options.pop("arms", {})
        check_names(options)
        require_model_and_folder(options := _with_fitted_defaults(options))
        settings = run_settings(options)
        self._folders = Folders(root := Path(options["output_dir"]), settings.overwrite, RESULTS_FILE)
        self._first, self._owns_output_dir = FirstStage(options, self._folders), False
        skips = self._first.is_skipped(options)
        splitting = replace(settings, teacher_forcing_steps=0) if skips else settings
        data = load_splits(splitting, options.get("data_seed") or 0, templated_columns(options))
        self._protects_test_rows = self._folders.defaults(root).get("protects_test_rows", True)
        if options.get("load_best_model_at_end") and self._protects_test_rows:
            data = with_test_rows(data)
        super().__init__(options, settings, data)
        self._first.pairs, self._data_digest = data.pairs, digest(data.pairs, data.unlabeled)
        if skips and data.pairs and settings.teacher_forcing_steps is None and PartialState().is_main_process:
            logger.warning("A chat model is not fine-tuned on the pairs first, unless you set --teacher_forcing_steps.")

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None, **defaults: Any) -> "Experiment":
        """Read the settings from flags and `--config file.yaml`, as TRL's scripts do. They override `defaults`."""
        return cls(**defaults | parse_options(argv))

    def start(self, **overrides: Any) -> Run:
        """Run the first stage, which is teacher forcing on the pairs. If it is skipped, this is the model as given."""
        options = self._with(overrides)
        with holding(self.output_dir):
            return self._first.run(options, _reads(options))

    def train(self, name: str | None = None, **overrides: Any) -> Run:
        """Run the second stage in `output_dir/name`, or in `output_dir` itself. `overrides` may be any settings."""
        with holding(self.output_dir):
            plan = self._plan(name, overrides)
            if name is not None and not self._owns_output_dir:
                # The report goes into output_dir, where it must not replace that of a run without a name.
                shared = given(self.options, "model_name_or_path") | {"training data": self._data_digest}
                with self._folders.claim(self.output_dir, shared | {"runs": "in folders"}, _reads(self.options)):
                    pass
            self._owns_output_dir = True
            if plan.finished:
                return plan.finished

            # If possible the rewards are loaded first, so that a mistake in them wastes no training.
            loads_now = plan.takes_rewards and not needs_start(plan.options)
            rewards = training_rewards(plan.reward_options) if loads_now else None
            start, earlier = self.start(**overrides), None
            if after := plan.options.get("after"):
                half = {"method": after, "after": None, "max_steps": plan.options["max_steps"] // 2}
                earlier = self._second_stage(self._plan(f"{name or 'first'}-{after}", overrides | half), start)
            return self._second_stage(plan, start, rewards, earlier)

    def check(self, name: str | None = None, **overrides: Any) -> tuple[str, Options, Path]:
        """Refuse a run that could not finish, before any long work. Returns its trainer's name, settings and folder."""
        plan = self._plan(name, overrides)
        return plan.trainer, plan.options, plan.path

    def report(self, runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
        """Score each method's runs against the SFT model, print a table, and write `results.json` and `report.html`."""
        fine_tuned = {run.fine_tuned for seeds in runs.values() for run in seeds}
        with holding(self.output_dir):
            baseline = _baseline(self.start(), fine_tuned.pop() if len(fine_tuned) == 1 else None)
            results = self._write_results(baseline, runs)
            if PartialState().is_main_process and not results["failures"]:
                delete_replaced(self.output_dir)
        return results

    def _second_stage(self, plan: _Plan, start: Run, rewards: Any = None, earlier: Run | None = None) -> Run:
        """Train from the SFT model `start`, or from an `earlier` run that took the first half of the steps."""
        options, is_only_run = plan.options, plan.path == self.output_dir
        with self._folders.claim(plan.path, self._identity(plan.trainer, options), _reads(options)) as folder:
            if run := folder.finished(options):
                return run
            fine_tuned = None
            if plan.takes_rewards and not rewards:
                learned = learn_reward(
                    start, self._first.identity(options), options, self.data, plan.path, self._folders
                )
                rewards = training_rewards(plan.reward_options, start.model, learned)
                fine_tuned = learned if learned and not earlier and fine_tuned_reading(learned) is not None else None
            if earlier:
                options = options | {"max_steps": options["max_steps"] - earlier.options["max_steps"]}
            initial = earlier or _baseline(start, fine_tuned)
            trainer = build_trainer(plan.trainer, initial.model, options, self.data, plan.path, rewards, is_only_run)

            # The report's outputs are decoded while each model is in memory, which saves loading it again.
            rows = self.rows() if is_only_run and not earlier else []
            if rows:
                self._outputs(initial, self.decodings, model=trainer.readable_model())
            before = rewarded_samples(trainer, rows)
            run = train_and_save(trainer, options)
            run.fine_tuned, run.samples = fine_tuned, compare_samples(before, rewarded_samples(trainer, rows))
            if earlier:
                run.seconds, run.failure = run.seconds + earlier.seconds, run.failure or earlier.failure
            folder.finish(run, extendable=bool(rows))
            if rows:
                self._outputs(run, self.decodings, model=trainer.readable_model())
            return run

    def _plan(self, name: str | None, overrides: Options) -> _Plan:
        if name is not None and not re.fullmatch(r"\w[\w.=+ -]*", name):
            raise ValueError(f"{name!r} cannot name a run's folder.")
        trainer, preset = METHODS[run_settings(self._with(overrides)).method]
        options, path = self._with(preset | overrides), self.output_dir / (name or "")
        check_options(trainer, options, trainer_config(trainer, options, path), self.data)
        if options.get("start_dir") and self._first.path.resolve() == path.resolve():
            raise ValueError("start_dir is output_dir, so the second stage would replace the first. Choose another.")
        reads = [*_reads(options), options.get("start_dir")]
        if not (finished := self._folders.inspect(path, self._identity(trainer, options), reads).finished(options)):
            check_reward_models(options)
        return _Plan(trainer, options, path, finished)

    def _identity(self, trainer: str, options: Options) -> Options:
        """All that decides the second stage's weights. It is recorded in `run.json`."""
        config = trainer_config(trainer, options, self.output_dir)
        names = field_names(RunSettings) | field_names(ModelConfig) | field_names(config) | {"num_samples"}
        identity = given(options, *sorted(names - INCIDENTAL)) | {
            "completions in a step": config.completions_per_step,
            "training data": self._data_digest,
            "questions": rubrics(options) or None,
            "model's weights": weights_digest(options["model_name_or_path"]),
            "starting weights": weights_digest(self._first.model(options)),
            "rewards' weights": weights_digest(*reward_models(options)),
        }
        if options.get("load_best_model_at_end") and self._protects_test_rows:
            identity["validation data"] = digest(self.data.validation)  # it chooses the checkpoint
        return identity

    def _with(self, overrides: Options) -> Options:
        check_names(overrides)
        settings = run_settings(options := self.options | overrides)
        for name in sorted(SHARED & overrides.keys()):
            if getattr(settings, name, options[name]) != getattr(self.settings, name, self.options.get(name)):
                raise ValueError(f"All runs of an experiment share {name}. To change it, make another experiment.")
        return options


def _baseline(start: Run, fine_tuned: str | None) -> Run:
    """The model that the second stage begins from, and that the report compares it with."""
    return Run(fine_tuned, Path(fine_tuned), options=start.options) if fine_tuned else start


def _with_fitted_defaults(options: Options) -> Options:
    """Fitting a reward also fine-tunes the policy, so it replaces the first stage. A saved one includes that policy."""
    names = run_settings(options).reward_model or []
    reading = fine_tuned_reading(names[0]) if len(names) == 1 else None
    if reading is not None and options.get("model_name_or_path", names[0]) == names[0]:
        return {"model_name_or_path": names[0], "teacher_forcing_steps": 0} | given(reading, *READING) | options
    if "fitted" in (options.get("method"), options.get("reward")):
        return {"teacher_forcing_steps": 0} | options
    return options


def _reads(options: Options) -> list[object]:
    """The names of the models and the data that a run reads."""
    sources = given(options, "model_name_or_path", "dataset_name", "completions_file", "unlabeled_dataset_name")
    return [*sources.values(), *reward_models(options)]
