"""A causal model on a vLLM server, which serves as a teacher or a judge."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor
from transformers import GenerationConfig, PretrainedConfig

from ..protocols import Decoding, Ids, Sample, Tokens, TokenStatistics
from ..storage.formats import read_record, write_record
from ..text.encoding import Encoder
from .interface import LocalOrServedModel
from .loading import load_tokenizer
from .server import Server, ServerError, base_url, loading_saved

SIGNATURE_FILE = "served_model.json"

_SIGNATURE_TEXT = (
    "Question: why do lakes freeze from the top? Answer: cold water rises below 4 degrees, I think. Sorry, no idea! "
    "def mean(xs): return sum(xs) / len(xs) Guten Morgen, wie geht es dir? Paint a quiet harbor in seven words."
)
# The median difference in log-probability that still counts as the same weights. The first allows for rounding in
# bfloat16. A model under another name may be another checkpoint of the same run, so it must agree more closely.
_ROUNDING_GAP, _RENAMED_GAP = 0.1, 1e-3


class ServedModel(LocalOrServedModel):
    """A served model gives log-probabilities, not logits, and only for the given token and the `top_k` likeliest.

    A server does not show its weights. `signature` identifies them by the log-probabilities of a fixed text.
    """

    signature: dict[str, Any]

    def __init__(
        self,
        url: str,
        tokenizer: Any = None,
        top_k: int = 20,
        max_length: int | None = None,
        api_key: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}.")
        self.server, self.top_k = Server(url, api_key, timeout), top_k
        card = self.server.card(urlsplit(url).fragment)
        self._name, self.url = card.name, f"{self.server.url}#{card.name}"
        if tokenizer is None or isinstance(tokenizer, str):
            try:
                tokenizer = load_tokenizer(tokenizer or card.root)
            except (OSError, ValueError) as error:
                raise ValueError(f"The tokenizer of {tokenizer or card.root} could not be loaded. Pass one.") from error
        self.generation_config = GenerationConfig()
        with suppress(OSError, ValueError):  # it only adds stop tokens to the tokenizer's and the template's
            self.generation_config = GenerationConfig.from_pretrained(tokenizer.name_or_path)
        room = card.max_length and card.max_length - 1  # the server must generate a token
        config = PretrainedConfig(is_encoder_decoder=False, max_position_embeddings=room)
        described = SimpleNamespace(config=config, generation_config=self.generation_config)
        self.encoder = Encoder(described, tokenizer, max_length=max_length)
        self._id_limit = 2 * self.encoder.size + 4096  # a model's vocabulary may be padded past its tokenizer's

        stop = self.encoder.stop_ids[:1]
        ids = (stop + self.encoder.ids(_SIGNATURE_TEXT) + stop)[: self.encoder.max_length]
        [alone] = self._read(ids, top_k=top_k)  # which fails if the server allows fewer than `top_k`
        self._noise = _gap(self._read(ids, copies=4)[-1], alone)  # a batch rounds differently from one row
        self.signature = {
            "model": [card.name, card.root],
            "max_length": self.encoder.max_length,
            "ids": list(ids),
            "log_probs": alone.tolist(),
        }

    @classmethod
    def from_pretrained(
        cls,
        folder: Path,
        saved_url: str,
        url: str | dict[str, str] | None = None,
        *,
        tokenizer: Any = None,
        max_length: int | None = None,
        **options: Any,
    ) -> "ServedModel":
        """Open what `save_pretrained` wrote, if the server still holds that model. Only `url` receives the API key."""
        moved = {base_url(a): b for a, b in url.items()}.get(base_url(saved_url)) if isinstance(url, dict) else url
        address, saved_name = moved or saved_url, urlsplit(saved_url).fragment
        # Formats 1 and 2 stored no signature.
        saved = read_record(folder / SIGNATURE_FILE) if (folder / SIGNATURE_FILE).is_file() else None
        with loading_saved(url):
            connection = {name: options[name] for name in ("api_key", "timeout") if name in options}
            if not urlsplit(address).fragment and saved_name in Server(address, **connection).cards():
                address = f"{base_url(address)}#{saved_name}"
            limit = max_length or (saved and saved["max_length"])
            model = cls(address, tokenizer or str(folder), max_length=limit or None, **options)
        if saved:
            if model.encoder.max_length < min(limit or 0, saved["max_length"]):
                raise ValueError(
                    f"The server at {model.server.url} takes {model.encoder.max_length} tokens, and {folder} read "
                    f"{saved['max_length']}. Raise its --max-model-len, or pass max_length to cut prompts shorter."
                )
            if not model.has_weights_of(saved):
                raise ValueError(
                    f"The server at {model.server.url} does not hold the weights that {folder} was saved with, those "
                    f"of {saved['model'][1]!r}. Serve them again, or make a new reward from the address."
                )
        return model

    def save_pretrained(self, folder: Path) -> None:
        self.encoder.tokenizer.save_pretrained(folder)
        self.generation_config.save_pretrained(folder)
        write_record(folder / SIGNATURE_FILE, self.signature)

    @property
    def name(self) -> str:
        return self._name

    @property
    def vocabulary_size(self) -> int:
        return self.encoder.size

    @property
    def state_width(self) -> int:
        return 2 * (self.top_k + 1)

    @property
    def checksum(self) -> str:
        """The model's name and length limit. `has_weights_of` compares the weights, which needs a tolerance."""
        return f"{self.signature['model']} {self.encoder.max_length}"

    @property
    def server_settings(self) -> dict[str, Any]:
        return {"url": self.url, "top_k": self.top_k}

    def has_weights_of(self, signature: Mapping[str, Any]) -> bool:
        """Whether the server now gives that signature's log-probabilities, in one of three tries."""
        allowed = _ROUNDING_GAP if signature["model"] == self.signature["model"] else _RENAMED_GAP
        ids, expected = tuple(signature["ids"]), torch.tensor(signature["log_probs"])
        return any(_gap(self._read(ids)[0], expected) <= max(allowed, 2 * self._noise) for _ in range(3))

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        samples = self.server.sample(self.name, prompts, decoding, seeds, self.encoder.stop_ids, self._id_limit)
        self._require_same_weights()
        return samples

    def next_token_log_probs(self, prompts: Sequence[Ids]) -> list[dict[int, float]]:
        """The `top_k` likeliest tokens after each prompt. The server computes a prefix that prompts share only once."""
        tables = self.server.next_log_probs(self.name, prompts, self.top_k, self._id_limit)
        self._require_same_weights()
        return tables

    def next_token_choices(
        self, groups: Sequence[Sequence[Ids]], choices: Sequence[list[int]], max_batch_tokens: int | None = None
    ) -> dict[Ids, list[float]]:
        """If the server lists only some of the choices, each of the others counts as likely as its last token."""

        def read(log_probs: dict[int, float]) -> list[float]:
            listed = [[log_probs[token] for token in tokens if token in log_probs] for tokens in choices]
            unlisted = min(log_probs.values()) if any(listed) else -torch.inf
            chosen = [torch.tensor(found or [unlisted]).logsumexp(0).item() for found in listed]
            return [max(log_probs, key=log_probs.__getitem__), *chosen]

        sequences = list(dict.fromkeys(ids for group in groups for ids in group))
        return dict(zip(sequences, map(read, self.next_token_log_probs(sequences)), strict=True)) if sequences else {}

    def statistics(
        self, rows: Sequence[Tokens], value: str = "logsumexp", *, keep_states: bool = False, **options: Any
    ) -> list[TokenStatistics]:
        """Score each completion token. Its state is `[2, top_k + 1]` ids and log-probabilities, with its own first."""
        top_k, turns = self.top_k if keep_states else 1, [turn for row in rows for turn in row.turns]
        tables, results = iter(self.server.log_probs(self.name, turns, top_k, self._id_limit)), []
        self._require_same_weights()
        for row in rows:
            ids, log_probs = map(torch.cat, zip(*(next(tables) for _ in row.turns), strict=True))
            highest, column = log_probs.max(-1)
            values = highest if value == "max" else torch.zeros_like(highest)
            best, own = ids.gather(-1, column[:, None])[:, 0], log_probs[:, 0]
            states = torch.stack([ids.float(), log_probs], 1) if keep_states else None
            results.append(TokenStatistics(own, values, own, best, states))
        return results

    def _read(self, ids: Ids, copies: int = 1, top_k: int = 1) -> list[Tensor]:
        tables = self.server.log_probs(self.name, [Tokens(ids[:1], ids[1:])] * copies, top_k, self._id_limit)
        return [log_probs[:, 0] for _, log_probs in tables]

    def _require_same_weights(self) -> None:
        """A server may be restarted with another model, or be sent weights, between two requests."""
        if not self.has_weights_of(self.signature):
            raise ServerError(f"The server at {self.server.url} no longer holds the weights that it began with.")


def _gap(first: Tensor, second: Tensor) -> float:
    return (first - second).abs().quantile(0.5).item()
