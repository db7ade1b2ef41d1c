"""Each hand-written fast path beside the stock way of doing its work."""

from contextlib import nullcontext
from unittest.mock import patch

import torch
from measuring import DEVICE, now, peak_mb, precision
from speed_models import load, prompts, tokenizer_of

from trl_induced_reward.compute import decoding, language_model
from trl_induced_reward.compute.head import Head
from trl_induced_reward.compute.language_model import frozen_model
from trl_induced_reward.compute.packing import pad, padding_mask
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.functional import weighted_likelihood
from trl_induced_reward.protocols import Decoding, Tokens


def measured(work) -> dict:
    started = now()
    with precision():
        tokens = work()
    return {"seconds": now() - started, "tokens": tokens, "peak_mb": peak_mb()}


def sampling(name: str, rows: int, limit: int, side: str) -> dict:
    """Samples with their log-probabilities."""
    model = frozen_model(load(name), tokenizer_of(name))
    asked, stops = [model.encoder.prompt(row) for row in prompts(name, rows)], list(model.encoder.stop_ids)
    decoding.uses_cache(model), model.packs

    def ours() -> int:
        return sum(len(drawn.ids) for drawn in sample(model, asked, Decoding(limit, 1.0)))

    @torch.no_grad()
    def stock() -> int:
        inputs = {
            "input_ids": pad(asked, stops[0], True).to(DEVICE),
            "attention_mask": padding_mask(asked, True).to(DEVICE),
        }
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": limit, "eos_token_id": stops, "use_cache": True}
        output = model.module.generate(**inputs, **options, return_dict_in_generate=True, output_scores=True)
        model.module.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
        return sum(len(model.encoder.until_stop(row)) for row in output.sequences[:, max(map(len, asked)) :].tolist())

    with patch.object(decoding, "_ReservedLayer", lambda layer: layer) if side == "stock cache" else nullcontext():
        return measured(stock if side == "generate" else ours)


def update(name: str, side: str) -> dict:
    """A forward and a backward pass over 16 completions of 8 to 128 tokens."""
    model = frozen_model(load(name), tokenizer_of(name))
    model.module.requires_grad_(True)
    rows = enumerate(prompts(name, 16), 1)
    batch = [Tokens(model.encoder.prompt(row), tuple(range(i, 9 * i))) for i, row in rows]
    tokens = torch.tensor([token for row in batch for token in row.completion], device=DEVICE)
    weights, _ = torch.ones(len(tokens), device=DEVICE), model.packs

    def work() -> int:
        model.loss(batch, lambda logits, c: weighted_likelihood(logits, tokens[c], weights[c]).sum()).backward()
        return len(tokens)

    without = {
        "padded": patch.object(language_model, "_LEAST_SAVING", 1.0),
        "recomputed head": patch.object(Head, "_is_linear", False),
    }
    with without.get(side, nullcontext()):
        return measured(work)
