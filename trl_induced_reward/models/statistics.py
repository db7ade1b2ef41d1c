"""What a frozen model makes of each completion token, for any number of rows, in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..functional import pick
from .encoding import Tokens
from .language_model import LanguageModel


@dataclass
class TokenStatistics:
    """One completion's tokens under a model. Each field has a value for each token; all but `states` are on the CPU."""

    taken: Tensor  # the token's own logit
    values: Tensor  # V(s_t)
    best: Tensor | None = None  # the model's first choice
    states: Tensor | None = None  # from which `model.head` gives the logits again

    @property
    def advantages(self) -> Tensor:
        """Log-probabilities, if the values are the logits' logsumexp."""
        return self.taken - self.values


def token_statistics(
    model: LanguageModel,
    rows: Sequence[Tokens],
    value: str = "logsumexp",
    max_batch_tokens: int | None = None,
    first_choices: bool = False,
    keep_states: bool = False,
    temperature: float = 1.0,
) -> list[TokenStatistics]:
    def reduce(logits: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        logits = logits if temperature == 1 else logits / temperature
        fields = {"taken": pick(logits, tokens), "values": logits.amax(-1) if value == "max" else logits.logsumexp(-1)}
        return {**fields, "best": logits.argmax(-1)} if first_choices else fields

    results: dict[int, TokenStatistics] = {}
    with model.inference():
        head = model.head
        for indices in batches(model, rows, max_batch_tokens):
            batch = [rows[i] for i in indices]
            states = model.states(batch)
            tokens = completion_tokens(batch, states.device)
            parts = [reduce(head(states[chunk]), tokens[chunk]) for chunk in head.chunks(states)]
            lengths = [len(row.completion) for row in batch]
            fields = {name: torch.cat([part[name] for part in parts]).cpu().split(lengths) for name in parts[0]}
            if keep_states:
                fields["states"] = states.split(lengths)
            for row, index in enumerate(indices):
                results[index] = TokenStatistics(**{name: column[row] for name, column in fields.items()})
    return [results[i] for i in range(len(rows))]


def completion_tokens(batch: Sequence[Tokens], device: torch.device) -> Tensor:
    return torch.tensor([token for row in batch for token in row.completion], dtype=torch.long, device=device)


def batches(model: LanguageModel, rows: Sequence[Tokens], max_tokens: int | None = None) -> Iterator[list[int]]:
    """Indices of rows that go well together: a prompt's candidates side by side, and otherwise similar lengths."""
    budget = (max_tokens or (1536 if model.device.type == "cpu" else 16384)) if model.separates_head else 0

    def length(i: int) -> int:
        return len(rows[i].prompt) + len(rows[i].completion)

    order = sorted(range(len(rows)), key=(lambda i: (len(rows[i].prompt), rows[i].prompt)) if model.packs else length)
    batch: list[int] = []
    size = 0
    for i in order:
        shares_prompt = model.packs and batch and rows[batch[-1]].prompt == rows[i].prompt
        size += len(rows[i].completion) if shares_prompt else length(i)
        if batch and size > budget:
            yield batch
            batch, size = [], length(i)
        batch.append(i)
    if batch:
        yield batch
