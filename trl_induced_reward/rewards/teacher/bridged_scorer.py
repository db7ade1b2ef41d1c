"""A teacher with another tokenizer. It gives the teacher's log-probability of each token in the policy's vocabulary.

The teacher reads each sample in its own tokens. Where both tokenizers have a boundary, `Bridge` maps the teacher's
whole distribution. Inside a teacher's token, it maps the teacher's tokens that begin with the text so far. Inside a
policy's token, the teacher's later states divide the probability among the policy's tokens that begin alike. Where the
tokenizers split a chunk differently from the bridge, the sampled tokens share the chunk's log-probability in proportion
to their log-probabilities under the behavior policy.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compute.language_model import LanguageModel
from ...devices import to_device
from ...functional import LEAST_LOG_PROB, with_tail
from ...protocols import Episode, Ids, Rollout, Row, Scorer, Signals, Tokens, TokenStatistics
from ...text.messages import replies
from ...text.tool_calls import call_syntax, is_rewritten, lead_in_ids, read_episode, reply_ids
from ..scoring import Scoring
from .bridge import ENDS_HERE, Bridge
from .chunks import MAX_LOG_RATIO, Aligner, State
from .full_vocabulary import HeadLogits, Tables, TopLogProbs

_TINY = 1e-30


class _Next(NamedTuple):
    """The teacher's probabilities at one of its states."""

    tokens: Tensor
    groups: Tensor


@dataclass(frozen=True)
class BridgedLogits:
    """The teacher's log-probability of every token of the policy's vocabulary."""

    states: Sequence[State]  # for each of the policy's tokens
    teacher: HeadLogits | TopLogProbs
    aligner: Aligner

    def __call__(self, positions: Tensor, log_probs: Tensor) -> Tensor:
        chosen, table = [self.states[position] for position in positions.tolist()], torch.empty_like(log_probs)
        for bridge, first in ((self.aligner.first_bridge, True), (self.aligner.bridge, False)):
            if part := [i for i, state in enumerate(chosen) if state.first == first]:
                rows = to_device(part, table.device)
                table[rows] = _target(
                    [chosen[i] for i in part], log_probs[rows], bridge, self.teacher.in_own_vocabulary
                )
        return table


class BridgedScorer(Scorer):
    likelihood_weight = 1.0

    def __init__(
        self,
        model: LanguageModel,
        statistics: Callable[..., list[TokenStatistics]],
        credits: Callable[..., list[list[float]]],
        scoring: Scoring,
    ) -> None:
        self._model, self._teacher, self._policy = model, model.encoder, scoring.encoder
        self._statistics, self._credits, self._table = statistics, credits, Tables(model, scoring)
        self._aligner, self._exact = Aligner(self._teacher, self._policy), scoring.exact
        self.state_width = 2 * self._table.state_width  # the teacher may need more tokens

    def teachers(self, row: Row | None = None) -> list[Any]:
        return [self._model]

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        tokens = [self._read(rollout) for rollout in rollouts]
        rows = self._statistics(tokens, keep_states=True, log_probs=True)
        credits = self._credits([rollout.row for rollout in rollouts], tokens, rows)
        states, offset = [], 0
        for rollout, read, row in zip(rollouts, tokens, rows, strict=True):
            assert row.log_probs is not None
            by_turn = row.log_probs.split([len(ids) for _, ids in read.turns])
            for reply, (_, ids), log_probs in zip(self._replies(rollout), read.turns, by_turn, strict=True):
                states += self._states(reply, ids, log_probs.tolist(), offset)
                offset += len(ids)
        scores = [sum(shares[:-1] if r.truncated else shares) for shares, r in zip(credits, rollouts, strict=True)]
        taken = torch.tensor([state.log_prob for state in states])
        gaps = torch.cat([r.log_probs for r in rollouts]) - taken
        metrics = (("kl/teacher", gaps.split([len(r.log_probs) for r in rollouts])),)
        signals = Signals(torch.tensor(scores, dtype=torch.float64), metrics=metrics)
        if not self._exact:
            return replace(signals, sampled=taken)
        return replace(signals, alternatives=BridgedLogits(states, self._table.of(rows), self._aligner), taken=taken)

    def _replies(self, rollout: Rollout) -> Iterator[Rollout]:
        """Each of an episode's replies as a rollout of its own."""
        if rollout.episode is None:
            yield rollout
            return
        turns, policy = rollout.tokens.turns, self._policy
        by_turn = rollout.log_probs.split([len(ids) for _, ids in turns])
        for turn, log_probs, message in zip(turns, by_turn, replies(rollout.episode.messages), strict=True):
            text, truncated = policy.decode(turn.completion), policy.is_truncated(turn.completion)
            yield Rollout(rollout.row, turn, log_probs, text, truncated, None, Episode([message]))

    def _states(self, reply: Rollout, ids: Ids, log_probs: list[float], offset: int) -> list[State]:
        """A teacher that writes tool calls in another syntax must not teach the policy that syntax."""
        if reply.episode is None or call_syntax(self._teacher) == call_syntax(self._policy):
            return self._aligner.states(reply, ids, log_probs, offset)
        drawn, behavior = reply.tokens.completion, reply.log_probs
        if is_rewritten(self._teacher, self._policy, reply.episode.messages[0], drawn):
            # The whole call is one chunk, whose tokens share the teacher's log-probability of it.
            shares = sum(log_probs) * (1e-3 - behavior) / (1e-3 - behavior).sum()
            shares = shares.clamp(behavior - MAX_LOG_RATIO, behavior + MAX_LOG_RATIO)
            return [State(token, x, True, False, [], []) for token, x in zip(drawn, shares.tolist(), strict=True)]
        # Where a call could begin, the teacher judges only the token that was drawn.
        first, *rest = self._aligner.states(reply, ids, log_probs, offset)
        return [first._replace(corrected=True, paths=[], splits=[]), *rest]

    def _read(self, rollout: Rollout) -> Tokens:
        """The sample in the teacher's tokens, always with a stop token, so that the text's end has a state.

        If the teacher's template has a think block and the policy's does not, the teacher reads an empty one.
        """
        if rollout.episode:
            pair, messages = (self._teacher, self._policy, rollout.row), rollout.episode.messages
            said = zip(replies(messages), rollout.tokens.turns, strict=True)
            read = [reply_ids(*pair, message, turn.completion, stop=True) for message, turn in said]
            return read_episode(self._teacher, rollout.row, messages, read, lead_in_ids(*pair))
        lead_in = "" if self._policy.lead_in(rollout.row) else self._teacher.lead_in(rollout.row)
        return self._teacher.continued(rollout.row, rollout.text, lead_in=lead_in)[0]


