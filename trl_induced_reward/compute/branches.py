"""Next-token logits for many sequences that begin with the same text, which is computed only once."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..protocols import Ids, Tokens
from .budget import frozen_batch_tokens
from .packing import common_length, pad

if TYPE_CHECKING:
    from .language_model import LanguageModel

_LEAST_SAVED = 256  # a cache must save this many tokens, because each of its passes reads only one tree
_NEAR = 8  # branches that leave the trunk within this many tokens share a pass


def next_token_logits(
    model: LanguageModel,
    trees: Sequence[Sequence[Ids]],
    reduce: Callable[[Tensor], Tensor],
    max_batch_tokens: int | None = None,
) -> dict[Ids, Tensor]:
    """Return `reduce(logits)` for the token after each sequence, on the CPU.

    A tree is a list of sequences that begin alike. Several trees share a pass as packed rows. If the model cannot pack
    a tree, as when it is longer than a sliding window, the tree is read with a key-value cache. An encoder reads in
    both directions, so an encoder-decoder shares no computation.
    """
    budget = max_batch_tokens or frozen_batch_tokens(
        model, max((len(ids) for tree in trees for ids in tree), default=0)
    )
    results: dict[Ids, Tensor] = {}

    def keep(sequences: Sequence[Ids], states: Tensor) -> None:
        for chunk in head.chunks(states):
            results.update(zip(sequences[chunk], reduce(head(states[chunk])).cpu(), strict=True))

    with model.inference():
        head, uncached = model.head, set[Ids]()
        for tree in trees:
            if _wants_cache(model, tree):
                for sequences, states in _along_trunk(model, tree, budget):
                    keep(sequences, states)
            else:
                uncached.update(tree)
        answer = (*model.encoder.opening, 0)  # only the state that predicts this placeholder is used
        for batch in _batches(model, uncached - results.keys(), budget):
            states = model.states([Tokens(sequence, answer) for sequence in batch])
            keep(batch, states[len(answer) - 1 :: len(answer)])
    return results


def _wants_cache(model: LanguageModel, tree: Sequence[Ids]) -> bool:
    if model.encoder.is_encoder_decoder or len(tree) < 2:
        return False
    longest = max(map(len, tree))
    if not model.pads(longest + 1) or sum(map(len, tree)) - sum(_new_tokens(sorted(tree))) < _LEAST_SAVED:
        return False
    if model.rope_switch and longest > model.rope_switch:  # LongRoPE then encodes the earlier positions anew
        return False
    return model.separates_head and model.agree("branches", lambda: _try(model), "reads shared text again")


def _batches(model: LanguageModel, sequences: set[Ids], budget: int) -> Iterator[list[Ids]]:
    """Group sequences by their beginnings if the model can pack them, and otherwise by their lengths."""
    shared = not (model.encoder.is_encoder_decoder or model.pads(max(map(len, sequences), default=0) + 1))
    ordered = sorted(sequences) if shared else sorted(sequences, key=lambda ids: (len(ids), ids))
    batch: list[Ids] = []
    size = 0
    for sequence, new in zip(ordered, _new_tokens(ordered) if shared else map(len, ordered), strict=True):
        size += new
        if batch and size > budget + (len(sequence) - new):  # a new batch would read the shared part again
            yield batch
            batch, size = [], len(sequence)
        batch.append(sequence)
    if batch:
        yield batch


def _along_trunk(model: LanguageModel, tree: Sequence[Ids], budget: int) -> Iterator[tuple[list[Ids], Tensor]]:
    """Yield batches of sequences with their last states.

    The longest sequence is the trunk. Each other sequence continues from a copy of the trunk's cache.
    """
    trunk = max(tree, key=len)
    forks: dict[int, list[Ids]] = {}
    fork = -_NEAR
    for common, sequence in sorted((min(common_length(trunk, ids), len(ids) - 1), ids) for ids in tree):
        if common >= fork + _NEAR and (sequence != trunk or not forks):
            fork = common
        forks.setdefault(fork, []).append(sequence)

    cache, read = None, 0
    for fork, sequences in forks.items():
        if fork > read:
            cache, read = _advance(model, cache, [trunk[read:fork]])[1], fork
        at_once = max(budget // max(map(len, sequences)), 1)  # each branch holds a copy of the cache
        for start in range(0, len(sequences), at_once):
            batch, copied = sequences[start : start + at_once], copy.deepcopy(cache)
            if copied is not None and len(batch) > 1:
                copied.reorder_cache(torch.zeros(len(batch), dtype=torch.long, device=model.device))
            yield batch, _advance(model, copied, [sequence[fork:] for sequence in batch])[0]


def _advance(model: LanguageModel, cache: Any, rows: list[Ids]) -> tuple[Tensor, Any]:
    """Return each row's last state and the extended cache. Padding comes after a row, so it changes no state."""
    keyword = model.cache_keyword
    inputs = {"input_ids": pad(rows, model.encoder.pad_id).to(model.device), "use_cache": True, keyword: cache}
    outputs = []
    with model.fused_attention(max(map(len, rows))):
        states = model.head.divert(
            lambda: outputs.append(model.forward(**inputs)),
            lambda states: states[range(len(rows)), [len(row) - 1 for row in rows]],
        )
    return states, getattr(outputs[0], keyword)


def _try(model: LanguageModel) -> tuple[Tensor, Tensor]:
    """Return logits with and without the cache, for a tree with two forks and branches of unequal lengths."""
    first, second, third = (row.prompt + row.completion for row in model.examples())
    tree = [first + third, first + second[::-1], first * 4 + third, first * 3 + third[:2]]
    batches, states = zip(*_along_trunk(model, tree, 1000), strict=True)
    plain = [model.plain_logits(Tokens(sequence, (0,))) for batch in batches for sequence in batch]
    return model.head(torch.cat(states)), torch.cat(plain)


def _new_tokens(ordered: Sequence[Ids]) -> list[int]:
    """For each sequence, count the tokens that it does not share with the sequence before it."""
    return [len(sequence) - common_length(before, sequence) for before, sequence in pairwise([(), *ordered])]
