"""Saves a model, with any adapter and its base, so that it gives the same outputs when it is loaded."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from peft import PeftModel, PeftType
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..storage.files import PathLike
from .copies import checksum, frozen_copy
from .loading import Model, base_of, find_file, from_pretrained, keep_weights_fixed

_CONFIG_FILE, ADAPTER_FILE = "config.json", "adapter_config.json"
_BUFFERS_FILE = "rounded_buffers.safetensors"
_CPU = torch.device("cpu")
_EXACT, _ROUNDED = 1e-4, 0.03  # the error allowed in reloaded logits, as a share of their size

# Writing the file on the left removes the files on the right. They belong to an earlier save, and a loader would read
# them.
_SUPERSEDED = {
    _CONFIG_FILE: (_BUFFERS_FILE, "model.safetensors*", "model-*-of-*.safetensors", "generation_config.json"),
    ADAPTER_FILE: (_BUFFERS_FILE,),
    "tokenizer_config.json": ("*chat_template*", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
}
# These LoRA initialisations rewrite the base's weights in a way that loading the adapter does not repeat.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "loftq", "lora_ga")


def save_merged(model: Model, folder: PathLike, tokenizer: Any = None) -> None:
    """Write a whole model for `from_pretrained` and `vllm serve`, with any adapter merged. `model` is not changed.

    An adapter is merged in float32, which keeps small updates. The merged model is loaded again and compared with
    `model`. If they differ, this raises ValueError and writes nothing.
    """
    with saving_into(folder) as scratch:
        if has_adapter(model):
            whole = merged(model)
            expected, buffers = _logits(whole), _rounded_buffers(whole)
            whole.save_pretrained(scratch)
            whole = from_pretrained(type(whole), scratch, dtype=torch.float32)
            _set_buffers(whole, {name: buffer.float() for name, buffer in buffers.items()})
            _require_close(_logits(whole), expected, _EXACT)
        else:
            model.save_pretrained(scratch)
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)


def save_self_contained(model: Model, folder: PathLike, tokenizer: Any = None) -> None:
    """Write a frozen model for `load_model`, depending on no other folder.

    An adapter is merged if that changes nothing, and is otherwise saved with a copy of its base.
    """
    with saving_into(folder) as scratch:
        if not isinstance(model, PeftModel) or len(model.active_adapters) > 1:
            save_merged(model, scratch)
        elif model.dtype != torch.float32:  # which would round the merged weights
            _save_with_base(model, scratch)
        else:
            try:
                save_merged(model, scratch)
            except ValueError:
                _save_with_base(model, scratch)
        if buffers := _rounded_buffers(model):
            save_file(buffers, scratch / _BUFFERS_FILE)
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)


def restore_buffers(model: Model, name: PathLike, **kwargs: Any) -> None:
    """Restore the half-precision buffers, if any, that `save_self_contained` wrote with the model."""
    if path := find_file(name, _BUFFERS_FILE, **kwargs):
        _set_buffers(model, load_file(path))


def keep_base(model: Model, folder: PathLike, tokenizer: Any, by_name: bool, writes: bool = True) -> None:
    """Before training, make sure that an adapter's config names the base that the adapter really has.

    The name may load other weights, as it does after `merge_and_unload`. The base is then saved in `folder`, and every
    later save of the adapter names that copy. A model that was just loaded `by_name` needs no comparison. All processes
    must call this function, and `writes` must be true on one of them.
    """
    configs = list(getattr(model, "peft_config", {}).values())
    rewritten = any(str(getattr(config, "init_lora_weights", "")).startswith(_UNREPEATABLE_INITS) for config in configs)
    if not configs or (by_name and not rewritten):
        return
    base = _without_adapter(model)
    if not writes or _loads_from(base, configs[0].base_model_name_or_path, configs[0].revision):
        return
    place = Path(folder).resolve() / _base_folder(base)
    save_merged(base, place, tokenizer)
    for config in configs:
        vars(config).update(_naming_base(vars(config), str(place)))


def has_adapter(model: nn.Module) -> bool:
    return isinstance(model, PeftModel) or any(isinstance(module, BaseTunerLayer) for module in model.modules())


def merged(model: Model) -> PreTrainedModel:
    """A frozen float32 copy with its adapters merged. Raises ValueError unless it gives the same logits."""
    if getattr(model, "is_quantized", False):
        raise ValueError("Merging an adapter into quantised weights would change its outputs. Keep the adapter.")
    copied = frozen_copy(model, dtype=torch.float32, device=None if hasattr(model, "hf_device_map") else _CPU)
    expected, whole = _logits(copied), base_of(copied)
    try:
        with _untied(whole):
            _unwrap(whole, merge=True)
    except (NotImplementedError, RuntimeError, AttributeError) as error:
        raise ValueError(f"This adapter cannot be merged: {error}") from error
    head = None if whole.config.is_encoder_decoder else whole.get_output_embeddings()
    if head is not None and head.weight is not whole.get_input_embeddings().weight:  # vLLM would tie them again
        whole.config.tie_word_embeddings = whole.config.get_text_config().tie_word_embeddings = False
    _require_close(_logits(whole), expected, _EXACT)
    return whole


def adapter_state(model: nn.Module) -> list[Any]:
    """Return which adapters are active, and their scales. With the weights, these decide the model's outputs."""
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    return [(layer.active_adapters, layer.disable_adapters, getattr(layer, "scaling", None)) for layer in layers]


