"""A reward from its name: a model, a saved reward's folder or a server's address."""

from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig

from ..induced_reward_model import InducedRewardModel
from ..models.loading import load_tokenizer
from ..models.server import is_url
from ..rewards.base import REWARD_FILE, Reward, load_reward
from ..rewards.fitted.ratio import RatioReward, refuse_single_model_settings
from ..rewards.judges.judge import JudgeReward
from ..rewards.teacher.served import ServedRewardModel
from ..storage.formats import read_record


def is_saved(name: str) -> bool:
    return (Path(name) / REWARD_FILE).is_file()


def open_reward(name: str, **kwargs: Any) -> Reward:
    if "questions" in kwargs:
        return _open_judge(name, **kwargs)
    if is_url(name):
        kwargs.pop("trust_remote_code", None)
        return ServedRewardModel(name, **kwargs)
    if isinstance(kwargs.get("tokenizer"), str):
        kwargs["tokenizer"] = load_tokenizer(kwargs["tokenizer"])
    try:
        return load_reward(name, **kwargs) if is_saved(name) else InducedRewardModel.from_pretrained(name, **kwargs)
    except (JSONDecodeError, SafetensorError) as error:  # neither names its file
        raise ValueError(f"A file in {name} is damaged: {error}") from error


def _open_judge(name: str, **kwargs: Any) -> Reward:
    """A saved judge is asked the given questions in place of its own."""
    if unused := [key for key in ("template", "system_prompt", "tools", "value", "reduction") if key in kwargs]:
        raise ValueError(f"--{unused[0]} is no setting of a judge. A question may name columns, as in {{reference}}.")
    if is_saved(name) and read_record(Path(name) / REWARD_FILE)["kind"] == "JudgeReward":
        return load_reward(name, **kwargs)
    return JudgeReward(name, **kwargs)


def open_ratio(tuned: str, base: str, **kwargs: Any) -> Reward:
    if "questions" in kwargs:
        raise ValueError("A judge is one model. Leave out --base_model.")
    refuse_single_model_settings(kwargs)
    return RatioReward(*(open_reward(name, **kwargs) for name in (tuned, base)))  # type: ignore[arg-type]


def large_model(
    load_in_4bit: bool = False, load_in_8bit: bool = False, device_map: str | None = None, dtype: str | None = None
) -> dict[str, Any]:
    """Flags as arguments of `from_pretrained`."""
    if load_in_4bit and load_in_8bit:
        raise ValueError("Choose 4 bits or 8, not both.")
    loading: dict[str, Any] = {"device_map": device_map, "dtype": dtype}
    if load_in_4bit or load_in_8bit:
        compute = getattr(torch, dtype or "", torch.bfloat16 if torch.accelerator.is_available() else torch.float32)
        four = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": compute}
        loading["quantization_config"] = BitsAndBytesConfig(load_in_8bit, load_in_4bit, **four)
    return {name: value for name, value in loading.items() if value is not None}
