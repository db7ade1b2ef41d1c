"""A saved model's outputs for some rows."""

from collections.abc import Sequence
from typing import Any

from ..compute.inference import generate
from ..compute.language_model import LanguageModel, frozen_model
from ..models.loading import load_model, load_tokenizer
from ..models.sharding import process_device
from ..protocols import Decoding, Row
from ..text.chat_settings import chat_settings
from ..text.views import TemplateView
from .tasks import parse_decoding


def open_model(name: str, view: dict[str, Any], loading: dict[str, Any]) -> LanguageModel:
    """`view` may hold a `template`, a `system_prompt`, `chat_template_kwargs`, `tools` and a `max_length`."""
    module = load_model(name, **loading)
    reads = TemplateView(view.get("template"), view.get("system_prompt"))
    model = frozen_model(module, load_tokenizer(name, **loading), max_length=view.get("max_length"))
    if not model.is_placed:
        module.to(process_device())
    return model.with_view(reads, chat_settings(view.get("chat_template_kwargs"), view.get("tools")))


def predict(model: LanguageModel, rows: Sequence[Row], decoding: str, max_new_tokens: int) -> list[str]:
    settings: dict[str, Any] = parse_decoding(decoding)
    return [model.encoder.decode(ids) for ids in generate(model, rows, Decoding(max_new_tokens, **settings))]
