"""The base class of rewards that hold a language model. It places the model, pickles it and encodes rows."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from ..compute.language_model import LanguageModel, frozen_model
from ..models.copies import frozen_copy
from ..models.loading import load_frozen, load_tokenizer, require_generative
from ..models.saving import adapter_state, restore_buffers
from ..models.sharding import available_device, fill_from_first_rank, process_device
from ..models.sharing import move, share_base
from ..protocols import Row, Span, Text, Tokens
from ..text.chat_settings import ChatSettings, chat_settings
from ..text.messages import naming_row, template_fields
from .adapters.samples import read_sample, with_policy_settings
from .base import Reward, check_rows, rows_of
from .scoring import Scoring


def open_frozen(model: Any, tokenizer: Any, max_length: int | None, device: Any, loading: Any) -> LanguageModel:
    """Load a model by name with the arguments in `loading`, or copy a model object."""
    if isinstance(model, str | os.PathLike):
        module = load_frozen(model, device, wait=True, **loading)
        tokenizer = tokenizer or load_tokenizer(model, **loading)
        if loading.get("dtype") == "auto":
            restore_buffers(module, model, **loading)
    else:
        require_generative(model)
        fill_from_first_rank(module := frozen_copy(model))
    share_base(module)
    return frozen_model(module, tokenizer, max_length=max_length)


class ModelReward(Reward):
    template: str | None = None
    system_prompt: str | None = None
    _read_only: ClassVar[tuple[str, ...]] = (
        "template",
        "system_prompt",
        "view",
        "chat_template_kwargs",
        "tools",
        "max_length",
    )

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
            if scoring.offload and not self._model.is_offloaded:
                self._model.offload(scoring.device)

    def _placed(self) -> LanguageModel:
        """Return the model on the chosen device, or else on this process's. It moves there at its first use."""
        model = self._model
        if isinstance(model, LanguageModel) and not (model.is_offloaded or model.is_placed):
            device = self._device or (model.device if model.device.type != "cpu" else process_device())
            if device.type != model.device.type or device.index not in (None, model.device.index):
                move(model.module, device)
        return model

    @contextmanager
    def _briefly_placed(self) -> Iterator[None]:
        """Let a constructor run its checks on the device, while the weights stay in host memory for the trainer."""
        model, device = self._model, process_device()
        is_waiting = isinstance(model, LanguageModel) and model.device.type == "cpu" and not model.is_placed
        if is_waiting and self._device is None and device.type != "cpu":
            self._model = copy.copy(model)
            self._model.offload(device)
        try:
            yield
        finally:
            self._model = model

    def _read_chat_with(self, chat_template_kwargs: Any, tools: Any) -> ChatSettings:
        """Stores both settings as JSON values, and returns them as keywords for the chat template."""
        settings = chat_settings(chat_template_kwargs, tools)
        self.chat_template_kwargs = {name: value for name, value in settings.items() if name != "tools"} or None
        self.tools = settings.get("tools")
        return settings

    def _encode(
        self, prompts: Sequence[Text], completions: Sequence[Text], columns: dict[str, Any], locate: bool
    ) -> tuple[list[Row], list[tuple[Tokens, list[Span]]]]:
        """Return the rows, and each row's tokens with their spans. Without `locate`, the spans may be empty."""
        check_rows(prompts, completions)
        encoder = self._model.encoder
        named = template_fields(self.template or "") + template_fields(self.system_prompt or "")
        named += [name for name in ("chat_template_kwargs", "tools") if columns.get(name)]
        rows = with_policy_settings(rows_of(prompts, columns, named), columns, encoder)
        samples = []
        for index, (row, completion) in enumerate(zip(rows, completions, strict=True)):
            with naming_row(index, prompts):
                samples.append(read_sample(encoder, row, completion, locate))
        return rows, samples

    def _checksums(self) -> Sequence[str]:
        module = getattr(self._model, "module", None)  # a served model has none
        adapters = [] if module is None else [str(module.dtype), repr(adapter_state(module))]
        return [self._model.checksum, self._model.encoder.checksum, *adapters]

    def _save_weights(self, folder: Path) -> None:
        self._model.save_pretrained(folder)

    def __copy__(self) -> Self:
        """A shallow copy shares the model. The default would call `__getstate__`, which copies it to the CPU."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the model on the CPU, because the process that receives it may have no GPU."""
        if not isinstance(self._model, LanguageModel):  # it is on a server
            return vars(self)
        model = copy.copy(self._model)
        model.autocast = model.offload_device = model.working_device = None
        model.is_offloaded = False
        if model.device.type != "cpu":
            model.module = frozen_copy(model.module, device=torch.device("cpu"))
        return vars(self) | {"_model": model, "_device": self._device if model.module is self._model.module else None}
