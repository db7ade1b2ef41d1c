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
from trl.trainer.utils import ensure_master_addr_port, print_prompt_completions_sample

__all__ = ["BaseConfig", "BaseTrainer", "ensure_master_addr_port", "nccl_client", "print_prompt_completions_sample"]


def nccl_client(url: str, session: Any, group_port: int) -> Any:
    """TRL's client on our `session`, which has the API key. None if this TRL's client does not know `vllm serve`."""
    from trl.generation.vllm_client import VLLMClient  # which imports vLLM

    if not hasattr(VLLMClient, "update_named_params"):
        return None

    class Client(VLLMClient):
        def check_server(self, *_: Any) -> None:
            """The constructor calls this between making its own session and its first request."""
            self.session = session

    return Client(base_url=url, group_port=group_port)
