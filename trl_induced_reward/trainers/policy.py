"""The model to train, from what a user passes to a trainer, made ready for Accelerate."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import PreTrainedTokenizerBase, set_seed

from ..models.loading import Model, load_model, load_tokenizer, require_generative
from ..storage import PathLike
from .config import TokenTrainerConfig


def prepare_policy(
    model: Model | PathLike,
    tokenizer: PreTrainedTokenizerBase | None,
    peft_config: PeftConfig | None,
    args: TokenTrainerConfig,
) -> tuple[Model, PreTrainedTokenizerBase]:
    set_seed(args.seed)  # before an adapter is initialised
    loading: dict[str, Any] = args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {}
    if isinstance(model, str | os.PathLike):
        model, tokenizer = load_model(model, **loading), tokenizer or load_tokenizer(model, **loading)
    require_generative(model)
    module: Any = model
    tokenizer = tokenizer or load_tokenizer(module.config._name_or_path, **loading)
    if peft_config is not None:
        if isinstance(module, PeftModel):
            raise ValueError("The model already has an adapter. Leave out peft_config to train that one further.")
        # TRL's scripts ask for CAUSAL_LM whatever the model is.
        peft_config.task_type = "SEQ_2_SEQ_LM" if module.config.is_encoder_decoder else "CAUSAL_LM"
        module = get_peft_model(module, peft_config)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ValueError("No weight of the model requires a gradient. Load an adapter with is_trainable=True.")
    return module, tokenizer


def autocast_dtype(mixed_precision: str) -> torch.dtype | None:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision)


def check_sharding(plugin: Any) -> None:
    if plugin is not None and (plugin.fsdp_version != 2 or plugin.cpu_ram_efficient_loading):
        raise ValueError("Use fsdp_version 2 without fsdp_cpu_ram_efficient_loading: examples/accelerate/fsdp2.yaml.")


@contextmanager
def embeddings_in_root(model: Model) -> Iterator[None]:
    """Hide an encoder-decoder's embeddings while Accelerate shards it, so that they stay in FSDP's root group.

    Accelerate would group two of the four modules that share them, which FSDP2 refuses.
    """
    hidden = ("get_input_embeddings", "get_output_embeddings") if model.config.is_encoder_decoder else ()
    vars(model).update(dict.fromkeys(hidden, lambda: None))
    try:
        yield
    finally:
        for name in hidden:
            del vars(model)[name]
