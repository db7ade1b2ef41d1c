"""Training one stage into its folder, with points for its learning curves."""

import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from ..trainers.checkpoints import last_whole_checkpoint
from .folders import Run
from .options import Options

EVALUATIONS = 4  # in a run, after the one at its start


class CurvePoints(TrainerCallback):
    """Logs and evaluates at even intervals, up to the last step. Unlike `eval_steps`, it suits an extended run too."""

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, steps = state.global_step, state.max_steps
        if step * EVALUATIONS // steps > (step - 1) * EVALUATIONS // steps:
            control.should_log = control.should_evaluate = True


def train_and_save(trainer: Any, options: Options) -> Run:
    """Train from the folder's last checkpoint, if it has one, and save the model there."""
    folder, source, started = Path(trainer.args.output_dir), options["dataset_name"], time.perf_counter()
    trainer.train(trainer.args.resume_from_checkpoint or last_whole_checkpoint(folder))
    seconds, guard = time.perf_counter() - started, getattr(trainer, "guard", None)
    trainer.create_model_card(dataset_name=None if Path(source).exists() else source)
    trainer.save_model()
    warnings = list(guard.findings.values()) if guard else []
    return Run(
        str(folder), folder, seconds, trainer.state.log_history, warnings, getattr(trainer, "failure", None), options
    )
