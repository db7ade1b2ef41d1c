"""The one sampler. It follows `Decoding` alone, never the checkpoint's generation config."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from transformers import GenerationConfig

from ..functional import draw, truncate_distribution
from ..protocols import Decoding, Ids, Sample
from .decoding import start_decoding
from .language_model import LanguageModel
from .packing import pad, padding_mask

_CPU_CACHE_BYTES = 640 * 2**20
_CPU_ROWS, _ACCELERATOR_ROWS = 320, 1024
_TOKENS_BETWEEN_HOST_CHECKS = 8
_BEAM_ROWS = 96


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def sample(model: LanguageModel, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int] = ()) -> list[Sample]:
    """A completion for each prompt. A row's randomness comes from its own seed, whatever rows it is batched with."""
    seeds = seeds or range(len(prompts))
    samples: dict[int, Sample] = {}
    with model.inference():
        for rows in _batches(model, prompts, decoding):
            batch = [prompts[i] for i in rows]
            if decoding.num_beams > 1:
                samples.update(zip(rows, _search(model, batch, decoding), strict=True))
            else:
                samples.update(zip(rows, _draw(model, batch, decoding, [seeds[i] for i in rows]), strict=True))
    return [samples[i] for i in range(len(prompts))]


def _batches(model: LanguageModel, prompts: Sequence[Ids], decoding: Decoding) -> Iterator[list[int]]:
    """Rows of similar length, as many as the budget for the key-value cache allows."""
    config, on_gpu = model.config, model.device.type == "cuda"
    budget = torch.cuda.get_device_properties(model.device).total_memory // 16 if on_gpu else _CPU_CACHE_BYTES
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = head_width * (getattr(config, "num_key_value_heads", None) or heads)
    token_bytes = 2 * config.num_hidden_layers * width * model.base.dtype.itemsize
    most = (_ACCELERATOR_ROWS if on_gpu else _CPU_ROWS) if decoding.num_beams == 1 else _BEAM_ROWS * (1 + 7 * on_gpu)
    waiting = sorted(range(len(prompts)), key=lambda i: (-len(prompts[i]), prompts[i]))
    while waiting:
        row_bytes = (len(prompts[waiting[0]]) + decoding.max_new_tokens) * token_bytes + 12 * config.vocab_size
        fit = max(min(budget // row_bytes, most) // decoding.num_beams, 1)
        size = -(-len(waiting) // -(-len(waiting) // fit))  # even batches, not full ones and a remnant
        yield waiting[:size]
        waiting = waiting[size:]


def _draw(model: LanguageModel, prompts: list[Ids], decoding: Decoding, seeds: list[int]) -> list[Sample]:
    device, limit = model.device, decoding.max_new_tokens
    stops = torch.tensor(model.encoder.stop_ids, device=device)
    uniforms = np.stack([np.random.default_rng(seed).random(limit, dtype=np.float32) for seed in seeds])
    randomness = torch.from_numpy(uniforms).to(device)
    ids = torch.zeros(len(prompts), limit, dtype=torch.long, device=device)
    log_probs = torch.zeros(len(prompts), limit, device=device)

    decoder = start_decoding(model, prompts, limit)
    rows = torch.arange(len(prompts), device=device)
    finished = torch.zeros(len(prompts), dtype=torch.bool, device=device)
    for t in range(limit):
        logits = decoder.logits
        if decoding.stop_bias:
            logits[:, stops] += decoding.stop_bias
        if decoding.temperature:
            tempered = logits if decoding.temperature == 1 else logits / decoding.temperature
            tokens, chosen = draw(truncate_distribution(tempered, decoding.top_k, decoding.top_p), randomness[rows, t])
            log_probs[:, t].index_copy_(0, rows, chosen)
        else:
            tokens = logits.argmax(-1)
        ids[:, t].index_copy_(0, rows, tokens)
        finished |= (tokens[:, None] == stops).any(-1)
        if t + 1 == limit:
            break
        if device.type == "cpu" or (t + 1) % _TOKENS_BETWEEN_HOST_CHECKS == 0:
            running = (~finished).nonzero()[:, 0]
            if not len(running):
                break
            if len(running) <= 0.9 * len(rows):  # dropping copies the cache, so wait until it pays
                decoder.keep(running)
                rows, tokens, finished = rows[running], tokens[running], finished[running]
        decoder.advance(tokens)

    completions = [model.encoder.until_stop(row) for row in ids.tolist()]
    return [Sample(c, row[: len(c)].clone()) for c, row in zip(completions, log_probs.cpu(), strict=True)]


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
        sequence_bias={(stop,): decoding.stop_bias for stop in encoder.stop_ids} if decoding.stop_bias else None,
        use_cache=True,
    )
    inherited, model.base.generation_config = model.base.generation_config, config  # or its settings fill our gaps
    try:
        placed = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        output = model.module.generate(**placed, **model.without_routing)
    finally:
        model.base.generation_config = inherited
    start = len(encoder.decoder_prefix) or inputs["input_ids"].shape[1]
    completions = [encoder.until_stop(row) for row in output[:, start:].tolist()]
    return [Sample(completion, torch.zeros(len(completion))) for completion in completions]
