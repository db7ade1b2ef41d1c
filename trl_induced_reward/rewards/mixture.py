"""Any list of rewards, applied to a policy's samples and expressed on the policy's tokens."""

import asyncio
import inspect
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..functional import induced_rewards
from ..models.encoding import Encoder, Ids, Tokens
from ..text import Span, Text, as_messages
from .alignment import align
from .base import TokenCredit, is_dense, name_of
from .classifier import ClassifierReward
from .combined import terms_of
from .induced import InducedRewardModel

logger = logging.getLogger(__name__)


@dataclass
class Payment:
    """What all the rewards, weighted, pay for one sample."""

    sampled: Tensor  # each token's credit from dense rewards that only judge the tokens drawn
    exact: Tensor  # each token's credit from rewards that also judge the tokens not drawn
    scalar: float = math.nan  # NaN if no scalar reward scored the row
    scores: list[float] = field(default_factory=list)  # each reward's own score, unweighted
    states: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # each exact reward's states and values


class RewardMixture:
    """Checks what each reward returns, and names the reward when something is wrong.

    Args:
        exact: Keep the states of induced rewards that share the policy's vocabulary.
        raw: An induced reward pays equation 3.12 itself, offset included, in place of its advantages.
        scale, clip: Applied to every single credit and scalar, before the weights.
    """

    def __init__(
        self,
        rewards: Any,
        weights: Sequence[float] | None,
        encoder: Encoder,
        processing_classes: Any = None,
        exact: bool = False,
        raw: bool = False,
        scale: float = 1.0,
        clip: float | None = None,
    ) -> None:
        given = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        tokenizers = processing_classes if isinstance(processing_classes, list) else [processing_classes] * len(given)
        self.weights = [1.0] * len(given) if weights is None else list(weights)
        if not given or len(self.weights) != len(given) or len(tokenizers) != len(given):
            raise ValueError(
                f"There are {len(given)} rewards, {len(self.weights)} reward_weights and {len(tokenizers)} "
                "reward_processing_classes. They must be as many, and at least one."
            )
        self.rewards = [
            ClassifierReward(reward, tokenizer) if isinstance(reward, str | nn.Module) else reward
            for reward, tokenizer in zip(given, tokenizers, strict=True)
        ]
        for reward in self.rewards:
            if not (callable(reward) or is_dense(reward)):
                raise ValueError(f"{reward!r} is no reward: it is not callable and has no score method.")
        names = [name_of(reward) for reward in self.rewards]
        self.names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]
        self._encoder, self._raw, self._scale, self._clip = encoder, raw, scale, math.inf if clip is None else clip

        self.induced: list[tuple[float, InducedRewardModel]] = [
            (weight * share * scale, term)
            for weight, reward in zip(self.weights, self.rewards, strict=True)
            for share, term in terms_of(reward)
            if isinstance(term, InducedRewardModel)
        ]
        self._native = {id(term) for _, term in self.induced if term._model.encoder.shares_vocabulary(encoder)}
        self.exact = [(weight, term) for weight, term in self.induced if exact and id(term) in self._native]
        for _, term in self.induced:
            if exact and id(term) not in self._native:
                logger.warning(
                    f"{name_of(term)} has another vocabulary than the policy: it uses the sampled term alone."
                )

    def __call__(self, rows: Sequence[Mapping[str, Any]], samples: Sequence[Ids], **extras: Any) -> list[Payment]:
        """`rows` are the data set's, one for each sample."""
        texts = [self._encoder.decode(ids) for ids in samples]
        call = _arguments(rows, texts, samples, self._encoder, extras)
        payments = [Payment(torch.zeros(len(ids)), torch.zeros(len(ids))) for ids in samples]
        spans: list[list[Span]] = []

        for name, weight, reward in zip(self.names, self.weights, self.rewards, strict=True):
            totals = torch.zeros(len(rows), dtype=torch.float64)
            for share, term in terms_of(reward):
                if id(term) in self._native:
                    scores = self._pay_native(name, term, weight * share, rows, samples, payments)
                elif is_dense(term):
                    spans = spans or [self._encoder.spans(ids, text) for ids, text in zip(samples, texts, strict=True)]
                    scores = self._pay_dense(name, term, weight * share, call, spans, payments)
                else:
                    scores = self._pay_scalar(name, term, weight * share, call, payments)
                totals += share * torch.tensor(scores, dtype=torch.float64)
            for payment, total in zip(payments, totals.tolist(), strict=True):
                payment.scores.append(total)
        return payments

    def total(self, payment: Payment) -> float:
        """The weighted sum of the scores, which TRL logs as `reward`."""
        return sum(w * score for w, score in zip(self.weights, payment.scores, strict=True) if not math.isnan(score))

    def _bounded(self, credits: Tensor) -> Tensor:
        return (credits * self._scale).clamp(-self._clip, self._clip)

    def _pay_native(
        self,
        name: str,
        reward: InducedRewardModel,
        weight: float,
        rows: Sequence[Mapping[str, Any]],
        samples: Sequence[Ids],
        payments: list[Payment],
    ) -> list[float]:
        """An induced reward with the policy's vocabulary reads the very ids that were drawn."""
        encoder, width = reward._model.encoder, reward._model.head.vocabulary_size
        is_exact = any(term is reward for _, term in self.exact)
        tokens = [
            # Embeddings are padded to different sizes, and a policy can draw a padding row.
            Tokens(encoder.prompt(row["prompt"], row, len(ids)), tuple(min(token, width - 1) for token in ids))
            for row, ids in zip(rows, samples, strict=True)
        ]
        statistics = reward._statistics(tokens, keep_states=is_exact)
        for payment, row in zip(payments, statistics, strict=True):
            _require_finite(name, row.advantages.tolist())
            credit = weight * self._bounded(induced_rewards(row.taken, row.values) if self._raw else row.advantages)
            if row.states is not None:
                payment.exact += credit
                payment.states.append((row.states, row.values))
            else:
                payment.sampled += credit
        return [sum(reward._credits(row, pair)) for row, pair in zip(statistics, tokens, strict=True)]

    def _pay_dense(
        self,
        name: str,
        reward: Any,
        weight: float,
        call: dict[str, Any],
        spans: list[list[Span]],
        payments: list[Payment],
    ) -> list[float]:
        results = dense_credit(name, reward, call)
        for payment, row, targets in zip(payments, results, spans, strict=True):
            credits = row.credits
            if isinstance(reward, InducedRewardModel):
                credits = getattr(row, "rewards" if self._raw else "advantages")
            bounded = TokenCredit(self._bounded(torch.tensor(credits)).tolist(), row.spans)
            payment.sampled += weight * torch.tensor(align(bounded, targets))
        return [row.score for row in results]

    def _pay_scalar(
        self, name: str, reward: Any, weight: float, call: dict[str, Any], payments: list[Payment]
    ) -> list[float]:
        results = _checked(name, reward, call)
        _require_finite(name, [score for score in results if score is not None])
        scores = [math.nan if score is None else float(score) for score in results]
        for payment, score in zip(payments, self._bounded(torch.tensor(scores)).tolist(), strict=True):
            if not math.isnan(score):
                payment.scalar = weight * score + (0.0 if math.isnan(payment.scalar) else payment.scalar)
        return scores


