"""A vLLM server's HTTP interface. Every reply is checked, and every wait is bounded."""

import hmac
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from torch import Tensor
from urllib3 import Retry

from ..protocols import Decoding, Ids, Sample, Tokens
from . import replies

T = TypeVar("T")

KEY_VARIABLE, TRUSTED_VARIABLE = "VLLM_API_KEY", "VLLM_API_KEY_URLS"
RETRY = Retry(  # five more tries, over 15 seconds
    total=5,
    backoff_factor=0.5,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
    respect_retry_after_header=False,
)
_CONNECT_SECONDS = 10.0
_MAX_REPLY_BYTES = 2**28
_REQUEST_ROWS, _REQUEST_TOKENS = 16, 4096
_SCORING_REQUESTS, _SAMPLING_REQUESTS = 16, 256
_TOKENS_PER_TIMEOUT = 2048  # a completion may take `timeout` seconds for this many

# While a saved reward loads, this holds the addresses that the caller gave. Any other address comes from the reward's
# files.
_given_addresses: ContextVar[frozenset[str] | None] = ContextVar("given_addresses", default=None)


class ServerError(ConnectionError):
    """A server is unreachable, refuses a request or gives a bad reply. `status` is a refusal's HTTP status."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


def base_url(url: str) -> str:
    """The address without `/v1` and a model's name."""
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query:
        raise ValueError(f"A server's address is saved, so it must hold no secret. Set {KEY_VARIABLE}.")
    if not is_url(url) or not parts.hostname:
        raise ValueError(f"A server's address is like http://localhost:8000, not {url!r}.")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


@contextmanager
def loading_saved(url: str | dict[str, str] | None = None) -> Iterator[None]:
    """Within the block, a new `Server` gets the API key only if the caller named its address in `url`."""
    urls = url.values() if isinstance(url, dict) else filter(None, [url])
    token = _given_addresses.set(frozenset(map(base_url, urls)))
    try:
        yield
    finally:
        _given_addresses.reset(token)


def address_proof(url: str) -> bytes:
    """Return a mark that the user gave this address. Only this process and its children can compute the mark."""
    return hmac.digest(multiprocessing.current_process().authkey, url.encode(), "sha256")


