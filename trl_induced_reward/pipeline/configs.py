"""A run's options as the arguments of its trainer and of `from_pretrained`."""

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
from .options import Options, given, subset

TRAINERS: dict[str, Any] = {
    "teacher_forcing": TeacherForcingTrainer,
    "reward": InducedRewardTrainer,
    "gold": OfflineGOLDTrainer,
    "self_training": SelfTrainingTrainer,
    "synced": SyncedReinforceTrainer,
    "thesis": SyncedReinforceTrainer,
}
READING = ("template", "system_prompt", "chat_template_kwargs", "tools", "max_length")  # how a model reads a row
LOADING = ("dtype", "attn_implementation", "trust_remote_code")  # for any model of the run
# How the machine runs and logs a trainer, which the first stage and a fitted reward share with the second stage.
MACHINE = ("use_cpu", "bf16", "fp16", "activation_checkpointing", "max_batch_tokens")
MACHINE += ("disable_tqdm", "report_to", "logging_steps")  # type: ignore[assignment]
_SAVING = {"save_steps": 100, "save_total_limit": 1}


def trainer_config(kind: str, options: Options, folder: Path) -> Any:
    config_class, preset = TRAINERS[kind].config_class, THESIS if kind == "thesis" else {}
    loading = policy_loading(options)
    if quantization := get_quantization_config(ModelConfig(**subset(options, ModelConfig))):
        loading["quantization_config"] = quantization
    defaults = {**_SAVING, **preset, "model_init_kwargs": loading}
    return config_class(**defaults | subset(options, config_class) | {"output_dir": str(folder)})


def policy_loading(options: Options) -> Options:
    """Arguments of `from_pretrained` for the policy, which alone has a revision."""
    revision = options.get("model_revision")
    return given(options, *LOADING) | ({"revision": revision} if revision else {})


def new_adapter(model: str, options: Options) -> Any:
    """A trainer's `peft_config`. With `use_peft`, the first stage makes an adapter and the second trains it further."""
    if has_adapter(model):
        return None
    config = ModelConfig(**subset(options, ModelConfig))
    if (config.load_in_4bit or config.load_in_8bit) and not config.use_peft:
        raise ValueError("Quantised weights cannot be trained. Add use_peft, for QLoRA.")
    return get_peft_config(config)


def has_adapter(model: str) -> bool:
    return bool(os.path.isdir(model) and find_adapter_config_file(model))