@contextmanager
def saving_into(folder: PathLike, last: str = _CONFIG_FILE) -> Iterator[Path]:
    """Yield a scratch folder. Its files replace an earlier save only if the block finishes.

    The file named `last` is removed first and moved last, so that an interrupted save cannot be loaded as a mix of the
    two.
    """
    target = Path(folder)
    target.mkdir(parents=True, exist_ok=True)
    scratch, lock = target / "_saving", target / "_saving.lock"  # the Trainer pushes no name with an underscore
    with FileLock(lock):  # every process of a script may save
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            yield scratch
            _move_files(scratch, target, last)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with suppress(PermissionError):  # on Windows, where releasing the lock removes the file
                lock.unlink(missing_ok=True)


def _move_files(scratch: Path, target: Path, last: str) -> None:
    written = sorted((path.name for path in scratch.iterdir()), key=lambda name: name == last)
    stale = [pattern for name in written for pattern in _SUPERSEDED.get(name, ())]
    replaces_reward = last != _CONFIG_FILE and (target / last).exists()
    if _CONFIG_FILE in written and (target / ADAPTER_FILE).exists():
        if not replaces_reward:
            raise FileExistsError(f"{target} holds an adapter, which would load in this model's place. Save elsewhere.")
        stale += [ADAPTER_FILE, "adapter_model.*"]
    (target / last).unlink(missing_ok=True)
    for path in {*(target / name for name in written), *(p for pattern in stale for p in target.glob(pattern))}:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for name in written:
        (scratch / name).replace(target / name)


def _save_with_base(model: PeftModel, folder: Path) -> None:
    base, [active] = _without_adapter(model), model.active_adapters
    name = _base_folder(base)
    base.save_pretrained(folder / name)
    model.save_pretrained(str(folder), selected_adapters=[active], save_embedding_layers=False)
    if active != "default":  # PEFT puts such an adapter in a subfolder
        for path in (folder / active).iterdir():
            path.replace(folder / path.name)
        (folder / active).rmdir()
    config = json.loads((folder / ADAPTER_FILE).read_text())
    (folder / ADAPTER_FILE).write_text(json.dumps(config | _naming_base(config, f"./{name}"), indent=2))

    placement = {"device_map": {"": base.device}} if getattr(base, "is_quantized", False) else {}
    loaded = PeftModel.from_pretrained(from_pretrained(type(base), folder / name, dtype="auto", **placement), folder)
    keep_weights_fixed(loaded)
    _set_buffers(loaded, _rounded_buffers(model))
    _require_close(_logits(loaded), _logits(model), _EXACT if base.dtype == torch.float32 else _ROUNDED)


def _rounded_buffers(model: Model) -> dict[str, Tensor]:
    """Return the half-precision buffers, such as rotary frequencies. Loading would compute them again in float32."""
    buffers = base_of(model).named_buffers()
    return {name: x.to(_CPU, copy=True) for name, x in buffers if x.dtype in (torch.bfloat16, torch.float16)}


