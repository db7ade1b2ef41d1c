"""Says early, with an example and a setting to change, when a run is going wrong. It only observes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..evaluation.degeneration import commonest_phrase, is_copy, is_empty, is_loop
from ..protocols import Controller, Report
from ..text import printable

MIN_ENTROPY = 0.02
MIN_EFFECTIVE_SAMPLE_SIZE = 0.3
MAX_TRUNCATED = 0.95
PATIENCE = 3  # steps in a row for which a metric must be bad
MAX_PHRASE_RISE = 0.4
CHANCE_OUTPUTS = 3

# For each fault of one output: its test, by how much its share may exceed the starting model's, and the remedy.
_FAULTS: dict[str, tuple[Callable[[str, str], bool], float, str]] = {
    "are empty": (lambda text, _: is_empty(text), 0.1, "Keep baseline='centred' and set target_length"),
    "loop": (lambda text, _: is_loop(text), 0.15, "Add a RepetitionReward or lower target_length"),
    "copy their prompt": (is_copy, 0.25, "Add a CopyReward or raise entropy_coef"),
}


class CollapseGuard(Controller):
    """Compares each probe's greedy outputs with the first one's, and reads each step's metrics."""

    reads_probe = True

    def __init__(self) -> None:
        self.start: Sequence[str] | None = None
        self.load_state_dict({})

    def observe(self, report: Report) -> Mapping[str, float]:
        found = dict(self._symptoms(report.metrics))
        self._lasting: Counter[str] = Counter({kind: self._lasting[kind] + 1 for kind in found})
        found = {kind: finding for kind, finding in found.items() if self._lasting[kind] >= PATIENCE}
        if report.probe:
            self.start = self.start or report.probe.outputs
            found.update(_faults(report.probe.prompts, self.start, report.probe.outputs))
        for kind, finding in found.items():
            self.findings.setdefault(kind, f"Step {report.step}: {finding}.")
        return {}

    @property
    def has_collapsed(self) -> bool:
        return bool(self.findings.keys() - {"stale", "truncated"})

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.start, self._first_entropy, self._lasting = state.get("start"), 0.0, Counter[str]()
        self.findings: dict[str, str] = {}

    def _symptoms(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        self._first_entropy = self._first_entropy or metrics.get("entropy", 0.0)
        if (entropy := metrics.get("entropy", 1.0)) < min(MIN_ENTROPY, self._first_entropy / 4):
            yield "entropy", f"entropy fell to {entropy:.3f}, so a prompt's samples are alike. Raise entropy_coef"
        if (size := metrics.get("effective_sample_size", 1.0)) < MIN_EFFECTIVE_SAMPLE_SIZE:
            yield (
                "stale",
                f"the behavior policy is stale, with an effective sample size of {size:.2f}. Lower sync_steps",
            )
        if metrics.get("completions/clipped_ratio", 0.0) > MAX_TRUNCATED:
            yield "truncated", "nearly every sample is truncated. Raise max_completion_length"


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
