"""The four interfaces through which the synced trainer meets its parts, and the records that they exchange."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .functional import with_tail

Ids = tuple[int, ...]
Messages = list[dict[str, Any]]
Text = str | Messages
Span = tuple[int, int]
Row = Mapping[str, Any]


class Tokens(NamedTuple):
    """A prompt, and the completion that is scored or trained on."""

    prompt: Ids
    completion: Ids

    @property
    def turns(self) -> Sequence["Tokens"]:
        return (self,)


class Turns(Tokens):
    """Several replies as one completion. Each has its own prompt, with the earlier ones and tools' results."""

    _turns: tuple[Tokens, ...]

    @staticmethod
    def of(turns: Sequence[Tokens]) -> Tokens:
        if len(turns) == 1:
            return turns[0]
        joined = Turns(turns[0].prompt, tuple(token for turn in turns for token in turn.completion))
        joined._turns = tuple(turns)
        return joined

    @property
    def turns(self) -> Sequence[Tokens]:
        return self._turns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turns) and self._turns == other._turns

    def __hash__(self) -> int:
        return hash(self._turns)


@dataclass
class TokenStatistics:
    """One completion's tokens under a model. Each field has a value for each token; all but `states` are on the CPU."""

    taken: Tensor  # the token's own logit
    values: Tensor  # V(s_t)
    log_probs: Tensor | None = None
    best: Tensor | None = None  # the model's first choice
    states: Tensor | None = None  # from which `model.head` gives the logits again

    @property
    def advantages(self) -> Tensor:
        """Log-probabilities, if the values are the logits' logsumexp."""
        return self.taken - self.values


class View(Protocol):
    """What one model reads of a data set's row."""

    def __call__(self, row: Row, /) -> Text: ...


@dataclass(frozen=True)
class Decoding:
    """How to turn logits into text. A temperature of 0 is greedy; `stop_bias` is added to the stop tokens' logits."""

    max_new_tokens: int = 64
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    num_beams: int = 1
    stop_bias: float = 0.0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or self.num_beams < 1:
            raise ValueError("The completion length and the number of beams must be at least 1.")
        if self.temperature < 0 or self.top_k < 0 or not 0 < self.top_p <= 1:
            raise ValueError("temperature and top_k must not be negative, and top_p must be in (0, 1].")
        if self.num_beams > 1 and self.temperature > 0:
            raise ValueError("Beam search does not sample. Set num_beams to 1 or the temperature to 0.")


class Sample(NamedTuple):
    """A completion up to and including its stop token, if it reached one."""

    ids: Ids
    log_probs: Tensor  # under the distribution really sampled, so 0 where nothing was left to chance


class Sampler(Protocol):
    """Owns the behavior policy, wherever it lives. Every process calls `sync` and `load`; the main one calls `save`."""

    def sync(self, policy: nn.Module) -> None: ...
    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]: ...
    def save(self, folder: Path) -> None: ...
    def load(self, folder: Path) -> None: ...


class Rollout(NamedTuple):
    """A sample for a row of the data set."""

    row: Row
    tokens: Tokens  # in the policy's vocabulary
    log_probs: Tensor  # the behavior policy's
    text: str
    truncated: bool
    trainer_state: Any  # as it will be at the step that trains on this


class Term(NamedTuple):
    """One model's share of the rewards of every possible token."""

    source: Callable[[Tensor, Tensor], Tensor]  # as `Signals.alternatives`. Ours are records, such as `HeadLogits`
    positions: Tensor | None = None  # [tokens], each one's in the source, or −1 if the source did not read it
    weight: float = 1.0
    bound: float | None = None  # on the weighted reward


