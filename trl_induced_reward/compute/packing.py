"""Layouts of a batch as model inputs: padded, or packed so that shared tokens are computed once."""

from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..devices import to_device
from ..protocols import Ids, Tokens
from .attention import TreeMask


class Layout(NamedTuple):
    """Inputs for one pass. A mask is `[rows, keys]` when padded and `[rows, queries, keys]` when packed."""

    ids: Tensor  # what a causal model or a decoder reads
    mask: Tensor | None
    picks: Tensor  # in the flattened output, the state that predicts each completion token
    paths: Sequence[np.ndarray] = ()  # for a causal model, each sequence's tokens in the flattened output
    positions: Tensor | None = None
    encoder_ids: Tensor | None = None
    encoder_mask: Tensor | None = None
    cross_mask: Tensor | None = None
    encoder_rows: Tensor | None = None  # the encoder's row for each of the decoder's, where they differ

    @property
    def size(self) -> int:
        return self.ids.numel() + (0 if self.encoder_ids is None else self.encoder_ids.numel())


def pad(rows: Sequence[Sequence[int]], value: int, left: bool = False) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[slice(len(target) - len(row), None) if left else slice(len(row))] = row
    return torch.from_numpy(padded)


def padding_mask(rows: Sequence[Sequence[int]], left: bool = False) -> Tensor:
    return pad([[1] * len(row) for row in rows], 0, left)


def common_length(first: Ids, second: Ids) -> int:
    return len(commonprefix([first, second]))


def distinct(prompts: Sequence[Ids]) -> tuple[list[Ids], Tensor]:
    """Return the distinct prompts, and the index of each given prompt among them."""
    index: dict[Ids, int] = {}
    rows = [index.setdefault(prompt, len(index)) for prompt in prompts]
    return list(index), torch.tensor(rows)


def padded(
    batch: Sequence[Tokens], decoder_prefix: Ids, pad_id: int, device: torch.device, joins_turns: bool = False
) -> Layout:
    """Give each sequence a row, padded on the right, where padding changes no position and no causal state.

    With `joins_turns`, a sequence that the next one's prompt continues uses that one's row, so an episode takes one.
    """
    contexts = [decoder_prefix or row.prompt for row in batch]
    inputs = [context + row.completion[:-1] for context, row in zip(contexts, batch, strict=True)]
    continued = [
        joins_turns and b.prompt[: len(a.prompt + a.completion)] == a.prompt + a.completion for a, b in pairwise(batch)
    ]
    owners = np.cumsum([0, *(not each for each in continued)]).tolist()
    ids = to_device(pad(list(dict(zip(owners, inputs, strict=True)).values()), pad_id), device)
    places = [np.arange(len(context) - 1, len(row)) for context, row in zip(contexts, inputs, strict=True)]
    picks = _picks(list(zip(owners, places, strict=True)), ids)
    if not decoder_prefix:
        paths = [index * ids.shape[1] + np.arange(len(row)) for index, row in zip(owners, inputs, strict=True)]
        return Layout(ids, torch.ones_like(ids), picks, paths)  # a mask of ones leaves attention its causal kernel
    prompts, rows = distinct([row.prompt for row in batch])
    mask, rows = to_device(padding_mask(prompts), device), to_device(rows, device)
    return Layout(ids, None, picks, (), None, to_device(pad(prompts, pad_id), device), mask, mask[rows], rows)


def packed_causal(batch: Sequence[Tokens], width: int, limit: int | None, pad_id: int, device: torch.device) -> Layout:
    """Pack sequences into rows in which a shared beginning, such as a system prompt or a prompt, appears once.

    Rows of at most `limit` tokens get a dense mask. Without a limit there is one row, with a `TreeMask`.
    """
    inputs = [row.prompt + row.completion[:-1] for row in batch]
    order = sorted(range(len(batch)), key=inputs.__getitem__)
    lengths = [len(inputs[i]) for i in order]
    shared = [0, *(common_length(inputs[a], inputs[b]) for a, b in pairwise(order))]
    rows = [list(range(len(batch)))]
    if limit is not None:
        rows = _plan([(0, length) for length in lengths], [(0, count) for count in shared], width, limit)

    ids, positions, first_users = ([list[int]() for _ in rows] for _ in range(3))
    places = []  # for each sorted sequence, its row and its tokens' columns
    for r, row in enumerate(rows):
        path = np.arange(0)
        for k in row:
            reused = shared[k] if ids[r] else 0
            path = np.concatenate([path[:reused], len(ids[r]) + np.arange(lengths[k] - reused)])
            ids[r] += inputs[order[k]][reused:]
            positions[r] += range(reused, lengths[k])
            first_users[r] += [k] * (lengths[k] - reused)
            places.append((r, path))

    input_ids = to_device(pad(ids, pad_id), device)
    if limit is None:
        mask: Tensor = TreeMask.of(lengths, shared, device)
    else:
        # The sequences are sorted, so those that use a token form a range. A token attends to an earlier one if their
        # ranges overlap.
        first = pad(first_users, len(batch))
        last = first.numpy().copy()
        for k, (r, path) in enumerate(places):
            last[r, path] = k
        mask = (to_device(first, device)[:, :, None] <= to_device(last, device)[:, None, :]).tril()
    places = [places[k] for k in np.argsort(order)]
    picks = _picks([(r, path[len(row.prompt) - 1 :]) for row, (r, path) in zip(batch, places, strict=True)], input_ids)
    paths = [r * input_ids.shape[1] + path for r, path in places]
    return Layout(input_ids, mask, picks, paths, to_device(pad(positions, 0), device))


