"""`fit`: a reward from a file of demonstrations, and whether it learned anything."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState
from trl import ModelConfig

from ..data.loading import load_text_dataset
from ..data.rows import Row
from ..data.selection import Selection
from ..storage.formats import write_record
from ..trainers.induced_reward import InducedRewardConfig, InducedRewardTrainer
from .folders import WEIGHTS, Run, claim, finish, let_go, remove_checkpoints
from .options import Options, field_names
from .sources import weights_digest
from .splits import as_chat, digest, load_splits
from .stage import Stage

_DATA = {"dataset_name", "dataset_config", "completions_file", "prompt_column", "completion_column", "chat"}
_DATA |= {"unlabeled_dataset_name", "validation_fraction", "max_pairs", "max_eval_rows"}
_INCIDENTAL = {"output_dir", "overwrite", "disable_tqdm", "report_to", "logging_steps", "resume_from_checkpoint"}
_FEWEST_HELD_OUT = 5  # a coin wins fewer in a row more than once in twenty tries


def fit(options: Options) -> None:
    for name in options.keys() - _DATA - _INCIDENTAL - field_names(InducedRewardConfig) - field_names(ModelConfig):
        raise ValueError(f"{name} is a setting of train, which fit does not use.")
    for name in {"model_name_or_path", "output_dir"} - options.keys():
        raise ValueError(f"{name} is missing.")
    stage = Stage("reward", options["model_name_or_path"], Path(options["output_dir"]), options)
    settings, unlabeled = stage.settings, None
    data = load_splits(
        stage.but(unlabeled_fraction=0, unlabeled_dataset_name=None).settings, options.get("data_seed") or 0
    )
    if settings.unlabeled_dataset_name:
        splits = load_text_dataset(settings.unlabeled_dataset_name)
        unlabeled = Selection.of(splits.get("unlabeled") or splits["train"]).changed(as_chat if settings.chat else dict)
    rows, held_out = data.pairs[: settings.max_pairs] + data.preferences, data.validation or data.test
    if not rows:
        raise ValueError(f"{settings.dataset_name} has neither completions nor chosen and rejected ones.")
    fit_reward(stage, rows, held_out[: settings.max_eval_rows], unlabeled, settings.overwrite)
    let_go()


def fit_reward(
    stage: Stage, rows: Sequence[Row], held_out: Sequence[Row], unlabeled: Any = None, overwrite: bool = False
) -> None:
    """Leaves the reward in the stage's folder. A finished fit is only reported again, and a broken one is resumed."""
    identity = {name: value for name, value in stage.options.items() if name not in _INCIDENTAL | _DATA}
    identity |= {
        "model": stage.model,
        "data": digest(rows, held_out, unlabeled),
        WEIGHTS[0]: weights_digest(stage.model),
    }
    config, held_out = stage.config, [row for row in held_out if row.get("completion") or row.get("chosen")]
    if (run := claim(stage.folder, identity, overwrite, stage.reads)) is None:
        arguments = {"peft_config": stage.peft_config, "unlabeled_dataset": unlabeled}
        trainer = InducedRewardTrainer(stage.model, config, rows, held_out or None, **arguments)
        trainer.train(stage.checkpoint)
        trainer.save_model()
        if held_out:
            trainer.evaluate()
        run = finish(Run(str(stage.folder), stage.folder, history=trainer.state.log_history))
        if trainer.is_world_process_zero() and "save_total_limit" not in stage.options:
            remove_checkpoints(stage.folder)
    if PartialState().is_main_process:
        figures = {name: value for name, value in run.history[-1].items() if name.startswith("eval_")}
        sentence = _verdict(figures, len(held_out))
        write_record(stage.folder / "fit.json", {"held_out_rows": len(held_out), **figures, "verdict": sentence})
        print(f"\n{sentence}\nThe reward is in {stage.folder}. `induced-reward check` tries cheap tricks on it.")


def _verdict(figures: dict[str, float], rows: int) -> str:
    if "eval_accuracy" not in figures:
        return "No held-out row was scored, so nothing shows whether the reward learned anything."
    value, low, high = (figures[f"eval_accuracy{end}"] for end in ("", "_low", "_high"))
    found = f"On {rows} held-out rows it ranks the demonstration above the model's sample, or the chosen above the "
    found += f"rejected, {value:.0%} of the time (95% interval: {low:.0%} to {high:.0%})."
    if rows < _FEWEST_HELD_OUT:
        return f"{found} That is too few rows to tell."
    return f"{found} " + (
        "The reward has learned something." if low > 0.5 else "That does not show that it learned anything."
    )
