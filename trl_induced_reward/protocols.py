"""The interfaces of the synced trainer's parts (views, samplers, scorers, controllers), and the records they share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .devices import take_rows, to_device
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
    """Several replies as one completion. Each reply's prompt includes the earlier replies and the tools' results."""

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
    states: Tensor | None = None  # the final hidden states, from which `model.head` computes the logits

    @property
    def advantages(self) -> Tensor:
        """Each token's logit minus its state's value. With `value="logsumexp"` these are log-probabilities."""
        return self.taken - self.values


class View(Protocol):
    """A function that turns a row of the data set into the text or messages that one model reads."""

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
    log_probs: Tensor  # under the distribution that was sampled from, so 0 for greedy decoding


class Sampler(Protocol):
    """Holds the behavior policy, and draws samples from it.

    Every process calls `sync` and `load`. Only the main process calls `save`.
    """

    def sync(self, policy: nn.Module) -> None: ...
    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]: ...
    def save(self, folder: Path) -> None: ...
    def load(self, folder: Path) -> None: ...


@dataclass
class Episode:
    """What a rollout with tools holds besides its tokens."""

    messages: Messages  # the model's replies and the tools' results, as TRL passes them to reward functions
    failed_calls: list[bool] = field(default_factory=list)  # for each tool call that ran, whether it failed
    environment: Any = None  # kept until the reward functions have read it
    scores: dict[str, Any] = field(default_factory=dict)  # the results of those reward functions


class Rollout(NamedTuple):
    """A sampled completion, together with its row of the data set."""

    row: Row
    tokens: Tokens  # in the policy's vocabulary
    log_probs: Tensor  # under the behavior policy
    text: str
    truncated: bool
    trainer_state: Any  # the `TrainerState` of the step that will train on this rollout
    episode: Episode | None = None


class Share(NamedTuple):
    """One model's share of the rewards of every possible token."""

    source: Callable[[Tensor, Tensor], Tensor]  # called as `Signals.alternatives` is
    positions: Tensor | None = None  # [tokens], where each token is in the source, or −1 if it is not there
    weight: float = 1.0
    bound: float | None = None  # on the weighted reward


@dataclass(frozen=True)
class FullVocabulary:
    """`A(s, ·)`, the reward of every possible token, as a sum of shares that are computed a chunk at a time."""

    shares: tuple[Share, ...]

    def __call__(self, positions: Tensor, log_probs: Tensor) -> Tensor:
        total = None
        for source, index, weight, bound in self.shares:
            own = positions if index is None else index[positions]
            if (read := own >= 0).all():
                rewards = source(own, log_probs)
            else:
                rewards = torch.zeros_like(log_probs)
                if read.any():
                    rows = to_device(read.nonzero()[:, 0], log_probs.device)
                    rewards[rows] = source(own[read], log_probs[rows])
            rewards = rewards if weight == 1 else weight * rewards
            rewards = rewards if bound is None else rewards.clamp(-bound, bound)
            total = rewards if total is None else total + rewards
        assert total is not None
        return total

    def select(self, positions: Tensor) -> "FullVocabulary":
        """The rewards at other tokens, given each one's position among these. A token at −1 gets no reward."""

        def selected(own: Tensor | None) -> Tensor:
            return positions if own is None else own[positions].where(positions >= 0, -1)

        return FullVocabulary(tuple(share._replace(positions=selected(share.positions)) for share in self.shares))

    def scaled(self, weight: float, clip: float | None = None) -> "FullVocabulary":
        shares = (
            s._replace(weight=weight * s.weight, bound=clip or (s.bound and abs(weight) * s.bound)) for s in self.shares
        )
        return FullVocabulary(tuple(shares))


_PER_ROLLOUT, _PER_TOKEN = ("scores", "scalars"), ("sampled", "taken", "earned")


