"""A causal model on a server, in the place of a frozen one in this process."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from transformers import GenerationConfig, PretrainedConfig

from ..protocols import Decoding, Ids, Sample, Tokens, TokenStatistics, View
from ..text.chat_settings import ChatSettings
from ..text.encoding import Encoder
from .loading import load_tokenizer
from .server import Server


class ServedModel:
    """Its logits are log-probabilities, and it knows only the given token's and the `top_k` likeliest."""

    def __init__(self, server: Server, name: str | None, tokenizer: Any, top_k: int, max_length: int | None) -> None:
        card = server.card(name)
        self.server, self.name, self.top_k, self.checksum = server, card["id"], top_k, f"{card['id']} {card['root']}"
        if tokenizer is None or isinstance(tokenizer, str):
            try:
                tokenizer = load_tokenizer(tokenizer or card["root"])
            except (OSError, ValueError) as error:
                raise ValueError(f"The tokenizer of {tokenizer or card['root']} is not here. Pass one.") from error
        self.generation_config = GenerationConfig()
        with suppress(OSError, ValueError):  # it only adds stop tokens to the tokenizer's and the template's
            self.generation_config = GenerationConfig.from_pretrained(tokenizer.name_or_path)
        room = card["max_model_len"] and card["max_model_len"] - 1  # the server must generate a token
        config = PretrainedConfig(is_encoder_decoder=False, max_position_embeddings=room)
        described = SimpleNamespace(config=config, generation_config=self.generation_config)
        self.encoder = Encoder(described, tokenizer, max_length=max_length)
        self.statistics([Tokens(self.encoder.stop_ids[:1], self.encoder.stop_ids[:1])], keep_states=True)  # or refuses

    @property
    def vocabulary_size(self) -> int:
        return self.encoder.size

    def with_view(self, view: View, chat_settings: ChatSettings | None = None) -> "ServedModel":
        other = copy.copy(self)
        other.encoder = self.encoder.with_view(view, chat_settings)
        return other

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        return self.server.sample(self.name, prompts, decoding, seeds, self.encoder.stop_ids)

    def statistics(
        self, rows: Sequence[Tokens], value: str = "logsumexp", keep_states: bool = False, **_: Any
    ) -> list[TokenStatistics]:
        """As `token_statistics`. A state is `[2, top_k + 1]`: ids, and their log-probabilities, the given one first."""
        top_k, turns = self.top_k if keep_states else 1, [turn for row in rows for turn in row.turns]
        replies, results = iter(self.server.log_probs(self.name, [p + c for p, c in turns], top_k)), []
        for row in rows:
            places = [place for _, ids in row.turns for place in next(replies)[-len(ids) :]]
            listed = [
                [token, *(x for x in place if x != token), *[token] * top_k][: top_k + 1]
                for token, place in zip(row.completion, places, strict=True)
            ]
            ids = torch.tensor(listed)
            known = torch.tensor([[place[x] for x in own] for own, place in zip(listed, places, strict=True)])
            most, best = known.max(-1)
            values, first = most if value == "max" else torch.zeros_like(most), ids.gather(-1, best[:, None])[:, 0]
            states = torch.stack([ids.float(), known], 1) if keep_states else None
            results.append(TokenStatistics(known[:, 0], values, known[:, 0], first, states))
        return results
