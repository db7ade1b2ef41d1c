"""The behavior policy in vLLM. A local copy also holds its weights, for checkpoints and to check each sync."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from accelerate.utils import gather_object
from torch import nn

from ..compute.inference import on_every_process
from ..compute.statistics import token_statistics
from ..protocols import Decoding, Ids, Sample, Tokens
from .local import LaggedCopy

_TEXT = "A model that holds the same weights finds each word as likely as the policy does."
_CHECKED_PROMPTS, _CHECKED = 8, Decoding(12, temperature=1.0)
# Limits on the mean difference between vLLM's log-probabilities and the local copy's. The first sync measures how much
# of that difference is rounding. Later syncs may differ by a multiple of it.
_MOST_FIRST_GAP, _LEAST_TOLERANCE, _GAPS_TOLERATED = 0.25, 0.02, 3


class Engine(Protocol):
    """vLLM, on a server or in this process. Every process calls each method."""

    title: str  # for messages

    def receive(self) -> None:
        """Take the lagged copy's weights."""

    def fall_back(self) -> bool:
        """Switch to another way of receiving weights, and return whether there was one."""

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]: ...


class VLLMSampler:
    def __init__(self, lagged: LaggedCopy, engine: Engine, decoding: Decoding, gather_base: Callable[[], None]) -> None:
        self._lagged, self._engine, self._decoding, self._gather_base = lagged, engine, decoding, gather_base
        opening = lagged.model.encoder.ids(_TEXT)
        self._fixed, self._recent = [opening[: i + 1] for i in range(_CHECKED_PROMPTS)], list[Ids]()
        self._tolerance: float | None = None

    def sync(self, policy: nn.Module) -> None:
        self._lagged.sync(policy)
        self._send()

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        self._recent = list(prompts[:_CHECKED_PROMPTS])
        return self._engine.sample(prompts, decoding, seeds)

    def save(self, folder: Path) -> None:
        self._lagged.save(folder)

    def load(self, folder: Path) -> None:
        self._lagged.load(folder)
        self._send()

    def _send(self) -> None:
        """An engine can accept weights and go on with its old ones, so every transfer is checked."""
        self._gather_base()
        with self._lagged.model.inference():
            while True:
                on_every_process(self._engine.receive)
                gap = torch.tensor(gather_object([on_every_process(self._gap)])).max().item()
                if gap <= (self._tolerance or _MOST_FIRST_GAP):
                    break
                if not self._engine.fall_back():
                    raise ConnectionError(
                        f"{self._engine.title} does not hold the policy's weights after a sync: its log-probabilities "
                        f"are off by {gap:.3f}. It must run the policy's own model, unquantised."
                    )
        if self._tolerance is None:
            self._tolerance = _LEAST_TOLERANCE + _GAPS_TOLERATED * gap
            on_every_process(self._require_sampled_log_probs)

    def _gap(self) -> float:
        """The mean distance between the engine's log-probabilities and the lagged copy's, on some short samples."""
        prompts, limit = self._fixed + self._recent, min(_CHECKED.max_new_tokens, self._decoding.max_new_tokens)
        samples = self._engine.sample(prompts, replace(_CHECKED, max_new_tokens=limit), range(len(prompts)))
        own = token_statistics(self._lagged.model, [Tokens(p, x.ids) for p, x in zip(prompts, samples, strict=True)])
        gaps = [sample.log_probs - row.advantages for sample, row in zip(samples, own, strict=True)]
        return torch.cat(gaps).abs().mean().item()

    def _require_sampled_log_probs(self) -> None:
        """Check that the engine reports the probabilities that it samples with. Under `top_k=1` they must be 1."""
        if self._decoding == Decoding(self._decoding.max_new_tokens, temperature=1.0):
            return
        [sample] = self._engine.sample(self._fixed[:1], replace(self._decoding, max_new_tokens=4, top_k=1), [0])
        if sample.log_probs.abs().max() > 1e-6:
            raise ValueError(
                "With a temperature, top_k or top_p, the server must report the probabilities that it samples with. "
                "Start it with --logprobs-mode processed_logprobs."
            )