def dense_credit(name: str, reward: Any, call: dict[str, Any]) -> list[TokenCredit]:
    results = _checked(name, reward.score, call)
    for row in results:
        if not hasattr(row, "credits") or len(row.credits) != len(row.spans):
            raise ValueError(f"The reward {name!r} must return TokenCredit rows with a span for each credit.")
        _require_finite(name, row.credits)
    return results


def _arguments(
    rows: Sequence[Mapping[str, Any]],
    texts: list[str],
    samples: Sequence[Ids],
    encoder: Encoder,
    extras: dict[str, Any],
) -> dict[str, Any]:
    """The keywords with which TRL calls a reward, and two of ours."""
    columns = {key: [row.get(key) for row in rows] for key in rows[0] if key not in ("prompt", "completion")}
    if "completion" in rows[0]:
        columns.setdefault("reference", [row.get("completion") for row in rows])
    completions: list[Text] = [
        text if isinstance(row["prompt"], str) else as_messages(text, "assistant")
        for row, text in zip(rows, texts, strict=True)
    ]
    return {
        **columns,
        **extras,
        "prompts": [row["prompt"] for row in rows],
        "completions": completions,
        "completion_ids": [list(ids) for ids in samples],
        "completion_truncated": [encoder.is_truncated(ids) for ids in samples],
    }


def _checked(name: str, function: Any, call: dict[str, Any]) -> list[Any]:
    try:
        results = function(**call)
        results = list(asyncio.run(results) if inspect.iscoroutine(results) else results)
    except Exception as error:
        raise RuntimeError(f"The reward {name!r} failed with {type(error).__name__}: {error}") from error
    if len(results) != len(call["prompts"]):
        raise ValueError(f"The reward {name!r} returned {len(results)} rows for {len(call['prompts'])} completions.")
    return results


def _require_finite(name: str, values: Sequence[float]) -> None:
    if not all(math.isfinite(value) for value in values):
        raise ValueError(f"The reward {name!r} returned NaN or infinity. For a row without a reward, return None.")
