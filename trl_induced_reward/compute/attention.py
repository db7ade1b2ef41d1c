"""Calls of PyTorch's attention, rewritten so that a GPU can take its fast kernels for long rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FEW_QUERIES = 256


class TreeMask(Tensor):
    """Stands for the mask of one packed row. Attention that is given it runs causally, a sequence at a time.

    The tensor itself is empty, so a model that uses its mask in any other way fails and cannot be silently wrong.
    """

    sizes: list[int]  # of the row's segments: each sequence's tokens but those that it shares with the one before
    prefixes: list[list[tuple[int, int]]]  # for each segment, the earlier ones that it reads, and how much of each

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
        size, before = q.shape[-2], k.shape[-2] - q.shape[-2]
        if size < min(before, _FEW_QUERIES):
            strip = q.new_ones(size, before + size, dtype=torch.bool).tril(before)
            outputs.append(F.scaled_dot_product_attention(q, k, v, strip, **options))
        else:  # the causal kernel wants a query for every key
            filled = F.pad(q, (0, 0, before, 0))
            outputs.append(F.scaled_dot_product_attention(filled, k, v, is_causal=True, **options)[..., before:, :])
    return torch.cat(outputs, dim=-2)


class RepeatedKeys(TorchFunctionMode):
    """Gives each query head its own keys. In float32, CUDA's only kernel for grouped heads takes quadratic memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.scaled_dot_product_attention and kwargs.pop("enable_gqa", False):
            query, key, value, *rest = args
            groups = query.shape[-3] // key.shape[-3]
            args = (query, key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3), *rest)
        return func(*args, **kwargs)