def _target(states: Sequence[State], log_probs: Tensor, bridge: Bridge, teacher: Callable[[Tensor], Tensor]) -> Tensor:
    """The teacher's log-probabilities in the policy's vocabulary. Where it gives none, the policy's own are used."""
    numbers = sorted({path.state for state in states for path in (*state.paths, *state.splits)} or {0})
    probs = teacher(torch.tensor(numbers)).softmax(-1)
    known = dict(zip(numbers, map(_Next, probs, bridge.of_teacher(probs)), strict=True))
    masses = bridge.of_student(log_probs.exp()).clamp_(min=_TINY)
    parts = [_groups(state, own, bridge, known) for state, own in zip(states, masses, strict=True)]
    told, unread = (torch.stack(side) for side in zip(*parts, strict=True))
    wanted = bridge.within_families(told, masses) + unread[:, None] * masses
    gaps = (wanted / wanted.sum(-1, keepdim=True)).log_().clamp_(min=LEAST_LOG_PROB) - masses.log_()
    target = log_probs + gaps[:, bridge.groups_of(log_probs)]
    for state, row in zip(states, target, strict=True):
        for split in state.splits:
            _divide(row, *bridge.members(split.written, state.drawn), known[split.state].groups)
    if fixed := [i for i, state in enumerate(states) if state.corrected]:
        drawn, shares = ([[getattr(states[i], name)] for i in fixed] for name in ("drawn", "log_prob"))
        rows, ids, log_shares = (to_device(each, target.device) for each in (fixed, drawn, shares))
        target[rows] = with_tail(target[rows], ids, log_shares)
    return target


def _groups(state: State, own: Tensor, bridge: Bridge, known: Mapping[int, _Next]) -> tuple[Tensor, Tensor]:
    """Each group's probability, summed over the teacher's paths to the state, and the probability of unread paths."""
    total, unread = torch.zeros_like(own), own.new_full((), _TINY**0.5)
    for path in state.paths:
        following, weight = known[path.state], math.exp(path.log_prob - state.paths[-1].log_prob)
        if not path.written:
            total.add_(following.groups, alpha=weight)
            continue
        longer, groups = to_device(bridge.rests[path.written], own.device).T
        total.index_add_(0, groups, following.tokens[longer], alpha=weight)
        if path.may_end and (ended := bridge.teacher_tokens.get(path.written)) is not None:
            unread += weight * following.tokens[ended]
    return total, unread


def _divide(target: Tensor, members: Tensor, rests: Tensor, following: Tensor) -> None:
    """Divide the probability of tokens that begin alike by the teacher's next token. An exact match gets the rest."""
    longer = rests[rests != ENDS_HERE].unique()
    members, rests, longer = (to_device(each, target.device) for each in (members, rests, longer))
    total, shares = target[members].logsumexp(-1), target[members].softmax(-1).clamp(min=_TINY)
    wanted = following.clone()
    wanted[ENDS_HERE] = (1 - following[longer].sum()).clamp(min=0)
    divided = (
        wanted[rests].clamp(min=math.exp(LEAST_LOG_PROB))
        * shares
        / torch.zeros_like(wanted).index_add_(0, rests, shares)[rests]
    )
    target[members] = total + divided.clamp(min=_TINY).log().log_softmax(-1)
