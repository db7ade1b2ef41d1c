"""A model behind an OpenAI-compatible chat API, which reports the likeliest first tokens of its answer."""

import hashlib
import json
import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

from .server import ServerError, address_proof, is_url, read_key

logger = logging.getLogger(__name__)

TopTokens = tuple[tuple[str, float], ...]  # each token's text and log-probability

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 5  # the client waits as long as the API asks, or else about 15 seconds over all of them
_NO_KEY = "no-key"  # the client insists on a key, and a local server may need none
_REFUSED = (400, 413, 422)
_EMPTY_TRIES = 3
_ROUNDING = 1e-3  # how far above 0 a log-probability may be
_RATE_LIMITED = 429
_LEAST_TOP_K = 5  # the most that some providers list
_PLAIN_HEADERS = ("host", "accept", "content-", "user-agent", "x-stainless-")  # the last are the client's own


class ChatAPI:
    """Sends each distinct message once. The key is never pickled, and goes only to an address that the user gave.

    `trusted` is False for an address that comes from a saved reward's file.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        api_key: str | None = None,
        trusted: bool = True,
        top_k: int = 20,
        timeout: float = 120.0,
        max_concurrency: int = 16,
        extra_body: dict[str, Any] | None = None,
    ) -> None:
        parts = urlsplit(base_url)
        if "@" in parts.netloc or parts.query:
            raise ValueError(f"base_url is saved with the reward, so it must hold no secret. Set {KEY_VARIABLE}.")
        if not is_url(base_url) or not parts.hostname:
            raise ValueError(f"base_url must be an address like http://localhost:8000/v1, not {base_url!r}.")
        if top_k < 2 or max_concurrency < 1:
            raise ValueError("top_k must be at least 2, and max_concurrency at least 1.")
        self.model, self.base_url, self.top_k, self.extra_body = model, base_url.rstrip("/"), top_k, extra_body
        self.name = f"{model} at {self.base_url}"
        self.requests = self.tokens = 0
        self.refusal = ""  # the API's reason for the last message that it refused
        self._api_key, self._timeout = api_key, timeout
        self._given_here = address_proof(self.base_url) if trusted else None
        self._max_concurrency = self._concurrency = max_concurrency
        self._options: dict[str, int] | None = None
        self._replies: dict[bytes, TopTokens | str] = {}  # by the message's digest. A string is a refusal

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"} | {"_api_key": None}

    def __deepcopy__(self, _: Any) -> "ChatAPI":
        return self

    def first_tokens(self, messages: Sequence[str]) -> dict[str, TopTokens]:
        """The likeliest first tokens after each message. A message that the API refuses, as too long, is left out."""
        digests = {message: _digest(message) for message in messages}
        if messages and self._options is None:
            self._find_options(messages[0])
        while new := [message for message, digest in digests.items() if digest not in self._replies]:
            try:
                self._send_all(new)
                self._concurrency = min(self._concurrency + 1, self._max_concurrency)
            except ServerError as error:
                if error.status != _RATE_LIMITED or self._concurrency == 1:
                    raise
                self._concurrency //= 2
                logger.warning(f"{self.name} limits the rate of requests. Now sending {self._concurrency} at a time.")
        found = {}
        for message, digest in digests.items():
            if isinstance(reply := self._replies[digest], str):
                self.refusal = reply
            else:
                found[message] = reply
        return found

    def _find_options(self, message: str) -> None:
        """Providers differ in how many tokens they list, and in what they call the limit on an answer's length."""
        refusals = []
        for length_option in ("max_completion_tokens", "max_tokens"):
            for top_k in dict.fromkeys([self.top_k, min(self.top_k, _LEAST_TOP_K)]):
                options = {length_option: 1, "top_logprobs": top_k}
                try:
                    tokens, used, written = self._send(message, options)
                except ServerError as error:
                    if error.status not in _REFUSED:
                        raise
                    refusals.append(error)
                    continue
                if top_k < self.top_k:
                    logger.warning(f"{self.name} lists only its {top_k} likeliest tokens. Others count as impossible.")
                self._keep(message, tokens, used)
                self._options = options if written <= 1 else {"max_tokens": 1, "top_logprobs": top_k}
                return
        raise ValueError(f"{refusals[0]} A judge needs a model that returns log-probabilities.")

    def _send_all(self, messages: list[str]) -> None:
        """After a failure no new request starts, and the replies that were paid for are kept."""
        errors: list[ServerError] = []
        refused, answered_before, lock = {}, self.requests, threading.Lock()

        def send(message: str) -> None:
            if errors:
                return
            try:
                tokens, used, _ = self._send(message, self._options)
            except ServerError as error:
                if error.status in _REFUSED:
                    refused[_digest(message)] = str(error).partition("It said ")[2].rstrip(".")
                else:
                    errors.append(error)
                return
            with lock:
                self._keep(message, tokens, used)

        _ = self._client  # made once, before the threads share it
        # Unlike an executor's threads, this pool's do not keep the program alive after Ctrl-C.
        with ThreadPool(min(self._concurrency, len(messages))) as pool:
            pool.map(send, messages, chunksize=1)
        if errors:
            raise errors[0]
        if refused and self.requests == answered_before:
            # Some providers report an empty account with the same status. A short message then fails too.
            probe = f"Say {self.requests}."
            self._keep(probe, *self._send(probe, self._options)[:2])
        self._replies |= refused

    def _keep(self, message: str, tokens: TopTokens, used: int) -> None:
        self._replies[_digest(message)] = tokens
        self.requests, self.tokens = self.requests + 1, self.tokens + used

    def _send(self, message: str, options: Any) -> tuple[TopTokens, int, int]:
        """The likeliest first tokens, the number of tokens billed, and the number of tokens written."""
        # A model that has answered before may have sampled its stop token, for which some servers list nothing.
        for _ in range(_EMPTY_TRIES if self._options else 1):
            reply = self._post(message, options)
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                body = json.loads(reply)
                choice, usage = body["choices"][0], body.get("usage") or {}
                if choice.get("finish_reason") == "content_filter" or (choice.get("message") or {}).get("refusal"):
                    raise self._error("declined to answer", _REFUSED[0], json.dumps(choice))
                listed = choice["logprobs"]["content"][0]["top_logprobs"]
                # A server may write a log-probability of minus infinity as null.
                tokens = tuple(
                    (sys.intern(x["token"]), float(x["logprob"])) for x in listed if x["logprob"] is not None
                )
                if tokens and all(log_prob < _ROUNDING for _, log_prob in tokens):
                    return tokens, int(usage.get("total_tokens") or 0), int(usage.get("completion_tokens") or 0)
        error = self._error("returns no log-probabilities, which a judge needs", said=reply)
        raise error if self._options else ValueError(str(error))

    def _post(self, message: str, options: dict[str, int]) -> str:
        create = self._client.chat.completions.with_raw_response.create  # which first checks that openai is installed
        import openai

        try:
            return create(
                model=self.model,
                messages=[{"role": "user", "content": message}],
                temperature=1,  # some providers scale the log-probabilities by it
                logprobs=True,
                extra_body=self.extra_body,
                **options,
            ).text
        except openai.APIStatusError as error:
            status = error.status_code
            fault = self._key_advice() if status in (401, 403) else f"answered with status {status}"
            raise self._error(fault, status, error.response.text) from None
        except openai.APIError as error:
            raise self._error(f"does not answer ({type(error).__name__})") from None

    @cached_property
    def _client(self) -> Any:
        try:
            import openai
        except ImportError:
            raise ValueError("A hosted judge needs the `openai` extra, or pip install openai.") from None
        key, trusted = self._key(), self._is_trusted()

        def remove_credentials(request: Any) -> None:
            """The client adds headers from the environment, such as the organization's id."""
            for name in list(request.headers):
                if not (trusted or name.startswith(_PLAIN_HEADERS)) or request.headers[name] == f"Bearer {_NO_KEY}":
                    del request.headers[name]

        http = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [remove_credentials]})
        return openai.OpenAI(
            api_key=key or _NO_KEY, base_url=self.base_url, timeout=self._timeout, max_retries=RETRIES, http_client=http
        )

    def _is_trusted(self) -> bool:
        listed = os.environ.get("OPENAI_BASE_URL", "").rstrip("/")
        return self._given_here == address_proof(self.base_url) or self.base_url == listed

    def _key(self) -> str:
        return read_key(self._api_key, KEY_VARIABLE) if self._is_trusted() else ""

    def _key_advice(self) -> str:
        if self._is_trusted():
            return f"wants {'another' if self._key() else 'an'} API key. Set {KEY_VARIABLE}"
        return (
            "wants an API key. It gets none, because its address comes from a saved reward. If you trust the address, "
            f"pass url={self.base_url!r} to load_reward, or set OPENAI_BASE_URL={self.base_url}"
        )

    def _error(self, fault: str, status: int | None = None, said: str = "") -> ServerError:
        said = said.replace(key, "…") if (key := self._key()) else said
        return ServerError(f"{self.name} {fault}." + (f" It said {said[:300]!r}." if said else ""), status)


def _digest(message: str) -> bytes:
    return hashlib.blake2b(message.encode(errors="surrogatepass"), digest_size=16).digest()
