"""Teacher forcing on pairs, then any method from the SFT model."""

import gc
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from trl import ModelConfig

from ..compute.sampling import derive_seed
from ..evaluation import generation_metrics
from ..models.loading import load_tokenizer, require_folder
from ..storage.runs import earlier_defaults
from ..text.messages import fill
from ..trainers.checkpoints import last_whole_checkpoint
from ..trainers.settings import RunFacts
from .configs import MACHINE, READING, TRAINERS, new_adapter, policy_loading, trainer_config
from .fitting import fit_regression, fit_reward
from .folders import RESULTS_FILE, Run, RunFolder, delete_replaced, holding, holds_users_model
from .options import (
    Options,
    check_names,
    field_names,
    given,
    parse_options,
    require_model_and_folder,
    run_settings,
    subset,
)
from .results import Scoreboard, with_references
from .reward_choice import check_reward_models, choose_rewards, columns_read, needs_start, reward_models, rubrics
from .settings import INCIDENTAL, LEARNED_REWARDS, METHODS, SHARED, RunSettings
from .sources import weights_digest
from .splits import digest, first, joined, load_splits, templated_columns
from .stages import CurvePoints, train_and_save

logger = logging.getLogger(__name__)

_LEAST_STEPS = 50  # of the first stage
_FEWEST_CURVE_ROWS, _MOST_CURVE_ROWS, _SAMPLES_FOR_A_CURVE_ROW = 32, 500, 40


