"""The four interfaces through which the synced trainer meets its parts, and the records that they exchange."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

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


@dataclass(frozen=True)
class Signals:
    """What a scorer makes of some rollouts. Their completions' tokens, and so their states, are numbered end to end.

    Attributes:
        scores: `[rollouts]`, for the logs. Here and in `scalars`, NaN is no score.
        scalars: `[rollouts]`, rewards for whole completions.
        sampled: `[tokens]`, rewards that are known only for the tokens drawn.
        alternatives: From some states' numbers and the policy's `[states, vocabulary]` log-probabilities at them, the
            reward `A(s, ·)` of every token, in that shape.
        taken: `[tokens]`, what `alternatives` gives the tokens drawn.
        entropy_coef: The weight of a `−log π` that belongs to `alternatives` and `taken` and is left out of them.
        metrics: Names, each with a number or a list of numbers for each rollout. Their means are logged.
        extras: Names, each with a value for each rollout, which `log_completions` prints.
    """

    scores: Tensor | None = None
    scalars: Tensor | None = None
    sampled: Tensor | None = None
    alternatives: Callable[[Tensor, Tensor], Tensor] | None = None
    taken: Tensor | None = None
    entropy_coef: float = 0.0
    metrics: tuple[tuple[str, Sequence[Any]], ...] = ()
    extras: tuple[tuple[str, Sequence[Any]], ...] = ()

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
    state_width = 0  # the numbers that its alternatives keep for each state, which bound how far a run draws ahead

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        raise NotImplementedError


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