@dataclass(frozen=True)
class Signals:
    """A scorer's rewards for some rollouts. The tokens of all their completions are numbered end to end.

    Give rewards as they are: the trainer subtracts the baselines. NaN means that the scorer did not judge a rollout.

    Attributes:
        scores: `[rollouts]`, what the logs show.
        scalars: `[rollouts]`, rewards for whole completions.
        sampled: `[tokens]`, rewards for the tokens that were sampled.
        alternatives: A function that gives `A(s, ·)`, the reward of every token in the vocabulary. It takes the numbers
            of some states and the policy's `[states, vocabulary]` log-probabilities there, and returns that shape.
        taken: `[tokens]`, what `alternatives` gives the tokens that were sampled.
        entropy_coef: The weight of an entropy bonus `−log π` that the trainer adds to `alternatives` and `taken`.
        metrics: Names, each with a number or a list of numbers for each rollout. Their means are logged.
        extras: Names, each with a value for each rollout, which `log_completions` prints.
        earned: `[tokens]`, the scalar that the text before each token would get, which is that token's baseline. A
            token with NaN has the usual baseline, which is the mean scalar of the prompt's other samples.
    """

    scores: Tensor | None = None
    scalars: Tensor | None = None
    sampled: Tensor | None = None
    alternatives: Callable[[Tensor, Tensor], Tensor] | None = None
    taken: Tensor | None = None
    entropy_coef: float = 0.0
    metrics: tuple[tuple[str, Sequence[Any]], ...] = ()
    extras: tuple[tuple[str, Sequence[Any]], ...] = ()
    earned: Tensor | None = None

    @property
    def full_vocabulary(self) -> FullVocabulary | None:
        if self.alternatives is None or isinstance(self.alternatives, FullVocabulary):
            return self.alternatives
        return FullVocabulary((Share(self.alternatives),))

    def select(self, rows: slice, lengths: Sequence[int]) -> "Signals":
        """The signals of some of the rollouts, whose completions have these `lengths`."""
        tokens, table = torch.arange(sum(lengths[: rows.start]), sum(lengths[: rows.stop])), self.full_vocabulary
        cuts = dict[str, Any].fromkeys(_PER_ROLLOUT, rows) | dict.fromkeys(_PER_TOKEN, tokens)
        return replace(
            self,
            **{name: values[cut] for name, cut in cuts.items() if (values := getattr(self, name)) is not None},
            alternatives=table and table.select(tokens),
            metrics=tuple((name, column[rows]) for name, column in self.metrics),
            extras=tuple((name, column[rows]) for name, column in self.extras),
        )

    def spread(self, chosen: Sequence[bool], lengths: Sequence[int]) -> "Signals":
        """The opposite of `select`: these are the signals of the `chosen` rollouts, and the others are not judged."""
        if all(chosen):
            return self
        rows, fields = torch.tensor(chosen), dict[str, Any]()
        tokens, table = rows.repeat_interleave(torch.tensor(lengths)), self.full_vocabulary
        for name, mask in (dict.fromkeys(_PER_ROLLOUT, rows) | dict.fromkeys(_PER_TOKEN, tokens)).items():
            if (values := getattr(self, name)) is not None:
                fields[name] = torch.full(mask.shape, torch.nan).double().masked_scatter(mask, values.double())

        def padded(column: Sequence[Any], missing: Any) -> list[Any]:
            values = iter(column)
            return [next(values) if is_chosen else missing for is_chosen in chosen]

        return replace(
            self,
            **fields,
            alternatives=table and table.select((tokens.cumsum(0) - 1).where(tokens, -1)),
            metrics=tuple((name, padded(column, torch.nan)) for name, column in self.metrics),
            extras=tuple((name, padded(column, None)) for name, column in self.extras),
        )

    def scaled(self, weight: float, clip: float | None = None) -> "Signals":
        """Multiply every reward by `weight`, and then clip it. `scores` are only logged, so they do not change."""
        table, bound, fields = self.full_vocabulary, clip or torch.inf, dict[str, Any]()
        for name in ("scalars", *_PER_TOKEN):
            if (values := getattr(self, name)) is not None:
                fields[name] = (weight * values).clamp(-bound, bound)
        return replace(self, **fields, alternatives=table and table.scaled(weight, clip))

    @staticmethod
    def from_log_probs(ids: Tensor, log_probs: Tensor, scores: Tensor | None = None) -> "Signals":
        """The signals of a teacher that gives `[tokens, k]` log-probabilities. The sampled token must come first."""

        def alternatives(states: Tensor, policy_log_probs: Tensor) -> Tensor:
            known = (take_rows(table, states, policy_log_probs.device) for table in (ids, log_probs))
            return with_tail(policy_log_probs, *known)

        return Signals(scores, alternatives=alternatives, taken=log_probs[:, 0])


