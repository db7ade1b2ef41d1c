"""Checkpoints that are whole or ignored, and that resume only the run that wrote them."""

import copy
import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed
from accelerate.utils import gather_object

from ...compute.inference import on_every_process
from ...protocols import Controller, Sampler
from ...storage.files import PathLike, sole_use, writing
from ...storage.formats import read_record, write_record
from ...trl_internals import BaseTrainer
from ..checkpoints import STATE_FILE, last_whole_checkpoint, protect, require_resumable, rotate

logger = logging.getLogger(__name__)


class ResumableTrainer(BaseTrainer):
    """Adds the sampler's and the controllers' state to the Trainer's checkpoints."""

    sampler: Sampler | None = None
    controllers: Sequence[Controller] = ()
    _identity: dict[str, Any]  # what a resumed run must share with the run that wrote the checkpoint
    _planned_steps: Any
    _fresh_states: dict[str, Any] | None = None
    _interrupted = False
    _saved: Path | None = None  # the checkpoint that this run last wrote or resumed from
    _saved_at: int | None = None
    _limit: int | None = None
    _spared_card = False

    def _require_sound_weights(self) -> None:
        """Raise if the weights are not worth saving."""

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
        self._saved = checkpoint and checkpoint.resolve()
        with self._owning_folder(resumes=bool(checkpoint)), self._running():
            if checkpoint and self.sampler:
                self.sampler.load(checkpoint)
            with self._deferring_interrupt(), self._saving_if_a_server_fails():
                output = super().train(checkpoint and os.fspath(checkpoint), **kwargs)
            self._require_sound_weights()
            self._rotate(finished=True)
            return output

    @contextmanager
    def _owning_folder(self, resumes: bool) -> Iterator[None]:
        """The Trainer would delete checkpoints too early and in no safe order, so it is not told the limit."""
        args, saves = self.args, self.args.save_strategy != "no" or getattr(self.args, "collapse_guard", "") == "stop"
        if saves and not resumes:
            protect(self.model.config._name_or_path, args.output_dir, args.save_total_limit, self._planned_steps)
        with ExitStack() as stack:
            on_every_process(lambda: saves and args.should_save and stack.enter_context(sole_use(args.output_dir)))
            self._limit, args.save_total_limit = args.save_total_limit, None
            stack.callback(setattr, args, "save_total_limit", self._limit)
            yield

    @contextmanager
    def _saving_if_a_server_fails(self) -> Iterator[None]:
        """Servers are asked only between steps, and a failure reaches every process."""
        try:
            yield
        except ConnectionError as error:
            if not self.state.global_step:
                raise
            self._save_checkpoint(self.model_wrapped, None)
            raise ConnectionError(f"{error} The run can resume from {self._saved}.") from error

    def _rotate(self, finished: bool = False) -> None:
        if self.args.should_save and self._limit and self._saved:
            rotate(Path(self._get_output_dir(None)), self._limit, self.state.best_model_checkpoint, finished)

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
        require_resumable(checkpoint)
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
        """The Trainer would push the checkpoint before every process has written its part."""
        args, push = self.args, self.args.push_to_hub
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        if folder.resolve() == self._saved:  # writing it again would only put it at risk
            return
        self._require_sound_weights()
        with writing(folder):
            if args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).unlink(missing_ok=True)
                if self.sampler and not args.save_only_model:
                    self.sampler.save(folder)
                self.create_model_card(model_name=(args.hub_model_id or Path(args.output_dir).name).rpartition("/")[2])
            self._wait_for_all()
            args.push_to_hub = False
            try:
                super()._save_checkpoint(model, trial)
            finally:
                args.push_to_hub = push
        self._wait_for_all()
        if args.should_save:
            record = {"identity": self._identity, "settings": args.adaptive_settings}
            write_record(folder / STATE_FILE, record | {"state": self._controller_states()})
        self._saved, self._saved_at = folder.resolve(), self.state.global_step
        if push:
            self._push_from_checkpoint(os.fspath(folder))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with writing(output_dir or self.args.output_dir):
            super().save_model(output_dir, _internal_call)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        card = Path(self.args.output_dir) / "README.md"
        if not card.is_file() or not card.stat().st_size or b"generated_from_trainer" in card.read_bytes():
            super().create_model_card(*args, **kwargs)
        elif self.args.should_log and not self._spared_card:
            self._spared_card = True
            logger.warning(f"{card} is your own, so no model card is written.")

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Runs between steps, where an interrupted run can be saved."""
        if self._saved_at == self.state.global_step - 1:  # its weights have now given a finite loss
            self._rotate()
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
