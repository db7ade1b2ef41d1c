"""Calls of PyTorch's attention, rewritten so that a GPU can take its fast kernels for long rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_BLOCK = 256  # the most queries that share a mask


class TreeMask(Tensor):
    """Stands in for the mask of one packed row. Attention then runs causally on each sequence in the row.

    The tensor itself is empty. A model that uses its mask in any other way therefore fails, and cannot be silently
    wrong.
    """

    sizes: list[int]  # of the row's segments. A segment is the part of a sequence that the one before lacks
    prefixes: list[list[tuple[int, int]]]  # for each segment, the earlier ones that it reads, and how much of each
    window: int | None = None  # the most keys that a query sees, its own included

    @staticmethod
    def of(lengths: Sequence[int], shared: Sequence[int], device: torch.device) -> "TreeMask":
        mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device).as_subclass(TreeMask)
        mask.sizes, mask.prefixes = [], []
        path: list[tuple[int, int, int]] = []  # the last sequence's segments, and the positions that each spans
        for length, reused in zip(lengths, shared, strict=True):
            path = [(segment, start, min(stop, reused)) for segment, start, stop in path if start < reused]
            if length > reused:
                mask.prefixes.append([(segment, stop - start) for segment, start, stop in path])
                path.append((len(mask.sizes), reused, length))
                mask.sizes.append(length - reused)
        return mask

    def within(self, window: int) -> "TreeMask":
        """Return this mask for layers with a sliding window."""
        mask = self.as_subclass(TreeMask)
        mask.sizes, mask.prefixes, mask.window = self.sizes, self.prefixes, window
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return _attend(*args, **kwargs or {})
        if func in (Tensor.to, Tensor.detach) and isinstance(args[0], TreeMask):  # device maps, checkpointing
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: TreeMask, **options: Any) -> Tensor:
    options.pop("is_causal", None)
    queries, keys, values = (states.split(attn_mask.sizes, dim=-2) for states in (query, key, value))
    outputs = []
    for own, (q, prefix) in enumerate(zip(queries, attn_mask.prefixes, strict=True)):
        k, v = (
            torch.cat([*(parts[segment][..., :count, :] for segment, count in prefix), parts[own]], dim=-2)
            for parts in (keys, values)
        )
        outputs += _attend_causally(q, k, v, attn_mask.window or k.shape[-2], options)
    return torch.cat(outputs, dim=-2)


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, window: int, options: dict[str, Any]) -> list[Tensor]:
    """Attend within one sequence. The queries belong to its last tokens."""
    size, before = query.shape[-2], key.shape[-2] - query.shape[-2]
    if key.shape[-2] <= window and size >= min(before, _BLOCK):
        filled = F.pad(query, (0, 0, before, 0))  # the causal kernel wants a query for every key
        return [F.scaled_dot_product_attention(filled, key, value, is_causal=True, **options)[..., before:, :]]
    outputs = []
    for start, block in zip(range(before, before + size, _BLOCK), query.split(_BLOCK, dim=-2), strict=True):
        seen, earlier = slice(max(start - window + 1, 0), start + block.shape[-2]), min(start, window - 1)
        band = block.new_ones(block.shape[-2], seen.stop - seen.start, dtype=torch.bool)
        band = band.tril(earlier).triu(earlier - window + 1)
        outputs.append(F.scaled_dot_product_attention(block, key[..., seen, :], value[..., seen, :], band, **options))
    return outputs


class RepeatedKeys(TorchFunctionMode):
    """Gives each query head its own copy of the keys.

    Where FlashAttention cannot run, CUDA's only kernel for grouped heads takes quadratic memory.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.scaled_dot_product_attention and kwargs.pop("enable_gqa", False):
            query, key, value, *rest = args
            groups = query.shape[-3] // key.shape[-3]
            args = (query, key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3), *rest)
        return func(*args, **kwargs)
