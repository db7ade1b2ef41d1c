"""A key-value cache that can grow, drop rows and take in new rows without being copied for every token.

Rows are aligned at their last token, with masked padding on the left.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_MOST_RESERVED = 64  # tokens
_STATES = ("conv_states", "recurrent_states")  # of a linear-attention or state-space layer


class ReservedLayer(DynamicLayer):
    """An attention layer's cache with room reserved ahead. It takes one token at a time."""

    def __init__(self, layer: DynamicLayer, dtype: torch.dtype | None) -> None:
        self.__dict__.update(vars(layer))
        self.cumulative_length = layer.get_seq_length()
        self._window = getattr(layer, "sliding_window", None)
        self._hold([layer.keys.to(dtype), layer.values.to(dtype)], layer.keys.shape[-2])

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._end == self._buffers[0].shape[-2]:
            self.join([])
        keys, values = self._buffers
        keys.narrow(2, self._end, 1).copy_(key_states)
        values.narrow(2, self._end, 1).copy_(value_states)
        self.cumulative_length += 1
        self._hold(self._buffers, self._end + 1)
        return self.keys, self.values

    def keep(self, count: int, targets: Tensor, sources: Tensor) -> None:
        """Move rows `sources` to `targets`, and go on with the first `count`."""
        if len(targets):
            for held in (self.keys, self.values):
                held[targets.to(held.device)] = held[sources.to(held.device)]
        self._hold([buffer[:count] for buffer in self._buffers], self._end)

    def forget(self, columns: int) -> None:
        """Drop the oldest columns, once they hold only padding."""
        self.cumulative_length -= columns
        self._hold(self._buffers, self._end)

    def join(self, others: Sequence["ReservedLayer"]) -> None:
        """Copy this layer's rows, and then the others', into new buffers with room to grow."""
        layers = [self, *others]
        self.cumulative_length = max(layer.cumulative_length for layer in layers)
        width = max(layer.keys.shape[-2] for layer in layers)
        size = width + min(max(width // 4, 16), _MOST_RESERVED)
        buffers = []
        for parts in ([layer.keys for layer in layers], [layer.values for layer in layers]):
            counts = [len(part) for part in parts]
            buffers.append(parts[0].new_empty(sum(counts), parts[0].shape[1], size, parts[0].shape[3]))
            for rows, part in zip(buffers[-1].split(counts), parts, strict=True):
                padding = width - part.shape[-2]
                rows[:, :, :padding] = 0
                rows[:, :, padding:width] = part
        self._hold(buffers, width)

    def _hold(self, buffers: list[Tensor], end: int) -> None:
        self._buffers, self._end = buffers, end
        visible = min(end, self.cumulative_length, self._window or end)
        self.keys, self.values = (buffer.narrow(2, end - visible, visible) for buffer in buffers)


class ReservedWindowLayer(ReservedLayer, DynamicSlidingWindowLayer):
    """The cache of a layer with a sliding window. It holds only the window and the reserved room."""


_RESERVED = {DynamicLayer: ReservedLayer, DynamicSlidingWindowLayer: ReservedWindowLayer}


def reserve(cache: Any, dtype: torch.dtype | None) -> None:
    """Replace transformers' standard cache layers. Under autocast they hold `dtype`, as attention would cast them."""
    for part in parts_of(cache):
        if type(part) is not DynamicCache:
            raise NotImplementedError(f"a {type(part).__name__} may keep state outside its layers")
        part.layers = [
            _RESERVED[type(layer)](layer, dtype) if type(layer) in _RESERVED and layer.get_seq_length() else layer
            for layer in part.layers
        ]


def parts_of(cache: Any) -> list[Any]:
    """Return the self-attention cache, followed by the cross-attention cache if the model has one."""
    if hasattr(cache, "cross_attention_cache"):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def join_layers(layer: Any, others: Sequence[Any]) -> None:
    if isinstance(layer, ReservedLayer):
        layer.join(others)
    elif getattr(layer, "keys", None) is not None:
        raise NotImplementedError(f"a {type(layer).__name__} cannot take in more rows")
    for name in _STATES:
        if getattr(layer, name, None) is not None:
            setattr(layer, name, _concatenated([getattr(each, name) for each in (layer, *others)]))


def join_masks(masks: Sequence[Tensor]) -> Tensor:
    width = max(mask.shape[1] for mask in masks)
    return torch.cat([F.pad(mask, (width - mask.shape[1], 0)) for mask in masks])


def cache_bytes(cache: Any, prompt_tokens: int, new_tokens: int) -> int:
    """Return the bytes that a one-row cache would take with a prompt and a completion of these lengths."""
    parts = parts_of(cache)
    lengths = [prompt_tokens + new_tokens] if len(parts) == 1 else [new_tokens, prompt_tokens]
    return sum(_layer_bytes(layer, n) for part, n in zip(parts, lengths, strict=True) for layer in part.layers)


def _layer_bytes(layer: Any, tokens: int) -> int:
    total = 0
    for name in _STATES:
        states = getattr(layer, name, None)
        total += sum(s.nbytes for s in (states.values() if isinstance(states, dict) else [states]) if s is not None)
    if getattr(layer, "keys", None) is not None and layer.keys.numel():
        held = min(tokens, getattr(layer, "sliding_window", None) or tokens) + _MOST_RESERVED
        total += held * (layer.keys.nbytes + layer.values.nbytes) // layer.keys.shape[-2]
    return total


def _concatenated(states: list[Any]) -> Any:
    """Concatenate states along the rows. A layer may keep several states in a dictionary."""
    if isinstance(states[0], dict):
        return {key: _concatenated([state[key] for state in states]) for key in states[0]}
    return None if states[0] is None else torch.cat(states)
