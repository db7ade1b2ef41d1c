"""Progress that says which trainer it belongs to, since a run may have several."""

import sys
from typing import Any

from transformers import ProgressCallback, Trainer, TrainerCallback, TrainerControl, TrainerState


class _Title(TrainerCallback):
    def __init__(self, title: str, bars: list[Any]) -> None:
        self._title, self._bars = title, bars

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            print(
                f"{self._title}: {state.max_steps - state.global_step:,} steps, into {args.output_dir}", file=sys.stderr
            )
            for bar in (callback.training_bar for callback in self._bars if callback.training_bar is not None):
                bar.set_description(self._title)


def name_progress(trainer: Trainer, title: str) -> None:
    trainer.add_callback(
        _Title(title, [x for x in trainer.callback_handler.callbacks if isinstance(x, ProgressCallback)])
    )
