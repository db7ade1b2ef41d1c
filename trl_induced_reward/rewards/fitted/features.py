"""The classifiers' features: a frozen model's hidden states, the wording, and how well the prompt predicts it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...compute.language_model import LanguageModel
from ...compute.statistics import batches, token_statistics
from ...protocols import Ids, Row, Tokens
from ...text.messages import repeats
from ..teacher.information import prompt_gains

# A mark is a yes-or-no feature of the wording. Its number is `value * _KINDS + kind`, and saved rewards depend on it.
_MOST_COUNTED = 8  # kinds 0 to 7: the token `value` occurs for the first time, ..., for the eighth time
_FIRST, _LAST, _LENGTH, _REPEATS, _SENTENCES, _LINES, _KINDS = range(8, 15)
_MILESTONES = frozenset(factor * 2**power for factor in (1, 3) for power in range(16))  # 1, 2, 3, 4, 6, 8, 12, ...
_ENDINGS = {_SENTENCES: re.compile(r"[.!?。！？؟।][\"'”’)*]*\s*$"), _LINES: re.compile(r"\n")}
_REPEAT_LENGTH = 3
_ROWS_AT_ONCE = 128
NO_MARK = -1

Example = tuple[Row, Tokens]


class Reading(NamedTuple):
    """The features of each token of one completion."""

    states: Tensor  # [tokens, width], from which the model predicts each token
    marks: list[list[int]]
    gains: Tensor  # [tokens, 2]: how much likelier the prompt makes a token, and how much less likely, in nats

    def summary(self) -> "Features":
        """Pool the tokens. The first state has seen only the prompt, so it is used only for an empty completion."""
        mean = self.states[1:].mean(0) if len(self.states) > 1 else self.states[0]
        marks = torch.tensor([mark for own in self.marks for mark in own])
        return Features(torch.cat([mean, self.states[-1]])[None], marks[None], self.gains.sum(0)[None])


class Features(NamedTuple):
    """The pooled features of several completions."""

    states: Tensor  # [rows, 2 * width]: the mean state and the last
    marks: Tensor  # [rows, any number], padded with NO_MARK
    gains: Tensor  # [rows, 2]

    @staticmethod
    def joined(parts: Sequence["Features"]) -> "Features":
        states, marks, gains = zip(*parts, strict=True)
        rows = [row[row != NO_MARK] for part in marks for row in part]
        return Features(torch.cat(states), pad_sequence(rows, True, NO_MARK), torch.cat(gains))

    def select(self, rows: slice) -> "Features":
        return Features(*(field[rows] for field in self))

    def at_fluency(self, own: Tensor, wanted: float) -> "Features":
        """Move the states to where a linear fit puts completions whose mean log-probability per token is `wanted`.

        `own` has each row's mean log-probability. The fit is not extended beyond the range of those values.
        """
        centred = own - own.mean()
        slope = centred @ (self.states - self.states.mean(0)) / centred.square().sum().clamp(min=1e-6)
        distance = min(max(wanted, float(own.min())), float(own.max())) - own.mean()
        return self._replace(states=self.states + distance * slope)


def marks_of(ids: Ids, pieces: Sequence[str]) -> list[list[int]]:
    """For each token, the marks that it makes true, such as "a second comma" or "at least 12 tokens".

    `pieces` are the tokens' texts. Several endings in a row, such as "?!", end only one sentence or line.
    """
    counts, ended, repeated, marks = Counter[int](), Counter[int](), 0, []
    for position, (token, is_repeat) in enumerate(zip(ids, repeats(ids, _REPEAT_LENGTH), strict=True)):
        facts = [(token, counts[token])] if counts[token] < _MOST_COUNTED else []
        counts[token] += 1
        repeated += is_repeat
        if position == 0:
            facts.append((token, _FIRST))
        if position == max(len(ids) - 2, 0):  # before the stop token
            facts.append((token, _LAST))
        if position in _MILESTONES:
            facts.append((position, _LENGTH))
        if is_repeat and repeated in _MILESTONES:
            facts.append((repeated, _REPEATS))
        for kind, ending in _ENDINGS.items():
            if ending.search(pieces[position]) and not (position and ending.search(pieces[position - 1])):
                ended[kind] += 1
                if ended[kind] <= _MOST_COUNTED or ended[kind] in _MILESTONES:
                    facts.append((ended[kind], kind))
        marks.append([value * _KINDS + kind for value, kind in facts])
    return marks


def read(
    model: LanguageModel, examples: Sequence[Example], gains: bool = True, max_batch_tokens: int | None = None
) -> Iterator[Reading]:
    """Takes two forward passes. With `gains=False` the gains are 0, and one pass without the output layer is enough."""
    measure = partial(token_statistics, model, max_batch_tokens=max_batch_tokens)
    for start in range(0, len(examples), _ROWS_AT_ONCE):
        rows, batch = zip(*examples[start : start + _ROWS_AT_ONCE], strict=True)
        if gains:
            statistics = measure(batch, keep_states=True)
            log_probs = [row.advantages for row in statistics]
            all_gains = prompt_gains(model.encoder, measure, rows, batch, log_probs)
            states = [row.states for row in statistics if row.states is not None]
        else:
            states, all_gains = _states(model, batch, max_batch_tokens), [torch.zeros(len(ids)) for _, ids in batch]
        for own, (_, ids), gain in zip(states, batch, all_gains, strict=True):
            both = torch.stack([gain.clamp(min=0), gain.clamp(max=0)], 1)
            pieces = model.encoder.tokenizer.batch_decode([[token] for token in ids])
            yield Reading(own.float().cpu(), marks_of(ids, pieces), both.float())


def _states(model: LanguageModel, batch: Sequence[Tokens], max_batch_tokens: int | None) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    with model.inference():
        for indices in batches(model, batch, max_batch_tokens):
            states = model.states([batch[i] for i in indices]).cpu()
            found.update(zip(indices, states.split([len(batch[i].completion) for i in indices]), strict=True))
    return [found[i] for i in range(len(batch))]
