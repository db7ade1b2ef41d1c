"""Trains the commands' learned rewards, each into its own folder: from demonstrations, or by regression."""

from dataclasses import replace
from pathlib import Path

from accelerate import PartialState
from datasets import Dataset
from trl import ModelConfig

from ..data.loading import desirable
from ..data.rows import is_undesirable
from ..models.loading import load_model, load_tokenizer
from ..rewards.judges.regression import RegressionRewardModel
from ..storage.formats import write_record
from ..storage.ownership import adding
from ..trainers.checkpoints import last_whole_checkpoint
from ..trainers.induced_reward import InducedRewardConfig, InducedRewardTrainer
from .configs import MACHINE, new_adapter, trainer_config
from .folders import Folders, Run, saving, weights_digest
from .options import require_model_and_folder
from .settings import (
    DATA,
    INCIDENTAL,
    MOST_CURVE_ROWS,
    READING,
    Options,
    field_names,
    given,
    policy_loading,
    run_settings,
)
from .splits import Splits, as_chats, digest, first, joined, load_splits, load_unlabeled, templated_columns

_FitData = tuple[Dataset, Dataset, Dataset | None]  # training rows, held-out rows, and unlabeled completions
_FIT_FILE = "fit.json"
_ROWS = DATA | {"max_pairs", "max_eval_rows"}
_BATCH = {"per_device_train_batch_size", "gradient_accumulation_steps"}
_FEWEST_HELD_OUT = 5  # with fewer rows, even a perfect accuracy is not significant at the 5% level


def fit(options: Options) -> None:
    """The `fit` command."""
    if unused := options.keys() - _ROWS - {"overwrite"} - field_names(InducedRewardConfig) - field_names(ModelConfig):
        raise ValueError(f"{min(unused)} is a setting of train, which fit does not use.")
    require_model_and_folder(options)
    settings, path, unlabeled = run_settings(options), Path(options["output_dir"]), None
    splitting, templated = (
        replace(settings, unlabeled_fraction=0, unlabeled_dataset_name=None),
        templated_columns(options),
    )
    data = load_splits(splitting, options.get("data_seed") or 0, templated)
    if name := settings.unlabeled_dataset_name:
        unlabeled = desirable(load_unlabeled(name, templated), name)
        unlabeled = as_chats(unlabeled) if settings.chat else unlabeled
    rows = joined(first(data.pairs, settings.max_pairs), data.preferences)
    held_out = first(data.validation or data.test, settings.max_eval_rows)
    if not rows:
        raise ValueError(f"{settings.dataset_name} has neither completions nor chosen and rejected ones.")
    folders = Folders(path, settings.overwrite, _FIT_FILE)
    _fit_reward(options["model_name_or_path"], options, (rows, held_out, unlabeled), path, folders)


def learn_reward(
    start: Run, start_identity: Options, options: Options, data: Splits, path: Path, folders: Folders
) -> str | None:
    """Train the reward of the run in `path`, and return its folder. Returns None if the run needs no learned reward."""
    settings = run_settings(options)
    pairs = first(data.pairs, settings.max_pairs)
    if settings.reward == "regression":
        return _fit_regression(start, start_identity, pairs, options, folders).model
    if settings.reward != "fitted":
        return None
    own = given(options, *MACHINE, *field_names(ModelConfig), *READING, "num_samples", "seed")
    if settings.reward_template:
        own["template"] = settings.reward_template
    held_out = first(data.validation, settings.curve_rows or MOST_CURVE_ROWS)
    return _fit_reward(
        start.model, own, (joined(pairs, data.preferences), held_out, None), path / "reward", folders
    ).model


def _fit_reward(model: str, options: Options, data: _FitData, path: Path, folders: Folders) -> Run:
    """Fit a reward into `path`. An interrupted fit is resumed, and a finished fit only prints its result again."""
    rows, held_out, unlabeled = data
    config, adapter = trainer_config("reward", options, path), new_adapter(model, options)
    identity = given(options, *sorted(options.keys() - _ROWS - (INCIDENTAL - _BATCH)))
    identity |= {"model": model, "data": digest(*data), "starting weights": weights_digest(model)}
    tests = [row for row in held_out if (row.get("completion") or row.get("chosen")) and not is_undesirable(row)]
    reads = [model, *given(options, "dataset_name", "completions_file", "unlabeled_dataset_name").values()]
    with folders.claim(path, identity, reads) as folder:
        if not (run := folder.finished()):
            trainer = InducedRewardTrainer(
                model, config, rows, tests or None, peft_config=adapter, unlabeled_dataset=unlabeled
            )
            trainer.train(config.resume_from_checkpoint or last_whole_checkpoint(path))
            with saving(path) as scratch:
                trainer.save_model(str(scratch))
            if tests:
                trainer.evaluate()
            run = folder.finish(Run(str(path), path, history=trainer.state.log_history, options=options))
        if PartialState().is_main_process:
            figures = {name: value for name, value in run.history[-1].items() if name.startswith("eval_")}
            sentence = _verdict(figures, len(tests))
            with adding(path) as scratch:
                write_record(scratch / _FIT_FILE, {"held_out_rows": len(tests), **figures, "verdict": sentence})
            print(f"\n{sentence}\nThe reward is in {path}. Run `induced-reward check` to see if it can be gamed.")
    return run


def _fit_regression(start: Run, start_identity: Options, pairs: Dataset, options: Options, folders: Folders) -> Run:
    """The reward is saved beside the fine-tuned model, so that several runs can share it."""
    path, steps = Path(f"{start.folder}-regression"), run_settings(options).regression_steps
    with folders.claim(path, start_identity | {"regression_steps": steps}) as folder:
        if run := folder.finished():
            return run
        if PartialState().is_main_process:
            model, tokenizer = (load(start.model, **policy_loading(options)) for load in (load_model, load_tokenizer))
            reward = RegressionRewardModel(
                model, tokenizer, **given(options, "template", "chat_template_kwargs", "tools")
            )
            reward.fit(pairs, steps, **given(options, "max_completion_length"), seed=options.get("data_seed") or 0)
            with adding(path) as scratch:
                reward.save_pretrained(scratch)
        return folder.finish(Run(str(path), path))


def _verdict(figures: dict[str, float], rows: int) -> str:
    if "eval_accuracy" not in figures:
        return "No held-out row was scored, so nothing shows whether the reward learned anything."
    value, low, high = (figures[f"eval_accuracy{end}"] for end in ("", "_low", "_high"))
    found = f"On {rows} held-out rows, the reward prefers the demonstration to the model's sample (or the chosen "
    found += f"completion to the rejected one) {value:.0%} of the time (95% interval: {low:.0%} to {high:.0%})."
    if rows < _FEWEST_HELD_OUT:
        return f"{found} That is too few rows to tell."
    return f"{found} " + (
        "The reward has learned something." if low > 0.5 else "That does not show that it learned anything."
    )
