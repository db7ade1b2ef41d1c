"""A fitted reward's own copy of the model from before fine-tuning, so that no score depends on another folder."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor

from ...compute.language_model import LanguageModel
from ...models.copies import frozen_copy

BASE, INITIAL_ADAPTER = "base", "initial_adapter"
_VIEW = ("template", "system_prompt", "chat_template_kwargs", "tools", "max_length")


def save_initial(initial: LanguageModel, folder: Path) -> None:
    module = initial.module
    if isinstance(module, PeftModel):
        module.save_pretrained(folder / INITIAL_ADAPTER)
        module = frozen_copy(module, share_frozen=True)
        module = module.get_base_model() if initial.has_virtual_tokens else module.unload()
    module.save_pretrained(folder / BASE)
    initial.encoder.tokenizer.save_pretrained(folder)


def take_view(saved: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """How the reward reads a row: as it was saved, but for the settings that this takes out of `kwargs`."""
    return {name: kwargs.pop(name, saved.get(name)) for name in _VIEW}


def digest(tensors: Iterable[Tensor]) -> str:
    return hashlib.blake2b(b"".join(tensor.numpy().tobytes() for tensor in tensors), digest_size=4).hexdigest()
