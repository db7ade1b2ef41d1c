"""Next-token logits for a batch of growing sequences, with a key-value cache where the architecture allows one."""

import inspect
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from ..protocols import Ids, Tokens
from .language_model import LanguageModel
from .packing import distinct, pad, padding_mask

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_RESERVE = 16


class Decoder(Protocol):
    logits: Tensor  # [rows, vocabulary], in float32

    def advance(self, tokens: Tensor) -> None:
        """Append a token to every row."""

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows only. `logits` is stale until the next `advance`."""


def start_decoding(model: LanguageModel, prompts: Sequence[Ids], max_new_tokens: int) -> Decoder:
    return CachedDecoder(model, prompts, max_new_tokens) if uses_cache(model) else PlainDecoder(model, prompts)


def uses_cache(model: LanguageModel) -> bool:
    return model.separates_head and model.agree("cache", lambda: _try_cache(model), "samples without a cache")


class PlainDecoder:
    """Reads every sequence again for each token."""

    def __init__(self, model: LanguageModel, prompts: Sequence[Ids]) -> None:
        self._model = model
        self._rows = [Tokens(prompt, ()) for prompt in prompts]
        self._predict()

    def advance(self, tokens: Tensor) -> None:
        self._rows = [Tokens(p, (*c, token)) for (p, c), token in zip(self._rows, tokens.tolist(), strict=True)]
        self._predict()

    def keep(self, rows: Tensor) -> None:
        self._rows = [self._rows[row] for row in rows.tolist()]

    def _predict(self) -> None:
        last = [self._model.plain_logits(Tokens(prompt, (*so_far, 0)))[-1].clone() for prompt, so_far in self._rows]
        self.logits = torch.stack(last).float()


class CachedDecoder:
    """Reads each distinct prompt once, and each new token once."""

    logits: Tensor
    _mask: Tensor  # over the encoder's states, or over all that a causal model has read

    def __init__(self, model: LanguageModel, prompts: Sequence[Ids], max_new_tokens: int) -> None:
        self._model, self._head = model, model.head
        parameters = inspect.signature(type(model.base).forward).parameters
        self._cache_keyword = next((name for name in _CACHE_KEYWORDS if name in parameters), _CACHE_KEYWORDS[0])
        self._takes_positions = "position_ids" in parameters and not model.encoder.is_encoder_decoder
        self._cache: Any = None
        self._encoded: Tensor | None = None

        unique, rows = distinct(prompts)
        # With its own mask, transformers would ask the device at every token whether any padding is left.
        self._own_masks = model.packs and max(map(len, unique)) + max_new_tokens <= (model.window or torch.inf)
        (self._encode if model.encoder.is_encoder_decoder else self._prefill)(unique)
        rows = rows.to(model.device)
        self.logits = self.logits[rows]
        attention: Any = getattr(self._cache, "self_attention_cache", self._cache)
        attention.layers = [_ReservedLayer(x) if type(x) is DynamicLayer else x for x in attention.layers]
        self.keep(rows)

    def advance(self, tokens: Tensor) -> None:
        if self._encoded is None:
            self._mask = F.pad(self._mask, (0, 1), value=1)
        mask = self._model.attention_mask(self._mask[:, None].bool()) if self._own_masks else self._mask
        self._step(tokens[:, None], mask)

    def keep(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]
        if self._encoded is not None:
            self._encoded = self._encoded[rows.to(self._encoded.device)]

    def _encode(self, prompts: list[Ids]) -> None:
        model = self._model
        self._mask = padding_mask(prompts).to(model.device)
        ids = pad(prompts, model.encoder.pad_id).to(model.device)
        self._encoded = model.base.get_encoder()(input_ids=ids, attention_mask=self._mask)[0]
        self._step(torch.tensor([model.encoder.decoder_prefix] * len(prompts), device=model.device), self._mask)

    def _prefill(self, prompts: list[Ids]) -> None:
        """An opening that all prompts share, such as a system prompt, is read once; padding then stands after it."""
        device = self._model.device
        opening = commonprefix([prompt[:-1] for prompt in prompts]) if self._own_masks and len(prompts) > 1 else ()
        if opening:
            self._mask = torch.ones(1, len(opening), dtype=torch.long, device=device)
            self._step(torch.tensor([opening], device=device), self._mask)
            self._cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long, device=device))
        rests = [prompt[len(opening) :] for prompt in prompts]
        self._mask = F.pad(padding_mask(rests, left=True), (len(opening), 0), value=1).to(device)
        self._step(pad(rests, self._model.encoder.pad_id, left=True).to(device), self._mask)

    def _step(self, ids: Tensor, mask: Tensor | None) -> None:
        inputs: dict[str, Any] = {"attention_mask": mask, "use_cache": True, self._cache_keyword: self._cache}
        if self._encoded is not None:
            inputs.update(decoder_input_ids=ids, encoder_outputs=BaseModelOutput(self._encoded))
        else:
            inputs["input_ids"] = ids
        if self._takes_positions:
            inputs["position_ids"] = (self._mask.cumsum(-1)[:, -ids.shape[1] :] - 1).clamp(min=0)

        def run() -> None:
            self._cache = getattr(self._model.forward(**inputs), self._cache_keyword)

        self.logits = self._head.divert(run, lambda states: self._head(states[:, -1].to(ids.device)))


class _ReservedLayer(DynamicLayer):
    """A cache layer with room reserved ahead. The stock one copies itself whole for each token."""

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._buffers = [layer.keys, layer.values]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if end > self._buffers[0].shape[-2]:
            self._buffers = [F.pad(used, (0, 0, 0, end - start + _RESERVE)) for used in (self.keys, self.values)]
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = states
        self._expose(end)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if length := self.get_seq_length():
            self._buffers = [buffer.index_select(0, beam_idx.to(buffer.device)) for buffer in self._buffers]
            self._expose(length)

    def _expose(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def _try_cache(model: LanguageModel) -> tuple[Tensor, Tensor]:
    """Logits with and without the cache, through padding, shared prompts and a dropped row."""
    long, _, short = model.examples()
    prompts = [long.prompt + long.completion, long.prompt[:1] + short.prompt, long.prompt + long.completion]
    results = []
    for decoder in (CachedDecoder(model, prompts, 2), PlainDecoder(model, prompts)):
        logits = [decoder.logits]
        decoder.advance(torch.tensor(short.completion, device=model.device))
        logits.append(decoder.logits)
        decoder.keep(torch.tensor([1, 2], device=model.device))
        decoder.advance(torch.tensor(long.prompt[:2], device=model.device))
        results.append(torch.cat([*logits, decoder.logits]))
    return results[0], results[1]
