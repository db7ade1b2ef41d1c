"""Loads models, adapters and tokenizers by name or folder, and refuses models that cannot generate text."""

import json
import logging
import os
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from accelerate.utils import patch_environment
from peft import PeftConfig, PeftModel, PeftType, load_peft_weights
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file, find_adapter_config_file

from ..storage.files import PathLike
from .sharding import available_device, lacks_bfloat16, loading_whole, process_device

logger = logging.getLogger(__name__)

Model: TypeAlias = PreTrainedModel | PeftModel

_HUB_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
# transformers lists these among its language models, but they give no next-token probabilities for text alone.
_NOT_FOR_TEXT = (
    *("moshi", "musicgen", "musicgen_melody", "voxtral_realtime"),  # read or write sound
    *("gemma4_assistant", "gemma4_unified_assistant"),  # draft for another model
    *("prophetnet", "xlnet"),  # predict differently by what follows
)
_UNSUPPORTED_ADAPTERS = {
    "LILY": "its router averages over later tokens and other rows",
    "MULTITASK_PROMPT_TUNING": "it needs a task for each row",
    "POLY": "it needs a task for each row",
    "SHADOW": "it runs a second model beside the base",
    "XLORA": "it weighs its adapters in a forward pass of its own",
}
# PEFT only warns when an adapter's weights are missing or left over. Its spare copies of resized embeddings are
# harmless.
_MISMATCH = r".*(missing adapter keys|unexpected adapter keys.*'base_model(?![^']*(modules_to_save|original_module)))"
_SERVING_FORMATS = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}  # no gradient passes through them


def hub_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in _HUB_ARGUMENTS if kwargs.get(name) is not None}


def load_model(name: PathLike, text_only: bool = False, **kwargs: Any) -> Model:
    """Load a causal or encoder-decoder model to train, or an adapter on one. The default `dtype` is float32.

    With `text_only`, a multimodal checkpoint gives its language model alone, if transformers can load that.
    """
    return _load(os.fspath(name), trains=True, text_only=text_only, **{"dtype": "float32", **kwargs})


def load_frozen(name: PathLike, device: str | torch.device | None = None, wait: bool = False, **kwargs: Any) -> Model:
    """Load a model that will not train onto `device`, or else onto this process's device.

    For an accelerator, the model keeps its checkpoint's precision or quantisation. For a CPU it is loaded in float32,
    which is faster there. `dtype` and `device_map` override both choices.

    With `wait` and no `device`, the weights stay in host memory, so that a trainer can still offload them or choose
    another device. A quantised model and a model with Hub kernels never wait, because they are built for one device.
    """
    place = process_device() if device is None else available_device(device)
    given = {key: value for key, value in kwargs.items() if value is not None}
    defaults: dict[str, Any] = {"dtype": "float32" if place.type == "cpu" else "auto"}
    if not wait or device is not None or asks_for_kernels(given):
        defaults["device_map"] = {"": place}
    return _load(os.fspath(name), trains=False, **(defaults | given)).requires_grad_(False).eval()


def from_pretrained(model_class: Any, name: PathLike, **kwargs: Any) -> Any:
    """Load a whole model, without Hub kernels unless `kwargs` ask for them.

    By default transformers downloads compiled kernels for a model on a GPU. That fails offline, and the kernels cannot
    run in a copy of the model on the CPU.
    """
    with loading_whole():
        return model_class.from_pretrained(name, **kwargs | {"use_kernels": asks_for_kernels(kwargs)})


def asks_for_kernels(loading: Mapping[str, Any]) -> bool:
    return bool(loading.get("kernel_config") if loading.get("use_kernels") is None else loading["use_kernels"])


def drop_kernels(model: Model) -> None:
    """Return a model to PyTorch's own layers. transformers then downloads no kernels when `train()` is called."""
    if getattr(base := base_of(model), "use_kernels", False):
        base.use_kernels = False


def drop_default_kernels(policy: Model) -> None:
    """Remove the kernels that transformers turned on unasked. A policy must compute as its copies on the CPU do."""
    base = base_of(policy)
    if getattr(base, "kernel_config", None) is None:
        if getattr(base, "use_kernels", False) and base.device.type != "cpu":
            logger.warning(
                "The policy trains without its Hub kernels. To keep them, pass the model by name and set "
                "model_init_kwargs={'use_kernels': True}."
            )
        drop_kernels(policy)


