"""The callback that gives each step's report to the controllers, and acts on what the guard finds."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast, gather_object
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainerCallback, TrainerControl, TrainerState

from ..models.sharding import named_tensors, whole
from ..protocols import Controller, Probe, Report, Rollout
from ..text.messages import request
from .guard import CollapseGuard
from .meter import Meter

logger = logging.getLogger(__name__)

LEAST_SAMPLES, _MOST_SAMPLES = 32, 128  # in one check


class Feedback(TrainerCallback):
    """
    Args:
        probe: Gives the policy's greedy outputs for fixed prompts or, with `sampled=True`, a few short samples.
        healthy: Keeps the last healthy weights. Without it, a collapse does not stop the run.
    """

    def __init__(
        self,
        controllers: Sequence[Controller],
        guard: CollapseGuard | None,
        probe: Callable[..., Probe],
        meter: Meter,
        healthy: "HealthyWeights | None",
    ) -> None:
        self._controllers, self._guard, self._probe, self._meter = controllers, guard, probe, meter
        self.healthy, self._probes = healthy, any(controller.reads_probe for controller in controllers)
        self._unread: list[tuple[str, str]] = []
        self._said: set[str] = set()
        self.sampled_at = -1  # the step of the last sync

    @property
    def must_stop(self) -> bool:
        return bool(self.healthy and self._guard and self._guard.has_collapsed)

    def read_samples(self, step: int, rollouts: Sequence[Rollout]) -> None:
        """Show the guard what the policy wrote, right after a sync. All processes must call it."""
        if not (self._guard and self._guard.reads_samples):
            return
        self.sampled_at = step
        self._unread += gather_object([(request(r.row["prompt"]), r.text) for r in rollouts[:_MOST_SAMPLES]])
        if len(self._unread) >= LEAST_SAMPLES:
            (prompts, outputs), self._unread = zip(*self._unread[-_MOST_SAMPLES:], strict=True), []
            self._check(step, Probe(prompts, outputs, 0.0, 0.0))

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._probes and not state.global_step:
            report = Report(0, {}, self._probe())
            for controller in self._controllers:
                controller.observe(report)
        elif self._guard and self._guard.reads_probe and self.healthy:  # a checkpoint may be newer than its last probe
            self._check(state.global_step, self._probe())

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, guard = state.global_step, self._guard
        probe = self._probe() if self._probes and step % args.probe_steps == 0 else None
        report, logs = Report(step, self._meter.end_step(), probe), dict[str, float]()
        for controller in self._controllers:
            logs |= controller.observe(report._replace(probe=None) if controller is guard else report)
        if guard and guard.reads_probe and step == state.max_steps:  # for the guard alone, so that it steers nothing
            probe = probe or self._probe()
        self._meter.keep(logs | ({"length/greedy": probe.length} if probe else {}))
        if guard is None:
            return
        if guard.reads_probe and probe:
            self._check(step, probe)
        elif guard.reads_samples and guard.start and step == state.max_steps:  # no later sync samples these weights
            self._check(step, self._probe(sampled=True), ignored=("shorter", "longer"))
        self._warn()
        if args.collapse_guard == "stop":
            control.should_save = probe is not None
        if self.must_stop:
            control.should_save, control.should_training_stop = False, True

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.must_stop or (self._guard and args.collapse_guard == "stop"):
            control.should_save = False

    def _check(self, step: int, probe: Probe, ignored: Sequence[str] = ()) -> None:
        assert self._guard
        if self._guard.check(step, probe, ignored) and self.healthy:
            self.healthy.keep(step)
        self._warn()

    def _warn(self) -> None:
        assert self._guard
        for kind in self._guard.findings.keys() - self._said:
            self._said.add(kind)
            if PartialState().is_main_process:
                logger.warning(self._guard.findings[kind])


class HealthyWeights:
    """The trained weights as they were at the last healthy check, in the main process's host memory."""

    def __init__(self, policy: nn.Module, names: set[str]) -> None:
        self._policy, self._names, self._kept = policy, names, dict[str, Tensor]()
        self.step: int | None = None

    def keep(self, step: int) -> None:
        """All processes must call it."""
        if step != self.step:
            self.step = step
            for name, weight in self._weights():
                values = whole(weight)
                if PartialState().is_main_process:
                    self._kept[name] = values.to("cpu", copy=True)

    def load(self, file: Path, step: int) -> None:
        """A checkpoint's behavior policy, whose samples the guard has seen."""
        self.step, self._kept = step, load_file(file) if PartialState().is_main_process else {}

    @torch.no_grad()
    def restore(self) -> None:
        """All processes must call it."""
        for name, weight in self._weights():
            values = whole(weight).to(PartialState().device, copy=True)
            values = broadcast(values.copy_(self._kept[name]) if self._kept else values)
            if isinstance(weight, DTensor):
                weight.to_local().copy_(distribute_tensor(values, weight.device_mesh, weight.placements).to_local())
            elif hasattr(weight, "ds_id"):
                from deepspeed import zero

                with zero.GatheredParameters([weight], modifier_rank=0):
                    weight.copy_(values)
            else:
                weight.copy_(values)

    def _weights(self) -> list[tuple[str, Tensor]]:
        return [(name, weight) for name, weight in named_tensors(self._policy).items() if name in self._names]
