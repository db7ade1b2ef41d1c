"""The collapse guard. It warns when a run goes wrong, with an example and a setting to change."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean, median, pvariance
from typing import Any, NamedTuple

from accelerate import PartialState

from ..evaluation.degeneration import (
    commonest_phrase,
    content_words,
    have_twins,
    is_copy,
    is_empty,
    is_loop,
    repeats_itself,
)
from ..protocols import Ids, Probe, Row
from ..text.encoding import Encoder
from ..text.messages import printable, request

logger = logging.getLogger(__name__)

LEAST_SAMPLES, MOST_SAMPLES = 32, 128  # in one check
MIN_ENTROPY = 0.02
MIN_EFFECTIVE_SAMPLE_SIZE = 0.3
MAX_TRUNCATED = 0.5
PATIENCE = 3  # a metric must be bad for this many steps in a row
MAX_LENGTH_RATIO = 1.6
LEAST_LENGTH_CHANGE = 2.0  # in words
CHANCE_OUTPUTS = 3  # this many outputs may change by chance
STANDARD_ERRORS = 3.0  # a larger rise is not chance
ALIKE_PROMPTS = 32  # a fixed number, because more outputs would have a twin among more prompts

# By how much the share of outputs with a fault may exceed the initial policy's share.
MARGINS = {
    "are empty": 0.1,
    "loop": 0.15,
    "repeat themselves": 0.15,
    "copy their prompt": 0.25,
    "are alike": 0.2,
    "one phrase": 0.4,
}
MAJORITY_PHRASE_MARGIN = 0.15  # for a phrase that most outputs have
FATAL = frozenset({"are empty", "loop"})  # no reward asks for these
_NEVER_FATAL = {"repeat themselves", "stale", "truncated", "longer"}

# The synced trainer's advice. A checkpoint resumes with another target_length, but not with other rewards.
_HIGHER_BETA = "a higher beta (the weight of the KL penalty)"
REMEDIES = {
    "are empty": f"Set target_length='start', or start again with {_HIGHER_BETA}",
    "loop": f"Start again with a lower learning_rate, {_HIGHER_BETA} or a RepetitionReward",
    "repeat themselves": f"If the task does not need that, start again with {_HIGHER_BETA} or a RepetitionReward",
    "copy their prompt": "If the task is not to copy, start again with a CopyReward",
    "are alike": f"If the prompts need different replies, start again with {_HIGHER_BETA}",
    "one phrase": f"If the task does not need that phrase, start again with {_HIGHER_BETA} or a higher entropy_coef",
    "shorter": "If no reward is meant to shorten them, set target_length='start'",
    "longer": "If no reward is meant to lengthen them, set target_length='start'",
    "entropy": f"Start again with a higher entropy_coef or {_HIGHER_BETA}",
    "stale": "Start again with a lower sync_steps",
    "truncated": "Raise max_completion_length",
}


class Outputs(NamedTuple):
    """What a model wrote for some prompts."""

    prompts: Sequence[str]
    texts: Sequence[str]
    truncated: Sequence[bool]  # whether each reached the length limit
    greedy_limit: int = 0  # the length limit of greedy outputs, in tokens. It is 0 for samples
    length: float = 0.0  # the typical number of tokens

    @classmethod
    def of(cls, encoder: Encoder, rows: Sequence[Row], written: Sequence[Ids], greedy_limit: int) -> "Outputs":
        prompts, texts = [request(row["prompt"]) for row in rows], [encoder.decode(ids) for ids in written]
        length = typical_length([len(ids) for ids in written])
        return cls(prompts, texts, [encoder.is_truncated(ids) for ids in written], greedy_limit, length)

    @classmethod
    def of_samples(cls, samples: Sequence[tuple[str, str, bool]]) -> "Outputs":
        """From each sample's prompt, its text and whether it was truncated."""
        prompts, texts, truncated = zip(*samples, strict=True)
        return cls(prompts, texts, truncated)

    @property
    def probe(self) -> Probe:
        return Probe(self.prompts, self.texts, self.length, fmean(self.truncated))


class Fault(NamedTuple):
    finding: str
    severe: bool = False  # whether the rise is twice the margin, and more than chance


def typical_length(lengths: Sequence[int]) -> float:
    """The mean with outliers capped, so that a few loops do not look like longer answers."""
    cap = 3 * median(lengths)
    return fmean(min(length, cap) for length in lengths)