@dataclass(frozen=True)
class FullVocabulary:
    """`A(s, ·)`, the reward of every possible token, as a sum of terms that are computed a chunk at a time."""

    terms: tuple[Term, ...]

    def __call__(self, positions: Tensor, log_probs: Tensor) -> Tensor:
        total = None
        for source, index, weight, bound in self.terms:
            own = positions if index is None else index[positions]
            if (read := own >= 0).all():
                rewards = source(own, log_probs)
            else:
                rewards = torch.zeros_like(log_probs)
                if read.any():
                    rewards[read] = source(own[read], log_probs[read])
            rewards = rewards if weight == 1 else weight * rewards
            rewards = rewards if bound is None else rewards.clamp(-bound, bound)
            total = rewards if total is None else total + rewards
        assert total is not None
        return total

    def select(self, positions: Tensor) -> "FullVocabulary":
        """For other tokens, given the position of each among these. −1 is a token that no term read."""
        indices = (
            positions if t.positions is None else t.positions[positions].where(positions >= 0, -1) for t in self.terms
        )
        return FullVocabulary(tuple(t._replace(positions=index) for t, index in zip(self.terms, indices, strict=True)))

    def scaled(self, weight: float, clip: float | None = None) -> "FullVocabulary":
        terms = (
            t._replace(weight=weight * t.weight, bound=clip or (t.bound and abs(weight) * t.bound)) for t in self.terms
        )
        return FullVocabulary(tuple(terms))


@dataclass(frozen=True)
class Signals:
    """What a scorer makes of some rollouts. Their completions' tokens, and so their states, are numbered end to end.

    Attributes:
        scores: `[rollouts]`, for the logs. Here, in `scalars` and in `sampled`, NaN is no reward.
        scalars: `[rollouts]`, rewards for whole completions.
        earned: `[tokens]`, the scalar that the text before each token would get, which is that token's baseline. A
            token with NaN has the usual baseline, the scalars of the prompt's other samples.
        sampled: `[tokens]`, rewards that are known only for the tokens drawn.
        alternatives: From some states' numbers and the policy's `[states, vocabulary]` log-probabilities at them, the
            reward `A(s, ·)` of every token, in that shape.
        taken: `[tokens]`, what `alternatives` gives the tokens drawn.
        entropy_coef: The weight of a `−log π` that belongs to `alternatives` and `taken` and is left out of them.
        metrics: Names, each with a number or a list of numbers for each rollout. Their means are logged.
        extras: Names, each with a value for each rollout, which `log_completions` prints.
        untaught: `[tokens]`, the part of the scorer's `likelihood_weight` that does not apply to each token's row.
    """

    scores: Tensor | None = None
    scalars: Tensor | None = None
    sampled: Tensor | None = None
    alternatives: Callable[[Tensor, Tensor], Tensor] | None = None
    taken: Tensor | None = None
    entropy_coef: float = 0.0
    metrics: tuple[tuple[str, Sequence[Any]], ...] = ()
    extras: tuple[tuple[str, Sequence[Any]], ...] = ()
    untaught: Tensor | None = None
    earned: Tensor | None = None

    @property
    def full_vocabulary(self) -> FullVocabulary | None:
        if self.alternatives is None or isinstance(self.alternatives, FullVocabulary):
            return self.alternatives
        return FullVocabulary((Term(self.alternatives),))

    def select(self, rows: slice, lengths: Sequence[int]) -> "Signals":
        """The signals of some of the rollouts, whose completions have these `lengths`."""
        tokens, table = torch.arange(sum(lengths[: rows.start]), sum(lengths[: rows.stop])), self.full_vocabulary
        cuts = {"scores": rows, "scalars": rows, "sampled": tokens, "taken": tokens, "untaught": tokens}
        return replace(
            self,
            **{name: values[cut] for name, cut in cuts.items() if (values := getattr(self, name)) is not None},
            alternatives=table and table.select(tokens),
            metrics=tuple((name, column[rows]) for name, column in self.metrics),
            extras=tuple((name, column[rows]) for name, column in self.extras),
        )

    @staticmethod
    def from_log_probs(ids: Tensor, log_probs: Tensor, scores: Tensor | None = None) -> "Signals":
        """A teacher that gives only `[tokens, k]` log-probabilities: first the token drawn's, and then any others'."""

        def alternatives(states: Tensor, policy_log_probs: Tensor) -> Tensor:
            known = (table[states].to(policy_log_probs.device) for table in (ids, log_probs))
            return with_tail(policy_log_probs, *known)

        return Signals(scores, alternatives=alternatives, taken=log_probs[:, 0])


