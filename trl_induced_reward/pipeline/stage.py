"""One trainer, run to its end in its folder."""

import gc
import time
from functools import partial
from pathlib import Path
from typing import Any

from ..evaluation import generation_metrics
from ..trainers.gold import OfflineGOLDTrainer
from ..trainers.resuming import last_whole_checkpoint
from ..trainers.self_training import SelfTrainingTrainer
from ..trainers.synced import SyncedReinforceTrainer
from ..trainers.synced_config import THESIS
from ..trainers.teacher_forcing import TeacherForcingTrainer
from .folders import Run, finish, remove_checkpoints
from .options import Options, subset

TRAINERS: dict[str, Any] = {
    "teacher_forcing": TeacherForcingTrainer,
    "gold": OfflineGOLDTrainer,
    "self_training": SelfTrainingTrainer,
    "synced": SyncedReinforceTrainer,
    "thesis": SyncedReinforceTrainer,
}
_SAVING = {"save_steps": 100, "save_total_limit": 1}


def trainer_config(kind: str, options: Options, folder: Path) -> Any:
    config_class = TRAINERS[kind].config_class
    preset = THESIS if kind == "thesis" else {}
    return config_class(**{**_SAVING, **preset, **subset(options, config_class), "output_dir": str(folder)})


def run_stage(kind: str, model: str, options: Options, folder: Path, metrics: tuple[str, ...], **arguments: Any) -> Run:
    """Train, from the folder's last checkpoint if it has one, and leave the model in the folder."""
    config, started = trainer_config(kind, options, folder), time.perf_counter()
    compute_metrics = partial(generation_metrics, metrics=metrics)
    trainer = TRAINERS[kind](model, args=config, compute_metrics=compute_metrics, **arguments)
    trainer.train(resume_from_checkpoint=config.resume_from_checkpoint or last_whole_checkpoint(folder))
    guard = getattr(trainer, "_guard", None)
    run = Run(str(folder), folder, time.perf_counter() - started, trainer.state.log_history)
    run.warnings = list(guard.findings.values()) if guard else []
    if guard and guard.has_stopped:
        run.model = str(last_whole_checkpoint(folder) or model)
        return finish(run)
    trainer.create_model_card(dataset_name=None if Path(options["dataset_name"]).exists() else options["dataset_name"])
    trainer.save_model()
    finish(run)
    if trainer.is_world_process_zero() and "save_total_limit" not in options:
        remove_checkpoints(folder)  # they were only there to resume from
    del trainer
    gc.collect()
    return run
