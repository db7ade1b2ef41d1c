"""The callback that reports each step to the controllers and the guard, and stops a run that has collapsed."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast, gather_object
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainerCallback, TrainerControl, TrainerState

from ..models.sharding import named_tensors, whole
from ..protocols import Controller, Decoding, Report, Rollout
from ..text.messages import request
from .guard import MOST_SAMPLES, CollapseGuard, Outputs
from .meter import Meter

SHORT_PROBE_TOKENS = 64
_HEALTHY_FILE = "healthy.safetensors"


class Feedback(TrainerCallback):
    """Runs the checks. A probe, the greedy outputs for fixed prompts, is taken at both ends and every `probe_steps`.

    Args:
        generate: Gives the policy's outputs for the probe's prompts.
        healthy: Keeps the last healthy weights. Without it, a collapse does not stop the run.
        has_samples: Whether the trainer often calls `read_samples`. Samples cost nothing and have their full length,
            so they then decide whether the run has collapsed. The probes are then short, and only warn.
        short_probe_steps: The interval between those short probes, in place of `probe_steps`. With 0 there are none.
    """

    def __init__(
        self,
        controllers: Sequence[Controller],
        guard: CollapseGuard | None,
        generate: Callable[[Decoding], Outputs],
        meter: Meter,
        healthy: "HealthyWeights | None" = None,
        has_samples: bool = False,
        short_probe_steps: int = 0,
    ) -> None:
        self._controllers, self._guard, self._generate, self._meter = controllers, guard, generate, meter
        self.healthy, self._has_samples = healthy, has_samples
        self._steers = any(controller.reads_probe for controller in controllers)
        self._is_short, self._short_probe_steps = has_samples and not self._steers, short_probe_steps

    @property
    def must_stop(self) -> bool:
        return bool(self.healthy and self._guard and self._guard.collapse)

    def read_samples(self, step: int, rollouts: Sequence[Rollout]) -> None:
        """Show the guard what the policy wrote right after a sync. All processes must call it."""
        if self._guard and self._has_samples:
            own = [(request(r.row["prompt"]), r.text, r.truncated) for r in rollouts[:MOST_SAMPLES]]
            self._check(step, Outputs.of_samples(gather_object(own)[-MOST_SAMPLES:]))

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not (step := state.global_step):
            outputs = self._probe(args)
            if outputs and self._steers:
                for controller in self._controllers:
                    controller.observe(Report(0, {}, outputs.probe))
            self._check(0, outputs)
        elif self.healthy and self.healthy.resumed_step == step:
            self.healthy.keep(step)
        elif self.healthy and self.healthy.resumed_step is None and not self._has_samples:
            self._check(step, self._probe(args))  # the checkpoint does not say which weights were healthy

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, guard = state.global_step, self._guard
        interval = self._short_probe_steps if self._is_short else args.probe_steps
        is_due, is_last = interval and step % interval == 0, step == state.max_steps
        outputs = self._probe(args) if is_due or (is_last and guard) else None
        # Controllers do not get the extra probe at the last step.
        probe = outputs.probe if outputs and is_due and self._steers else None
        report = Report(step, self._meter.end_step(), probe)
        for controller in self._controllers:
            self._meter.keep(controller.observe(report))
        if outputs and not self._is_short:
            self._meter.keep({"length/greedy": outputs.length})
        if guard is None:
            return
        guard.check_metrics(step, report.metrics)
        if self._check(step, outputs) and is_last and self._has_samples:  # no later sync samples these weights
            self._check(step, self._generate(args.decoding))
        if args.collapse_guard == "stop":
            control.should_save = outputs is not None
        if self.must_stop:
            control.should_save, control.should_training_stop = False, True

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.must_stop or (self._guard and args.collapse_guard == "stop"):
            control.should_save = False

    def _probe(self, args: Any) -> Outputs | None:
        if not (self._guard or self._steers) or (self._is_short and not self._short_probe_steps):
            return None
        limit = args.max_completion_length
        return self._generate(Decoding(min(limit, SHORT_PROBE_TOKENS) if self._is_short else limit))

    def _check(self, step: int, outputs: Outputs | None) -> set[str] | None:
        """The guard's findings. If the outputs show that the weights are healthy, the weights are kept."""
        if not (self._guard and outputs):
            return None
        decides = not (self._has_samples and outputs.greedy_limit)
        found = self._guard.check(step, outputs, may_collapse=decides)
        is_healthy = found is not None and found.isdisjoint(self._guard.fatal or ()) and not self._guard.collapse
        if self.healthy and decides and is_healthy:
            self.healthy.keep(step)
        return found


class HealthyWeights:
    """The trained weights as they were at the last healthy check. They wait in the main process's host memory."""

    def __init__(self, policy: nn.Module, names: set[str]) -> None:
        self._policy, self._names, self._kept = policy, names, dict[str, Tensor]()
        self.step: int | None = None
        self.resumed_step: int | None = None  # the last healthy step that the resumed checkpoint recorded

    def keep(self, step: int) -> None:
        """All processes must call it."""
        if step != self.step:
            self.step = step
            for name, weight in self._weights():
                values = whole(weight)
                if PartialState().is_main_process:
                    self._kept[name] = values.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def save(self, behavior_file: Path, step: int) -> dict[str, Any]:
        """Write the weights beside a checkpoint's behavior policy, and return the record that `load` needs.

        Usually they are the initial policy's, the checkpoint's or the behavior policy's, and nothing is written.
        """
        if self.step in (0, step):
            return {"step": self.step, "file": None}
        if behavior_file.is_file():
            with safe_open(behavior_file, "pt") as behavior:
                if all(kept.equal(behavior.get_tensor(name).to(kept.dtype)) for name, kept in self._kept.items()):
                    return {"step": self.step, "file": behavior_file.name}
        save_file(self._kept, behavior_file.with_name(_HEALTHY_FILE))
        return {"step": self.step, "file": _HEALTHY_FILE}

    def load(self, checkpoint: Path, record: Mapping[str, Any]) -> None:
        self.resumed_step = record["step"]
        if record["file"]:
            kept = load_file(checkpoint / Path(record["file"]).name) if PartialState().is_main_process else {}
            # These are copies, because the file may be rotated away while they are in use.
            self.step, self._kept = record["step"], {name: kept[name].clone() for name in self._names & kept.keys()}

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
