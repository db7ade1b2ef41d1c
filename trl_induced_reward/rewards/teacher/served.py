"""An induced reward whose model is on a vLLM server."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...induced_reward_model import InducedRewardModel
from ...models.served import ServedModel
from ...storage.files import PathLike
from ..base import Reward, load_reward
from ..scoring import Scoring

_CHOSEN_BY_THE_SERVER = ("device", "max_batch_tokens", "dtype", "device_map", "quantization_config")


class ServedRewardModel(InducedRewardModel):
    """An `InducedRewardModel` whose causal model runs on a vLLM server. It also takes that class's settings by name.

    Args:
        url: The server's address, such as `"http://localhost:8000"`. If it has several models or adapters, name one
            after a `#`.
        tokenizer: The model's tokenizer, or its name. By default that of the model that the server names.
        top_k: How many log-probabilities the server gives for each token that is trained on, at most its
            `--max-logprobs`. The other tokens share the remaining probability.
        api_key: By default the variable `VLLM_API_KEY`. It is never saved or pickled.
        timeout: Seconds to wait for a reply.
    """

    _model: Any
    _incidental = (*InducedRewardModel._incidental, "url")
    _takes_server_options = True

    def __init__(
        self,
        url: str | ServedModel,
        tokenizer: Any = None,
        *,
        top_k: int = 20,
        api_key: str | None = None,
        timeout: float = 600.0,
        **settings: Any,
    ) -> None:
        if given := [name for name in _CHOSEN_BY_THE_SERVER if settings.pop(name, None) is not None]:
            raise ValueError(
                f"{given[0]} does not apply to a served model, because the server chooses it. Leave it out."
            )
        if isinstance(url, str):
            url = ServedModel(url, tokenizer, top_k, settings.get("max_length"), api_key, timeout)
        super().__init__(url, **settings)

    @property
    def url(self) -> str:
        """The server's address, with the model's name after a `#`."""
        return self._model.url

    @classmethod
    def from_pretrained(cls, name: PathLike, **kwargs: Any) -> Any:
        """Open what `save_pretrained` wrote. Pass `url` if the server has moved, or if it needs your API key."""
        return load_reward(name, **kwargs)

    def _place(self, scoring: Scoring) -> None:
        if self._model.server.url == scoring.sampler_url:
            raise ValueError("The reward's server also samples, so each sync would change the reward. Start another.")

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | self._model.server_settings

    @classmethod
    def _restore(cls, folder: Path, parts: list[Reward], settings: dict[str, Any], **kwargs: Any) -> Reward:
        saved_url, own = settings["url"], {name: value for name, value in settings.items() if name != "url"} | kwargs
        own.pop("trust_remote_code", None)
        options = {name: own.pop(name) for name in ("url", "tokenizer", "top_k", "api_key", "timeout") if name in own}
        return cls(ServedModel.from_pretrained(folder, saved_url, max_length=own.get("max_length"), **options), **own)


def server_signatures(rewards: Sequence[Any]) -> list[dict[str, Any]]:
    """Return the signatures of the served models in these rewards, which a checkpoint stores to recognise them."""
    return [model.signature for model in _served_models(rewards)]


def require_same_servers(rewards: Sequence[Any], signatures: Sequence[dict[str, Any]]) -> None:
    for model, signature in zip(_served_models(rewards), signatures, strict=False):  # formats 1 and 2 have none
        if not model.has_weights_of(signature):
            raise ValueError(
                f"Cannot resume: the server at {model.server.url} does not hold the weights that it held before. "
                "Serve them again, or start a new run."
            )


def _served_models(rewards: Sequence[Any]) -> Iterator[ServedModel]:
    for reward in rewards:
        if getattr(getattr(reward, "_model", None), "signature", None):
            yield reward._model
        elif isinstance(reward, Reward):
            yield from _served_models(reward._parts())
