"""Loads and scores a reward from demonstrations that was saved in format 2. No trainer makes this kind."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...compute.language_model import LanguageModel, frozen_model
from ...induced_reward_model import InducedRewardModel
from ...models.copies import frozen_copy
from ...models.loading import load_model, load_tokenizer
from ...protocols import Text, Tokens
from ...text.chat_settings import chat_settings
from ...text.messages import repeats
from ...text.views import TemplateView
from ..base import Reward, TokenCredit, fingerprint
from ..model_reward import ModelReward
from .features import read
from .ratio import RatioReward, refuse_single_model_settings

SPREAD, SOFTNESS, SLOPE_BEYOND = 3.0, 1.5, 0.25  # the probe's scale, and how it flattens at `Norms.level`
REPEAT_COST, REPEAT_LENGTH = 0.25, 3
_READOUT_FILE, BASE, INITIAL_ADAPTER = "readout.safetensors", "base", "initial_adapter"


@dataclass(frozen=True)
class Norms:
    """Statistics of the training data, against which a completion is measured."""

    offset: float  # the probe's mean output on the samples
    level: float  # its mean output on the demonstrations, minus `offset`
    length: float  # the demonstrations' median length, in tokens
    least_gain: float  # the 10th percentile of how much likelier the prompt makes a demonstration, in nats
    shortfall_cost: float  # the penalty for each nat below `least_gain`
    most_repeats: float  # the 75th percentile of the share of a demonstration's tokens that are repeats


class Resemblance(ModelReward):
    """A linear probe of the model's hidden states, minus penalties for ignoring the prompt and for repetition."""

    def __init__(self, model: LanguageModel, weights: Tensor, norms: Norms, device: Any = None) -> None:
        super().__init__("resemblance", model, device)
        self.weights, self.norms = weights, norms

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[TokenCredit]:
        rows, located = self._encode(prompts, completions, columns, locate=True)
        readings = read(self._placed(), [(row, tokens) for row, (tokens, _) in zip(rows, located, strict=True)])
        return [
            TokenCredit(self._credits(reading.states, reading.gains.double(), tokens).tolist(), spans)
            for reading, (tokens, spans) in zip(readings, located, strict=True)
        ]

    def _credits(self, states: Tensor, gains: Tensor, tokens: Tokens) -> Tensor:
        """The probe is averaged over the tokens, so length earns nothing. A short completion gets only a part of it."""
        norms, count = self.norms, len(tokens.completion)
        readings = states[1:] @ self.weights - norms.offset
        so_far = SPREAD * F.pad(readings, (1, 1)).double().cumsum(0) / max(count - 1, norms.length, 1)
        credits = (so_far - (1 - SLOPE_BEYOND) * F.softplus(so_far - SPREAD * norms.level, beta=1 / SOFTNESS)).diff()
        repeated = torch.tensor(repeats(tokens.completion, REPEAT_LENGTH))
        excess = repeated * (repeated.cumsum(0) - norms.most_repeats * count).clamp(0, 1)
        return (
            credits
            - REPEAT_COST * excess
            - norms.shortfall_cost * (norms.least_gain - gains.sum()).clamp(min=0) / count
        )


class FittedReward(RatioReward):
    """The weighted log-ratio of the tuned model to the initial model, plus the resemblance to the demonstrations."""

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
        return ()  # the terms share weights, so they are saved together

    def _checksums(self) -> Sequence[str]:
        return [fingerprint(reward) for _, reward in self._terms] + [str(self._resemblance.weights.tolist())]

    def _settings(self) -> dict[str, Any]:
        return {
            "norms": asdict(self._resemblance.norms),
            "ratio_weight": self.ratio_weight,
            "view": self._view,
            "adapter": isinstance(self._initial.module, PeftModel),
        }

    def _save_weights(self, folder: Path) -> None:
        self._tuned.module.save_pretrained(folder)
        if isinstance(initial := self._initial.module, PeftModel):
            initial.save_pretrained(folder / INITIAL_ADAPTER)
            initial = frozen_copy(initial, share_frozen=True)
            initial = initial.get_base_model() if self._initial.has_virtual_tokens else initial.unload()
        initial.save_pretrained(folder / BASE)
        self._initial.encoder.tokenizer.save_pretrained(folder)
        save_file({"weights": self._resemblance.weights}, folder / _READOUT_FILE)

    @classmethod
    def _restore(cls, folder: Path, parts: list[Any], settings: dict[str, Any], **kwargs: Any) -> Reward:
        refuse_single_model_settings(kwargs)
        saved, device = {"chat_template_kwargs": None, "tools": None} | settings["view"], kwargs.pop("device", None)
        view = {name: kwargs.pop(name, value) for name, value in saved.items()}
        base = load_model(folder / BASE, **kwargs).requires_grad_(False)
        if settings["adapter"]:
            adapters = (folder, folder / INITIAL_ADAPTER)
            modules = [PeftModel.from_pretrained(frozen_copy(base, share_frozen=True), path) for path in adapters]
        else:
            modules = [load_model(folder, **kwargs), base]
        tuned, initial = (frozen_model(m, load_tokenizer(folder, **kwargs), None, view["max_length"]) for m in modules)
        weights, norms = load_file(folder / _READOUT_FILE)["weights"], Norms(**settings["norms"])
        return cls(tuned, initial, weights, norms, settings["ratio_weight"], view, device)