class Scorer:
    """Any reward, as the trainer sees it. It may be asked for many steps' rollouts at once, from another thread."""

    likelihood_weight = 0.0  # how much of a log-likelihood its rewards are, which sets the default entropy bonus
    own_weight = 0.0  # how much of that is the initial policy's own. The rest makes it a teacher
    gives_scalars = False  # whether it rewards whole completions, which need several for a prompt to compare
    ratio_weight = 0.0  # how much of a log-ratio of two policies they are, which turns on and scales the KL target
    state_width = 0  # the numbers that its alternatives keep for each token, which bound how far ahead it is asked

    @cached_property
    def kinds(self) -> frozenset[str]:
        """What it is, which chooses the run's defaults. Unless a subclass says so, it follows from the numbers above.

        The kinds are "teacher", "own" (the initial policy), "ratio", "fitted", "judge", "score" and "verifier".
        """
        if self.ratio_weight > 0:
            return frozenset({"ratio"})
        kinds = {"score"} if self.gives_scalars else set()
        if self.likelihood_weight > 0:
            kinds.add("teacher" if self.likelihood_weight > self.own_weight else "own")
        return frozenset(kinds)

    def check(self, rows: Iterable[Row]) -> None:
        """Raise a ValueError, before the run, for a row of a data set that it could not score."""

    def teachers(self, row: Row | None = None) -> list[Any]:
        """The language models that it holds as teachers, of this row or of any."""
        return []

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        raise NotImplementedError

    def on_sync(self, rollouts: Sequence[Rollout]) -> None:
        """Learn from this process's new samples, before they are scored. Every process calls it at each sync."""

    def state_dict(self) -> dict[str, Tensor]:
        """What it has learned, for a checkpoint. It must be the same on every process."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Take up what `state_dict` gave."""


class Chunk(NamedTuple):
    """Some of a batch's states, whose logits are in memory."""

    states: Sequence[tuple[Rollout, int]]  # each one's rollout, and the place of its token in the completion
    log_probs: Tensor  # [states, vocabulary], the policy's, without gradient
    entropy_coef: float  # the policy's best logit for a token moves by an advantage / this


class Probe(NamedTuple):
    """The policy's greedy outputs for a few fixed prompts."""

    prompts: Sequence[str]
    outputs: Sequence[str]
    length: float  # the typical one, in tokens
    truncated: float  # a share


class Report(NamedTuple):
    """The run after `step` optimizer steps, the same on every process."""

    step: int
    metrics: Mapping[str, float]  # the last step's, by their names in the logs
    probe: Probe | None = None  # before the first step and every `probe_steps`, if a controller reads it


class Controller:
    """Feedback on a run. A subclass overrides what it needs, and changes its state in `observe` alone."""

    reads_probe = False
    stored_as: ClassVar[str | None] = None  # its key in a checkpoint. By default its class's name

    def weigh(self, weights: Mapping[str, float]) -> Mapping[str, float]:
        """This step's weight for each reward, by name."""
        return weights

    def measure(self, advantages: Tensor, chunk: Chunk) -> Mapping[str, Tensor]:
        """Values for each state, whose means are logged and come back in the step's report."""
        return {}

    def shape(self, advantages: Tensor, chunk: Chunk) -> Tensor:
        """The `[states, vocabulary]` advantages that the policy is to follow. The given ones stay as they are."""
        return advantages

    def observe(self, report: Report) -> Mapping[str, float]:
        """Adjust, and return what to log."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps, as JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
