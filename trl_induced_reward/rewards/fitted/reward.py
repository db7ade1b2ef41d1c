"""The reward that `InducedRewardTrainer` makes, and its files."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...compute.language_model import LanguageModel, frozen_model
from ...models.copies import frozen_copy
from ...models.loading import load_model, load_tokenizer
from ...text.chat_settings import chat_settings
from ...text.views import TemplateView
from ..base import Reward, fingerprint
from ..teacher.induced import InducedRewardModel
from .ratio import RatioReward, refuse_single_model_settings
from .resemblance import Norms, Resemblance

_READOUT_FILE = "readout.safetensors"
_BASE, _INITIAL_ADAPTER = "base", "initial_adapter"


class FittedReward(RatioReward):
    """A share of the tuned model's ratio to the initial one, plus the resemblance to the demonstrations."""

    def __init__(
        self,
        tuned: LanguageModel,
        initial: LanguageModel,
        weights: Tensor,
        norms: Norms,
        ratio_weight: float,
        view: dict[str, Any],
        device: Any = None,
    ) -> None:
        super().__init__(*(InducedRewardModel(model, **view, device=device) for model in (tuned, initial)))
        self.__name__, self.ratio_weight, self._view = "fitted", ratio_weight, view
        self._tuned, self._initial = tuned, initial
        reader = initial.with_view(
            TemplateView(view["template"], view["system_prompt"]),
            chat_settings(view.get("chat_template_kwargs"), view.get("tools")),
        )
        self._resemblance = Resemblance(reader, weights, norms, device)
        self._terms = [(ratio_weight, self.tuned), (-ratio_weight, self.base), (1.0, self._resemblance)]

    @property
    def truncated_prompts(self) -> int:
        return self.tuned.truncated_prompts

    def _parts(self) -> tuple[()]:
        return ()  # they share weights, so they are saved together

    def _identity(self) -> object:
        return [fingerprint(reward) for _, reward in self._terms]

    def _settings(self) -> dict[str, Any]:
        return {
            "norms": asdict(self._resemblance.norms),
            "ratio_weight": self.ratio_weight,
            "view": self._view,
            "adapter": isinstance(self._initial.module, PeftModel),
        }

    def _save_weights(self, folder: Path) -> None:
        """The folder is the tuned model's. It holds the initial one too, so that no score depends on another folder."""
        tuned, initial = self._tuned.module, self._initial.module
        tuned.save_pretrained(folder)
        if isinstance(initial, PeftModel):
            initial.save_pretrained(folder / _INITIAL_ADAPTER)
            initial = frozen_copy(initial, share_frozen=True)
            initial = initial.get_base_model() if self._initial.has_virtual_tokens else initial.unload()
        initial.save_pretrained(folder / _BASE)
        self._initial.encoder.tokenizer.save_pretrained(folder)
        save_file({"weights": self._resemblance.weights}, folder / _READOUT_FILE)

    @classmethod
    def _restore(cls, folder: Path, parts: list[Any], settings: dict[str, Any], **kwargs: Any) -> Reward:
        refuse_single_model_settings(kwargs)
        view, device = (
            {
                name: kwargs.pop(name, value)
                for name, value in ({"chat_template_kwargs": None, "tools": None} | settings["view"]).items()
            },
            kwargs.pop("device", None),
        )
        base = load_model(folder / _BASE, **kwargs).requires_grad_(False)
        if settings["adapter"]:
            adapters = (folder, folder / _INITIAL_ADAPTER)
            modules = [PeftModel.from_pretrained(frozen_copy(base, share_frozen=True), path) for path in adapters]
        else:
            modules = [load_model(folder, **kwargs), base]
        tuned, initial = (frozen_model(m, load_tokenizer(folder, **kwargs), None, view["max_length"]) for m in modules)
        weights, norms = load_file(folder / _READOUT_FILE)["weights"], Norms(**settings["norms"])
        return cls(tuned, initial, weights, norms, settings["ratio_weight"], view, device)