def packed_encoder_decoder(
    batch: Sequence[Tokens], decoder_prefix: Ids, width: int, limit: int, pad_id: int, device: torch.device
) -> Layout:
    """Pack sequences end to end, with each prompt once. This is right only for relative positions, as in T5."""
    order = sorted(range(len(batch)), key=lambda i: batch[i].prompt)
    prompts = [batch[i].prompt for i in order]
    inputs = [decoder_prefix + batch[i].completion[:-1] for i in order]
    shared = [(len(prompt) if k and prompt == prompts[k - 1] else 0, 0) for k, prompt in enumerate(prompts)]
    rows = _plan([(len(p), len(d)) for p, d in zip(prompts, inputs, strict=True)], shared, width, limit)

    sources, source_owners, targets, target_owners, target_sources = ([list[int]() for _ in rows] for _ in range(5))
    places = {}
    for r, row in enumerate(rows):
        for k in row:
            if not sources[r] or not shared[k][0]:
                sources[r] += prompts[k]
                source_owners[r] += [k] * len(prompts[k])
            places[order[k]] = (r, len(targets[r]) + np.arange(len(decoder_prefix) - 1, len(inputs[k])))
            targets[r] += inputs[k]
            target_owners[r] += [k] * len(inputs[k])
            target_sources[r] += source_owners[r][-1:] * len(inputs[k])

    source, target, reads = (
        to_device(pad(owners, -1), device) for owners in (source_owners, target_owners, target_sources)
    )
    ids = to_device(pad(targets, pad_id), device)
    return Layout(
        ids,
        mask=(target[:, :, None] == target[:, None, :]).tril(),
        picks=_picks([places[i] for i in range(len(batch))], ids),
        encoder_ids=to_device(pad(sources, pad_id), device),
        encoder_mask=source[:, :, None] == source[:, None, :],
        cross_mask=(reads[:, :, None] == source[:, None, :]) | (reads[:, :, None] < 0),  # padding must see something
    )


def _plan(sizes: list[tuple[int, int]], shared: list[tuple[int, int]], width: int, limit: int) -> list[list[int]]:
    """Split sequences, in order, into the rows that cost least.

    Long rows share more tokens and need less padding, but their attention costs more. `sizes` holds each sequence's
    encoder and decoder tokens. `shared` holds the tokens that it has in common with the sequence before it.
    """

    def fill_rows(capacity: float) -> tuple[float, list[list[int]]]:
        rows: list[list[int]] = []
        filled: list[tuple[int, int]] = []
        for k, (size, reused) in enumerate(zip(sizes, shared, strict=True)):
            grown = (filled[-1][0] + size[0] - reused[0], filled[-1][1] + size[1] - reused[1]) if rows else size
            if rows and sum(grown) <= capacity:
                rows[-1].append(k)
                filled[-1] = grown
            else:
                rows.append([k])
                filled.append(size)
        longest = [max(side) for side in zip(*filled, strict=True)]
        return len(rows) * sum(length * (1 + length / (2 * width)) for length in longest), rows

    shortest = max(map(sum, sizes))
    longest = max(shortest, min(limit, sum(map(sum, sizes)) - sum(map(sum, shared))))
    return min(fill_rows(capacity) for capacity in np.geomspace(shortest, longest, 32).round())[1]


def _picks(places: list[tuple[int, np.ndarray]], ids: Tensor) -> Tensor:
    return to_device(np.concatenate([row * ids.shape[1] + columns for row, columns in places]), ids.device)