class CollapseGuard:
    """Compares the policy's outputs with the first outputs that were decoded in the same way.

    Args:
        remedy: One piece of advice, or one for each kind of finding.
        teacher: Gives the teacher's greedy outputs, up to a length limit or, for 0, at full length. A fault that the
            teacher has too is not reported.
        ignored: The kinds of finding that the run is meant to produce.
        fatal: The kinds that are a collapse when they are severe. With None, nearly every finding is a collapse.

    Attributes:
        findings: The first warning of each kind.
        collapse: The first finding that was a collapse, or None.
    """

    stored_as = "CollapseGuard"
    _waiting: list[tuple[str, str, bool]]  # samples that are too few for a check

    def __init__(
        self,
        remedy: str | Mapping[str, str] = REMEDIES,
        teacher: Callable[[int], Outputs] | None = None,
        ignored: Collection[str] = (),
        fatal: Collection[str] | None = None,
    ) -> None:
        self._remedy, self._teacher, self._ignored, self.fatal = remedy, teacher, ignored, fatal
        self._teachers: dict[int, _Summary] = {}
        self.collapse: str | None = None
        self.load_state_dict({})

    def check(self, step: int, outputs: Outputs, may_collapse: bool = True) -> set[str] | None:
        """The kinds of fault that the outputs have. It is None while too few samples have come to tell."""
        way = outputs.greedy_limit
        if not way and len(outputs.texts) < LEAST_SAMPLES:
            self._waiting += zip(outputs.prompts, outputs.texts, outputs.truncated, strict=True)
            if len(self._waiting) < LEAST_SAMPLES:
                return None
            outputs, self._waiting = Outputs.of_samples(self._waiting), []
        now = _Summary(outputs)
        if (start := self._starts.setdefault(way, now)) is now:
            return set()
        start.outputs = start.outputs._replace(prompts=start.outputs.prompts or outputs.prompts)
        faults = {kind: fault for kind, fault in _faults(start, now) if kind not in self._ignored}
        if faults and self._teacher:
            self._teachers[way] = self._teachers.get(way) or _Summary(self._teacher(way))
            if self._teachers[way].outputs.texts:  # it is empty if no teacher applies to these prompts
                own = dict(_faults(self._teachers[way], now))
                faults = {
                    kind: Fault(f.finding, f.severe and own[kind].severe) for kind, f in faults.items() if kind in own
                }
        self._report(f"Step {step}, with greedy decoding" if way else f"Step {step}", faults, may_collapse)
        return set(faults)

    def check_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        symptoms = dict(self._symptoms(metrics))
        self._lasting: Counter[str] = Counter({kind: self._lasting[kind] + 1 for kind in symptoms})
        self._report(f"Step {step}", {kind: f for kind, f in symptoms.items() if self._lasting[kind] >= PATIENCE})

    def state_dict(self) -> dict[str, Any]:
        return {
            "starts": [start.outputs._asdict() for start in self._starts.values()],
            "waiting": self._waiting,
            "first_entropy": self._first_entropy,
            "lasting": dict(self._lasting),
            "findings": self.findings,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._starts = {start["greedy_limit"]: _Summary(Outputs(**start)) for start in state.get("starts", ())}
        self._waiting = list(state.get("waiting", ()))
        self._first_entropy, self._lasting = state.get("first_entropy", 0.0), Counter(state.get("lasting"))
        self.findings: dict[str, str] = dict(state.get("findings", {}))

    def _report(self, when: str, faults: Mapping[str, Fault], may_collapse: bool = True) -> None:
        for kind, fault in faults.items():
            remedy = self._remedy if isinstance(self._remedy, str) else self._remedy[kind]
            message = f"{when}: {fault.finding}. {remedy}."
            if kind not in self.findings and PartialState._shared_state.get("process_index", 0) == 0:
                logger.warning(message)
            self.findings.setdefault(kind, message)
            is_fatal = kind not in _NEVER_FATAL if self.fatal is None else fault.severe and kind in self.fatal
            if is_fatal and may_collapse:
                self.collapse = self.collapse or message

    def _symptoms(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, Fault]]:
        self._first_entropy = self._first_entropy or metrics.get("entropy", 0.0)
        entropy, size = metrics.get("entropy", 1.0), metrics.get("effective_sample_size", 1.0)
        # A teacher's own entropy may be this low.
        if entropy < min(MIN_ENTROPY, self._first_entropy / 4) and not self._teacher:
            yield "entropy", Fault(f"entropy fell to {entropy:.3f}, so the samples for a prompt are nearly the same")
        if size < MIN_EFFECTIVE_SAMPLE_SIZE:
            yield "stale", Fault(f"the behavior policy is stale, with an effective sample size of {size:.2f}")
        if (cut := metrics.get("completions/clipped_ratio", 0.0)) > MAX_TRUNCATED:
            yield "truncated", Fault(f"{cut:.0%} of samples are cut at the length limit")


