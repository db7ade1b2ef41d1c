"""Teacher forcing on pairs, then any method from the SFT model."""

import gc
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from trl import ModelConfig

from ..compute.sampling import derive_seed
from ..evaluation import generation_metrics
from ..models.loading import load_model, load_tokenizer, require_folder
from ..rewards.judges.regression import RegressionRewardModel
from ..storage.formats import read_record
from ..text.messages import fill
from ..trainers.checkpoints import last_whole_checkpoint
from .fitting import fit_reward
from .folders import RUN_FILE, WEIGHTS, Run, check_claim, claim, finish, hold, is_run, let_go, remove_checkpoints
from .options import Options, check_names, field_names, parse_options, subset
from .results import Scoreboard
from .reward_choice import choose_rewards, open_for
from .settings import LEARNED_REWARDS, METHODS, RunSettings
from .sources import weights_digest
from .splits import digest
from .stage import TRAINERS, Stage

_LEAST_STEPS = 50
_MACHINE = {"use_cpu", "bf16", "fp16", "activation_checkpointing", "disable_tqdm", "report_to", "logging_steps"}
# These change no weight, so a run may go on, or be scored again, with others.
_INCIDENTAL = {"output_dir", "overwrite", "methods", "seeds", "decodings", "eval_split", "max_eval_rows", "start_dir"}
_INCIDENTAL |= {"disable_tqdm", "report_to", "logging_steps", "log_completions", "resume_from_checkpoint"}
_INCIDENTAL |= {
    f"vllm_{name}" for name in ("server_base_url", "server_host", "server_port", "server_timeout", "group_port")
}
_INCIDENTAL |= {"dataset_name", "unlabeled_dataset_name", "per_device_train_batch_size", "gradient_accumulation_steps"}
# The runs are compared on the same data in the same way, so none can have its own.
_SHARED = {"task", "decodings", "eval_split", "max_eval_rows", "output_dir", "overwrite", "chat", "completions_file"}
_SHARED |= {"dataset_name", "dataset_config", "unlabeled_dataset_name", "prompt_column", "completion_column"}
_SHARED |= {"validation_fraction", "unlabeled_fraction"}


