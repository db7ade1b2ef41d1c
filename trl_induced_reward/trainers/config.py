"""Settings that all our trainers share."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch

from ..text.chat_settings import ChatSettings, chat_settings
from ..text.views import TemplateView
from ..trl_internals import BaseConfig

logger = logging.getLogger(__name__)

# Settings of the Trainer that do nothing here. Those that would change a result are refused, and the others warn.
_REFUSED = ("auto_find_batch_size", "ignore_data_skip", "include_for_metrics", "batch_eval_metrics", "label_names")
_REFUSED += ("bf16_full_eval", "fp16_full_eval", "average_tokens_across_devices", "eval_do_concat_batches")  # type: ignore[assignment]
_IDLE = ("dataloader_", "eval_accumulation_steps", "eval_use_gather_object", "remove_unused_columns", "length_column")


def setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class TokenTrainerConfig(BaseConfig):
    """TRL's training arguments, with defaults that work on a CPU and on a GPU.

    bf16 is on only where a GPU supports it. If a setting is left at None, the trainer chooses it to suit the run.
    """

    _VALID_DICT_FIELDS = [*BaseConfig._VALID_DICT_FIELDS, "model_init_kwargs", "chat_template_kwargs"]  # noqa: RUF012

    learning_rates: ClassVar[tuple[float, float]] = (1e-4, 3e-4)  # for a small model, without and with an adapter
    t5_factor: ClassVar[float] = 1.0  # multiplies the learning rate for T5, whose weights are unusually large
    least_steps: ClassVar[int] = 1  # these two apply if the number of epochs is not given
    least_epochs: ClassVar[int] = 1

    learning_rate: float | None = setting(
        None, "The peak learning rate. The default depends on the model's size, and on whether it has an adapter."
    )
    max_batch_tokens: int | None = setting(
        None, "The most tokens in one forward pass. By default, as many as fit in memory."
    )
    per_device_train_batch_size: int = setting(16, "The number of completions in a batch on each device.")
    per_device_eval_batch_size: int = setting(
        1024, "The most rows that a device evaluates at once. It takes fewer if they do not fit."
    )
    remove_unused_columns: bool = setting(False, "Templates and rewards may read any column, so none is removed.")
    model_init_kwargs: dict | str | None = setting(
        None, "Arguments for `from_pretrained`, if the model is given by name."
    )
    template: str | None = setting(None, "The policy's prompt template, such as 'paraphrase: {prompt}'.")
    system_prompt: str | None = setting(
        None, "A system message for the policy. It replaces the system message of the prompt."
    )
    chat_template_kwargs: dict | str | None = setting(None, "Arguments for the chat template, such as enable_thinking.")
    tools: Any = setting(
        None, "Functions or their JSON schemas, which the chat template shows. To run them, pass them to the trainer."
    )
    max_length: int | None = setting(
        None, "The most tokens in a prompt and its completion. By default, the model's own limit."
    )
    max_completion_length: int | None = setting(
        None,
        "The most tokens generated for a prompt. By default, 1.5 times the longest reference in the training data, or"
        " 512 if there is none.",
    )
    disable_dropout: bool = setting(False, "Train without dropout.")
    labeled_weight: float = setting(1.0, "The weight of teacher forcing on `labeled_dataset`, where one is given.")
    frozen_dtype: str | None = setting(
        None,
        "The precision of the frozen copies of the policy: 'bfloat16' or 'float16'. By default, the precision of "
        "training.",
    )
    offload_frozen: bool = setting(False, "Keep frozen models in host memory while they are not in use.")

    def __post_init__(self) -> None:
        self.check()
        deepspeed = self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        if not torch.accelerator.is_available() and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not deepspeed:
            self.use_cpu = True  # or Accelerate would run the processes as unrelated jobs
        if self.bf16 is None:  # type: ignore[has-type]
            on_gpu = torch.cuda.is_available() and not self.use_cpu
            self.bf16 = on_gpu and not self.fp16 and torch.cuda.is_bf16_supported(including_emulation=False)
        # TRL would turn checkpointing on. Left at None, it comes on only when one row needs it.
        unset = all(getattr(self, name) is None for name in self._checkpointing_names)
        if unset:
            setattr(self, self._checkpointing_names[0], False)
        super().__post_init__()
        if unset:
            self.set_checkpointing(None)

    @property
    def _checkpointing_names(self) -> list[str]:
        return [name for name in ("activation_checkpointing", "gradient_checkpointing") if hasattr(self, name)]

    @property
    def checkpointing(self) -> bool | None:
        """Activation checkpointing, under either of transformers' names."""
        values = [value for name in self._checkpointing_names if (value := getattr(self, name)) is not None]
        return any(values) if values else None

    def set_checkpointing(self, value: bool | None) -> None:
        self.__dict__.update(dict.fromkeys(self._checkpointing_names, value))

    def fill(self, settings: Mapping[str, Any]) -> None:
        """Write the resolved settings into the trainer's own copy of the config."""
        self.__dict__.update(settings)
        if self.deepspeed_plugin:  # DeepSpeed may have filled in its "auto" learning rates while ours was still None
            for key in ("optimizer.params.lr", "scheduler.params.warmup_max_lr"):
                node, name = self.deepspeed_plugin.hf_ds_config.find_config_node(key)
                if node and node.get(name, "absent") is None:
                    node[name] = self.learning_rate

    @property
    def chat_settings(self) -> ChatSettings:
        return chat_settings(self.chat_template_kwargs, self.tools)

    @property
    def reading(self) -> dict[str, Any]:
        """How the policy reads a row, as the arguments of an induced reward."""
        return {name: getattr(self, name) for name in ("template", "system_prompt", "chat_template_kwargs", "tools")}

    @property
    def completions_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    @property
    def prompts_per_step(self) -> int:
        return self.completions_per_step

    @property
    def own_places(self) -> range:
        """Which of a step's completions this process trains on."""
        size = self.completions_per_step // self.world_size
        return range(self.process_index * size, (self.process_index + 1) * size)

    def warn_of_idle_settings(self) -> None:
        for name in self._changed():
            if name.startswith(_IDLE) and name not in ("dataloader_drop_last", "dataloader_pin_memory"):
                logger.warning(f"{name} has no effect on this trainer, which reads whole rows without a data loader.")

    def _changed(self) -> list[str]:
        return [f.name for f in fields(self) if getattr(self, f.name) not in (f.default, [], None)]

    def check(self) -> None:
        for name in self._changed():
            if name in _REFUSED:
                raise ValueError(f"{name}={getattr(self, name)!r} is not supported by this trainer. Leave it out.")
        self._choose("train_sampling_strategy", "random", "sequential")
        self._require("at least 1", lambda x: x >= 1, "per_device_train_batch_size", "gradient_accumulation_steps")
        self._require("at least 1", lambda x: x >= 1, "max_completion_length", "max_length", "max_batch_tokens")
        self._require("at least 1", lambda x: x >= 1, "per_device_eval_batch_size")
        self._require("0 or more", lambda x: x >= 0, "labeled_weight", "learning_rate")
        self._require("in [0, 1)", lambda x: 0 <= x < 1, "label_smoothing_factor")
        self._choose("frozen_dtype", None, "bfloat16", "float16")
        TemplateView(self.template, self.system_prompt)
        self.tools = self.chat_settings.get("tools")

    def _require(self, wording: str, holds: Any, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and (isinstance(value, str) or not holds(value)):
                raise ValueError(f"{name} must be {wording}, not {value!r}.")

    def _choose(self, name: str, *choices: object) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {getattr(self, name)!r}.")


@dataclass
class GuardedConfig(TokenTrainerConfig):
    """The shared settings, and those of the collapse guard."""

    collapse_guard: str | None = setting(
        None,
        "What to do when outputs degenerate. The default, 'auto', stops the run at a clear collapse. 'stop' stops it "
        "at nearly any warning, 'warn' only warns, and 'off' does not check.",
    )
    probe_steps: int | None = setting(None, "The number of steps between two checks of the policy's greedy outputs.")
    probe_size: int | None = setting(None, "The number of prompts in each check of the greedy outputs.")

    def check(self) -> None:
        super().check()
        self._require("at least 1", lambda x: x >= 1, "probe_steps", "probe_size")
        self._choose("collapse_guard", None, "auto", "stop", "warn", "off")
