"""Teacher forcing on pairs, then any method from that start."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers.utils import find_adapter_config_file
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..data.layouts import Row
from ..evaluation import generation_metrics
from ..models.loading import load_model, load_tokenizer
from ..models.sampling import derive_seed
from ..rewards.regression import RegressionRewardModel
from ..storage import read_record, write_record
from ..text import fill, plain
from ..trainers.config import TokenTrainerConfig
from ..trainers.evaluating import token_losses
from .folders import Run, check_claim, claim, finish
from .options import Options, check_names, field_names, parse_options, subset
from .predictions import open_model, predict
from .results import write_results
from .reward_choice import choose_rewards, open_reward
from .settings import METHODS, RunSettings
from .splits import load_splits
from .stage import TRAINERS, run_stage, trainer_config
from .tasks import TASKS

_LEAST_STEPS = 50
_VIEW = ("template", "system_prompt", "max_length")
_MACHINE = ("use_cpu", "bf16", "fp16", "activation_checkpointing", "disable_tqdm", "report_to", "logging_steps")
# These change no weight, so a run may go on, or be scored again, with others.
_INCIDENTAL = {"output_dir", "overwrite", "methods", "seeds", "decodings", "eval_split", "max_eval_rows", "start_dir"}
_INCIDENTAL |= {"disable_tqdm", "report_to", "logging_steps", "log_completions", "resume_from_checkpoint"}
_INCIDENTAL |= {"dataset_name", "unlabeled_dataset_name", "per_device_train_batch_size", "gradient_accumulation_steps"}


class Experiment:
    """Runs that share their data and their starting model. A finished run is skipped and a broken one is resumed.

    Args:
        options: Any settings of `induced-reward train`, by the names of its flags.
    """

    def __init__(self, **options: Any) -> None:
        self.arms: dict[str, Options] = options.pop("arms", {})
        check_names(options)
        for name in ("model_name_or_path", "output_dir"):
            if not options.get(name):
                raise ValueError(f"{name} is missing.")
        self.options: Options = options
        self.settings = RunSettings(**subset(options, RunSettings))
        self.task = TASKS[self.settings.task]
        self.decodings = self.settings.decodings or [self.task.decoding]
        self.output_dir = Path(options["output_dir"])
        self._config = trainer_config("teacher_forcing", options, self.output_dir)
        self._model_config = ModelConfig(**subset(options, ModelConfig))
        self._data_seed = options.get("data_seed") or 0
        self.data = load_splits(self.settings, self._data_seed)
        self.split = self.settings.eval_split or ("test" if self.data.test else "validation")
        if not self.rows():
            raise ValueError(f"{self.settings.dataset_name} has no {self.split} split.")
        self._claimed: set[Path] = set()

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None, **defaults: Any) -> "Experiment":
        """Settings from flags and `--config file.yaml`, as in TRL's scripts, over these defaults."""
        return cls(**{**defaults, **parse_options(sys.argv[1:] if argv is None else argv)})

    def start(self, **overrides: Any) -> Run:
        """The first stage: teacher forcing on the pairs. Without pairs, or with no steps, the model as it was given."""
        options = {**self.options, **overrides}
        differs = {name: options[name] for name in overrides if options[name] != self.options.get(name)}
        suffix = "".join(
            f"-{name}-{differs[name]}" for name in ("max_pairs", "teacher_forcing_steps") if name in differs
        )
        return self._teacher_force(Path(f"{self.settings.start_dir or self.output_dir / 'start'}{suffix}"), options)

    def train(self, name: str | None = None, **overrides: Any) -> Run:
        """The second stage, in `output_dir/name`, or in `output_dir` itself. `overrides` are any settings."""
        kind, options, folder = self.check(name, **overrides)
        if name is not None and self.output_dir not in self._claimed:
            # The results will go there, and must not replace those of a run made in it directly.
            shared = {name: self._identity(self.options)[name] for name in ("model_name_or_path", "training data")}
            self._claim(self.output_dir, {**shared, "runs": "in folders"})
        settings, start = RunSettings(**subset(options, RunSettings)), self.start(**overrides)
        identity, model, first_half = self._identity(options), start.model, Run(start.model, folder)
        if finished := self._claim(folder, identity):
            return finished
        if settings.after:
            half = options["max_steps"] // 2
            first = {**overrides, "method": settings.after, "after": None, "max_steps": half}
            first_half = self.train(f"{name or 'first'}-{settings.after}", **first)
            model, options = first_half.model, {**options, "max_steps": options["max_steps"] - half}
            settings.reward_model = settings.reward_model or ["start"]

        pairs, on_pairs = self.data.pairs[: settings.max_pairs], _needs_pairs(kind, settings)
        arguments = {
            "train_dataset": pairs if on_pairs else self.data.unlabeled[: settings.max_unlabeled],
            "eval_dataset": self.data.validation[: settings.curve_rows] or None,
            "labeled_dataset": pairs if settings.mix_pairs else None,
            "peft_config": self._new_adapter(model),
        }
        if kind in ("synced", "thesis") or (kind == "self_training" and options.get("best_of", 1) > 1):
            if kind == "self_training":
                settings.reward_model = settings.reward_model or ["start"]
            arguments["reward_funcs"], weights = choose_rewards(
                settings,
                start.model,
                self._view(options),
                self._loading,
                lambda: self._regression_reward(start, options),
            )
            options = {"reward_weights": weights, **options}
        options = {"model_init_kwargs": self._policy_loading, **options}
        run = run_stage(kind, model, options, folder, self.task.metrics, **arguments)
        run.seconds += first_half.seconds
        return finish(run)

    def check(self, name: str | None = None, **overrides: Any) -> tuple[str, Options, Path]:
        """Refuse a run that could not finish, before any long work. Returns its trainer, settings and folder."""
        check_names(overrides)
        if name is not None and not re.fullmatch(r"\w[\w.=+ -]*", name):
            raise ValueError(f"{name!r} cannot name a run's folder.")
        given = {**self.options, **overrides}
        kind, preset = METHODS[RunSettings(**subset(given, RunSettings)).method]
        options, folder = {**self.options, **preset, **overrides}, self.output_dir / (name or "")
        settings, config = RunSettings(**subset(options, RunSettings)), trainer_config(kind, options, folder)
        uses_pairs = settings.mix_pairs or settings.reward == "regression" or settings.after
        if not self.data.pairs and (uses_pairs or _needs_pairs(kind, settings)):
            raise ValueError(f"These settings need labeled pairs, and {settings.dataset_name} has no completions.")
        row = (self.data.pairs if _needs_pairs(kind, settings) else self.data.unlabeled)[0]
        for template in filter(None, (config.template, config.system_prompt, settings.reward_template)):
            fill(template, row)
        if settings.after and config.max_steps < 2:
            raise ValueError("A method that follows another needs max_steps, of at least 2.")
        step = config.per_device_train_batch_size * config.gradient_accumulation_steps * config.world_size
        if kind in ("synced", "thesis"):
            config._check_step_size(step)
        if folder not in self._claimed and not check_claim(folder, self._identity(options), self.settings.overwrite):
            for model in set(settings.reward_model or ()) - {"start"}:
                open_reward(model, **self._loading)
        return kind, options, folder

    def rows(self, split: str | None = None) -> list[Row]:
        """The rows that are scored: `"validation"`, `"test"`, or by default the one that the settings choose."""
        return getattr(self.data, split or self.split)[: self.settings.max_eval_rows]

    def predictions(self, run: Run, decoding: str | None = None, split: str | None = None) -> list[str]:
        """A run's outputs. They are kept in its folder, so a split is decoded once."""
        rows, decoding, view = self.rows(split), decoding or self.decodings[0], self._view(self.options)
        limit = self._config.max_completion_length
        path = run.folder / f"predictions-{derive_seed(rows, decoding, limit, view):x}.json"
        kept = path.is_file()
        PartialState().wait_for_everyone()
        if kept:
            return read_record(path)["predictions"]
        predictions = predict(open_model(run.model, view, self._loading), rows, decoding, limit)
        if PartialState().is_main_process:
            write_record(path, {"split": split or self.split, "decoding": decoding, "predictions": predictions})
        PartialState().wait_for_everyone()
        return predictions

    def scores(self, run: Run, decoding: str | None = None, split: str | None = None) -> dict[str, float]:
        """The task's metrics of a run's outputs."""
        return self.measure(self.predictions(run, decoding, split), split)

    def measure(self, predictions: Sequence[str], split: str | None = None) -> dict[str, float]:
        """The task's metrics of any outputs for a split's rows."""
        return generation_metrics(predictions, self.references(split), self.sources(split), self.task.metrics)

    def sources(self, split: str | None = None) -> list[str]:
        return [plain(row["prompt"]) for row in self.rows(split)]

    def references(self, split: str | None = None) -> list[str] | None:
        rows = self.rows(split)
        return [plain(row["completion"]) for row in rows] if "completion" in rows[0] else None

    def losses(self, run: Run, completions: Sequence[str] | None = None) -> list[list[float]]:
        """The loss of each token of the references, or of other `completions`, under a run's model."""
        rows = self.rows()
        if completions is not None:
            rows = [{**row, "completion": text} for row, text in zip(rows, completions, strict=True)]
        return token_losses(open_model(run.model, self._view(self.options), self._loading), rows)

    def report(self, runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
        """Score each method's runs against the start, print a table, and write `results.json` and `report.html`."""
        return write_results(self, runs)

    def _teacher_force(self, folder: Path, options: Options) -> Run:
        settings, name = RunSettings(**subset(options, RunSettings)), options["model_name_or_path"]
        pairs = self.data.pairs[: settings.max_pairs]
        step_size = settings.teacher_forcing_batch_size * self._config.world_size
        own = {
            "max_steps": settings.teacher_forcing_steps or max(-(-2 * len(pairs) // step_size), _LEAST_STEPS),
            "learning_rate": settings.teacher_forcing_learning_rate,
            "per_device_train_batch_size": settings.teacher_forcing_batch_size,
            "seed": self._data_seed,
            **self._view(options),
        }
        skipped = not pairs or settings.teacher_forcing_steps == 0
        training = {} if skipped else {**own, "pairs": f"{derive_seed(pairs):x}"}
        if finished := self._claim(folder, {**subset(options, ModelConfig), **training}):
            return finished
        if skipped:
            return finish(Run(name, folder))
        own |= {key: options[key] for key in (*_MACHINE, "dataset_name") if key in options}
        own["model_init_kwargs"] = self._policy_loading
        arguments = {"train_dataset": pairs, "peft_config": self._new_adapter(name)}
        return run_stage("teacher_forcing", name, own, folder, self.task.metrics, **arguments)

    def _regression_reward(self, start: Run, options: Options) -> str:
        """The folder of the regression reward, trained on the pairs when first needed."""
        folder, settings = Path(f"{start.folder}-regression"), RunSettings(**subset(options, RunSettings))
        identity = {**read_record(start.folder / "run.json")["settings"], "regression_steps": settings.regression_steps}
        if not self._claim(folder, identity):
            if PartialState().is_main_process:
                model, tokenizer = (
                    load_model(start.model, **self._loading),
                    load_tokenizer(start.model, **self._loading),
                )
                reward = RegressionRewardModel(model, tokenizer, template=options.get("template"))
                pairs, limit = self.data.pairs[: settings.max_pairs], self._config.max_completion_length
                reward.fit(pairs, settings.regression_steps, max_completion_length=limit, seed=self._data_seed)
                reward.save_pretrained(folder)
            finish(Run(str(folder), folder))
        return str(folder)

    def _claim(self, folder: Path, identity: dict[str, Any]) -> Run | None:
        overwrite = self.settings.overwrite and folder not in self._claimed
        self._claimed.add(folder)
        return claim(folder, identity, overwrite)

    def _identity(self, options: Options) -> dict[str, Any]:
        kind, _ = METHODS[options.get("method", "synced")]
        used = field_names(RunSettings) | field_names(ModelConfig) | field_names(TRAINERS[kind].config_class)
        size = options.get("per_device_train_batch_size", TokenTrainerConfig.per_device_train_batch_size)
        return {
            **{name: value for name, value in options.items() if name in used - _INCIDENTAL and value is not None},
            "completions in a step": size * options.get("gradient_accumulation_steps", 1) * self._config.world_size,
            "training data": f"{derive_seed(self.data.pairs, self.data.unlabeled):x}",
        }

    @staticmethod
    def _view(options: Options) -> dict[str, Any]:
        return {name: options[name] for name in _VIEW if options.get(name) is not None}

    @property
    def _loading(self) -> dict[str, Any]:
        return {
            name: self.options[name]
            for name in ("dtype", "attn_implementation", "trust_remote_code")
            if name in self.options
        }

    @property
    def _policy_loading(self) -> dict[str, Any]:
        quantization = get_quantization_config(self._model_config)
        extra = {"quantization_config": quantization, "revision": self.options.get("model_revision")}
        return self._loading | {name: value for name, value in extra.items() if value is not None}

    def _new_adapter(self, model: str) -> Any:
        """With `use_peft`, the first stage makes an adapter and the second trains it further."""
        has_one = os.path.isdir(model) and find_adapter_config_file(model)
        return None if has_one else get_peft_config(self._model_config)


def _needs_pairs(kind: str, settings: RunSettings) -> bool:
    return kind in ("teacher_forcing", "gold") or (
        kind != "self_training" and settings.reward not in ("induced", "regression")
    )
