"""Scores each completion token with a frozen model, for any number of rows, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..devices import to_device
from ..functional import pick
from ..protocols import Tokens, TokenStatistics
from .budget import frozen_batch_tokens
from .head import Head

if TYPE_CHECKING:
    from .language_model import LanguageModel


def token_statistics(
    model: LanguageModel,
    rows: Sequence[Tokens],
    value: str = "logsumexp",
    max_batch_tokens: int | None = None,
    first_choices: bool = False,
    keep_states: bool = False,
    temperature: float = 1.0,
    log_probs: bool = False,
) -> list[TokenStatistics]:
    def reduce(head: Head, states: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        # The results are allocated first. Small tensors made between chunks would stop the allocator from reusing the
        # logits' memory.
        names = ["taken", "values"] + ["log_probs"] * log_probs
        fields = {name: torch.empty_like(tokens, dtype=torch.float32) for name in names}
        if first_choices:
            fields["best"] = torch.empty_like(tokens)
        for chunk in head.chunks(states):
            logits = head(states[chunk]) if temperature == 1 else head(states[chunk]) / temperature
            fields["taken"][chunk] = pick(logits, tokens[chunk])
            fields["values"][chunk] = logits.amax(-1) if value == "max" else logits.logsumexp(-1)
            if log_probs:
                fields["log_probs"][chunk] = fields["taken"][chunk] - logits.logsumexp(-1)
            if first_choices:
                fields["best"][chunk] = logits.argmax(-1)
            del logits
        return fields

    results: dict[int, TokenStatistics] = {}
    with model.inference():
        head = model.head
        for indices in batches(model, rows, max_batch_tokens):
            batch = [rows[i] for i in indices]
            states = model.states(batch)
            lengths = [len(row.completion) for row in batch]
            reduced = reduce(head, states, completion_tokens(batch, states.device))
            fields = {name: column.cpu().split(lengths) for name, column in reduced.items()}
            if keep_states:
                fields["states"] = states.split(lengths)
            for row, index in enumerate(indices):
                results[index] = TokenStatistics(**{name: column[row] for name, column in fields.items()})
    return [results[i] for i in range(len(rows))]


def completion_tokens(batch: Sequence[Tokens], device: torch.device) -> Tensor:
    return to_device([token for row in batch for token in row.completion], device, torch.long)


def batches(model: LanguageModel, rows: Sequence[Tokens], max_tokens: int | None = None) -> Iterator[list[int]]:
    """Yield batches of row indices. Rows are grouped by prompt if the model can pack them, and otherwise by length."""

    def length(i: int) -> int:
        return sum(len(prompt) + len(completion) for prompt, completion in rows[i].turns)

    longest = max(map(length, range(len(rows))), default=0)
    budget = (max_tokens or frozen_batch_tokens(model, longest)) if model.separates_head else 0
    order = sorted(range(len(rows)), key=(lambda i: (len(rows[i].prompt), rows[i].prompt)) if model.packs else length)
    batch: list[int] = []
    size = 0
    for i in order:
        shares_prompt = model.packs and batch and rows[batch[-1]].prompt == rows[i].prompt
        size += length(i) - (len(rows[i].prompt) if shares_prompt else 0)
        if batch and size > budget:
            yield batch
            batch, size = [], length(i)
        batch.append(i)
    if batch:
        yield batch