def _set_buffers(model: Model, buffers: dict[str, Tensor]) -> None:
    for name, buffer in base_of(model).named_buffers():
        if name in buffers:
            buffer.data = buffers[name].to(buffer.device)


def _base_folder(base: PreTrainedModel) -> str:
    """Name the folder by the base's weights, so that it replaces no other run's base."""
    return f"base-{checksum(base)[-16:]}"


def _naming_base(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the config values that name a saved base. PiSSA and its like must not rewrite that base again."""
    initialised = {"init_lora_weights": True} if isinstance(config.get("init_lora_weights"), str) else {}
    return {"base_model_name_or_path": name, "revision": None, **initialised}


def _loads_from(base: PreTrainedModel, name: str | None, revision: str | None) -> bool:
    """Whether the local files under this name hold the model's weights, apart from their precision."""
    if not name:
        return False
    options = {"dtype": "auto", "revision": revision or "main", "local_files_only": True}
    if getattr(base, "quantization_method", None) == "bitsandbytes":
        options |= {"quantization_config": base.config.quantization_config, "device_map": {"": base.device}}
    try:
        with torch.random.fork_rng(devices=[]):
            stored = _tensors(from_pretrained(type(base), name, **options))
    except (OSError, ValueError, RuntimeError):
        return False
    live = _tensors(base)
    return live.keys() == stored.keys() and all(torch.equal(live[key], stored[key].to(live[key])) for key in live)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {name: tensor.data for name, tensor in named}


def _without_adapter(model: Model) -> PreTrainedModel:
    """Return the base without its adapter, in a copy that shares the frozen weights."""
    copied = frozen_copy(model, share_frozen=True)
    if isinstance(copied, PeftModel) and copied.peft_type == PeftType.ADAPTION_PROMPT:
        copied.base_model.disable_adapter_layers()  # `_unwrap` does not know this adapter's layers
    base = base_of(copied)
    _unwrap(base, merge=False)
    return base


def _unwrap(module: nn.Module, merge: bool) -> None:
    """Replace PEFT's layers with plain ones. Its own `unload` misses an adapter that transformers has loaded."""
    for name in ("peft_config", "_hf_peft_config_loaded"):
        vars(module).pop(name, None)
    for name, child in list(module._modules.items()):
        while isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            child = _plain_layer(child, merge)
        if child is not None:
            setattr(module, name, child)
            _unwrap(child, merge)


def _plain_layer(layer: Any, merge: bool) -> nn.Module:
    if isinstance(layer, AuxiliaryTrainingWrapper) and not merge:
        return layer.original_module
    if hasattr(type(layer), "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    if merge and not layer.merged and not layer.disable_adapters:
        layer.merge()
    return layer.get_base_layer()


@contextmanager
def _untied(model: nn.Module) -> Iterator[None]:
    """Give each layer its own copy of a tied weight, since an adapter may change it for one of them only."""
    owners = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            owners[id(weight)].append((module, name))
    pairs = [(group[0], other) for group in owners.values() for other in group[1:]]
    for first, other in pairs:
        setattr(*other, nn.Parameter(getattr(*first).clone(), requires_grad=False))
    yield
    for first, other in pairs:
        if torch.equal(getattr(*first), getattr(*other)):
            setattr(*other, getattr(*first))


@torch.no_grad()
def _logits(model: Model) -> Tensor:
    """Return the logits for a few arbitrary tokens. They end in a stop token, which some classifiers need."""
    embeddings, stop = model.get_input_embeddings().weight, getattr(model.config, "eos_token_id", None)
    tokens = [len(embeddings) * tenth // 10 for tenth in (5, 9, 6, 8, 7)] + ([stop] if isinstance(stop, int) else [])
    ids = torch.tensor([tokens], device=embeddings.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), **decoder).logits[0]
    return logits[-len(tokens) :].float().cpu()


def _require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if actual.shape != expected.shape or not (actual - expected).norm() <= tolerance * expected.norm():
        raise ValueError("With this adapter, the saved model would give other outputs than the one in memory.")
