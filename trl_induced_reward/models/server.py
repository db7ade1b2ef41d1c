"""A vLLM server's HTTP interface: several requests at once, each tried again if it may help."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import torch

from ..protocols import Decoding, Ids, Sample

T = TypeVar("T")
R = TypeVar("R")

API_KEY_VARIABLE = "VLLM_API_KEY"
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)  # in seconds, before each further try
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_CONNECT_SECONDS = 10.0
_ROWS_IN_A_REQUEST, _SCORING_REQUESTS, _SAMPLING_REQUESTS = 16, 8, 256


class ServerError(ConnectionError):
    """A server is gone, or refuses a request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


class Server:
    """The key is never pickled: the process that receives a copy reads its own environment."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600.0) -> None:
        parts = urlsplit(url)
        if not is_url(url) or not parts.hostname:
            raise ValueError(f"A server's address is like http://localhost:8000, not {url!r}.")
        if parts.username or parts.password or parts.query:
            raise ValueError(f"A server's address is saved, so it must hold no secret. Set {API_KEY_VARIABLE}.")
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        self._key, self._timeout = api_key, timeout

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_key": None}

    def __deepcopy__(self, _: Any) -> "Server":
        return self

    def wait(self, seconds: float) -> None:
        """For a server that is still starting."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                self.request("/health", retry=False)
                return
            except ServerError:
                time.sleep(PAUSES[1])

    def request(self, path: str, body: dict[str, Any] | None = None, retry: bool = True) -> Any:
        """GET, or POST if there is a body."""
        key = (self._key or os.environ.get(API_KEY_VARIABLE, "")).strip()
        options: dict[str, Any] = {"json": body, "headers": {"Authorization": f"Bearer {key}"} if key else {}}
        for pause in (0.0, *(PAUSES if retry else ())):
            time.sleep(pause)
            try:
                method, timeout = "GET" if body is None else "POST", (_CONNECT_SECONDS, self._timeout)
                reply = requests.request(method, self.url + path, timeout=timeout, **options)
                if reply.ok:
                    return reply.json() if "json" in reply.headers.get("content-type", "") else None
            except requests.RequestException as error:
                status, fault = None, f"does not answer ({type(error).__name__})"
                continue
            status, said = reply.status_code, reply.text.replace(key, "…") if key else reply.text
            fault = f"answered {path} with {status}: {said[:300]}"
            if status in (401, 403):
                fault = f"wants {'another' if key else 'an'} API key. Set {API_KEY_VARIABLE}"
            if status not in _WORTH_RETRYING:
                break
        raise ServerError(f"The server at {self.url} {fault}.", status)

    def card(self, name: str | None = None) -> dict[str, Any]:
        """What the server says of one of its models, by default the first. An adapter has its base's limits."""
        cards = {card["id"]: card for card in (self.request("/v1/models") or {}).get("data", ())}
        if (card := cards.get(name or next(iter(cards), None))) is None:
            raise ValueError(f"The server at {self.url} has no model {name or ''!r}. It has: {', '.join(cards)}.")
        base = cards.get(card.get("parent"), card)
        return {"id": card["id"], "root": base.get("root") or base["id"], "max_model_len": base.get("max_model_len")}

    def log_probs(self, model: str, sequences: Sequence[Ids], top_k: int) -> list[list[dict[int, float]]]:
        """For each token of each sequence but its first: its own log-probability, and the `top_k` likeliest tokens'."""

        def ask(start: int) -> list[list[dict[int, float]]]:
            batch = sequences[start : start + _ROWS_IN_A_REQUEST]
            body = {"model": model, "prompt": batch, "max_tokens": 1, "temperature": 0, "prompt_logprobs": top_k}
            choices = sorted(self.request("/v1/completions", body)["choices"], key=lambda choice: choice["index"])
            if len(choices) != len(batch) or not all(choice.get("prompt_logprobs") for choice in choices):
                raise ServerError(f"The server at {self.url} gives no prompt_logprobs. It must be vLLM's.")
            tables = (choice["prompt_logprobs"][1:] for choice in choices)
            return [[{int(token): x["logprob"] for token, x in place.items()} for place in row] for row in tables]

        starts = range(0, len(sequences), _ROWS_IN_A_REQUEST)
        return [row for rows in _side_by_side(ask, starts, _SCORING_REQUESTS) for row in rows]

    def sample(
        self, model: str, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int], stop_ids: Ids
    ) -> list[Sample]:
        """A request for each row, because a request has one seed. The server batches them."""

        def ask(row: int) -> Sample:
            body = {"model": model, "prompt": prompts[row], "return_token_ids": True}
            [choice] = self.request("/v1/completions", body | sampling(decoding, seeds[row], stop_ids))["choices"]
            return Sample(tuple(choice["token_ids"]), torch.tensor(choice["logprobs"]["token_logprobs"]))

        return _side_by_side(ask, range(len(prompts)), _SAMPLING_REQUESTS)


def sampling(decoding: Decoding, seed: int, stop_ids: Ids) -> dict[str, Any]:
    """vLLM's settings. Any that were left out would come from the checkpoint's generation config."""
    neutral = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    chosen = {"temperature": decoding.temperature, "top_k": decoding.top_k, "top_p": decoding.top_p, "seed": seed}
    stopping = {"max_tokens": decoding.max_new_tokens, "stop_token_ids": list(stop_ids), "ignore_eos": True}
    return neutral | chosen | stopping | {"logprobs": 0}


def _side_by_side(work: Callable[[T], R], items: Sequence[T], most: int) -> list[R]:
    pool = ThreadPoolExecutor(most)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