class Experiment(Scoreboard):
    """Runs that share their data and their SFT model. A finished run is skipped and a broken one is resumed.

    Args:
        options: Any settings of `induced-reward train`, by the names of its flags.
    """

    def __init__(self, **options: Any) -> None:
        self.arms: dict[str, Options] = options.pop("arms", {})
        check_names(options)
        for name in ("model_name_or_path", "output_dir"):
            if not options.get(name):
                raise ValueError(f"{name} is missing.")
        if "fitted" in (options.get("method"), options.get("reward")):  # the reward takes the demonstrations' place
            options.setdefault("teacher_forcing_steps", 0)
        super().__init__(Stage("teacher_forcing", options["model_name_or_path"], Path(options["output_dir"]), options))
        self.compute_metrics = partial(generation_metrics, metrics=self.task.metrics)
        self._claimed: dict[Path, float] = {}  # and when
        self._reward_before: dict[Path, float | None] = {}

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None, **defaults: Any) -> "Experiment":
        """Settings from flags and `--config file.yaml`, as in TRL's scripts, over these defaults."""
        return cls(**{**defaults, **parse_options(sys.argv[1:] if argv is None else argv)})

    def start(self, **overrides: Any) -> Run:
        """The first stage: teacher forcing on the pairs. Without pairs, or with no steps, the model as it was given."""
        stage, finished = self.begin_first(**overrides)
        return finished or self._run(stage, train_dataset=self.data.pairs[: stage.settings.max_pairs])

    def train(self, name: str | None = None, **overrides: Any) -> Run:
        """The second stage, in `output_dir/name`, or in `output_dir` itself. `overrides` are any settings."""
        stage, finished = self.begin_second(name, **overrides)
        if finished:
            return finished
        start, settings, seconds = self.start(**overrides), stage.settings, 0.0
        if settings.after or stage.kind == "self_training":
            stage = stage.but(reward_model=settings.reward_model or ["start"])
        if settings.after:
            half = stage.options["max_steps"] // 2
            earlier = {**overrides, "method": settings.after, "after": None, "max_steps": half}
            first = self.train(f"{name or 'first'}-{settings.after}", **earlier)
            stage, seconds = (
                replace(stage, model=first.model).but(max_steps=stage.config.max_steps - half),
                first.seconds,
            )
        pairs = self.data.pairs[: settings.max_pairs]
        arguments = {
            "train_dataset": pairs if stage.needs_pairs else self.data.unlabeled[: settings.max_unlabeled],
            "eval_dataset": self.data.validation[: settings.curve_rows] or None,
            "labeled_dataset": pairs if settings.mix_pairs else None,
        }
        if stage.kind in ("synced", "thesis") or getattr(stage.config, "best_of", 1) > 1:
            arguments["reward_funcs"], weights = choose_rewards(
                stage,
                start.model,
                partial(self._fitted if settings.reward == "fitted" else self._regression, start, stage),
            )
            stage = stage.but(reward_weights=stage.options.get("reward_weights", weights))
        run = self._run(stage, **arguments)
        return finish(replace(run, seconds=run.seconds + seconds))

    def check(self, name: str | None = None, **overrides: Any) -> tuple[str, Options, Path]:
        """Refuse a run that could not finish, before any long work. Returns its trainer, settings and folder."""
        if name is not None and not re.fullmatch(r"\w[\w.=+ -]*", name):
            raise ValueError(f"{name!r} cannot name a run's folder.")
        kind, preset = METHODS[self._with(overrides).settings.method]
        stage = replace(self._with(preset | overrides), kind=kind, folder=self.output_dir / (name or ""))
        settings, config = stage.settings, stage.config
        fits_to_preferences = settings.reward == "fitted" and self.data.preferences
        if not (self.data.pairs or fits_to_preferences) and (
            stage.needs_pairs or settings.mix_pairs or settings.after or settings.reward in LEARNED_REWARDS
        ):
            raise ValueError(f"These settings need labeled pairs, and {settings.dataset_name} has no completions.")
        for template in filter(None, (config.template, config.system_prompt, settings.reward_template)):
            fill(template, (self.data.pairs if stage.needs_pairs else self.data.unlabeled)[0])
        if settings.after and config.max_steps < 2:
            raise ValueError("A method that follows another needs max_steps, of at least 2.")
        if "num_generations" in stage.options or not settings.reward_model:  # a teacher takes one for a prompt
            _ = config.prompts_per_step
        require_folder(stage.model)
        if Path(settings.start_dir or "").resolve() == stage.folder.resolve() and settings.start_dir:
            raise ValueError("start_dir is output_dir, so the second stage would replace the first. Choose another.")
        reads = [*stage.reads, settings.start_dir]
        if stage.folder not in self._claimed and not check_claim(
            stage.folder, self._identity(stage), settings.overwrite, reads
        ):
            for model in {*(settings.reward_model or ()), settings.reward_base_model or "start"} - {"start"}:
                open_for(stage, model)
        return kind, dict(stage.options), stage.folder

    def report(self, runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
        """Score each method's runs against the SFT model, print a table, and write `results.json` and `report.html`."""
        results = self._write_results(self.start(), runs)
        let_go()
        return results

    def begin_first(self, **overrides: Any) -> tuple[Stage, Run | None]:
        """For a script with trainers of its own: the first stage's record, and its run if nothing is left to train."""
        (stage, identity), given = self._first_stage(overrides), self.options | overrides
        sizes = {k: given[k] for k in ("max_pairs", "teacher_forcing_steps") if given.get(k) != self.options.get(k)}
        suffix = "".join(f"-{name}-{value}" for name, value in sizes.items())
        if identity != self._first_stage(sizes)[1]:  # another model, template or adapter
            suffix += f"-{derive_seed(sorted(identity.items())) % 16**6:06x}"
        stage = replace(stage, folder=Path(f"{stage.folder}{suffix}"))
        if given.get("start_dir") and not is_run(stage.folder):
            raise ValueError(
                f"start_dir holds a model that no run of ours wrote. To start from it, pass it as the model, with "
                f"--teacher_forcing_steps 0 and without start_dir: {stage.folder}"
            )
        identity = identity | {WEIGHTS[0]: weights_digest(stage.model)}
        finished = self._claim(stage, identity, self._with(overrides).reads)
        return stage, finished or (None if "pairs" in identity else finish(Run(stage.model, stage.folder, stage=stage)))

    def begin_second(self, name: str | None = None, **overrides: Any) -> tuple[Stage, Run | None]:
        """The same for the second stage. The first is run if it has not been."""
        kind, options, folder = self.check(name, **overrides)
        if name is not None and self.output_dir not in self._claimed:
            # The results will go there, and must not replace those of a run made in it directly.
            shared = {key: self._identity(self._shared)[key] for key in ("model_name_or_path", "training data")}
            self._claim(self._shared, {**shared, "runs": "in folders"}, self._shared.reads)
        stage = Stage(kind, self.start(**overrides).model, folder, options)
        weights = weights_digest(stage.model), weights_digest(*stage.reward_models)
        return stage, self._claim(stage, self._identity(stage) | dict(zip(WEIGHTS, weights, strict=True)), stage.reads)

    def end(self, stage: Stage, trainer: Any) -> Run:
        """Save the stage's trained model, and record the run as finished."""
        guard, folder, source = getattr(trainer, "guard", None), stage.folder, stage.options["dataset_name"]
        seconds, warnings = time.perf_counter() - self._claimed[folder], list(guard.findings.values()) if guard else []
        run = Run(
            str(folder), folder, seconds, trainer.state.log_history + self._rewards(trainer, stage), warnings, stage
        )
        if guard and guard.has_collapsed and stage.config.collapse_guard == "stop":
            return finish(replace(run, model=str(last_whole_checkpoint(folder) or stage.model)))
        trainer.create_model_card(dataset_name=None if Path(source).exists() else source)
        trainer.save_model()
        finish(run)
        if trainer.is_world_process_zero() and "save_total_limit" not in stage.options:
            remove_checkpoints(folder)  # they were only there to resume from
        return run

    def _run(self, stage: Stage, **arguments: Any) -> Run:
        gc.collect()  # the last trainer's models
        self._claimed[stage.folder] = time.perf_counter()
        arguments |= {"args": stage.config, "peft_config": stage.peft_config, "compute_metrics": self.compute_metrics}
        trainer = TRAINERS[stage.kind](stage.model, **arguments)
        self._reward_before[stage.folder] = self._mean_reward(trainer) if "reward_funcs" in arguments else None
        trainer.train(stage.checkpoint)
        return self.end(stage, trainer)

    def _mean_reward(self, trainer: Any) -> float | None:
        """Of the greedy outputs for the held-out prompts, where no reference can score them."""
        rows = self.rows()[: self.settings.curve_rows]
        return None if "completion" in rows[0] else trainer.predict(rows).metrics.get("test_reward")

    def _rewards(self, trainer: Any, stage: Stage) -> list[dict[str, Any]]:
        before = self._reward_before.pop(stage.folder, None)
        return [] if before is None else [{"reward_before": before, "reward_after": self._mean_reward(trainer)}]

    def _with(self, overrides: Options) -> Stage:
        check_names(overrides)
        stage = self._shared.but(**{**self.options, **overrides})
        for name in sorted(_SHARED & overrides.keys()):
            if getattr(stage.settings, name, stage.options[name]) != getattr(
                self.settings, name, self.options.get(name)
            ):
                raise ValueError(f"All runs of an experiment share {name}. For another, make another experiment.")
        return replace(stage, model=stage.options["model_name_or_path"])

    def _first_stage(self, overrides: Options) -> tuple[Stage, Options]:
        """Its record, and the settings by which its folder is known."""
        given = self._with(overrides)
        settings, model = given.settings, subset(given.options, ModelConfig)
        pairs, batch = self.data.pairs[: settings.max_pairs], settings.teacher_forcing_batch_size
        steps = max(-(-2 * len(pairs) // (batch * self._shared.config.world_size)), _LEAST_STEPS)
        own = {
            "max_steps": settings.teacher_forcing_steps or steps,
            "learning_rate": settings.teacher_forcing_learning_rate,
            "per_device_train_batch_size": batch,
            "seed": self.options.get("data_seed") or 0,
            **given.view,
        }
        passed_on = _MACHINE | {"dataset_name", "max_pairs", "max_completion_length"}
        options = {**model, **own, **{name: value for name, value in given.options.items() if name in passed_on}}
        stage = Stage("teacher_forcing", given.model, Path(settings.start_dir or self.output_dir / "start"), options)
        skipped = not pairs or settings.teacher_forcing_steps == 0
        return stage, model if skipped else {**model, **own, "pairs": digest(pairs)}

    def _fitted(self, start: Run, stage: Stage) -> str:
        """The folder of the reward that is fitted to the pairs, when first needed, from the policy's own start."""
        passed_on = _MACHINE | field_names(ModelConfig) | {"num_samples", "seed", "max_pairs"}
        options = {name: value for name, value in stage.options.items() if name in passed_on} | stage.view
        options |= {"template": stage.settings.reward_template} if stage.settings.reward_template else {}
        fitting = Stage("reward", start.model, stage.folder / "reward", options)
        rows = self.data.pairs[: stage.settings.max_pairs] + self.data.preferences
        fit_reward(fitting, rows, self.data.validation[: stage.settings.curve_rows], overwrite=self.settings.overwrite)
        return str(fitting.folder)

    def _regression(self, start: Run, stage: Stage) -> str:
        """The folder of the regression reward, trained on the pairs when first needed."""
        folder, steps = Path(f"{start.folder}-regression"), stage.settings.regression_steps
        identity = {**read_record(start.folder / RUN_FILE)["settings"], "regression_steps": steps}
        if not self._claim(replace(stage, folder=folder), identity):
            if PartialState().is_main_process:
                model, tokenizer = (load(start.model, **stage.own_loading) for load in (load_model, load_tokenizer))
                reward = RegressionRewardModel(
                    model, tokenizer, **{k: v for k, v in stage.config.reading.items() if k != "system_prompt"}
                )
                pairs, limit = self.data.pairs[: stage.settings.max_pairs], stage.config.max_completion_length
                reward.fit(pairs, steps, max_completion_length=limit, seed=self.options.get("data_seed") or 0)
                reward.save_pretrained(folder)
            finish(Run(str(folder), folder))
        return str(folder)

    def _claim(self, stage: Stage, identity: Options, reads: Sequence[object] = ()) -> Run | None:
        overwrite = self.settings.overwrite and stage.folder not in self._claimed
        check_claim(stage.folder, identity, overwrite, reads)
        hold(self.output_dir)
        self._claimed[stage.folder] = time.perf_counter()
        finished = claim(stage.folder, identity, overwrite)
        return finished and replace(finished, stage=stage)

    @cached_property
    def _data_digest(self) -> str:
        return digest(self.data.pairs, self.data.unlabeled)

    def _identity(self, stage: Stage) -> Options:
        config_class = TRAINERS[METHODS[stage.settings.method][0]].config_class
        used = (
            field_names(RunSettings) | field_names(ModelConfig) | field_names(config_class) | {"num_samples"}
        ) - _INCIDENTAL
        return {
            **{name: value for name, value in stage.options.items() if name in used and value is not None},
            "completions in a step": stage.config.completions_per_step,
            "training data": self._data_digest,
        }