def read_key(given: str | None, variable: str) -> str:
    key = (given or os.environ.get(variable, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("The API key has a line break or a character outside ASCII.")
    return key


class Server:
    """A client that sends the API key only to an address that the user gave, in a call or in `VLLM_API_KEY_URLS`.

    The key is never pickled. If this process or one of its children unpickles the client, it reads the key from the
    environment.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600.0) -> None:
        self.url, self._api_key, self._timeout = base_url(url), api_key, timeout
        given = _given_addresses.get()
        self._given_here = address_proof(self.url) if given is None or self.url in given else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_api_key": None}

    def __deepcopy__(self, _: Any) -> "Server":
        return self

    def wait(self, seconds: float) -> bool:
        """Whether a server that may still be starting answers in time."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._ask("/health", [None], lambda *_: None, timeout=left, retry=False)
                return True
            except ServerError as error:
                if error.status in (401, 403, 404):  # from a proxy in front of it
                    return True
                time.sleep(min(1.0, left))
        return False

    def request(self, path: str, body: dict[str, Any] | None = None, retry: bool = True) -> bytes:
        """Send a GET request, or a POST request if there is a body."""
        return self._ask(path, [body], lambda _, reply: reply, retry=retry)[0]

    def reset_prefix_cache(self) -> bool:
        """Ask the server to empty its prefix cache, and return whether it did."""
        return self._ask("/reset_prefix_cache", [{}], lambda _, reply: replies.succeeded(reply))[0]

    def cards(self) -> dict[str, replies.Card]:
        return self._ask("/v1/models", [None], lambda _, reply: replies.cards(reply))[0]

    def card(self, name: str | None = None) -> replies.Card:
        cards = self.cards()
        if name and name not in cards:
            raise ValueError(f"The server at {self.url} has no model {name!r}. It has: {', '.join(map(repr, cards))}.")
        return cards[name or next(iter(cards))]

    def log_probs(self, model: str, rows: Sequence[Tokens], top_k: int, id_limit: int) -> list[tuple[Tensor, Tensor]]:
        """For each completion, `[tokens, top_k + 1]` ids and log-probabilities: its own token, then the likeliest."""
        sequences = [row.prompt + row.completion for row in rows]
        groups = _groups(sequences)
        settings = {"model": model, "max_tokens": 1, "temperature": 0, "prompt_logprobs": top_k}
        bodies = [settings | {"prompt": [sequences[i] for i in group]} for group in groups]

        def read(index: int, reply: bytes) -> list[tuple[Tensor, Tensor]]:
            return replies.top_tables(reply, [rows[i] for i in groups[index]], top_k, id_limit)

        return list(chain.from_iterable(self._ask("/v1/completions", bodies, read, _SCORING_REQUESTS)))

    def next_log_probs(self, model: str, prompts: Sequence[Ids], top_k: int, id_limit: int) -> list[dict[int, float]]:
        """The likeliest tokens after each prompt. Unlike `log_probs`, this uses the server's prefix cache."""
        groups = _groups(prompts)
        settings = sampling(Decoding(1, temperature=1.0), 0, ()) | {"logprobs": top_k}
        settings |= {"model": model, "return_tokens_as_token_ids": True}
        bodies = [settings | {"prompt": [prompts[i] for i in group]} for group in groups]

        def read(index: int, reply: bytes) -> list[dict[int, float]]:
            return replies.next_tokens(reply, len(groups[index]), top_k, id_limit)

        return list(chain.from_iterable(self._ask("/v1/completions", bodies, read, _SCORING_REQUESTS)))

    def sample(
        self, model: str, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int], stop_ids: Ids, id_limit: int
    ) -> list[Sample]:
        """Sample with one request for each row, because a request has one seed. The server batches the requests."""
        settings = {"model": model, "return_token_ids": True, "return_tokens_as_token_ids": True}
        rows = zip(prompts, seeds, strict=True)
        bodies = [settings | sampling(decoding, seed, stop_ids) | {"prompt": prompt} for prompt, seed in rows]

        def read(_: int, reply: bytes) -> Sample:
            return replies.sample(reply, decoding, stop_ids, id_limit)

        timeout = self._timeout * max(1.0, decoding.max_new_tokens / _TOKENS_PER_TIMEOUT)
        return self._ask("/v1/completions", bodies, read, _SAMPLING_REQUESTS, timeout)

    def session(self, retry: bool = True) -> requests.Session:
        """Return a session that sends the API key and follows no redirect."""
        session, key = requests.Session(), self._key()

        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if key:
                request.headers["Authorization"] = f"Bearer {key}"
            return request

        def stay(reply: requests.Response, **_: Any) -> None:
            if reply.is_redirect:
                reply.close()
                raise self._error(f"redirects to {reply.headers['location']!r}. Give that address if you mean it")

        session.auth = authorize  # set even without a key, or requests would send the passwords in ~/.netrc
        session.hooks["response"].append(stay)
        session.mount(self.url, HTTPAdapter(pool_maxsize=_SAMPLING_REQUESTS, max_retries=RETRY if retry else 0))
        session.request = partial(session.request, timeout=(_CONNECT_SECONDS, self._timeout))  # type: ignore[method-assign]
        return session

    def _ask(
        self,
        path: str,
        bodies: Sequence[dict[str, Any] | None],
        read: Callable[[int, bytes], T],
        at_once: int = 1,
        timeout: float | None = None,
        retry: bool = True,
    ) -> list[T]:
        """Send each body, and return each `read(index, reply)`. The timeout starts again whenever a reply arrives."""
        timeout = timeout or self._timeout

        def ask(index: int) -> tuple[int, T]:
            reply = self._fetch(session, path, bodies[index])
            try:
                return index, read(index, reply)
            except (ArithmeticError, RecursionError, ValueError) as error:
                raise self._error(f"gave a bad reply to {path}: {str(error)[:200]}", quoting=reply) from None

        # Unlike an executor's threads, this pool's do not keep the program alive when a server hangs.
        with self.session(retry) as session, ThreadPool(max(1, min(at_once, len(bodies)))) as pool:
            answered = pool.imap_unordered(ask, range(len(bodies)))
            try:
                results = dict(answered.next(timeout) for _ in bodies)
            except multiprocessing.TimeoutError:
                raise self._error(f"does not answer {path} within {timeout:g} seconds") from None
        return [results[index] for index in range(len(bodies))]

    def _fetch(self, session: requests.Session, path: str, body: dict[str, Any] | None) -> bytes:
        method, content = "GET" if body is None else "POST", bytearray()
        try:
            reply = session.request(method, self.url + path, json=body, stream=True, timeout=(_CONNECT_SECONDS, None))
            with reply:
                for part in reply.iter_content(2**18):
                    content += part
                    if len(content) > _MAX_REPLY_BYTES:
                        raise self._error(f"gave a reply to {path} of over {_MAX_REPLY_BYTES >> 20} MB")
        except requests.RequestException as error:
            raise self._error(f"does not answer ({type(error).__name__})") from None
        if reply.status_code in (401, 403):
            raise self._error(self._key_advice(), reply.status_code)
        if reply.status_code != 200:
            raise self._error(f"answered {path} with {reply.status_code}", reply.status_code, bytes(content))
        return bytes(content)

    def _is_trusted(self) -> bool:
        listed = os.environ.get(TRUSTED_VARIABLE, "").replace(",", " ").split()
        return self._given_here == address_proof(self.url) or self.url in map(base_url, listed)

    def _key(self) -> str:
        return read_key(self._api_key, KEY_VARIABLE) if self._is_trusted() else ""

    def _key_advice(self) -> str:
        if self._is_trusted():
            return f"wants {'another' if self._key() else 'an'} API key. Set {KEY_VARIABLE}"
        return (
            "wants an API key, and gets none because only a saved reward names it. If you trust it, pass "
            f"url={self.url!r} when you load the reward, or set {TRUSTED_VARIABLE}={self.url}"
        )

    def _error(self, fault: str, status: int | None = None, quoting: bytes | None = None) -> ServerError:
        key = self._key()
        if quoting is not None:
            said = quoting[: 300 + len(key)].decode(errors="replace")
            fault += f". It said {(said.replace(key, '…') if key else said)[:300]!r}"
        return ServerError(f"The server at {self.url} {fault.replace(key, '…') if key else fault}.", status)


def sampling(decoding: Decoding, seed: int, stop_ids: Ids) -> dict[str, Any]:
    """Return vLLM's sampling settings. All are set, since vLLM takes missing ones from the generation config."""
    if decoding.num_beams > 1:
        raise ValueError("A model in vLLM samples or decodes greedily. Set num_beams to 1.")
    neutral = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    chosen = {"temperature": decoding.temperature, "top_k": decoding.top_k, "top_p": decoding.top_p, "seed": seed}
    stopping = {"max_tokens": decoding.max_new_tokens, "stop_token_ids": list(stop_ids), "ignore_eos": True}
    bias = {"logit_bias": dict.fromkeys(stop_ids, decoding.stop_bias)} if decoding.stop_bias else {}
    return neutral | chosen | stopping | bias | {"logprobs": 0}


def _groups(sequences: Sequence[Ids]) -> list[list[int]]:
    """Group rows into requests. A limit on a request's tokens also limits the size of its reply."""
    groups: list[list[int]] = []
    tokens = 0
    for index, sequence in enumerate(sequences):
        tokens += len(sequence)
        if not groups or len(groups[-1]) == _REQUEST_ROWS or tokens > _REQUEST_TOKENS:
            groups.append([])
            tokens = len(sequence)
        groups[-1].append(index)
    return groups
