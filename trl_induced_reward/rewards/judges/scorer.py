"""A judge as `SyncedReinforceTrainer` uses it."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from ...protocols import Rollout, Row, Scorer, Signals
from ...text.encoding import Encoder
from ..adapters.calling import call
from ..adapters.scorers import StepCalls
from ..teacher.scored import JudgedCompletion
from .transcript import IN_REASONING, opens_reasoning, starts_in_reasoning

_PROMPT_ENDING = 16  # tokens, enough to hold a tag that opens the reasoning


class JudgeScorer(Scorer):
    """Gives each completion its score. When scoring by sentence, a token's baseline is the score before its sentence.

    A completion may become too long for the judge, or make it answer off the scale. The sentences before that point
    still train on their score, so a policy cannot escape a bad score in this way. The later tokens get no advantage.
    """

    kinds = frozenset({"judge"})

    def __init__(self, name: str, judge: Any, policy: Encoder) -> None:
        self._name, self._judge, self._policy = name, judge, policy
        self._most_questions = 0

    def check(self, rows: Iterable[Row]) -> None:
        self._most_questions = max(self._most_questions, self._judge.check_rows(rows))

    def announce(self, completions: int) -> None:
        self._judge.announce(completions, self._most_questions)

    def signals(self, rollouts: Sequence[Rollout]) -> Signals:
        steps = StepCalls([self._with_reasoning(rollout) for rollout in rollouts])
        ask = partial(self._judge.score if self._judge.dense else self._judge.judge, keep_beginnings=True)
        rows: list[JudgedCompletion | None] = call(self._name, ask, steps.calls)
        scores = torch.tensor([row.score if row and row.is_whole else math.nan for row in rows], dtype=torch.float64)
        scalars = torch.tensor([sum(row.firm_credits) if row else math.nan for row in rows], dtype=torch.float64)
        if not self._judge.dense:
            return steps.signals(scores=scores, scalars=scalars)
        earned = [
            x for row, each in zip(rows, rollouts, strict=True) for x in self._earned(row, each.tokens.completion)
        ]
        return steps.signals(scores=scores, scalars=scalars, earned=torch.tensor(earned, dtype=torch.float64))

    def _with_reasoning(self, rollout: Rollout) -> Rollout:
        """The rollout with what the judge needs to find its reasoning: the prompt's ending, and every tag."""
        policy, decode = self._policy, self._policy.tokenizer.decode
        prompt, completion = rollout.tokens.turns[-1]
        written = decode([token for token in completion if token < policy.size and token not in policy.stop_ids])
        row = {**rollout.row, IN_REASONING: starts_in_reasoning(decode(prompt[-_PROMPT_ENDING:]), written)}
        lost_tags = opens_reasoning(written) and not opens_reasoning(rollout.text)
        return rollout._replace(row=row, text=written if lost_tags else rollout.text)

    def _earned(self, row: JudgedCompletion | None, ids: Sequence[int]) -> list[float]:
        if row is None:
            return [math.nan] * len(ids)
        before, ends = [math.nan, *accumulate(row.firm_credits)], [end for _, end in row.spans]
        earned = [before[bisect_left(ends, end)] for _, end in self._policy.spans(ids, row.text)]
        is_finished = any(map(str.isalnum, row.text)) and not row.text.rstrip()[-1].isalnum()
        if is_finished and not self._policy.is_truncated(ids):
            earned[-1] = before[-1]  # after a finished sentence, the stop token takes the place of a new one
        return earned
