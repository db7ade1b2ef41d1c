"""A callback that says early, with an example and a setting to change, when a run is going wrong."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from ..evaluation.degeneration import commonest_phrase, is_copy, is_empty, is_loop
from ..text import printable
from .resuming import last_whole_checkpoint

logger = logging.getLogger(__name__)

MIN_ENTROPY = 0.02
MIN_EFFECTIVE_SAMPLE_SIZE = 0.3
MAX_TRUNCATED = 0.95
TRUNCATED_PATIENCE = 3
MAX_PHRASE_RISE = 0.4
CHANCE_OUTPUTS = 3

# For each fault of one output: its test, by how much its share may exceed the starting model's, and the remedy.
_FAULTS: dict[str, tuple[Callable[[str, str], bool], float, str]] = {
    "are empty": (lambda text, _: is_empty(text), 0.1, "Keep baseline='centred' and set target_length"),
    "loop": (lambda text, _: is_loop(text), 0.15, "Add a RepetitionReward or lower target_length"),
    "copy their prompt": (is_copy, 0.25, "Add a CopyReward or raise entropy_coef"),
}


class CollapseGuard(TrainerCallback):
    """Compares each probe's greedy outputs with the starting model's, and reads the logs. Each warning comes once.

    With `stop`, a checkpoint is saved at each healthy probe and at no other time, and a collapse ends the run.
    """

    def __init__(self, stop: bool = False) -> None:
        self.stop = stop
        self.findings: dict[str, str] = {}
        self._collapsed = False
        self._healthy_step = -1
        self._untruncated_step = 0
        self._first_entropy: float | None = None

    def observe(
        self, state: TrainerState, prompts: Sequence[str], start: Sequence[str], outputs: Sequence[str]
    ) -> None:
        for kind, finding in _faults(prompts, start, outputs):
            self._warn(state, kind, finding, collapse=True)
        if not self._collapsed:
            self._healthy_step = state.global_step

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.findings, self._collapsed, self._untruncated_step = {}, False, state.global_step

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any) -> None:
        if "entropy" in logs:
            self._first_entropy = self._first_entropy or logs["entropy"]
            if logs["entropy"] < min(MIN_ENTROPY, self._first_entropy / 4):
                finding = f"entropy fell to {logs['entropy']:.3f}, so a prompt's samples are alike. Raise entropy_coef"
                self._warn(state, "entropy", finding, collapse=True)
        if (share := logs.get("effective_sample_size", 1.0)) < MIN_EFFECTIVE_SAMPLE_SIZE:
            finding = f"the behavior policy is stale, with an effective sample size of {share:.2f}. Lower sync_steps"
            self._warn(state, "stale", finding)
        if logs.get("completions/clipped_ratio", 1.0) <= MAX_TRUNCATED:
            self._untruncated_step = state.global_step
        elif "completions/clipped_ratio" in logs and state.global_step - self._untruncated_step >= TRUNCATED_PATIENCE:
            self._warn(state, "truncated", "nearly every sample is truncated. Raise max_completion_length")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not self.stop:
            return
        control.should_save = self._healthy_step == state.global_step
        if self._collapsed:
            control.should_training_stop = True
            kept = last_whole_checkpoint(args.output_dir) or "none: the starting model is the last healthy one"
            logger.warning(f"Stopping the collapsed run. The last healthy checkpoint is {kept}.")

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        control.should_save &= not self.stop

    @property
    def has_stopped(self) -> bool:
        return self.stop and self._collapsed

    def _warn(self, state: TrainerState, kind: str, finding: str, collapse: bool = False) -> None:
        self._collapsed |= collapse
        if kind not in self.findings:
            self.findings[kind] = f"Step {state.global_step}: {finding}."
            if state.is_world_process_zero:
                logger.warning(self.findings[kind])


def _faults(prompts: Sequence[str], start: Sequence[str], outputs: Sequence[str]) -> Iterator[tuple[str, str]]:
    for kind, (is_faulty, margin, remedy) in _FAULTS.items():
        faulty = [(p, text) for p, text in zip(prompts, outputs, strict=True) if is_faulty(text, p)]
        before, now = sum(map(is_faulty, start, prompts)) / len(prompts), len(faulty) / len(prompts)
        if _has_risen(before, now, margin, len(prompts)):
            example = " → ".join(f"'{printable(text[:80])}'" for text in faulty[0])
            yield kind, f"{now:.0%} of greedy outputs {kind} ({before:.0%} at the start), as in {example}. {remedy}"
    (phrase, now), (_, before) = commonest_phrase(outputs), commonest_phrase(start)
    if _has_risen(before, now, MAX_PHRASE_RISE, len(prompts)):
        remedy = "Raise entropy_coef, lower learning_rate or add a ContrastReward"
        yield "one phrase", f"'{printable(phrase)}' is in {now:.0%} of greedy outputs. {remedy}"


def _has_risen(before: float, now: float, margin: float, outputs: int) -> bool:
    """A start that already has the fault leaves no room for the whole margin, so half of the room left counts too."""
    return now - before > min(margin, max((1 - before) / 2, CHANCE_OUTPUTS / outputs))