class _Summary:
    """Statistics of some outputs. Each is computed once, because a run's first outputs are compared many times."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs = outputs

    @cached_property
    def marks(self) -> dict[str, dict[int, bool]]:
        """For each kind of fault, whether each output that was tested for it has it."""
        prompts, texts, truncated, *_ = self.outputs
        one_each = list({prompt: i for i, prompt in enumerate(prompts)}.values())[:ALIKE_PROMPTS]
        loops = list(map(is_loop, texts, truncated))
        return {
            "are empty": dict(enumerate(map(is_empty, texts))),
            "loop": dict(enumerate(loops)),
            "repeat themselves": {i: not loops[i] and repeats_itself(text) for i, text in enumerate(texts)},
            "copy their prompt": dict(enumerate(map(is_copy, texts, prompts))),
            "are alike": dict(zip(one_each, have_twins([texts[i] for i in one_each]), strict=True)),
        }

    @cached_property
    def phrase(self) -> tuple[str, float]:
        return commonest_phrase(self.outputs.texts)

    @cached_property
    def lengths(self) -> list[int]:
        return [len(content_words(text)) for text in self.outputs.texts]


def _faults(start: _Summary, current: _Summary) -> Iterator[tuple[str, Fault]]:
    """Samples vary by chance, so their rise must be significant. Greedy outputs for fixed prompts do not vary."""
    sampled = not current.outputs.greedy_limit

    def risen(before: float, now: float, margin: float, counts: tuple[int, int], finding: str) -> Fault | None:
        # If most outputs had the fault from the start, losing half of the others is enough.
        margin = min(margin, max((1 - before) / 2, CHANCE_OUTPUTS / counts[1]))
        pooled = (before * counts[0] + now * counts[1]) / sum(counts)
        is_chance = now - before < STANDARD_ERRORS * math.sqrt(pooled * (1 - pooled) * (1 / counts[0] + 1 / counts[1]))
        if now - before <= margin or (sampled and is_chance):
            return None
        return Fault(finding, now - before > 2 * margin and not is_chance)

    explains_length = False
    for kind, marks in current.marks.items():
        before, now = fmean(start.marks[kind].values()), fmean(marks.values())
        example = max(marks, key=marks.__getitem__)
        prompt, text = (printable(column[example][:80]) for column in (current.outputs.prompts, current.outputs.texts))
        finding = f"{now:.0%} of outputs {kind} ({before:.0%} at the start), as in '{prompt}' → '{text}'"
        if fault := risen(before, now, MARGINS[kind], (len(start.marks[kind]), len(marks)), finding):
            explains_length = True
            yield kind, fault

    lengths = start.lengths, current.lengths
    (_, before), (phrase, now), counts = start.phrase, current.phrase, (len(start.lengths), len(current.lengths))
    margin = max(MAJORITY_PHRASE_MARGIN, CHANCE_OUTPUTS / counts[1]) if now > 0.5 else MARGINS["one phrase"]
    finding = f"'{printable(phrase)}' is in {now:.0%} of outputs (the commonest phrase was in {before:.0%})"
    if fault := risen(before, now, margin, counts, finding):
        yield "one phrase", fault

    before, now = map(typical_length, lengths)
    least, most = sorted((before, now))
    chance = STANDARD_ERRORS * math.sqrt(sum(pvariance(side) / len(side) for side in lengths)) if sampled else 0.0
    if most > MAX_LENGTH_RATIO * least and most - least >= max(LEAST_LENGTH_CHANGE, chance) and not explains_length:
        finding = f"outputs have {now:.1f} words ({before:.1f} at the start)"
        yield "shorter" if now < before else "longer", Fault(finding)