def loading_without_kernels(loading: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Within the block, other libraries load models without Hub kernels, unless `loading` asks for one."""
    asked = asks_for_kernels(loading) or "/" in str(loading.get("attn_implementation"))
    return nullcontext() if asked else patch_environment(use_hub_kernels="0")


def require_folder(name: PathLike) -> None:
    """Raise a FileNotFoundError if the name can only mean a local folder, and that folder is missing."""
    text, parent = os.fspath(name), os.path.dirname(name)
    local = text.startswith((".", "/", "~")) or text.count("/") > 1
    if not os.path.isdir(text) and (local or (os.path.isdir(parent) and not _is_on_hub(text))):
        raise FileNotFoundError(f"There is no model folder {text}.")


def _is_on_hub(name: str) -> bool:
    with suppress(OSError):
        return any(find_file(name, file) for file in ("config.json", "adapter_config.json"))
    return False


def is_adapter(name: PathLike, **kwargs: Any) -> bool:
    require_folder(name)
    return find_adapter_config_file(os.fspath(name), **hub_arguments(kwargs)) is not None


def _load(name: str, trains: bool, text_only: bool = False, **kwargs: Any) -> Model:
    kwargs = {"trust_remote_code": False, **kwargs}
    kwargs["dtype"] = kwargs.pop("torch_dtype", None) or kwargs["dtype"]
    if is_adapter(name, **kwargs):
        return _load_adapter(name, trains, **kwargs)
    try:
        config = AutoConfig.from_pretrained(
            name, trust_remote_code=kwargs["trust_remote_code"], **hub_arguments(kwargs)
        )
    except OSError as error:
        if os.path.isdir(name):
            raise
        raise OSError(f"There is no model folder {name}, and the Hub does not give such a model: {error}") from error
    stored = getattr(config, "quantization_config", None) or {}
    if trains and stored.get("quant_method") in _SERVING_FORMATS and not kwargs.get("quantization_config"):
        kwargs["quantization_config"] = _SERVING_FORMATS[stored["quant_method"]](dequantize=True)
    elif (stored or kwargs.get("quantization_config")) and not kwargs.get("device_map"):
        kwargs["device_map"] = {"": process_device()}  # quantised weights are made where they will stay
    if kwargs["dtype"] == "auto" and config.dtype == torch.bfloat16 and lacks_bfloat16(process_device()):
        # No fused attention kernel takes bfloat16 on such a GPU, and float16 overflows in some families.
        logger.warning(f"This GPU lacks bfloat16, so {name} is loaded in float32. dtype='float16' halves its memory.")
        kwargs["dtype"] = "float32"
    model = from_pretrained(_auto_class(name, config, text_only), name, **kwargs)
    keep_weights_fixed(model)
    return model


def _auto_class(name: str, config: Any, text_only: bool) -> Any:
    """A multimodal checkpoint loads whole, as in TRL, so that its weights keep the names that vLLM and adapters use."""
    kind, architecture = config.model_type, (config.architectures or [config.model_type])[0]
    causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    if architecture.endswith("Classification") or _writes_no_text(config):
        raise _cannot_serve(f"{name} ({architecture})")
    if causal and (text_only or architecture != multimodal):
        return AutoModelForCausalLM
    if multimodal:
        return AutoModelForImageTextToText
    if kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForSeq2SeqLM
    if hasattr(config, "auto_map"):
        return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    raise _cannot_serve(f"{name} ({architecture})")


def _load_adapter(name: str, trains: bool, **kwargs: Any) -> PeftModel:
    hub = hub_arguments(kwargs)
    require_supported_adapter(config := PeftConfig.from_pretrained(name, **hub))
    base_name, weights = _base_name(name, config), load_peft_weights(name, "cpu", **hub)
    base = _load(base_name, trains, _adapts_text_only(weights), **_for_the_base(kwargs, config))
    _resize_for_added_tokens(base, weights)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _MISMATCH)
        try:
            model = PeftModel.from_pretrained(base, name, is_trainable=trains and not config.is_prompt_learning, **hub)
        except UserWarning as mismatch:
            raise ValueError(f"The adapter {name} does not fit its base {base_name}. {mismatch!s:.400}") from None
    if trains and config.is_prompt_learning:  # which PEFT loads only frozen
        model.prompt_encoder.requires_grad_(True)
    return model


def is_text_only(folder: PathLike) -> bool:
    """Whether a saved model or adapter names its weights as a language model alone does, not as a multimodal one."""
    if is_adapter(folder):
        return _adapts_text_only(load_peft_weights(os.fspath(folder), "cpu"))
    config = Path(folder, "config.json")
    return config.is_file() and "text_config" not in json.loads(config.read_bytes())


def _adapts_text_only(adapter: Mapping[str, Tensor]) -> bool:
    return any(key.startswith("base_model.model.model.layers.") for key in adapter)


def _base_name(name: str, adapter: PeftConfig) -> str:
    """Return the name of an adapter's base. A base that was saved in the adapter's folder moves with that folder."""
    base = adapter.base_model_name_or_path
    if not base or base == name:
        raise ValueError(f"The adapter {name} does not name the model that it was trained on.")
    copied = os.path.join(name, os.path.basename(base))
    return copied if os.path.basename(base).startswith("base-") and os.path.isdir(copied) else base


def _for_the_base(kwargs: dict[str, Any], adapter: PeftConfig) -> dict[str, Any]:
    """Return the arguments that load an adapter's base. The given `revision` and `subfolder` are the adapter's."""
    return {**{key: value for key, value in kwargs.items() if key != "subfolder"}, "revision": adapter.revision}


def _resize_for_added_tokens(base: Model, adapter: Mapping[str, Tensor]) -> None:
    """Resize the base's embeddings if the adapter was trained after `resize_token_embeddings`."""
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    names = [f".{name}." for name, module in base.named_modules(remove_duplicate=False) if module in layers]
    rows = {
        len(x)
        for key, x in adapter.items()
        if any(key.endswith((f"{n}weight", f"{n}base_layer.weight")) for n in names)
    }
    if rows and rows != {len(layers[0].weight)}:
        base.resize_token_embeddings(max(rows), mean_resizing=False)


def load_tokenizer(name: PathLike, **kwargs: Any) -> PreTrainedTokenizerBase:
    """The tokenizer saved with a model. An adapter saved without one uses its base model's."""
    name = os.fspath(name)
    if not name:
        raise ValueError("The model was not loaded by name, so its tokenizer must be passed with it.")
    hub = hub_arguments(kwargs)
    if find_adapter_config_file(name, **hub) and not find_file(name, "tokenizer_config.json", **hub):
        adapter = PeftConfig.from_pretrained(name, **hub)
        name, hub = _base_name(name, adapter), hub_arguments(_for_the_base(hub, adapter))
    return AutoTokenizer.from_pretrained(name, trust_remote_code=kwargs.get("trust_remote_code", False), **hub)


def find_file(name: PathLike, filename: str, **kwargs: Any) -> str | None:
    """The local path of a file that a model's folder or Hub repository may hold."""
    return cached_file(
        os.fspath(name),
        filename,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub_arguments(kwargs),
    )


def base_of(model: Model) -> PreTrainedModel:
    """Return the transformers model inside a PEFT model. It still computes with LoRA's layers."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def require_generative(model: Any) -> None:
    base = base_of(model)
    if not isinstance(base, PreTrainedModel) or not base.can_generate() or _writes_no_text(base.config):
        raise _cannot_serve(type(base).__name__)
    if isinstance(model, PeftModel):
        require_supported_adapter(model.active_peft_config)


def keep_weights_fixed(model: Model) -> None:
    """Stop the layers that rewrite their own weights at the first forward pass in evaluation mode."""
    layer: Any
    for layer in model.modules():
        # On some CPUs bitsandbytes repacks 4-bit weights, after which no gradient passes through them.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
        # RWKV divides its weights to avoid overflow in float16. A synced or saved copy would divide them again.
        if hasattr(layer, "layers_are_rescaled") and layer.dtype != torch.float16:
            training, layer.training = layer.training, True
            layer._rescale_layers()  # in training mode, this undoes an earlier division
            layer.training, layer.config.rescale_every = training, 0


def require_supported_adapter(config: PeftConfig) -> None:
    kind = PeftType(config.peft_type).value
    if kind in _UNSUPPORTED_ADAPTERS:
        raise ValueError(f"A {kind} adapter is not supported, since {_UNSUPPORTED_ADAPTERS[kind]}. Use LoRA.")
    if getattr(config, "alora_invocation_tokens", None):
        # It acts from the last invocation in a row, so a later token could change an earlier token's probability.
        raise ValueError("Activated LoRA (alora_invocation_tokens) is not supported. Use a plain LoRA.")


def _writes_no_text(config: Any) -> bool:
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes
    return is_encoder or config.model_type in _NOT_FOR_TEXT


def _cannot_serve(name: str) -> ValueError:
    return ValueError(
        f"{name} does not predict the next token of a text. Use a causal or an encoder-decoder language model."
    )
