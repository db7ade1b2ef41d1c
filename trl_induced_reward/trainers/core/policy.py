"""The model to train, from what a user passes to a trainer, and its frozen copies."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import PreTrainedTokenizerBase, set_seed

from ...models.copies import frozen_copy
from ...models.encoding import Encoder
from ...models.language_model import LanguageModel
from ...models.loading import Model, load_model, load_tokenizer, require_generative
from ...samplers.local import LaggedCopy
from ...storage import PathLike
from ...views import TemplateView
from .config import TokenTrainerConfig

logger = logging.getLogger(__name__)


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
    elif loading:
        logger.warning("model_init_kwargs has no effect on a model that is already loaded.")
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


def declare_stops(module: Model, encoder: Encoder) -> None:
    """A plain `generate` must stop where training taught the model to."""
    config = module.generation_config
    declared = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if set(encoder.stop_ids) - set(declared):
        config.eos_token_id = list(encoder.stop_ids)


class Policy:
    def __init__(self, module: Model, tokenizer: Any, args: TokenTrainerConfig, accelerator: Accelerator) -> None:
        plugin = getattr(accelerator.state, "fsdp_plugin", None)
        if plugin is not None and (plugin.fsdp_version != 2 or plugin.cpu_ram_efficient_loading):
            raise ValueError(
                "Use fsdp_version 2 without fsdp_cpu_ram_efficient_loading: examples/accelerate/fsdp2.yaml."
            )
        if (split := accelerator.parallelism_config) is not None and split.non_data_parallel_size > 1:
            raise ValueError("parallelism_config: tensor, context and sequence parallelism are not supported.")
        self._args, self._sharded, self._has_adapter = args, plugin is not None, isinstance(module, PeftModel)
        view = TemplateView(args.template, args.system_prompt)
        self.encoder = Encoder(module, tokenizer, view, args.max_length, args.chat_settings)
        declare_stops(module, self.encoder)
        autocast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
        self.model = LanguageModel(module, self.encoder, autocast)
        if self.model.without_routing:
            logger.warning("output_router_logits has no effect here: the experts' balancing loss is not trained.")
        _ = self.model.packs  # tried now, while the model is whole
        self._whole = LaggedCopy(module, self.frozen(offload=True)) if self._sharded else None

    def frozen(self, device: torch.device | None = None, offload: bool = False) -> LanguageModel:
        """A frozen copy of the policy as it is now, in the precision and the place that the config asks for."""
        args = self._args
        dtype = getattr(torch, args.frozen_dtype) if args.frozen_dtype else None
        if (offload or args.offload_frozen) and not self._has_adapter:  # whose copies share the policy's weights
            copied = self.model.frozen(dtype, torch.device("cpu"))
            copied.rest_on_cpu(device or args.device)
            return copied
        copied = self.model.frozen(dtype, device)
        if self._sharded:
            copied.module.to(device or args.device)
        return copied

    def snapshot(self) -> LanguageModel:
        """A whole frozen copy, also of a policy that has been sharded."""
        if self._whole is None:
            return self.frozen()
        copied = self.readable().frozen()
        copied.module = frozen_copy(copied.module)  # the next sync would change any weights that the two shared
        return copied

    def readable(self) -> LanguageModel:
        """The policy, such that each process can decode with it at its own pace."""
        if self._whole is None:
            return self.model
        self._whole.sync(self.model.module)
        return self._whole.model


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