class Scorer:
    """The trainer's interface to a reward. It may get many steps' rollouts at once, from another thread."""

    likelihood_weight = 0.0  # 1 if the rewards are a language model's log-likelihood. It sets the entropy bonus
    gives_log_probs = False  # set by the trainer when it wants a language model's log-probabilities as the rewards
    state_width = 0  # how many numbers `alternatives` keeps for each token. It limits how many steps are scored at once

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The kinds of this reward, from which the trainer chooses its default settings.

        A language model is a "teacher", or "own" if it is the initial policy. A "verifier" passes or fails a
        completion. Any other kind, such as "score", "judge" or "fitted", trains as a score.
        """
        return frozenset({"teacher" if self.likelihood_weight > 0 else "score"})

    def check(self, rows: Iterable[Row]) -> None:
        """Raise a ValueError before the run if the data set has a row that this scorer cannot score."""

    def announce(self, completions: int) -> None:
        """Tell the user what scoring up to this many completions will cost. Only the main process calls it."""

    def teachers(self, row: Row | None = None) -> list[Any]:
        """The language models that teach this row, or all of this scorer's teachers if no row is given."""
        return []

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        raise NotImplementedError

    def on_sync(self, rollouts: Sequence[Rollout]) -> None:
        """Learn from this process's new samples, before they are scored. Every process calls it at each sync."""

    def state_dict(self) -> dict[str, Tensor]:
        """What the scorer has learned, for a checkpoint. It must be the same on every process."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore what `state_dict` gave."""


class Chunk(NamedTuple):
    """The part of a batch whose logits are in memory, as a controller sees it."""

    states: Sequence[tuple[Rollout, int]]  # for each state, its rollout and its position in the completion
    log_probs: Tensor  # [states, vocabulary], the policy's, without gradient
    entropy_coef: float  # adding this much to a token's advantage raises its optimal logit by 1


class Probe(NamedTuple):
    """The policy's greedy outputs for a few fixed prompts."""

    prompts: Sequence[str]
    outputs: Sequence[str]
    length: float  # the typical number of tokens
    truncated: float  # the share that reached the length limit


class Report(NamedTuple):
    """What a controller is told after `step` optimizer steps. It is the same on every process."""

    step: int
    metrics: Mapping[str, float]  # of the last step, by their names in the logs
    probe: Probe | None = None  # before the first step and every `probe_steps`, if a controller reads it


class Controller:
    """Adjusts rewards by feedback during a run. A subclass may change its own state only in `observe`."""

    reads_probe = False
    stored_as: ClassVar[str | None] = None  # its key in a checkpoint. The default is the name of its class

    def weigh(self, weights: Mapping[str, float]) -> Mapping[str, float]:
        """This step's weight for each reward, by name."""
        return weights

    def measure(self, advantages: Tensor, chunk: Chunk) -> Mapping[str, Tensor]:
        """Values for each state, whose means are logged and come back in the step's report."""
        return {}

    def shape(self, advantages: Tensor, chunk: Chunk) -> Tensor:
        """Return the `[states, vocabulary]` advantages to train on. Do not change the given tensor."""
        return advantages

    def observe(self, report: Report) -> Mapping[str, float]:
        """Update the controller's state after a step, and return what to log."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps, as JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
