"""Says early, with an example and a setting to change, when a run is going wrong. It only observes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from ..evaluation.degeneration import commonest_phrase, is_copy, is_empty, is_loop
from ..protocols import Controller, Report
from ..text.messages import printable, words
from .probe import typical_length

MIN_ENTROPY = 0.02
MIN_EFFECTIVE_SAMPLE_SIZE = 0.3
MAX_TRUNCATED = 0.95
PATIENCE = 3  # steps in a row for which a metric must be bad
MAX_PHRASE_RISE = 0.4
MAX_RISE_OF_A_MAJORITY = 0.15  # of a phrase that most outputs have
MAX_LENGTH_RATIO, LEAST_LENGTH_CHANGE = 1.6, 2.0  # the second in words
CHANCE_OUTPUTS = 3

# For each fault of one output: its test, and by how much its share may exceed the initial policy's.
_FAULTS: dict[str, tuple[Callable[[str, str], bool], float]] = {
    "are empty": (lambda text, _: is_empty(text), 0.1),
    "loop": (lambda text, _: is_loop(text), 0.15),
    "copy their prompt": (is_copy, 0.25),
}
_ONLY_WARNINGS = {"stale", "truncated", "longer"}

# The synced trainer's. A checkpoint resumes with another target_length, but not with other rewards or sync_steps.
REMEDIES = {
    "are empty": "Keep baseline='centred' and set target_length='start'",
    "loop": "Start again with a RepetitionReward or a lower learning_rate",
    "copy their prompt": "Start again with a CopyReward or limit_copying=True",
    "one phrase": "Start again with a higher entropy_coef, a lower learning_rate or a ContrastReward",
    "shorter": "Unless a reward is meant to do that, set target_length='start'",
    "longer": "Unless a reward is meant to do that, set target_length='start'",
    "entropy": "Raise entropy_coef",
    "stale": "Start again with a lower sync_steps",
    "truncated": "Raise max_completion_length",
}


class CollapseGuard(Controller):
    """Compares each probe's outputs with the first one's, and reads each step's metrics.

    Args:
        remedy: The advice for every kind of finding, or for each.
        teacher: Gives a teacher's outputs for the probe's prompts. What the policy has from them is no fault.
        length_is_free: Whether the run is meant to change the length.
    """

    reads_probe = True
    start: Sequence[str] | None
    _start_prompts: Sequence[str]

    def __init__(
        self,
        remedy: str | Mapping[str, str] = REMEDIES,
        teacher: Callable[[], Sequence[str]] | None = None,
        length_is_free: bool = False,
    ) -> None:
        self._remedy, self._teacher = remedy, teacher and cache(teacher)
        self._ignored = {"shorter", "longer"} if length_is_free else set()
        self.load_state_dict({})

    def observe(self, report: Report) -> Mapping[str, float]:
        found = dict(self._symptoms(report.metrics))
        self._lasting: Counter[str] = Counter({kind: self._lasting[kind] + 1 for kind in found})
        found = {kind: finding for kind, finding in found.items() if self._lasting[kind] >= PATIENCE}
        if probe := report.probe:
            self.start, self._start_prompts = self.start or probe.outputs, self._start_prompts or probe.prompts
            now = list(zip(probe.outputs, probe.prompts, strict=True))
            faults = dict(_faults(list(zip(self.start, self._start_prompts, strict=False)), now))
            if self._teacher and faults.keys() - self._ignored:
                own = dict(_faults(list(zip(self._teacher(), probe.prompts, strict=True)), now))
                faults = {kind: finding for kind, finding in faults.items() if kind in own}
            found |= faults
        for kind, finding in found.items():
            remedy = self._remedy if isinstance(self._remedy, str) else self._remedy[kind]
            if kind not in self._ignored:
                self.findings.setdefault(kind, f"Step {report.step}: {finding}. {remedy}.")
        return {}

    @property
    def has_collapsed(self) -> bool:
        return bool(self.findings.keys() - _ONLY_WARNINGS)

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.start = state.get("start")
        self._start_prompts = ()
        self._first_entropy, self._lasting = 0.0, Counter[str]()
        self.findings: dict[str, str] = {}

    def _symptoms(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        self._first_entropy = self._first_entropy or metrics.get("entropy", 0.0)
        entropy, size = metrics.get("entropy", 1.0), metrics.get("effective_sample_size", 1.0)
        if entropy < min(MIN_ENTROPY, self._first_entropy / 4) and not self._teacher:  # who may be that sure itself
            yield "entropy", f"entropy fell to {entropy:.3f}, so a prompt's samples are alike"
        if size < MIN_EFFECTIVE_SAMPLE_SIZE:
            yield "stale", f"the behavior policy is stale, with an effective sample size of {size:.2f}"
        if metrics.get("completions/clipped_ratio", 0.0) > MAX_TRUNCATED:
            yield "truncated", "nearly every sample is truncated"


def _faults(start: Sequence[tuple[str, str]], outputs: Sequence[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Each side's outputs come with their prompts."""
    kinds = []
    for kind, (is_faulty, margin) in _FAULTS.items():
        faulty = [pair for pair in outputs if is_faulty(*pair)]
        before, now = sum(is_faulty(*pair) for pair in start) / len(start), len(faulty) / len(outputs)
        if _has_risen(before, now, margin, len(outputs)):
            example = " → ".join(f"'{printable(text[:80])}'" for text in reversed(faulty[0]))
            kinds.append(kind)
            yield kind, f"{now:.0%} of outputs {kind} ({before:.0%} at the start), as in {example}"
    texts = [[text for text, _ in side] for side in (start, outputs)]
    (_, before), (phrase, now) = map(commonest_phrase, texts)
    margin = max(MAX_RISE_OF_A_MAJORITY, CHANCE_OUTPUTS / len(outputs)) if now > 0.5 else MAX_PHRASE_RISE
    if _has_risen(before, now, margin, len(outputs)):
        yield (
            "one phrase",
            f"'{printable(phrase)}' is in {now:.0%} of outputs (the commonest phrase was in {before:.0%})",
        )
    before, now = (typical_length([len(words(text)[0]) for text in side]) for side in texts)
    least, most = sorted((before, now))
    if most > MAX_LENGTH_RATIO * least and most - least >= LEAST_LENGTH_CHANGE and not kinds:  # which explain it
        yield "shorter" if now < before else "longer", f"outputs have {now:.1f} words ({before:.1f} at the start)"


def _has_risen(before: float, now: float, margin: float, outputs: int) -> bool:
    """A start that already has the fault leaves no room for the whole margin, so half of the room left counts too."""
    return now - before > min(margin, max((1 - before) / 2, CHANCE_OUTPUTS / outputs))
