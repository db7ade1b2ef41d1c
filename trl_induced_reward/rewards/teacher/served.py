"""An induced reward whose model is on a vLLM server."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...models.served import ServedModel
from ...models.server import Server
from ...protocols import Tokens, TokenStatistics
from ...storage.files import PathLike
from ..base import Reward, load_reward
from ..scoring import Scoring
from .induced import InducedRewardModel


class ServedRewardModel(InducedRewardModel):
    """`InducedRewardModel` for a causal model that vLLM serves. It takes that one's settings by name, and these.

    Args:
        url: The server's address, such as `"http://localhost:8000"`. If it has several models or adapters, name one
            after a `#`.
        tokenizer: The model's tokenizer, or its name. By default that of the model that the server names.
        top_k: How many log-probabilities the server gives for each token that is trained on, at most its
            `--max-logprobs`. The other tokens share the rest.
        api_key: By default the variable `VLLM_API_KEY`. It is never saved or pickled.
        timeout: Seconds to wait for a reply.
    """

    _model: Any

    def __init__(
        self,
        url: str,
        tokenizer: Any = None,
        *,
        top_k: int = 20,
        api_key: str | None = None,
        timeout: float = 600.0,
        **settings: Any,
    ) -> None:
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}.")
        for name in sorted(
            settings.keys() & {"device", "max_batch_tokens", "dtype", "device_map", "quantization_config"}
        ):
            if settings[name] is not None:
                raise ValueError(f"{name} is the server's to choose. Leave it out.")
        server, served = Server(url, api_key, timeout), urlsplit(url).fragment or None
        super().__init__(ServedModel(server, served, tokenizer, top_k, settings.get("max_length")), **settings)
        self.url = f"{server.url}#{self._model.name}"

    @classmethod
    def from_pretrained(cls, name: PathLike, **kwargs: Any) -> Any:
        """Open what `save_pretrained` wrote. Pass `url` if the server has moved."""
        return load_reward(name, **kwargs)

    def _statistics(self, batch: Sequence[Tokens], **options: Any) -> list[TokenStatistics]:
        return self._model.statistics(batch, **{"value": self.value, **options})

    def _place(self, scoring: Scoring) -> None:
        if self._model.server.url == scoring.sampler_url:
            raise ValueError("The reward's server also samples, so each sync would change the reward. Start a second.")

    def _placed(self) -> Any:
        return self._model

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"url": self.url, "top_k": self._model.top_k}

    def _save_weights(self, folder: Path) -> None:
        self._model.encoder.tokenizer.save_pretrained(folder)
        self._model.generation_config.save_pretrained(folder)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def _restore(cls, folder: Path, parts: list[Reward], settings: dict[str, Any], **kwargs: Any) -> Reward:
        return cls(tokenizer=str(folder), **settings | kwargs)
