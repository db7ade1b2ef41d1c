"""Checkpoints that are whole or ignored, and that resume only the run that wrote them."""

import copy
import logging
import os
import re
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed
from accelerate.utils import gather_object
from transformers.trainer_utils import rotate_checkpoints

from ...protocols import Controller, Sampler
from ...storage import PathLike, read_record, write_record
from .trl_internals import BaseTrainer

logger = logging.getLogger(__name__)

STATE_FILE = "induced_reward_state.json"  # written last, so it marks a checkpoint as whole


def last_whole_checkpoint(output_dir: PathLike) -> Path | None:
    found = [path.parent for path in Path(output_dir).glob(f"checkpoint-*/{STATE_FILE}")]
    numbered = [path for path in found if re.fullmatch(r"checkpoint-\d+", path.name)]
    return max(numbered, key=lambda path: int(path.name.partition("-")[2]), default=None)


class ResumableTrainer(BaseTrainer):
    """Adds the sampler's and the controllers' state to the Trainer's checkpoints."""

    sampler: Sampler | None = None
    controllers: Sequence[Controller] = ()
    _identity: dict[str, Any]  # what a resumed run must share with the run that wrote the checkpoint
    _fresh_states: dict[str, Any] | None = None
    _interrupted = False

    def _running(self) -> AbstractContextManager[Any]:
        """Entered before any weights are loaded, and left however the run ends."""
        return nullcontext()

    def _resume_settings(self, record: dict[str, Any]) -> None:
        """Give the settings that the user left alone the values with which the checkpoint's run began."""

    def train(self, resume_from_checkpoint: PathLike | bool | None = None, **kwargs: Any) -> Any:
        """Train. `resume_from_checkpoint=True` takes the last whole checkpoint. Ctrl-C saves one and then raises."""
        checkpoint = self._choose_checkpoint(resume_from_checkpoint)
        self._fresh_states = self._fresh_states or self._controller_states()
        saved = self._read_checkpoint(checkpoint) if checkpoint else {}
        states = self._controller_states() | copy.deepcopy(self._fresh_states) | saved
        for name, controller in self._named_controllers().items():
            controller.load_state_dict(states[name])
        with self._running():
            if checkpoint and self.sampler:
                self.sampler.load(checkpoint)
            with self._deferring_interrupt():
                return super().train(checkpoint and os.fspath(checkpoint), **kwargs)

    def _named_controllers(self) -> dict[str, Controller]:
        kinds = [type(controller).__name__ for controller in self.controllers]
        return {kinds[i] + "'" * kinds[:i].count(kinds[i]): each for i, each in enumerate(self.controllers)}

    def _controller_states(self) -> dict[str, Any]:
        return {name: copy.deepcopy(each.state_dict()) for name, each in self._named_controllers().items()}

    def _choose_checkpoint(self, asked: PathLike | bool | None) -> Path | None:
        last = last_whole_checkpoint(self.args.output_dir)
        if asked is True and last is None:
            raise ValueError(f"{self.args.output_dir} has no whole checkpoint to resume from.")
        if not asked and last is not None:
            logger.warning(f"Starting afresh beside {last}. To go on from it, pass resume_from_checkpoint=True.")
        return None if not asked else last if isinstance(asked, bool) else Path(asked)

    def _read_checkpoint(self, checkpoint: Path) -> dict[str, Any]:
        if not (checkpoint / STATE_FILE).is_file():
            raise ValueError(f"{checkpoint} is not a whole checkpoint of this trainer: it has no {STATE_FILE}.")
        record = read_record(checkpoint / STATE_FILE)
        self._resume_settings(record)
        for name, now in self._identity.items():
            if (then := record["identity"].get(name, now)) != now:
                raise ValueError(
                    f"Cannot resume {checkpoint}: its {name} was {then!r} and is now {now!r}. "
                    "To go on with other settings, start a new run with the checkpoint as its model."
                )
        return record["state"]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The Trainer would delete older checkpoints, and push this one, before every process has written its part."""
        args = self.args
        run_dir = Path(self._get_output_dir(trial))
        folder = run_dir / f"checkpoint-{self.state.global_step}"
        if args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).unlink(missing_ok=True)
            if self.sampler and not args.save_only_model:
                self.sampler.save(folder)
            self.create_model_card(model_name=(args.hub_model_id or Path(args.output_dir).name).rpartition("/")[2])
        self._wait_for_all()
        limit, push = args.save_total_limit, args.push_to_hub
        args.save_total_limit, args.push_to_hub = None, False
        try:
            super()._save_checkpoint(model, trial)
        finally:
            args.save_total_limit, args.push_to_hub = limit, push
        self._wait_for_all()
        if args.should_save:
            record = {"identity": self._identity, "settings": args.adaptive_settings}
            write_record(folder / STATE_FILE, record | {"state": self._controller_states()})
        if push:
            self._push_from_checkpoint(os.fspath(folder))
        if args.should_save:
            best = self.state.best_model_checkpoint
            rotate_checkpoints(os.fspath(run_dir), limit, best_model_checkpoint=best, use_mtime=True)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Runs between steps, where an interrupted run can be saved."""
        interrupted = any(gather_object([self._interrupted]))
        if interrupted:
            self.control.should_save, self.control.should_evaluate = True, False
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if interrupted:
            self._wait_for_all()
            raise KeyboardInterrupt

    @contextmanager
    def _deferring_interrupt(self) -> Iterator[None]:
        self._interrupted = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def defer(*_: object) -> None:
            # A launcher passes the terminal's signal on, so each of several processes gets it twice.
            if self._interrupted and self.args.world_size == 1:
                raise KeyboardInterrupt
            self._interrupted = True
            logger.warning("Interrupted: saving a checkpoint at the end of this step.")

        previous = signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _wait_for_all(self) -> None:
        if torch.distributed.is_initialized():
            self.accelerator.wait_for_everyone()
