"""How many tokens fit in one pass, and how many rows can be decoded at once, in a device's free memory."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch

from ..models.sharding import lacks_bfloat16
from ..protocols import Decoding, Ids
from .cache import cache_bytes
from .decoding import CachedDecoder, refills, start_decoding

if TYPE_CHECKING:
    from .language_model import LanguageModel

# Larger batches than these are no faster.
_MOST_TOKENS = {"cpu": 1536, "accelerator": 16384}
_MOST_ROWS = {"cpu": 512, "accelerator": 2048}
SAMPLER_SHARE = {"cpu": 0.4, "accelerator": 0.8}  # of the free memory. Other programs also use the host's memory

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of cgroups: the file with the limit, the file with the usage, and the entry for cached files. The key
# is the controller's name, which is empty in version 2.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
}


def kind_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "accelerator"


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate, including those that PyTorch keeps for reuse."""
    if device.type in ("cuda", "xpu"):
        backend = torch.get_device_module(device)
        return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def used_memory(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).memory_allocated(device)
    return psutil.Process().memory_info().rss


def _room_in_cgroups() -> Iterator[int]:
    """Yield the room left in each cgroup. A job is killed at its own group's limit or at any parent group's."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, use_file, cached_entry = _CGROUP_FILES[controller]
        for path in (Path(group), *Path(group).parents):
            folder = _CGROUPS / controller / path.relative_to("/")
            try:
                limit, use = (int((folder / name).read_text()) for name in (limit_file, use_file))
                entries = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # the group is hidden from us, or its limit is "max"
                continue
            yield max(limit - use + int(entries.get(cached_entry, 0)), 0)


def frozen_token_bytes(model: LanguageModel, longest: int) -> int:
    """Return the most bytes that a token takes in a pass without gradients, which holds one layer at a time."""
    holds_scores = model.config._attn_implementation == "eager" or model.encoder.is_encoder_decoder
    holds_scores |= model.compute_type == torch.bfloat16 and lacks_bfloat16(model.device)  # no fused kernel takes it
    heads = vars(model.config).get("num_attention_heads", 16) if holds_scores else 0
    return 64 * model.width + 12 * heads * longest


def frozen_batch_tokens(model: LanguageModel, longest: int, memory: int | None = None) -> int:
    """The default `max_batch_tokens` for a pass without gradients, over rows of up to `longest` tokens."""
    memory = free_memory(model.device) // 2 if memory is None else memory
    return min(power_of_two(memory // frozen_token_bytes(model, longest)), _MOST_TOKENS[kind_of(model.device)])


def power_of_two(count: int) -> int:
    """Round down to a power of two, so that a small change in free memory seldom changes the batches."""
    return 1 << max(count, 1).bit_length() - 1


class SamplerBudget:
    """Decides how many rows to decode at once. A row's size is measured on the model's own key-value cache."""

    def __init__(self, model: LanguageModel, decoding: Decoding, memory: int | None = None) -> None:
        self._model, self._decoding, kind = model, decoding, kind_of(model.device)
        self._most_rows = max(_MOST_ROWS[kind] // decoding.num_beams, 1)
        example = start_decoding(model, model.head, [model.examples()[0].prompt], 1)
        self._cache = example.cache if isinstance(example, CachedDecoder) else None
        self._reads_in_parts = decoding.num_beams == 1 and refills(model)
        # Free memory is read after the example, which has made autocast's copies of the weights.
        share = int(SAMPLER_SHARE[kind] * free_memory(model.device))
        self.memory = share if memory is None else min(memory, share)

    def rows(self, prompt_tokens: int, wanted: int) -> int:
        """How many of `wanted` rows to decode at once, so that they fit even if all reach the length limit."""
        fit = max(min(self.memory // self.row_bytes(prompt_tokens), self._most_rows), 1)
        # Batches of equal size, with no small one at the end.
        batches = 1 if self._reads_in_parts else -(-wanted // fit)
        return min(fit, -(-wanted // batches))

    def passes(self, prompts: list[Ids]) -> Iterator[list[Ids]]:
        """Split new prompts, which come longest first, into groups that are each read in one pass."""
        if not self._reads_in_parts:
            yield prompts
            return
        tokens = frozen_batch_tokens(self._model, len(prompts[0]), self.memory // 8)
        while prompts:
            count = max(tokens // len(prompts[0]), 1)
            yield prompts[:count]
            prompts = prompts[count:]

    def row_bytes(self, prompt_tokens: int) -> int:
        model, decoding = self._model, self._decoding
        copies_of_logits = 10 if decoding.top_p < 1 else 4  # top-p sorts them
        size = 4 * copies_of_logits * model.vocabulary_size
        size += frozen_token_bytes(model, prompt_tokens) * (1 if self._reads_in_parts else prompt_tokens)
        if self._cache is not None:
            size += cache_bytes(self._cache, prompt_tokens, decoding.max_new_tokens)
        # Beam search uses the stock cache, which autocast leaves in float32.
        return size if decoding.num_beams == 1 else 2 * size * decoding.num_beams
