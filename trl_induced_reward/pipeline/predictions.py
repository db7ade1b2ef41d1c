"""A saved model's outputs for some rows."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate import PartialState

from ..data.layouts import Row
from ..models.encoding import Encoder
from ..models.language_model import LanguageModel
from ..models.loading import load_model, load_tokenizer
from ..models.sampling import Decoding
from ..trainers.evaluating import generate
from .tasks import parse_decoding


def open_model(name: str, view: dict[str, Any], loading: dict[str, Any]) -> LanguageModel:
    """`view` holds the encoder's `template`, `system_prompt` and `max_length`."""
    module = load_model(name, **loading).requires_grad_(False).eval()
    device: torch.device = PartialState._shared_state.get("device") or PartialState().device
    return LanguageModel(module.to(device), Encoder(module, load_tokenizer(name, **loading), **view))


def predict(model: LanguageModel, rows: Sequence[Row], decoding: str, max_new_tokens: int) -> list[str]:
    settings: dict[str, Any] = parse_decoding(decoding)
    return [model.encoder.decode(ids) for ids in generate(model, rows, Decoding(max_new_tokens, **settings))]
