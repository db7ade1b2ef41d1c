"""Gives each step's report to the controllers, and acts on what the guard finds."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from ...callbacks.guard import CollapseGuard
from ...callbacks.meter import Meter
from ...protocols import Controller, Probe, Report
from ..checkpoints import last_whole_checkpoint

logger = logging.getLogger(__name__)


class Feedback(TrainerCallback):
    """With `collapse_guard="stop"`, only healthy probes save a checkpoint, and a collapse ends the run."""

    def __init__(
        self, controllers: Sequence[Controller], guard: CollapseGuard | None, probe: Callable[[], Probe], meter: Meter
    ) -> None:
        self._controllers, self._guard, self._probe, self._meter = controllers, guard, probe, meter
        self._probes = any(controller.reads_probe for controller in controllers)

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._probes and not state.global_step:
            report = Report(0, {}, self._probe())
            for controller in self._controllers:
                controller.observe(report)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, guard = state.global_step, self._guard
        due, known = self._probes and step % args.probe_steps == 0, set(guard.findings if guard else ())
        report = Report(
            step, self._meter.end_step(), self._probe() if due or (guard and step == state.max_steps) else None
        )
        logs = {"length/greedy": report.probe.length} if report.probe else {}
        for controller in self._controllers:  # the last step's probe is the guard's, or stopping early would steer
            logs |= controller.observe(report if due or controller is guard else report._replace(probe=None))
        self._meter.keep(logs)
        if guard is None:
            return
        for finding in (text for kind, text in guard.findings.items() if kind not in known and args.should_log):
            logger.warning(finding)
        if args.collapse_guard == "stop":
            control.should_save = report.probe is not None and not guard.has_collapsed
            if guard.has_collapsed:
                control.should_training_stop = True
                kept = last_whole_checkpoint(args.output_dir) or "none: the initial policy is the last healthy one"
                logger.warning(f"Stopping the collapsed run. The last healthy checkpoint is {kept}.")

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save &= args.collapse_guard != "stop"
