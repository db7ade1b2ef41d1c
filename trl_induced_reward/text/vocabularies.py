"""Maps the policy's token ids to those of another model, the reader, when the two share a vocabulary."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..devices import to_device
from ..protocols import Ids, Row
from .encoding import Encoder


class SharedVocabulary(NamedTuple):
    """Two vocabularies that differ at most in added tags, padding and stop tokens."""

    reader: Encoder
    policy: Encoder
    renamed: dict[int, int | None]  # for each policy id that differs: the reader's id, or None if it has none

    @staticmethod
    def of(reader: Encoder, policy: Encoder) -> "SharedVocabulary | None":
        ours, theirs = reader.tokenizer.get_vocab(), policy.tokenizer.get_vocab()
        added = {*reader.tokenizer.get_added_vocab(), *policy.tokenizer.get_added_vocab()}
        differing = {token for token, _ in ours.items() ^ theirs.items()}
        # An added word changes how ordinary text is split.
        words = any(token.strip().isalnum() for token in differing if token not in ours or token not in theirs)
        if words or differing - added or reader.opening != policy.opening:
            return None
        return SharedVocabulary(reader, policy, {theirs[t]: ours.get(t) for t in differing if t in theirs})

    @property
    def stop_alike(self) -> bool:
        return self.reader.stop_ids == self.policy.stop_ids and not self.renamed.keys() & self.policy.stop_ids

    def read(self, row: Row, ids: Ids, size: int) -> Ids:
        """The policy's ids as the reader's. A token that the reader lacks becomes the last of its `size` tokens."""
        read = [size - 1 if (own := self.renamed.get(token, token)) is None else min(own, size - 1) for token in ids]
        if not (self.stop_alike or self.policy.is_truncated(ids)):
            read[-1] = self.reader.stop_for(row)
        return tuple(read)

    def table(self, values: Tensor, log_probs: Tensor) -> Tensor:
        """The reader's logits, indexed by the policy's ids. A token that the reader lacks gets the lowest logit."""
        width = log_probs.shape[-1]
        if not self.renamed and self.stop_alike and values.shape[-1] >= width:
            return values[:, :width]

        def columns(ids: Iterable[int]) -> Tensor:
            return to_device(list(ids), values.device, torch.long)

        least, stops = values.amin(-1, True), columns(self.policy.stop_ids)
        table = torch.cat([values[:, :width], least.expand(-1, max(width - values.shape[-1], 0))], -1)
        ends = () if self.stop_alike else self.reader.stop_ids
        moved = {token: own for token, own in ({end: end for end in ends} | self.renamed).items() if token < width}
        kept = {token: own for token, own in moved.items() if own is not None and own not in ends}
        table[:, columns(moved)] = least
        table[:, columns(kept)] = values[:, columns(kept.values())]
        if not self.stop_alike:  # the reader decides whether to stop, and the policy decides with which token
            stopping = values[:, columns(self.reader.stop_ids)].logsumexp(-1, True)
            table[:, stops] = stopping + log_probs[:, stops].log_softmax(-1)
        return table
