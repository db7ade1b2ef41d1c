"""Everything that this package takes from TRL without a public name, behind a check of TRL's version."""

from importlib.metadata import version
from typing import Any

from packaging.specifiers import SpecifierSet

SUPPORTED_TRL = ">=1.5,<1.21"

if not SpecifierSet(SUPPORTED_TRL).contains(version("trl"), prereleases=True):
    raise ImportError(
        f"trl-induced-reward works with trl{SUPPORTED_TRL}, and {version('trl')} is installed. "
        f"Run: pip install 'trl{SUPPORTED_TRL}'"
    )

from trl.trainer.base_config import _BaseConfig as BaseConfig
from trl.trainer.base_trainer import _BaseTrainer as BaseTrainer
from trl.trainer.utils import print_prompt_completions_sample

__all__ = ["BaseConfig", "BaseTrainer", "print_prompt_completions_sample", "vllm_parts"]


def vllm_parts() -> tuple[Any, Any]:
    """TRL's engine and its client. Importing them imports vLLM, if that is installed."""
    from trl.generation.vllm_client import VLLMClient
    from trl.generation.vllm_generation import VLLMGeneration

    return VLLMGeneration, VLLMClient
