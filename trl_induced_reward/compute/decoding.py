"""Next-token logits for a changing set of growing rows, with a key-value cache where the architecture allows one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ..protocols import Ids, Tokens
from .cache import ReservedLayer, join_layers, join_masks, parts_of, reserve
from .head import Head
from .lean import lean_layers
from .packing import distinct, pad, padding_mask

if TYPE_CHECKING:
    from .language_model import LanguageModel


class Decoder(Protocol):
    logits: Tensor  # [rows, vocabulary], in float32

    def advance(self, tokens: Tensor) -> None:
        """Append a token to every row."""

    def keep(self, rows: list[int]) -> None:
        """Continue with these rows only. Rows that keep their place are not copied. Call `advance` next."""

    def join(self, others: Sequence[Any]) -> None:
        """Append the rows of other decoders of the same model. This works only if `refills(model)` is true."""


def start_decoding(model: LanguageModel, head: Head, prompts: Sequence[Ids], max_new_tokens: int) -> Decoder:
    """Read the prompts. Decoders that exist together should share one `head`, since it may hold a cast weight."""
    if not uses_cache(model):
        return PlainDecoder(model, prompts)
    return CachedDecoder(model, head, prompts, max_new_tokens, _takes_shortcuts(model))


def uses_cache(model: LanguageModel) -> bool:
    return _takes_shortcuts(model) or (
        model.separates_head and model.agree("cache", lambda: _try_cache(model, False), "samples without a cache")
    )


def refills(model: LanguageModel) -> bool:
    """Whether new rows can join a running batch. An encoder-decoder counts positions per batch, so its rows cannot."""
    if not uses_cache(model):
        return True
    if model.encoder.is_encoder_decoder:
        return False
    return model.agree("refill", lambda: _try_cache(model, _takes_shortcuts(model), joined=True))


@contextmanager
def cheap_steps(model: LanguageModel) -> Iterator[None]:
    """Make decoding steps as cheap as the model allows. Use it within `model.inference()`."""
    # PyTorch's inference mode saves a little time, but in it autocast casts every trainable weight again for each
    # token. Offloaded weights must not become inference tensors either.
    recasts = model.autocast and any(weight.requires_grad for weight in model.module.parameters())
    with (
        lean_layers(model.base) if _takes_shortcuts(model) else nullcontext(),
        nullcontext() if recasts or model.offload_device else torch.inference_mode(),
    ):
        yield


def _takes_shortcuts(model: LanguageModel) -> bool:
    """Whether the model gives the same logits with `lean_layers`, and with masks that are built without waiting."""
    return model.separates_head and model.agree("shortcuts", lambda: _try_cache(model, True))


class PlainDecoder:
    """Reads every sequence again for each token."""

    logits: Tensor

    def __init__(self, model: LanguageModel, prompts: Sequence[Ids]) -> None:
        self._model = model
        self._rows = [Tokens(prompt, ()) for prompt in prompts]
        self._predict()

    def advance(self, tokens: Tensor) -> None:
        self._rows = [Tokens(p, (*c, token)) for (p, c), token in zip(self._rows, tokens.tolist(), strict=True)]
        self._predict()

    def keep(self, rows: list[int]) -> None:
        self._rows = [self._rows[row] for row in rows]

    def join(self, others: Sequence[PlainDecoder]) -> None:
        self._rows += [row for other in others for row in other._rows]
        self.logits = torch.cat([each.logits for each in (self, *others)])

    def _predict(self) -> None:
        last = [self._model.plain_logits(Tokens(prompt, (*so_far, 0)))[-1].clone() for prompt, so_far in self._rows]
        self.logits = torch.stack(last).float()


class CachedDecoder:
    """Reads each distinct prompt once, and each new token once."""

    logits: Tensor
    cache: Any = None
    _mask: Tensor  # over the encoder's states, or over all that a causal model has read

    def __init__(
        self, model: LanguageModel, head: Head, prompts: Sequence[Ids], max_new_tokens: int, shortcuts: bool
    ) -> None:
        self._model, self._head, self._device = model, head, model.device
        self._cache_keyword = model.cache_keyword
        self._takes_positions = model.takes("position_ids") and not model.encoder.is_encoder_decoder
        self._own_cross_mask = shortcuts and model.config._attn_implementation in ("sdpa", "eager")
        self._encoded: Tensor | None = None
        self._joined, self._takes_mask = False, True

        unique, rows = distinct(prompts)
        if model.encoder.is_encoder_decoder:
            self._encode(unique)
        else:
            self._starts = self._prefill(unique, max_new_tokens)[rows].numpy()  # each row's first column
        if len(unique) < len(prompts):
            rows = rows.to(self._device)
            self.cache.reorder_cache(rows)
            self.logits = self.logits[rows]
            self._select(rows)
        reserve(self.cache, model.autocast)
        # A state-space model needs the mask for its prompts only, and would misread one that is wider than its input.
        self._takes_mask = any(getattr(layer, "keys", None) is not None for layer in self._layers)
        if shortcuts:
            # Unless a cache is compileable, transformers waits for the device at every token to see whether any padding
            # is left.
            for layer in self._layers:
                if not getattr(layer, "is_compileable", True):
                    layer.is_compileable = True

    def advance(self, tokens: Tensor) -> None:
        if self._encoded is None:
            self._mask = F.pad(self._mask, (0, 1), value=1)
        self._step(tokens[:, None])

    def keep(self, rows: list[int]) -> None:
        moves = torch.tensor([rows, range(len(rows))])
        index = moves[0].to(self._device)
        sources, targets = moves[:, moves[0] != moves[1]].to(self._device)
        for layer in self._layers:
            if isinstance(layer, ReservedLayer):
                layer.keep(len(rows), targets, sources)
            else:
                layer.reorder_cache(index)
        self._select(index)
        if self._encoded is None:
            self._starts = self._starts[rows]
        # While new rows keep joining, the cache would grow without end if it kept the columns of finished rows.
        if self._joined and (unused := int(self._starts.min())):
            self._mask, self._starts = self._mask[:, unused:], self._starts - unused
            for layer in self._layers:
                if isinstance(layer, ReservedLayer):
                    layer.forget(unused)

    def join(self, others: Sequence[CachedDecoder]) -> None:
        decoders, self._joined = [self, *others], True
        width = max(each._mask.shape[1] for each in decoders)
        self._starts = np.concatenate([each._starts + width - each._mask.shape[1] for each in decoders])
        self._mask = join_masks([each._mask for each in decoders])
        self.logits = torch.cat([each.logits for each in decoders])
        for layer in self._layers:
            join_layers(layer, [other.cache.layers.pop(0) for other in others])  # each is freed once it is copied

    @property
    def _layers(self) -> list[Any]:
        return [layer for part in parts_of(self.cache) for layer in part.layers]

    def _select(self, rows: Tensor) -> None:
        self._mask = self._mask[rows]
        if self._encoded is not None:
            self._encoded = self._encoded[rows.to(self._encoded.device)]

    def _encode(self, prompts: list[Ids]) -> None:
        model = self._model
        self._mask = padding_mask(prompts).to(self._device)
        ids = pad(prompts, model.encoder.pad_id).to(self._device)
        self._encoded = model.base.get_encoder()(input_ids=ids, attention_mask=self._mask)[0]
        self._step(torch.tensor([model.encoder.decoder_prefix] * len(prompts), device=self._device))

    def _prefill(self, prompts: list[Ids], max_new_tokens: int) -> Tensor:
        """Read the prompts, and return the column at which each one starts.

        An opening that all prompts share, such as a system prompt, is read once, and the padding comes after it. This
        is skipped for a sliding window, which would count the padding, and for LongRoPE, which needs the whole prompt.
        """
        model, longest = self._model, max(map(len, prompts))
        bound = min(model.window or torch.inf, model.rope_switch or torch.inf)
        shares = len(prompts) > 1 and longest + max_new_tokens <= bound and model.packs
        opening = commonprefix([prompt[:-1] for prompt in prompts]) if shares else ()
        if opening:
            self._mask = torch.ones(1, len(opening), dtype=torch.long, device=self._device)
            self._step(torch.tensor([opening], device=self._device))
            self.cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long, device=self._device))
        rests = [prompt[len(opening) :] for prompt in prompts]
        mask = F.pad(padding_mask(rests, left=True), (len(opening), 0), value=1)
        self._mask = mask.to(self._device)
        self._step(pad(rests, model.encoder.pad_id, left=True).to(self._device))
        return mask.argmax(1)

    def _step(self, ids: Tensor) -> None:
        mask = self._mask if self._takes_mask else None
        inputs: dict[str, Any] = {"attention_mask": mask, "use_cache": True, self._cache_keyword: self.cache}
        if self._encoded is None:
            inputs["input_ids"] = ids
        else:
            inputs.update(decoder_input_ids=ids, encoder_outputs=BaseModelOutput(self._encoded))
            if self._own_cross_mask:
                inputs["attention_mask"] = self._model.attention_mask(self._mask[:, None].bool())
        if self._takes_positions and ids.shape[1] == 1:
            inputs["position_ids"] = self._mask.sum(-1, keepdim=True) - 1
        elif self._takes_positions:
            inputs["position_ids"] = (self._mask.cumsum(-1)[:, -ids.shape[1] :] - 1).clamp(min=0)

        def run() -> None:
            with self._model.fused_attention(ids.shape[1]):
                self.cache = getattr(self._model.forward(**inputs), self._cache_keyword)

        self.logits = self._head.divert(run, lambda states: self._head(states[:, -1].to(ids.device)))


def _try_cache(model: LanguageModel, shortcuts: bool, joined: bool = False) -> tuple[Tensor, Tensor]:
    """Return logits with and without the cache, in a test with padding, shared prompts, and rows that come and go."""
    long, middle, short = model.examples()
    prompts = [long.prompt + long.completion, long.prompt[:1] + short.prompt, long.prompt + long.completion]
    tokens = torch.tensor(short.completion, device=model.device)

    def logits_of(start: Callable[[list[Ids]], Decoder]) -> Tensor:
        decoder = start(prompts[1:2] if joined else prompts)
        if joined:
            decoder.join([start([prompts[0], middle.completion])])
            decoder.advance(tokens)
        logits = [decoder.logits]
        decoder.keep([2, 0] if joined else [2, 1])
        decoder.advance(tokens[:2])
        logits.append(decoder.logits)
        decoder.advance(tokens[1:])
        return torch.cat([*logits, decoder.logits])

    with lean_layers(model.base) if shortcuts else nullcontext():
        cached = logits_of(lambda rows: CachedDecoder(model, model.head, rows, 2, shortcuts))
    return cached, logits_of(lambda rows: PlainDecoder(model, rows))
