"""Reads and checks vLLM's replies. A bad reply raises `ValueError` or `ArithmeticError`.

A teacher's reply lists many log-probabilities for each token. msgspec is fast because it reads only the fields that are
named here.
"""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from msgspec import Struct
from msgspec.json import decode
from torch import Tensor

from ..protocols import Decoding, Ids, Sample, Tokens

T = TypeVar("T")


class Card(NamedTuple):
    """What a server says of one of its models."""

    name: str
    root: str  # the Hub name or folder of the model, or of an adapter's base
    max_length: int | None


class _Model(Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Model]


class _LogProb(Struct, gc=False):
    logprob: float


class _Scored(Struct):
    index: int
    prompt_logprobs: list[dict[int, _LogProb] | None]


class _Top(Struct):
    top_logprobs: tuple[dict[str, float]]


class _NextToken(Struct):
    index: int
    logprobs: _Top


class _Own(Struct):
    token_logprobs: list[float]


class _Sampled(Struct):
    index: int
    token_ids: Ids
    logprobs: _Own
    finish_reason: str | None = None


class _Outcome(Struct):
    success: bool = True


class _Reply(Struct, Generic[T]):
    choices: list[T]


def cards(reply: bytes) -> dict[str, Card]:
    """The models by name, the main one first."""
    models = {model.id: model for model in decode(reply, type=_Models).data}
    _require(models, "it lists no model")
    _require(all(m.max_model_len is None or m.max_model_len > 2 for m in models.values()), "a model takes no tokens")
    bases = {name: models.get(model.parent or name, model) for name, model in models.items()}
    return {name: Card(name, base.root or base.id, base.max_model_len) for name, base in bases.items()}


def succeeded(reply: bytes) -> bool:
    """Some versions of vLLM answer with an empty body, and never report a failure."""
    return decode(reply or b"{}", type=_Outcome).success


def top_tables(reply: bytes, rows: Sequence[Tokens], top_k: int, id_limit: int) -> list[tuple[Tensor, Tensor]]:
    choices = zip(_choices(reply, _Reply[_Scored], len(rows)), rows, strict=True)
    return [_top_table(choice.prompt_logprobs, row, top_k, id_limit) for choice, row in choices]


def next_tokens(reply: bytes, count: int, top_k: int, id_limit: int) -> list[dict[int, float]]:
    tables = []
    for choice in _choices(reply, _Reply[_NextToken], count):
        table = {int(token.removeprefix("token_id:")): x for token, x in choice.logprobs.top_logprobs[0].items()}
        _check_tokens(np.array(list(table)), np.array(list(table.values())), id_limit)
        tables.append(dict(sorted(table.items(), key=itemgetter(1), reverse=True)[:top_k]))
    return tables


def sample(reply: bytes, decoding: Decoding, stop_ids: Ids, id_limit: int) -> Sample:
    [choice] = _choices(reply, _Reply[_Sampled], 1)
    ids, log_probs = choice.token_ids, np.array(choice.logprobs.token_logprobs, np.float32)
    _require(len(log_probs) == len(ids), "a sample lacks log-probabilities")
    _check_tokens(np.array(ids), log_probs, id_limit)
    stopped = ids[-1] in stop_ids or choice.finish_reason == "stop"  # a server may add stop tokens of its own
    _require(stopped or len(ids) >= decoding.max_new_tokens, "a sample breaks off")
    _require(len(ids) <= decoding.max_new_tokens and set(stop_ids).isdisjoint(ids[:-1]), "a sample runs on")
    return Sample(ids, torch.from_numpy(log_probs) if decoding.temperature else torch.zeros(len(ids)))


def _choices(reply: bytes, kind: Any, count: int) -> list[Any]:
    choices = sorted(decode(reply, type=kind).choices, key=attrgetter("index"))
    _require([choice.index for choice in choices] == list(range(count)), "its rows are not those asked for")
    return choices


def _top_table(positions: list[Any], row: Tokens, top_k: int, id_limit: int) -> tuple[Tensor, Tensor]:
    """Return a row's ids and log-probabilities. A position with fewer than `top_k` others repeats its own token."""
    _require(len(positions) == len(row.prompt) + len(row.completion), "a row has the wrong number of tokens")
    positions, tokens = positions[len(row.prompt) :], np.array(row.completion)
    _require(all(positions), "a token lacks log-probabilities")
    ids = np.fromiter(chain.from_iterable(positions), np.int64)
    values = np.fromiter((entry.logprob for position in positions for entry in position.values()), np.float32)
    _check_tokens(ids, values, id_limit)

    owners = np.repeat(np.arange(len(positions)), list(map(len, positions)))  # each entry's position
    is_own = ids == tokens[owners]
    _require(is_own.sum() == len(tokens), "a row's tokens are not those asked for")
    _require(np.bincount(owners, np.exp(values)).max() < 1.05, "its probabilities add up to more than 1")
    others = owners[~is_own]
    columns = 1 + np.arange(len(others)) - np.searchsorted(others, others)
    _require(columns.max(initial=0) <= top_k, "it lists more tokens than were asked for")
    id_table, value_table = (np.repeat(own[:, None], top_k + 1, axis=1) for own in (tokens, values[is_own]))
    id_table[others, columns], value_table[others, columns] = ids[~is_own], values[~is_own]
    return torch.from_numpy(id_table), torch.from_numpy(value_table)


def _check_tokens(ids: np.ndarray, log_probs: np.ndarray, id_limit: int) -> None:
    _require(ids.size > 0, "a row has no tokens")
    _require(ids.min() >= 0 and ids.max() < id_limit, "a token is outside the vocabulary")
    _require(np.isfinite(log_probs).all(), "a log-probability is not finite")
    _require(log_probs.max() < 1e-3, "a log-probability is positive, as under --logprobs-mode raw_logits")


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
