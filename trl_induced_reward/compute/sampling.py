"""Sampling and beam search. They follow `Decoding` alone, and never the checkpoint's generation config."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from ..functional import draw, truncate_distribution
from ..protocols import Decoding, Ids, Sample
from .budget import SamplerBudget, kind_of
from .decoding import Decoder, cheap_steps, refills, start_decoding
from .packing import pad, padding_mask

if TYPE_CHECKING:
    from .language_model import LanguageModel

# How many tokens are drawn before the host checks for finished rows. Each check makes the host wait for the device.
_TOKENS_BETWEEN_WAITS = {"cpu": 1, "accelerator": 16}
_LEAST_REFILL = 1 / 8  # of the rows that fit. New rows cost a pass over their prompts and a copy of the cache


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def sample(
    model: LanguageModel,
    prompts: Sequence[Ids],
    decoding: Decoding,
    seeds: Sequence[int] = (),
    memory: int | None = None,
) -> list[Sample]:
    """Write a completion for each prompt. A row's randomness comes from its own seed, whatever batch it is in.

    There may be any number of prompts. They are decoded in batches that fit in the free memory, and in `memory` bytes
    if that is given.
    """
    if not prompts:
        return []
    with model.inference():
        budget = SamplerBudget(model, decoding, memory)
        if decoding.num_beams > 1:
            return _search_all(model, prompts, decoding, budget)
        completions = _Completions(model, prompts, decoding, seeds or range(len(prompts)))
        if model.rope_switch:
            # LongRoPE changes the frequencies of a whole pass when one row exceeds the switch. So all rows first grow
            # up to the switch. Those that continue are then read again, in a batch of long rows only.
            room = model.rope_switch + 1 - np.array([len(prompt) for prompt in prompts])
            completions.extend(room.clip(0, decoding.max_new_tokens), budget)
        completions.extend(np.full(len(prompts), decoding.max_new_tokens), budget)
    return completions.samples()


class _Completions:
    """The tokens drawn so far. They are kept on the host, and only the rows being decoded use the device."""

    def __init__(self, model: LanguageModel, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> None:
        self._model, self._head, self._prompts, self._decoding = model, model.head, prompts, decoding
        limit = decoding.max_new_tokens
        self._uniforms = np.stack([np.random.default_rng(seed).random(limit, dtype=np.float32) for seed in seeds])
        self._ids = np.zeros((len(prompts), limit), dtype=np.int32)
        self._log_probs = np.zeros((len(prompts), limit), dtype=np.float32)
        self._lengths = np.zeros(len(prompts), dtype=np.int64)
        self._stopped = np.zeros(len(prompts), dtype=bool)
        self._stops, self._device = np.array(model.encoder.stop_ids), model.device
        self._stop_ids = torch.from_numpy(self._stops).to(self._device)

    def samples(self) -> list[Sample]:
        rows = zip(self._ids, self._log_probs, self._lengths, strict=True)
        return [Sample(tuple(ids[:n].tolist()), torch.tensor(log_probs[:n])) for ids, log_probs, n in rows]

    def extend(self, limits: np.ndarray, budget: SamplerBudget) -> None:
        """Draw until each row has stopped or reached its limit, with waiting rows taking the place of finished ones."""
        model, rows = self._model, np.flatnonzero(~self._stopped & (self._lengths < limits)).tolist()
        contexts = {i: self._prompts[i] + tuple(self._ids[i, : self._lengths[i]].tolist()) for i in rows}
        waiting = deque(sorted(rows, key=lambda i: (-len(contexts[i]), contexts[i])))
        widths = np.zeros(len(limits), dtype=np.int64)  # of a row's prompt, with the padding that it came with
        live = np.arange(0)
        decoder: Decoder | None = None
        with cheap_steps(model):
            while waiting or len(live):
                if waiting:
                    width = len(contexts[waiting[0]])
                    fit = budget.rows(widths[live].max(initial=width), len(waiting) + len(live))
                    count = min(fit - len(live), len(waiting))
                    if not len(live) or (count >= min(_LEAST_REFILL * fit, len(waiting)) and refills(model)):
                        new = [waiting.popleft() for _ in range(count)]
                        decoder = self._admit(decoder, [contexts[i] for i in new], budget)
                        live, widths[new] = np.append(live, new), width
                assert decoder is not None
                tokens = self._draw(decoder, live, limits)
                going = ~self._stopped[live] & (self._lengths[live] < limits[live])
                if not going.any():
                    live, decoder = live[:0], None
                    continue
                if not going.all():
                    order = _fill_gaps(going)
                    decoder.keep(order)
                    live, tokens = live[order], tokens[order]
                decoder.advance(tokens)

    def _admit(self, decoder: Decoder | None, prompts: list[Ids], budget: SamplerBudget) -> Decoder:
        decoders, limit = [decoder] if decoder else [], self._decoding.max_new_tokens
        decoders += [start_decoding(self._model, self._head, part, limit) for part in budget.passes(prompts)]
        if len(decoders) > 1:
            decoders[0].join(decoders[1:])
        return decoders[0]

    def _draw(self, decoder: Decoder, live: np.ndarray, limits: np.ndarray) -> Tensor:
        """Draw several tokens for each live row, and return the last ones, which the decoder has not read yet."""
        most = _TOKENS_BETWEEN_WAITS[kind_of(self._device)]
        count = min(most, (limits[live] - self._lengths[live]).min())
        columns = self._lengths[live] + np.arange(count)[:, None]
        drawn: list[tuple[Tensor, Tensor]] = []
        for uniforms in torch.from_numpy(self._uniforms[live, columns]).to(self._device):
            if drawn:
                decoder.advance(drawn[-1][0])
            drawn.append(self._choose(decoder.logits, uniforms))
        ids, log_probs = (torch.stack(field).cpu().numpy() for field in zip(*drawn, strict=True))
        self._ids[live, columns], self._log_probs[live, columns] = ids, log_probs
        stops = (ids[..., None] == self._stops).any(-1)
        self._stopped[live] = stops.any(0)
        self._lengths[live] += np.where(self._stopped[live], stops.argmax(0) + 1, count)
        return drawn[-1][0]

    def _choose(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        decoding = self._decoding
        if decoding.stop_bias:
            logits[:, self._stop_ids] += decoding.stop_bias
        if not decoding.temperature:
            return logits.argmax(-1), torch.zeros_like(uniforms)
        if decoding.temperature != 1:
            logits /= decoding.temperature
        return draw(truncate_distribution(logits, decoding.top_k, decoding.top_p), uniforms)


def _fill_gaps(going: np.ndarray) -> list[int]:
    """Return the rows that continue. The last ones take the places of finished rows, so that few rows move."""
    count = going.sum()
    order = np.arange(count)
    order[~going[:count]] = count + np.flatnonzero(going[count:])
    return order.tolist()


def _search_all(
    model: LanguageModel, prompts: Sequence[Ids], decoding: Decoding, budget: SamplerBudget
) -> list[Sample]:
    waiting = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    samples: dict[int, Sample] = {}
    while waiting:
        width = len(prompts[waiting[0]])
        may_switch = model.rope_switch and width + decoding.max_new_tokens > model.rope_switch
        count = 1 if may_switch else budget.rows(width, len(waiting))
        rows, waiting = waiting[:count], waiting[count:]
        samples.update(zip(rows, _search(model, [prompts[i] for i in rows], decoding), strict=True))
    return [samples[i] for i in range(len(prompts))]


def _search(model: LanguageModel, prompts: list[Ids], decoding: Decoding) -> list[Sample]:
    encoder, left = model.encoder, not model.encoder.is_encoder_decoder
    inputs = {"input_ids": pad(prompts, encoder.pad_id, left), "attention_mask": padding_mask(prompts, left)}
    if encoder.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([encoder.decoder_prefix] * len(prompts))
    config = GenerationConfig(
        num_beams=decoding.num_beams,
        max_new_tokens=decoding.max_new_tokens,
        eos_token_id=list(encoder.stop_ids),
        pad_token_id=encoder.pad_id,
        decoder_start_token_id=encoder.decoder_prefix[0] if encoder.decoder_prefix else None,
        sequence_bias={(stop,): float(decoding.stop_bias) for stop in encoder.stop_ids} if decoding.stop_bias else None,
        use_cache=True,
    )
    # `generate` would take unset values from the checkpoint's config.
    inherited, model.base.generation_config = model.base.generation_config, config
    try:
        placed = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        output = model.module.generate(**placed, **model.without_routing)
    finally:
        model.base.generation_config = inherited
    start = len(encoder.decoder_prefix) or inputs["input_ids"].shape[1]
    completions = [encoder.until_stop(row) for row in output[:, start:].tolist()]
    return [Sample(completion, torch.zeros(len(completion))) for completion in completions]
