"""One frozen, resolved record of a run. It is all that training it and scoring it read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from transformers.utils import find_adapter_config_file
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..trainers.checkpoints import last_whole_checkpoint
from ..trainers.gold import OfflineGOLDTrainer
from ..trainers.induced_reward import InducedRewardTrainer
from ..trainers.self_training import SelfTrainingTrainer
from ..trainers.synced import SyncedReinforceTrainer
from ..trainers.synced_config import THESIS
from ..trainers.teacher_forcing import TeacherForcingTrainer
from .opening import large_model
from .options import Options, subset
from .settings import LEARNED_REWARDS, RunSettings

TRAINERS: dict[str, Any] = {
    "teacher_forcing": TeacherForcingTrainer,
    "reward": InducedRewardTrainer,
    "gold": OfflineGOLDTrainer,
    "self_training": SelfTrainingTrainer,
    "synced": SyncedReinforceTrainer,
    "thesis": SyncedReinforceTrainer,
}
_SAVING = {"save_steps": 100, "save_total_limit": 1}


@dataclass(frozen=True)
class Stage:
    """A run's description. `config`, `peft_config` and `checkpoint` are for its trainer.

    Attributes:
        kind: Which trainer.
        model: The name or folder that it starts from.
        folder: Where it goes.
        options: Every setting that was given, by the name of its flag.
    """

    kind: str
    model: str
    folder: Path
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", MappingProxyType(dict(self.options)))

    def but(self, **options: Any) -> "Stage":
        return replace(self, options={**self.options, **options})

    @cached_property
    def settings(self) -> RunSettings:
        return RunSettings(**subset(self.options, RunSettings))

    @cached_property
    def config(self) -> Any:
        config_class, preset = TRAINERS[self.kind].config_class, THESIS if self.kind == "thesis" else {}
        quantization = get_quantization_config(self._model_config)
        if quantization and not self.options.get("use_peft") and not self._has_adapter:
            raise ValueError("Quantised weights cannot be trained. Add use_peft, for QLoRA.")
        loading = self.own_loading | ({"quantization_config": quantization} if quantization else {})
        given = {"model_init_kwargs": loading, **subset(self.options, config_class)}
        return config_class(**{**_SAVING, **preset, **given, "output_dir": str(self.folder)})

    @property
    def view(self) -> Options:
        return self._given("template", "system_prompt", "chat_template_kwargs", "tools", "max_length")

    @property
    def loading(self) -> Options:
        """Arguments of `from_pretrained` for any model of the run."""
        return self._given("dtype", "attn_implementation", "trust_remote_code")

    @property
    def reward_loading(self) -> Options:
        """The same for a reward model that is not the policy's."""
        names = ("load_in_4bit", "load_in_8bit", "device_map", "dtype")
        return self.loading | large_model(**{name: getattr(self.settings, f"reward_{name}") for name in names})

    @property
    def reward_models(self) -> list[str]:
        given = self.options.get("reward_model") and self.settings.reward_model
        names = (*(given or ()), *self._given("reward_base_model", "labeler_name_or_path").values())
        return [name for name in names if name not in (None, "start")]

    @property
    def reads(self) -> list[Any]:
        """The names of all that it reads."""
        data = self._given("dataset_name", "completions_file", "unlabeled_dataset_name", "model_name_or_path")
        return [self.model, *self.reward_models, *data.values()]

    @property
    def own_loading(self) -> Options:
        """The same for the policy, which alone has a revision."""
        revision = self.options.get("model_revision")
        return self.loading | ({"revision": revision} if revision else {})

    @property
    def peft_config(self) -> Any:
        """With `use_peft`, the first stage makes an adapter and the second trains it further."""
        return None if self._has_adapter else get_peft_config(self._model_config)

    @property
    def _has_adapter(self) -> bool:
        return bool(os.path.isdir(self.model) and find_adapter_config_file(self.model))

    @property
    def checkpoint(self) -> Any:
        return self.config.resume_from_checkpoint or last_whole_checkpoint(self.folder)

    @property
    def needs_pairs(self) -> bool:
        by_references = self.kind != "self_training" and self.settings.reward not in ("induced", *LEARNED_REWARDS)
        return by_references or self.kind in ("teacher_forcing", "gold")

    @property
    def _model_config(self) -> ModelConfig:
        return ModelConfig(**subset(self.options, ModelConfig))

    def _given(self, *names: str) -> Options:
        return {name: self.options[name] for name in names if self.options.get(name) is not None}
