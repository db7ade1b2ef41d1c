"""Turns a run's options into its trainer's config and its adapter's config."""

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils import find_adapter_config_file
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..synced_reinforce_trainer import SyncedReinforceTrainer
from ..trainers.gold import OfflineGOLDTrainer
from ..trainers.induced_reward import InducedRewardTrainer
from ..trainers.self_training import SelfTrainingTrainer
from ..trainers.synced_config import THESIS
from ..trainers.teacher_forcing import TeacherForcingTrainer
from .settings import Options, policy_loading, subset

TRAINERS: dict[str, Any] = {
    "teacher_forcing": TeacherForcingTrainer,
    "reward": InducedRewardTrainer,
    "gold": OfflineGOLDTrainer,
    "self_training": SelfTrainingTrainer,
    "synced": SyncedReinforceTrainer,
    "thesis": SyncedReinforceTrainer,
}
# These say how the machine runs and logs a trainer. The first stage and a fitted reward use them too.
MACHINE = ("use_cpu", "bf16", "fp16", "activation_checkpointing", "max_batch_tokens")
MACHINE += ("disable_tqdm", "report_to", "logging_steps")  # type: ignore[assignment]
_SAVING = {"save_steps": 100, "save_total_limit": 1}


def trainer_config(kind: str, options: Options, folder: Path) -> Any:
    config_class, preset = TRAINERS[kind].config_class, THESIS if kind == "thesis" else {}
    own = subset(options, config_class) | {"output_dir": str(folder), "model_init_kwargs": model_init_kwargs(options)}
    return config_class(**_SAVING | preset | own)


def model_init_kwargs(options: Options) -> Options:
    if (own := options.get("model_init_kwargs")) is not None:
        return json.loads(own) if isinstance(own, str) else own
    quantization = get_quantization_config(ModelConfig(**subset(options, ModelConfig)))
    return policy_loading(options) | ({"quantization_config": quantization} if quantization else {})


def new_adapter(model: str, options: Options) -> Any:
    """A trainer's `peft_config`. With `use_peft`, the first stage makes an adapter and the second trains it further."""
    if has_adapter(model):
        return None
    config = ModelConfig(**subset(options, ModelConfig))
    if (config.load_in_4bit or config.load_in_8bit) and not config.use_peft:
        raise ValueError("Quantized weights cannot be trained. Add use_peft, for QLoRA.")
    return get_peft_config(config)


def has_adapter(model: str) -> bool:
    return bool(os.path.isdir(model) and find_adapter_config_file(model))
