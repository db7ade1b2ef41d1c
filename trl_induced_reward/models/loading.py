"""Models and tokenizers by name or folder, with adapters, and the refusal of models that cannot generate."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import cached_file, find_adapter_config_file

from ..storage.files import PathLike
from .sharding import available_device, loading_whole, process_device

Model: TypeAlias = PreTrainedModel | PeftModel

_HUB_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


def hub_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in _HUB_ARGUMENTS if kwargs.get(name) is not None}


def load_model(name: PathLike, **kwargs: Any) -> Model:
    """A causal or encoder-decoder model, or an adapter on one. It is in float32 unless `dtype` says otherwise."""
    require_folder(name)
    if kwargs.get("quantization_config") and not kwargs.get("device_map"):
        kwargs["device_map"] = {"": process_device()}  # quantised weights are made where they will stay
    try:
        with loading_whole():
            return _load_model(os.fspath(name), **kwargs)
    except OSError as error:
        if os.path.isdir(name):
            raise
        raise OSError(f"There is no model folder {name}, and the Hub does not give such a model: {error}") from error


def load_frozen(name: PathLike, device: str | torch.device | None = None, **kwargs: Any) -> Model:
    """A model that will not train, on `device` or else this process's.

    An accelerator gets it directly, in its checkpoint's precision or quantisation. A CPU gets it in float32, which is
    faster there. `dtype` and `device_map` override both.
    """
    place = process_device() if device is None else available_device(device)
    given = {key: value for key, value in kwargs.items() if value is not None}
    precision = "float32" if place.type == "cpu" else "auto"
    return load_model(name, **{"dtype": precision, "device_map": {"": place}, **given}).requires_grad_(False).eval()


def require_folder(name: PathLike) -> None:
    """A name that no Hub repository can have, or that lies in a folder which is here, is a folder's."""
    text, parent = os.fspath(name), os.path.dirname(name)
    local = text.startswith((".", "/", "~")) or text.count("/") > 1
    if not os.path.isdir(text) and (local or (os.path.isdir(parent) and not _is_on_hub(text))):
        raise FileNotFoundError(f"There is no model folder {text}.")


def _is_on_hub(name: str) -> bool:
    with suppress(OSError):
        return any(find_file(name, file) for file in ("config.json", "adapter_config.json"))
    return False


def _load_model(name: str, **kwargs: Any) -> Model:
    kwargs = {"dtype": "float32", "trust_remote_code": False, **kwargs}
    kwargs["dtype"] = kwargs.pop("torch_dtype", None) or kwargs["dtype"]
    hub = hub_arguments(kwargs)
    if find_adapter_config_file(name, **hub):
        base_name = PeftConfig.from_pretrained(name, **hub).base_model_name_or_path
        if not base_name or base_name == name:
            raise ValueError(f"The adapter {name} does not name the model that it was trained on.")
        base = load_model(base_name, **{k: v for k, v in kwargs.items() if k not in ("revision", "subfolder")})
        _make_room_for_added_tokens(base, load_peft_weights(name, "cpu", **hub))
        return PeftModel.from_pretrained(base, name, is_trainable=True, **hub)
    config = AutoConfig.from_pretrained(name, trust_remote_code=kwargs["trust_remote_code"], **hub)
    known = config.is_encoder_decoder or config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    classifier = any(kind.endswith("Classification") for kind in config.architectures or [])
    if classifier or _is_encoder(config) or not (known or hasattr(config, "auto_map")):
        raise _cannot_serve(f"{name} ({(config.architectures or [config.model_type])[0]})")
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return auto_class.from_pretrained(name, **kwargs)


def _make_room_for_added_tokens(base: Model, adapter: Mapping[str, Tensor]) -> None:
    """An adapter that was trained after `resize_token_embeddings` holds the resized matrices."""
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
        name, hub = PeftConfig.from_pretrained(name, **hub).base_model_name_or_path, {}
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
    """The transformers model itself. LoRA's layers live inside it, so it still computes with them."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def require_generative(model: Any) -> None:
    base = base_of(model)
    if not isinstance(base, PreTrainedModel) or not base.can_generate() or _is_encoder(base.config):
        raise _cannot_serve(type(base).__name__)


def _is_encoder(config: Any) -> bool:
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes


def _cannot_serve(name: str) -> ValueError:
    return ValueError(f"{name} does not predict the next token. Use a causal or an encoder-decoder language model.")
