"""Prepares the model that a trainer trains, and makes its frozen copies."""

import copy
import logging
import os
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from peft import PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedTokenizerBase, set_seed

from ..compute.experts import require_usual_balancing
from ..compute.language_model import LanguageModel
from ..models.copies import copy_types
from ..models.loading import (
    Model,
    base_of,
    drop_default_kernels,
    is_adapter,
    is_text_only,
    load_model,
    load_tokenizer,
    require_generative,
)
from ..models.offloading import fits
from ..models.saving import keep_base
from ..models.sharding import BorrowedBase, fill_from_first_rank
from ..rollouts.local import LaggedCopy
from ..storage.files import PathLike
from ..text.encoding import Encoder
from ..text.views import TemplateView
from .checkpoints import last_whole_checkpoint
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
    by_name = isinstance(model, str | os.PathLike)
    if isinstance(model, str | os.PathLike):
        if args.device.type != "cpu" and (peft_config is not None or is_adapter(model, **loading)):
            loading = {"dtype": "auto", **loading}  # the base is frozen, so it keeps its checkpoint's precision
        # A run that began on a multimodal checkpoint's language model alone resumes under the same names.
        last = last_whole_checkpoint(args.output_dir)
        text_only = last is not None and is_text_only(last)
        model, tokenizer = load_model(model, text_only, **loading), tokenizer or load_tokenizer(model, **loading)
    else:
        require_generative(model)
        fill_from_first_rank(model)
        drop_default_kernels(model)
        if loading:
            logger.warning("model_init_kwargs has no effect on a model that is already loaded.")
    module: Any = model
    tokenizer = tokenizer or load_tokenizer(module.config._name_or_path, **loading)
    if peft_config is not None:
        if isinstance(module, PeftModel):
            raise ValueError("The model already has an adapter. Leave out peft_config to train that one further.")
        peft_config = copy.deepcopy(peft_config)  # PEFT writes to it
        # TRL's scripts ask for CAUSAL_LM whatever the model is.
        peft_config.task_type = "SEQ_2_SEQ_LM" if module.config.is_encoder_decoder else "CAUSAL_LM"
        module = get_peft_model(module, peft_config, revision=loading.get("revision"))
        require_generative(module)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ValueError("No weight of the model requires a gradient. Load an adapter with is_trainable=True.")
    if isinstance(module, PeftModel) and module.active_peft_config.peft_type == "PVERA":
        raise ValueError("A PVERA adapter draws noise while it trains, so its samples' probabilities are unknown.")
    require_usual_balancing(base_of(module))
    keep_base(module, args.output_dir, tokenizer, by_name, args.should_save)
    if not args.deepspeed_plugin:  # DeepSpeed keeps its own float32 copy
        _train_in_float32(module, autocasts=args.bf16 or args.fp16)
    return module, tokenizer


def _train_in_float32(module: Model, autocasts: bool) -> None:
    """Hold the trained weights in float32. bfloat16 would lose small updates, and float16 overflows in Adam."""
    halved = [w for w in module.parameters() if type(w) is nn.Parameter and w.dtype in (torch.bfloat16, torch.float16)]
    if any(weight.requires_grad for weight in halved):
        logger.warning("The weights that train are held in float32, since half precision would lose small updates.")
        for weight in halved:
            if weight.requires_grad or not autocasts:  # without autocast, all layers must have the same dtype
                weight.data = weight.data.float()


def require_same_names(module: Model, checkpoint: PathLike) -> None:
    """Refuse a checkpoint of a multimodal model's language model alone. The Trainer would load nothing from it."""
    if hasattr(module.config, "text_config") and is_text_only(checkpoint):
        raise ValueError(
            f"Cannot resume {checkpoint}: it trained the language model alone. Resume it in its own output_dir, "
            "or give the model as AutoModelForCausalLM.from_pretrained loads it."
        )


def declare_stops(module: Model, encoder: Encoder) -> None:
    """Add the stop tokens to the generation config, so that `generate` stops where the model was trained to."""
    config = module.generation_config
    declared = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if set(encoder.stop_ids) - set(declared):
        config.eos_token_id = list(encoder.stop_ids)


