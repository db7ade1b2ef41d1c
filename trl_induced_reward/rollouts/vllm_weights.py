"""A policy's weights as vLLM loads them: unquantised, with adapters merged, and under their checkpoint's names."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ..models.loading import Model, base_of

Weights = dict[str, Tensor]

_PEFT_PREFIX = "base_model.model."


def checkpoint_blocks(model: Model) -> Iterator[Weights]:
    """Yield the language model's weights one layer at a time, so that no second copy of the model is made.

    A vision tower is left out, since text does not train it. A tied head is sent, since vLLM may keep its own copy.
    """
    base = base_of(model)
    _require_sendable(base)
    is_multimodal = base.config.get_text_config(decoder=True) is not base.config
    parts = (base.get_decoder(), base.get_output_embeddings()) if is_multimodal else (base,)
    for name, module in base.named_modules():
        if any(module is part for part in parts):
            for block in _blocks(module, f"{name}." if name else ""):
                yield revert_weight_conversion(base, block)


def save_whole(model: Model, folder: Path) -> None:
    for index, block in enumerate(checkpoint_blocks(model)):
        owned = {name: weight.to("cpu", copy=True).contiguous() for name, weight in block.items()}  # ties are undone
        save_file(owned, folder / f"model-{index:05}.safetensors")


def save_adapter(model: PeftModel, folder: Path) -> None:
    """Save an adapter under the checkpoint's layer names. vLLM silently skips a layer with any other name."""
    weights = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    unprefixed = {name.removeprefix(_PEFT_PREFIX): weight for name, weight in weights.items()}
    renamed = revert_weight_conversion(base_of(model), unprefixed)
    save_file(
        {_PEFT_PREFIX + name: x.contiguous() for name, x in renamed.items()}, folder / "adapter_model.safetensors"
    )
    model.active_peft_config.save_pretrained(folder)


def _require_sendable(base: Any) -> None:
    method = getattr(base, "quantization_method", None)
    if method not in (None, "bitsandbytes"):
        raise ValueError(
            "A policy that is not quantised by bitsandbytes reaches vLLM only as an adapter. Use vllm_mode='server', "
            "and start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora."
        )
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    is_tied = getattr(base.config.get_text_config(decoder=True), "tie_word_embeddings", False)
    if is_tied and any(isinstance(end, ModulesToSaveWrapper) for end in ends) and ends[0].weight is not ends[1].weight:
        raise ValueError(
            "vLLM ties this model's embeddings and head, and modules_to_save trains them apart. "
            "Set ensure_weight_tying=True in the adapter's config."
        )


def _blocks(module: nn.Module, prefix: str) -> Iterator[Weights]:
    if isinstance(module, nn.ModuleList):
        for name, layer in module.named_children():
            yield _weights(layer, f"{prefix}{name}.")
    elif any(isinstance(inner, nn.ModuleList) for inner in module.modules()):
        if own := _own_weights(module, prefix):
            yield own
        for name, child in module.named_children():
            yield from _blocks(child, f"{prefix}{name}.")
    elif weights := _weights(module, prefix):
        yield weights


def _weights(module: Any, prefix: str) -> Weights:
    inner = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
    if type(getattr(inner, "weight", None)).__name__ in ("Params4bit", "Int8Params"):
        return _dequantised(module, inner, prefix)
    if hasattr(module, "unload_and_optionally_merge_module") or isinstance(module, AuxiliaryTrainingWrapper):
        merged = copy.deepcopy(module).unload_and_optionally_merge_module(True, safe_merge=False, adapter_names=None)
        return _weights(merged, prefix)
    if isinstance(module, BaseTunerLayer):
        merged = copy.deepcopy(module)
        merged.merge()
        return _weights(merged.get_base_layer(), prefix)
    weights = _own_weights(module, prefix)
    for name, child in module.named_children():
        weights |= _weights(child, f"{prefix}{name}.")
    return weights


def _own_weights(module: nn.Module, prefix: str) -> Weights:
    """Return the module's parameters and persistent buffers, without those of its children."""
    buffers = {name: x for name, x in module.named_buffers(recurse=False) if name in module.state_dict()}
    return {prefix + name: x.detach() for name, x in (dict(module.named_parameters(recurse=False)) | buffers).items()}


def _dequantised(module: Any, linear: Any, prefix: str) -> Weights:
    """Merge in full precision. PEFT's own merge would quantise the sum again, and lose most of what was learned."""
    weight = dequantize_module_weight(linear)
    if module is not linear:
        if not isinstance(module, LoraLayer) or any(module.lora_bias.values()):
            raise ValueError("On a quantised policy, use_vllm takes LoRA or DoRA, without lora_bias.")
        for adapter in filter(module.lora_A.__contains__, module.active_adapters):
            variant = module.lora_variant.get(adapter)
            weight = (
                variant.merge_safe(module, adapter, weight) if variant else weight + module.get_delta_weight(adapter)
            )
    return _own_weights(linear, prefix) | {f"{prefix}weight": weight.detach()}
