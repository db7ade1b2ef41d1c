"""Tiny checkpoints laid out as the published ones whose weights' names differ between transformers and vLLM."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny import PAD, STOP, saved, tiny_model
from transformers import AutoConfig, AutoModelForImageTextToText

# The least that vLLM's kernels take.
SHAPE = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "intermediate_size": 64, "initializer_range": 0.1}
_TEXT = SHAPE | {"num_hidden_layers": 2, "num_key_value_heads": 2, "max_position_embeddings": 128, "vocab_size": 16}
_TEXT |= {"pad_token_id": PAD, "eos_token_id": STOP, "bos_token_id": STOP}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}


def qwen3_5(folder):
    """A hybrid, whose text model alone is named `model.layers` by transformers."""
    rotary = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
    linear = {f"linear_{side}_head_dim": 128 for side in ("key", "value")}
    linear |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    text = _TEXT | linear | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": rotary}
    vision = _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "num_position_embeddings": 16}
    _multimodal("qwen3_5", folder, text_config=text, vision_config=vision)
    # transformers 5.5 saves the prefix several times over
    return _renamed(folder, lambda name: re.sub(r"language_model\.(?=language_model|visual)", "", name))


def gemma3(folder):
    """Its vision tower has a `vision_model` level, which transformers drops."""
    text = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32}
    vision = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8}
    _multimodal("gemma3", folder, text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return _renamed(folder, lambda name: re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name))


def mixtral(folder):
    """Its experts are stored one by one, and transformers fuses them."""
    return saved(tiny_model("mixtral", **SHAPE), folder)


def remote_code(folder):
    """Its config and its model are classes in the folder, which vLLM reads only if it may run them."""
    saved(tiny_model(**SHAPE), folder)
    (Path(folder) / "own.py").write_text(
        "import transformers\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class LlamaForCausalLM(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = Path(folder) / "config.json"
    classes = '"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.LlamaForCausalLM"}'
    config.write_text(config.read_text().replace('"model_type": "llama"', f'"model_type": "own", {classes}'))
    return str(folder)


def _renamed(folder, rename):
    file = Path(folder) / "model.safetensors"
    save_file({rename(name): weight.clone() for name, weight in load_file(file).items()}, file)
    return str(folder)


def _multimodal(kind, folder, **settings):
    torch.manual_seed(0)
    return saved(AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **settings)), folder)
