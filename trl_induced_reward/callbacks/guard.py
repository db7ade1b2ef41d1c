"""Says early, with an example and a setting to change, when a run is going wrong. It only observes."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from statistics import fmean, median, pvariance
from typing import Any, NamedTuple

from ..evaluation.degeneration import commonest_phrase, is_copy, is_empty, is_loop
from ..protocols import Controller, Ids, Probe, Report, Row
from ..text.encoding import Encoder
from ..text.messages import printable, request, words

MIN_ENTROPY = 0.02
MIN_EFFECTIVE_SAMPLE_SIZE = 0.3
MAX_TRUNCATED = 0.5
PATIENCE = 3  # steps in a row for which a metric must be bad
MAX_LENGTH_RATIO, LEAST_LENGTH_CHANGE = 1.6, 2.0  # the second in words
CHANCE_OUTPUTS = 3
STANDARD_ERRORS = 3.0  # beyond which a rise is not chance
ALIKE_OVERLAP, ALIKE_PROMPTS = 0.6, 32

# By how much the share of outputs with a fault may exceed the initial policy's.
MARGINS = {"are empty": 0.1, "loop": 0.15, "copy their prompt": 0.25, "are alike": 0.2, "one phrase": 0.4}
MAJORITY_PHRASE_MARGIN = 0.15
FATAL = frozenset({"are empty", "loop"})  # no reward asks for these
_ONLY_WARNINGS = {"stale", "truncated", "longer"}

# The synced trainer's. A checkpoint resumes with another target_length, but not with other rewards or sync_steps.
REMEDIES = {
    "are empty": "Keep baseline='centred' and set target_length='start'",
    "loop": "Start again with a RepetitionReward or a lower learning_rate",
    "copy their prompt": "Start again with a CopyReward",
    "are alike": "Start again with a fixed KL penalty, such as beta=0.15 and target_kl=0",
    "one phrase": "Start again with a higher entropy_coef, a lower learning_rate or a ContrastReward",
    "shorter": "Unless a reward is meant to do that, set target_length='start'",
    "longer": "Unless a reward is meant to do that, set target_length='start'",
    "entropy": "Raise entropy_coef",
    "stale": "Start again with a lower sync_steps",
    "truncated": "Raise max_completion_length",
}

Outputs = Sequence[tuple[str, str]]  # each with its prompt


class Fault(NamedTuple):
    finding: str
    severe: bool = False  # twice the margin, and beyond chance


def probe_of(encoder: Encoder, rows: Sequence[Row], outputs: Sequence[Ids]) -> Probe:
    return Probe(
        prompts=[request(row["prompt"]) for row in rows],
        outputs=[encoder.decode(ids) for ids in outputs],
        length=typical_length([len(ids) for ids in outputs]),
        truncated=fmean(map(encoder.is_truncated, outputs)),
    )


def typical_length(lengths: Sequence[int]) -> float:
    """The mean, with outliers capped: a few loops must not pass for longer answers."""
    cap = 3 * median(lengths)
    return fmean(min(length, cap) for length in lengths)


class CollapseGuard(Controller):
    """Compares the policy's outputs with its first ones, and reads each step's metrics.

    Args:
        remedy: The advice for every kind of finding, or for each.
        teacher: Gives a teacher's outputs. What the policy has from them is no fault.
        ignored: Kinds of finding that the run is meant to produce.
        fatal: The kinds that are a collapse when they are severe. None: nearly every finding is one.
        reads_samples: Whether the outputs are samples for changing prompts, and not greedy ones for fixed prompts.
    """

    stored_as = "CollapseGuard"
    start: Sequence[str] | None
    _start_prompts: Sequence[str]

    def __init__(
        self,
        remedy: str | Mapping[str, str] = REMEDIES,
        teacher: Callable[[], Probe] | None = None,
        ignored: Collection[str] = (),
        fatal: Collection[str] | None = None,
        reads_samples: bool = False,
    ) -> None:
        self._remedy, self._teacher, self._ignored, self._fatal = remedy, teacher, set(ignored), fatal
        self._teachers_outputs: Outputs = ()
        self.reads_samples, self.reads_probe = reads_samples, not reads_samples
        self.load_state_dict({})

    def observe(self, report: Report) -> Mapping[str, float]:
        symptoms = dict(self._symptoms(report.metrics))
        self._lasting: Counter[str] = Counter({kind: self._lasting[kind] + 1 for kind in symptoms})
        self._record(report.step, {kind: f for kind, f in symptoms.items() if self._lasting[kind] >= PATIENCE})
        if report.probe and self.reads_probe:
            self.check(report.step, report.probe)
        return {}

    def check(self, step: int, probe: Probe, ignored: Collection[str] = ()) -> bool:
        """Whether these outputs are healthy."""
        self.start, self._start_prompts = self.start or probe.outputs, self._start_prompts or probe.prompts
        now, start = _with_prompts(probe), list(zip(self.start, self._start_prompts, strict=False))
        found = _faults(start, now, self.reads_samples)
        faults = {kind: fault for kind, fault in found if kind not in self._ignored and kind not in ignored}
        if self._teacher and faults and not self._teachers_outputs:
            self._teachers_outputs = _with_prompts(self._teacher())
        if self._teachers_outputs and faults:
            own = dict(_faults(self._teachers_outputs, now, self.reads_samples))
            faults = {
                kind: fault._replace(severe=fault.severe and own[kind].severe)
                for kind, fault in faults.items()
                if kind in own
            }
        self._record(step, faults)
        return not self.has_collapsed and faults.keys().isdisjoint(self._fatal or ())

    @property
    def has_collapsed(self) -> bool:
        return self.collapse is not None

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start, "prompts": self._start_prompts, "sampled": self.reads_samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("sampled", False) != self.reads_samples:  # greedy outputs and samples do not compare
            state = {}
        self.start = state.get("start")
        self._start_prompts = state.get("prompts", ())
        self._first_entropy, self._lasting = 0.0, Counter[str]()
        self.findings: dict[str, str] = {}
        self.collapse: str | None = None

    def _record(self, step: int, faults: Mapping[str, Fault]) -> None:
        for kind, fault in faults.items():
            remedy = self._remedy if isinstance(self._remedy, str) else self._remedy[kind]
            message = f"Step {step}: {fault.finding}. {remedy}."
            self.findings.setdefault(kind, message)
            if kind not in _ONLY_WARNINGS if self._fatal is None else fault.severe and kind in self._fatal:
                self.collapse = self.collapse or message

    def _symptoms(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, Fault]]:
        self._first_entropy = self._first_entropy or metrics.get("entropy", 0.0)
        entropy, size = metrics.get("entropy", 1.0), metrics.get("effective_sample_size", 1.0)
        if entropy < min(MIN_ENTROPY, self._first_entropy / 4) and not self._teacher:  # a teacher may be that sure
            yield "entropy", Fault(f"entropy fell to {entropy:.3f}, so a prompt's samples are alike")
        if size < MIN_EFFECTIVE_SAMPLE_SIZE:
            yield "stale", Fault(f"the behavior policy is stale, with an effective sample size of {size:.2f}")
        if (cut := metrics.get("completions/clipped_ratio", 0.0)) > MAX_TRUNCATED:
            yield "truncated", Fault(f"{cut:.0%} of samples are cut at the length limit")


def _with_prompts(probe: Probe) -> Outputs:
    return list(zip(probe.outputs, probe.prompts, strict=True))


def _faults(start: Outputs, outputs: Outputs, sampled: bool) -> Iterator[tuple[str, Fault]]:
    def risen(before: float, now: float, margin: float, counts: tuple[int, int], finding: str) -> Fault | None:
        """A start that already has the fault leaves no room for the whole margin, so half of what is left counts."""
        margin = min(margin, max((1 - before) / 2, CHANCE_OUTPUTS / counts[1]))
        pooled = (before * counts[0] + now * counts[1]) / sum(counts)
        is_chance = now - before < STANDARD_ERRORS * math.sqrt(pooled * (1 - pooled) * (1 / counts[0] + 1 / counts[1]))
        if now - before <= margin or (sampled and is_chance):
            return None
        return Fault(finding, now - before > 2 * margin and not is_chance)

    explained, earlier = False, dict(_marked(start))
    for kind, marks in _marked(outputs):
        faulty = [pair for pair, is_faulty in marks if is_faulty]
        before, now = fmean(is_faulty for _, is_faulty in earlier[kind]), len(faulty) / len(marks)
        example = " → ".join(f"'{printable(text[:80])}'" for text in reversed(faulty[0])) if faulty else ""
        finding = f"{now:.0%} of outputs {kind} ({before:.0%} at the start), as in {example}"
        if fault := risen(before, now, MARGINS[kind], (len(earlier[kind]), len(marks)), finding):
            explained = True
            yield kind, fault

    texts = [[text for text, _ in side] for side in (start, outputs)]
    (_, before), (phrase, now) = map(commonest_phrase, texts)
    margin = max(MAJORITY_PHRASE_MARGIN, CHANCE_OUTPUTS / len(outputs)) if now > 0.5 else MARGINS["one phrase"]
    finding = f"'{printable(phrase)}' is in {now:.0%} of outputs (the commonest phrase was in {before:.0%})"
    if fault := risen(before, now, margin, (len(start), len(outputs)), finding):
        yield "one phrase", fault

    lengths = [[len(words(text)[0]) for text in side] for side in texts]
    before, now = map(typical_length, lengths)
    least, most = sorted((before, now))
    chance = STANDARD_ERRORS * math.sqrt(sum(pvariance(side) / len(side) for side in lengths)) if sampled else 0.0
    if most > MAX_LENGTH_RATIO * least and most - least >= max(LEAST_LENGTH_CHANGE, chance) and not explained:
        finding = f"outputs have {now:.1f} words ({before:.1f} at the start)"
        yield "shorter" if now < before else "longer", Fault(finding)


def _marked(outputs: Outputs) -> Iterator[tuple[str, list[tuple[tuple[str, str], bool]]]]:
    """For each kind of fault, the outputs that were tested for it and whether they have it."""
    yield "are empty", [(pair, is_empty(pair[0])) for pair in outputs]
    yield "loop", [(pair, is_loop(pair[0], truncated=True)) for pair in outputs]
    yield "copy their prompt", [(pair, is_copy(*pair)) for pair in outputs]
    # One output for each of a fixed number of prompts: among more outputs, more would have a twin.
    compared = list({prompt: (text, prompt) for text, prompt in outputs}.values())[:ALIKE_PROMPTS]
    bigrams = [set() if is_empty(text) else set(pairwise(["", *words(text)[0]])) for text, _ in compared]
    twins: set[int] = set()
    for (i, first), (j, second) in combinations(enumerate(bigrams), 2):
        if len(first & second) > ALIKE_OVERLAP * len(first | second):
            twins |= {i, j}
    yield "are alike", [(pair, i in twins) for i, pair in enumerate(compared)]