class Policy:
    """The model in training. Under FSDP and ZeRO-3, generation and scoring use an unsharded copy of it."""

    def __init__(self, module: Model, tokenizer: Any, args: TokenTrainerConfig, accelerator: Accelerator) -> None:
        self._args, self._sharded = args, _shards(accelerator, module)
        view = TemplateView(args.template, args.system_prompt)
        self.encoder = Encoder(module, tokenizer, view, args.max_length, args.chat_settings)
        declare_stops(module, self.encoder)
        autocast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
        self.model = LanguageModel(module, self.encoder, autocast)
        self.model.as_sampled = True
        self._frozen_dtype = getattr(torch, args.frozen_dtype) if args.frozen_dtype else None
        self._shares_base = isinstance(module, PeftModel)  # whether the frozen copies use the policy's base weights
        self._base: BorrowedBase | None = None
        if self._sharded:  # FSDP or DeepSpeed places it later, and may offload it
            self.model.working_device = args.device
            types = copy_types(module, None, autocast)
            size = sum(weight.numel() * types[name].itemsize for name, weight in module.named_parameters())
            self._shares_base &= self.model.is_placed or all(gather_object([fits(size, args.device)]))
            self._base = BorrowedBase(module, args.device, types) if self._shares_base else None
        elif args.deepspeed_plugin and not self.model.is_placed:
            module.to(args.device)
        if getattr(self.model.base, "use_kernels", False):
            # The user asked for kernels. transformers would add them only after the copies are made.
            self.model.base.set_use_kernels(True)
        self._whole = LaggedCopy(module, self.frozen(offload=True)) if self._sharded else None
        self.copies_need_base = False  # whether sampling or scoring needs `gather_base`
        # The self-checks run now, on an unsharded copy, because one process cannot run a sharded model alone.
        readable = self.readable()
        readable.try_fast_paths()
        if args.disable_dropout:
            readable.require_same_in_training()

    def frozen(self, device: torch.device | None = None, offload: bool = False, rounded: bool = True) -> LanguageModel:
        """Return a frozen copy of the current policy, in the precision and on the device that the config asks for.

        With `rounded`, its matrices are cast once to autocast's type. Turn that off for a copy that will be saved.
        """
        args, device, dtype = self._args, device or self.model.working_device, self._frozen_dtype
        autocast = self.model.autocast if dtype is None and rounded else None
        needs_exact_base = self._base is not None and self._base.is_rounded and not rounded
        if needs_exact_base or ((offload or args.offload_frozen) and not self._shares_base):
            copied = self.model.frozen(dtype, torch.device("cpu"), share=False, autocast=autocast)
            copied.offload(device or args.device)
            return copied
        if self._base is None or device != args.device:
            return self.model.frozen(dtype, device, share=not self._sharded, autocast=autocast)
        self.gather_base()
        copied = self.model.frozen(dtype, device, autocast=autocast, stand_ins=self._base.stand_ins)
        copied.is_offloaded = self.copies_need_base = True
        return copied

    def gather_base(self) -> None:
        """Give the frozen copies their base weights until the next update. All processes must call it."""
        if self._base:
            self._base.gather()

    def release_base(self) -> None:
        if self._base:
            self._base.release()

    def readable(self) -> LanguageModel:
        """Return the policy in a form that each process can decode with alone. All processes must call it."""
        if self._whole is None:
            return self.model
        self.gather_base()
        self._whole.sync(self.model.module)
        return self._whole.model


def _shards(accelerator: Accelerator, module: Model) -> bool:
    fsdp, deepspeed = getattr(accelerator.state, "fsdp_plugin", None), accelerator.state.deepspeed_plugin
    if fsdp is not None and fsdp.fsdp_version != 2:
        raise ValueError("FSDP1 is not supported. Use fsdp_version 2: examples/accelerate/fsdp2.yaml.")
    if (split := accelerator.parallelism_config) is not None and split.non_data_parallel_size > 1:
        raise ValueError("parallelism_config: tensor, context and sequence parallelism are not supported.")
    if deepspeed and deepspeed.hf_ds_config.get_value("tensor_parallel.autotp_size", 0) > 1:
        raise ValueError("DeepSpeed's tensor parallelism is not supported.")
    if not (deepspeed and deepspeed.zero_stage == 3):
        return fsdp is not None
    if getattr(module, "is_quantized", False):
        raise ValueError("ZeRO-3 cannot share a quantised model with its frozen copies. Use ZeRO-2, FSDP2 or DDP.")
    if not deepspeed.hf_ds_config.get_value("zero_optimization.stage3_gather_16bit_weights_on_model_save"):
        raise ValueError("ZeRO-3 would save no model. Set zero3_save_16bit_model: examples/accelerate/zero3.yaml.")
    return True
