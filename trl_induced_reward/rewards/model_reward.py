"""What rewards that hold a language model share: placing it, pickling it, and reading TRL's rows for it."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from ..compute.language_model import LanguageModel
from ..models.copies import frozen_copy
from ..models.sharding import available_device, process_device
from ..protocols import Row, Span, Text, Tokens
from ..text.chat_settings import ChatSettings, chat_settings
from ..text.messages import template_fields
from .adapters.samples import read_sample, with_policy_settings
from .base import Reward, check_rows, rows_of
from .scoring import Scoring


class ModelReward(Reward):
    template: str | None = None
    system_prompt: str | None = None
    _read_only = ("template", "system_prompt", "view", "chat_template_kwargs", "tools", "max_length")

    def __init__(self, name: str, model: Any, device: str | torch.device | None) -> None:
        super().__init__(name)
        self._model: LanguageModel = model
        self._device = None if device is None else available_device(device)

    @property
    def truncated_prompts(self) -> int:
        """How many prompts have been cut to fit the model."""
        return self._model.encoder.truncated_prompts

    @property
    def language_model(self) -> LanguageModel:
        return self._placed()

    def _place(self, scoring: Scoring) -> None:
        if self._device is None:
            self._device = scoring.device
            if scoring.offload and not self._model.comes_and_goes:
                self._model.rest_on_cpu(scoring.device)

    def _placed(self) -> LanguageModel:
        """The model on the device asked for, or else this process's. Decided late, when a trainer has chosen it."""
        model = self._model
        if not (model.comes_and_goes or model.is_placed):
            device = self._device or (model.device if model.device.type != "cpu" else process_device())
            if device.type != model.device.type or device.index not in (None, model.device.index):
                model.module.to(device)
        return model

    def _read_chat_with(self, chat_template_kwargs: Any, tools: Any) -> ChatSettings:
        """Keeps the two in the form in which they are saved."""
        settings = chat_settings(chat_template_kwargs, tools)
        self.chat_template_kwargs = {name: value for name, value in settings.items() if name != "tools"} or None
        self.tools = settings.get("tools")
        return settings

    def _encode(
        self, prompts: Sequence[Text], completions: Sequence[Text], columns: dict[str, Any], locate: bool
    ) -> tuple[list[Row], list[tuple[Tokens, list[Span]]]]:
        """The rows, and each one's tokens with their spans. Without `locate`, spans may be left out."""
        check_rows(prompts, completions)
        encoder = self._model.encoder
        named = template_fields(self.template or "") + template_fields(self.system_prompt or "")
        named += [name for name in ("chat_template_kwargs", "tools") if columns.get(name)]
        rows = with_policy_settings(rows_of(prompts, columns, named), columns, encoder)
        return rows, [read_sample(encoder, row, text, locate) for row, text in zip(rows, completions, strict=True)]

    def _checksums(self) -> Sequence[str]:
        return [self._model.checksum, self._model.encoder.checksum]

    def _save_weights(self, folder: Path) -> None:
        """An adapter is merged where it can be, so that the saved reward does not depend on its base model."""
        module = self._model.module
        if isinstance(module, PeftModel) and not self._model.has_virtual_tokens:
            if getattr(module, "is_quantized", False):
                raise ValueError("Merging an adapter into quantised weights would change its scores. Keep the adapter.")
            module = frozen_copy(module).merge_and_unload()
        module.save_pretrained(folder)
        self._model.encoder.tokenizer.save_pretrained(folder)

    def __getstate__(self) -> dict[str, Any]:
        """Pickled on the CPU, because the process that receives it may see no GPU."""
        model = copy.copy(self._model)
        model.autocast = model.resting_device = model.working_device = None
        model.comes_and_goes = False
        if model.device.type != "cpu":
            model.module = frozen_copy(model.module, device=torch.device("cpu"))
        return {
            **self.__dict__,
            "_model": model,
            "_device": self._device if model.module is self._model.module else None,
        }
