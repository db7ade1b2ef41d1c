"""Greedy decoding of a few fixed prompts during training, read by the length controller and the guard."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from ..models.language_model import LanguageModel
from ..models.sampling import Decoding
from ..text import plain
from .evaluating import generate
from .feed import Row
from .guard import CollapseGuard
from .meter import Meter
from .steering import LengthSteering, typical_length


class Probe(TrainerCallback):
    """Greedy length is what users get, and it can move while the samples' length does not."""

    def __init__(
        self,
        policy: Callable[[], LanguageModel],
        rows: Sequence[Row],
        target: float | str | None,
        guard: CollapseGuard | None,
        meter: Meter,
    ) -> None:
        self._policy, self._rows, self._target, self._guard, self._meter = policy, rows, target, guard, meter
        self._start: list[str] | None = None
        self.steering: LengthSteering | None = None

    @property
    def bonus(self) -> float:
        return self.steering.bonus if self.steering else 0.0

    def saved(self) -> dict[str, Any]:
        return {"start": self._start, "steering": self.steering and asdict(self.steering)}

    def restore(self, saved: dict[str, Any] | None) -> None:
        self._start = saved["start"] if saved else None
        self.steering = LengthSteering(**saved["steering"]) if saved and saved["steering"] else None

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._start is not None or (self._target is None and self._guard is None):
            return
        self._start, length, truncated = self._decode(args)
        if isinstance(self._target, float):
            self.steering = LengthSteering(self._target)
            self.steering.observe(length)
        elif self._target == "start" and truncated < 0.5 and length > 1:  # else the start has no length worth holding
            self.steering = LengthSteering(length)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        last = self._guard is not None and state.global_step == state.max_steps
        due = state.global_step % args.probe_steps == 0
        if self._start is None or not (due or last):
            return
        outputs, length, _ = self._decode(args)
        self._meter.add("length/greedy", length)
        if self.steering and due:
            self.steering.observe(length)
            self._meter.add("length/target", self.steering.target)
            self._meter.add("length/bonus", self.steering.bonus)
        if self._guard:
            asked = [
                row["prompt"] if isinstance(row["prompt"], str) else plain(row["prompt"][-1:]) for row in self._rows
            ]
            self._guard.observe(state, asked, self._start, outputs)

    def _decode(self, args: Any) -> tuple[list[str], float, float]:
        """The outputs, their typical length in tokens, and the share that is truncated."""
        policy = self._policy()
        outputs = generate(policy, self._rows, Decoding(args.max_completion_length))
        truncated = sum(map(policy.encoder.is_truncated, outputs)) / len(outputs)
        return [policy.encoder.decode(ids) for ids in outputs], typical_length([len(ids) for ids in outputs]), truncated