class Experiment(Scoreboard):
    """Runs that share their data and their SFT model. A finished run is skipped and a broken one is resumed.

    Args:
        options: Any settings of `induced-reward train`, by the names of its flags.
    """

    def __init__(self, **options: Any) -> None:
        self.arms: dict[str, Options] = options.pop("arms", {})
        check_names(options)
        require_model_and_folder(options)
        if "fitted" in (options.get("method"), options.get("reward")):  # the reward takes the demonstrations' place
            options.setdefault("teacher_forcing_steps", 0)
        settings, output_dir = run_settings(options), Path(options["output_dir"])
        # Making a config also joins the processes, which all that follows needs.
        self._world_size = trainer_config("teacher_forcing", options, output_dir).world_size
        self._first_folder = Path(settings.start_dir or output_dir / "start")
        self._starts_again = settings.overwrite and (output_dir / RESULTS_FILE).exists()
        self._earlier_defaults = (
            {} if self._starts_again and not settings.start_dir else earlier_defaults(self._first_folder)
        )
        self._claimed: set[Path] = set()
        self._is_chat: dict[str, bool] = {}
        self._pairs_digest = cache(lambda count: digest(first(self.data.pairs, count)))
        skips = self._skips_first_stage(options)
        splitting = replace(settings, teacher_forcing_steps=0) if skips else settings
        data = load_splits(splitting, options.get("data_seed") or 0, templated_columns(options))
        super().__init__(options, settings, data)
        if skips and data.pairs and settings.teacher_forcing_steps is None and PartialState().is_main_process:
            logger.warning(
                "The model is a chat model, so it is not fine-tuned first. --teacher_forcing_steps asks for that."
            )

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None, **defaults: Any) -> "Experiment":
        """Settings from flags and `--config file.yaml`, as in TRL's scripts, over these defaults."""
        return cls(**defaults | parse_options(argv))

    def start(self, **overrides: Any) -> Run:
        """The first stage: teacher forcing on the pairs. Where that is skipped, the model as it was given."""
        shared = self._with(overrides)
        model, (options, identity, path) = shared["model_name_or_path"], self._first_stage(overrides)
        with holding(self.output_dir), holding(path):
            if shared.get("start_dir") and holds_users_model(path):
                raise ValueError(
                    "start_dir holds a model that no run of ours wrote. To start from it, pass it as the model, with "
                    f"--teacher_forcing_steps 0 and without start_dir: {path}"
                )
            folder = self._folder(path, identity | {"starting weights": weights_digest(model)}, _reads(shared))
            if folder.finished:
                return replace(folder.finished, options=options)
            self._claim(folder)
            if "pairs" not in identity:
                return folder.finish(Run(model, path, options=options))
            config, pairs = (
                trainer_config("teacher_forcing", options, path),
                first(self.data.pairs, options.get("max_pairs")),
            )
            trainer = TRAINERS["teacher_forcing"](model, config, pairs, peft_config=new_adapter(model, options))
            return folder.finish(train_and_save(trainer, options))

    def train(self, name: str | None = None, **overrides: Any) -> Run:
        """The second stage, in `output_dir/name`, or in `output_dir` itself. `overrides` are any settings."""
        with holding(self.output_dir):
            kind, options, folder = self._plan(name, overrides)
            if name is not None and self.output_dir not in self._claimed:
                self._claim(self._parent_folder())
            if folder.finished:
                return replace(folder.finished, options=options)
            settings = run_settings(options)
            if settings.after or kind == "self_training":  # the trainer's own copy would not be the SFT model's reward
                options = options | {"reward_model": settings.reward_model or ["start"]}
            takes_rewards = kind in ("synced", "thesis") or options.get("best_of", 1) > 1
            # A reward that can be opened now is, so that a mistake in it costs no first stage.
            rewards = choose_rewards(options) if takes_rewards and not needs_start(options) else None
            start = self.start(**overrides)
            self._claim(folder, {"starting weights": weights_digest(start.model)})
            if takes_rewards and not rewards:
                rewards = choose_rewards(options, start.model, self._learned_reward(start, options, folder.path))

            earlier = None
            if settings.after:
                half = {"method": settings.after, "after": None, "max_steps": options["max_steps"] // 2}
                earlier = self.train(f"{name or 'first'}-{settings.after}", **overrides | half)
                options = options | {"max_steps": options["max_steps"] - half["max_steps"]}
            trainer = self._trainer(kind, (earlier or start).model, options, folder.path, rewards, curves=name is None)
            if name is None and not earlier:  # the report will want these outputs, and the model is in memory now
                self._outputs(start, self.decodings, model=trainer.readable_model())
            run = train_and_save(trainer, options)
            if earlier:
                run = replace(run, seconds=run.seconds + earlier.seconds, failure=run.failure or earlier.failure)
            # One run's last checkpoint lets it be extended. Those of many runs would fill the disk.
            folder.finish(run, keep_checkpoints=name is None or "save_total_limit" in options)
            if name is None:
                self._outputs(run, self.decodings, model=trainer.readable_model())
            return run

    def check(self, name: str | None = None, **overrides: Any) -> tuple[str, Options, Path]:
        """Refuse a run that could not finish, before any long work. Returns its trainer, settings and folder."""
        kind, options, folder = self._plan(name, overrides)
        return kind, options, folder.path

    def report(self, runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
        """Score each method's runs against the SFT model, print a table, and write `results.json` and `report.html`."""
        with holding(self.output_dir):
            results = self._write_results(self.start(), runs)
            if PartialState().is_main_process and not results["failures"]:
                delete_replaced(self.output_dir)
        return results

    def _plan(self, name: str | None, overrides: Options) -> tuple[str, Options, RunFolder]:
        if name is not None and not re.fullmatch(r"\w[\w.=+ -]*", name):
            raise ValueError(f"{name!r} cannot name a run's folder.")
        kind, preset = METHODS[run_settings(self._with(overrides)).method]
        options, path = self._with(preset | overrides), self.output_dir / (name or "")
        config, model = trainer_config(kind, options, path), options["model_name_or_path"]
        self._check_options(kind, options, config)
        if options.get("start_dir") and self._first_folder.resolve() == path.resolve():
            raise ValueError("start_dir is output_dir, so the second stage would replace the first. Choose another.")

        _, first_identity, first_folder = self._first_stage(overrides)
        names = field_names(RunSettings) | field_names(ModelConfig) | field_names(config) | {"num_samples"}
        identity = given(options, *sorted(names - INCIDENTAL)) | {
            "completions in a step": config.completions_per_step,
            "training data": self._data_digest,
            "questions": rubrics(options) or None,
            "model's weights": weights_digest(model),
            "starting weights": weights_digest(first_folder if "pairs" in first_identity else model),
            "rewards' weights": weights_digest(*reward_models(options)),
        }
        folder = self._folder(path, identity, [*_reads(options), options.get("start_dir")])
        if not folder.finished:
            check_reward_models(options)
        return kind, options, folder

    def _check_options(self, kind: str, options: Options, config: Any) -> None:
        settings, on_pairs = run_settings(options), self._trains_on_pairs(kind, options)
        learns = settings.reward in LEARNED_REWARDS and not (settings.reward == "fitted" and self.data.preferences)
        if not self.data.pairs and (on_pairs or learns or settings.mix_pairs or settings.after):
            raise ValueError(f"These settings need labeled pairs, and {settings.dataset_name} has no completions.")
        rows = self.data.pairs if on_pairs else self.data.unlabeled
        for template in given(options, "template", "system_prompt").values():
            fill(template, rows[0])
        if missing := columns_read(options) - {"reference", *rows.column_names}:
            raise ValueError(f"The reward reads {min(missing)!r}, and the columns are: {', '.join(rows.column_names)}.")
        if settings.routes and (unknown := {*map(str, rows[settings.route_column])} - {*map(str, settings.routes)}):
            raise ValueError(
                f"Some rows have the {settings.route_column} {min(unknown)!r}, for which there is no route."
            )
        if settings.after and config.max_steps < 2:
            raise ValueError("A method that follows another needs max_steps, of at least 2.")
        if kind == "synced" and settings.reward == "induced" and not reward_models(options):
            config.num_generations = config.num_generations or RunFacts().defaults.num_generations
        _ = config.prompts_per_step  # refuses a step that cannot be filled
        require_folder(options["model_name_or_path"])
        new_adapter(options["model_name_or_path"], options)

    def _trains_on_pairs(self, kind: str, options: Options) -> bool:
        reads_references = "reference" in columns_read(options) - {*self.data.unlabeled.column_names}
        return kind in ("teacher_forcing", "gold") or (reads_references and kind != "self_training")

    def _trainer(self, kind: str, model: str, options: Options, path: Path, rewards: Any, curves: bool) -> Any:
        """With `curves`, a run whose options ask for no evaluation gets one that costs little beside its training."""
        gc.collect()  # the last trainer's models
        settings = run_settings(options)
        pairs, held_out = first(self.data.pairs, settings.max_pairs), self.data.validation
        rows = pairs if self._trains_on_pairs(kind, options) else first(self.data.unlabeled, settings.max_unlabeled)
        arguments = {"labeled_dataset": pairs if settings.mix_pairs else None}
        if rewards:
            arguments["reward_funcs"], weights = rewards
            options = {"reward_weights": weights} | options
        config, count = trainer_config(kind, options, path), _MOST_CURVE_ROWS
        if curves and "eval_strategy" not in options:
            held_out, arguments["callbacks"] = held_out or self.data.test, [CurvePoints()]
            config.eval_on_start = not last_whole_checkpoint(path)
            samples = config.max_steps * config.completions_per_step if config.max_steps > 0 else len(rows)
            count = min(max(samples // _SAMPLES_FOR_A_CURVE_ROW, _FEWEST_CURVE_ROWS), _MOST_CURVE_ROWS)
        return TRAINERS[kind](
            model,
            args=config,
            train_dataset=rows,
            eval_dataset=with_references(first(held_out, settings.curve_rows or count)) or None,
            peft_config=new_adapter(model, options),
            compute_metrics=partial(generation_metrics, metrics=self.task.metrics),
            **arguments,
        )

    def _learned_reward(self, start: Run, options: Options, path: Path) -> str | None:
        """The folder of the fitted or the regression reward, if the run has one. It is trained when first needed."""
        settings = run_settings(options)
        pairs = first(self.data.pairs, settings.max_pairs)
        if settings.reward == "regression":
            run = fit_regression(start, pairs, options, self._folder)
        elif settings.reward == "fitted":
            own = given(options, *MACHINE, *field_names(ModelConfig), *READING, "num_samples", "seed", "max_pairs")
            if settings.reward_template:
                own["template"] = settings.reward_template
            held_out = first(self.data.validation, settings.curve_rows or _MOST_CURVE_ROWS)
            run = fit_reward(
                start.model, own, path / "reward", joined(pairs, self.data.preferences), held_out, None, self._folder
            )
        else:
            return None
        self._claimed.add(run.folder)
        return run.model

    def _first_stage(self, overrides: Options) -> tuple[Options, Options, Path]:
        """Its options, the settings by which its folder is known, and that folder. Overrides may give it its own."""
        shared = self._with(overrides)
        sizes = {n: shared[n] for n in ("max_pairs", "teacher_forcing_steps") if shared.get(n) != self.options.get(n)}
        options, identity = self._first_options(shared)
        suffix = "".join(f"-{name}-{value}" for name, value in sizes.items())
        if overrides and identity != self._first_options(self.options | sizes)[1]:  # another model, template or adapter
            suffix += f"-{derive_seed(sorted(identity.items())) % 16**6:06x}"
        return options, identity, Path(f"{self._first_folder}{suffix}")

    def _first_options(self, shared: Options) -> tuple[Options, Options]:
        settings, model = run_settings(self._earlier_defaults | shared), subset(shared, ModelConfig)
        pairs, batch = first(self.data.pairs, settings.max_pairs), settings.teacher_forcing_batch_size
        two_epochs = math.ceil(2 * len(pairs) / (batch * self._world_size))
        own = {
            "max_steps": settings.teacher_forcing_steps or max(two_epochs, _LEAST_STEPS),
            "per_device_train_batch_size": batch,
            "seed": shared.get("data_seed") or 0,
            **given(shared, *READING),
        }
        if settings.teacher_forcing_learning_rate is not None:
            own["learning_rate"] = settings.teacher_forcing_learning_rate
        options = model | own | given(shared, *MACHINE, "dataset_name", "max_pairs", "max_completion_length")
        if not pairs or self._skips_first_stage(shared):
            return options, model
        return options, model | own | {"pairs": self._pairs_digest(len(pairs))}

    def _skips_first_stage(self, options: Options) -> bool:
        """A chat model has been tuned already, and more would undo some of that, so it is tuned only when asked."""
        if options.get("teacher_forcing_steps") is not None:
            return options["teacher_forcing_steps"] == 0
        asking = ("teacher_forcing_learning_rate", "teacher_forcing_batch_size", "start_dir")
        if given(self._earlier_defaults | options, *asking):
            return False
        if (model := options["model_name_or_path"]) not in self._is_chat:
            require_folder(model)
            self._is_chat[model] = bool(load_tokenizer(model, **policy_loading(options)).chat_template)
        return self._is_chat[model]

    def _with(self, overrides: Options) -> Options:
        check_names(overrides)
        options = self.options | overrides
        settings = run_settings(options)
        for name in sorted(SHARED & overrides.keys()):
            if getattr(settings, name, options[name]) != getattr(self.settings, name, self.options.get(name)):
                raise ValueError(f"All runs of an experiment share {name}. For another, make another experiment.")
        return options

    def _parent_folder(self) -> RunFolder:
        """Named runs' results go in `output_dir`, and must not replace those of a run that was made there."""
        identity = given(self.options, "model_name_or_path") | {
            "training data": self._data_digest,
            "runs": "in folders",
        }
        return self._folder(self.output_dir, identity, _reads(self.options))

    def _folder(self, path: Path, identity: Options, reads: Sequence[object] = ()) -> RunFolder:
        """`overwrite` starts a finished experiment again, but for a first stage that it shares with others."""
        again = self._starts_again and path not in self._claimed and path.is_relative_to(self.output_dir)
        return RunFolder(path, identity, reads, self.settings.overwrite, again)

    def _claim(self, folder: RunFolder, more_settings: Options | None = None) -> None:
        folder.claim(more_settings)
        self._claimed.add(folder.path)

    @cached_property
    def _data_digest(self) -> str:
        return digest(self.data.pairs, self.data.unlabeled)


def _reads(options: Options) -> list[object]:
    """The names of all that a run reads."""
    sources = given(options, "model_name_or_path", "dataset_name", "completions_file", "unlabeled_dataset_name")
    return [*sources.values(), *reward_models(options)]
