"""One interface to causal and encoder-decoder models, which gives a hidden state for each completion token."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ..devices import to_device
from ..models.copies import checksum, frozen_copy, is_copy
from ..models.interface import LocalOrServedModel
from ..models.loading import Model, base_of, drop_kernels, keep_weights_fixed, load_tokenizer, require_generative
from ..models.modes import WithoutDropout, evaluating
from ..models.offloading import on_device
from ..models.saving import save_self_contained
from ..models.sharding import lacks_bfloat16
from ..protocols import Decoding, Ids, Sample, Tokens, TokenStatistics, View
from ..text.encoding import Encoder
from . import packing
from .attention import RepeatedKeys, TreeMask
from .branches import next_token_logits
from .experts import balancing_coefficient, balancing_losses, taking_router_logits
from .head import ChunkLoss, Head
from .longrope import frequencies_by_row, split_at_switch
from .sampling import sample
from .statistics import token_statistics

logger = logging.getLogger(__name__)

_LONGEST_MASKED_ROW = 512  # in tokens. A dense mask's memory grows with the square of the row's length
_SHORT_SEQUENCE = 128  # up to this length, one masked attention call is faster than a call for each sequence
_LEAST_SAVING = 0.1  # of the padded tokens. Packing must save this much, since its mask rules out FlashAttention
_EXACT, _ROUNDED = 1e-3, 0.08  # the allowed error in a log-probability, as a share of the logits' spread
_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size")


class LanguageModel(LocalOrServedModel):
    """A model with its encoder. Each fast path is compared once with the plain computation, and used if they agree."""

    def __init__(self, module: Model, encoder: Encoder, autocast: torch.dtype | None = None) -> None:
        require_generative(module)
        keep_weights_fixed(module)
        self.module = module
        self.encoder = encoder
        self.autocast = autocast
        # Where the weights are kept between uses, if they are offloaded.
        self.offload_device: torch.device | None = None
        self.working_device: torch.device | None = None
        self.is_offloaded = False  # whether the weights are on the device only while they are used
        self.origin: str | None = None  # the checksum of the weights that these were cast from
        self.as_sampled = False  # whether a row longer than `rope_switch` is read in two parts, as it was sampled
        self._fast_paths: dict[tuple[str, str], bool] = {}  # the results of the self-checks, which copies share

    @property
    def base(self) -> Any:
        return base_of(self.module)

    @property
    def config(self) -> Any:
        return self.base.config.get_text_config(decoder=True)

    @property
    def device(self) -> torch.device:
        """The device that inputs go to. An offloaded model's weights are elsewhere between uses."""
        embeddings = self.base.get_input_embeddings()
        mapped = getattr(getattr(embeddings, "_hf_hook", None), "execution_device", None)
        return self.working_device or (embeddings.weight.device if mapped is None else torch.device(mapped))

    @property
    def name(self) -> str:
        return self.module.config._name_or_path

    @property
    def vocabulary_size(self) -> int:
        return self.config.vocab_size

    @property
    def width(self) -> int:
        return getattr(self.config, "hidden_size", None) or self.base.get_input_embeddings().embedding_dim

    @property
    def state_width(self) -> int:
        return self.width if self.separates_head else self.vocabulary_size

    @property
    def checksum(self) -> str:
        return self.origin or checksum(self.module)

    @property
    def is_placed(self) -> bool:
        """Whether its weights must stay where they were loaded."""
        return hasattr(self.base, "hf_device_map") or getattr(self.base, "is_quantized", False)

    @property
    def head(self) -> Head:
        return Head(self.base, self.separates_head)

    @property
    def has_virtual_tokens(self) -> bool:
        return isinstance(self.module, PeftModel) and self.module.active_peft_config.is_prompt_learning

    @cached_property
    def window(self) -> int | None:
        """The length beyond which a custom mask would override the model's own rules for attention or positions."""
        lengths = [getattr(self.config, name, None) for name in _WINDOW_SETTINGS]
        return min(filter(None, [*lengths, self.rope_switch]), default=None)

    @cached_property
    def rope_switch(self) -> int | None:
        """Under LongRoPE, the most tokens that the model reads with its short frequencies."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None

    @cached_property
    def cache_keyword(self) -> str:
        return next(filter(self.takes, ("cache", "past_key_values", "cache_params")), "cache")

    def takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(type(self.base).forward).parameters

    def frozen(
        self, dtype: torch.dtype | None = None, device: torch.device | None = None, share: bool = True, **more: Any
    ) -> Self:
        """Return a frozen copy. By default it shares the weights that do not train. `more` goes to `frozen_copy`."""
        copied = copy.copy(self)
        copied.module = frozen_copy(self.module, share, dtype, device, **more)
        copied.origin = self.checksum if more.get("autocast") else self.origin
        copied.working_device = self.working_device if self.offload_device else None
        copied.encoder = copy.deepcopy(self.encoder)  # a tokenizer must not be used by two threads
        return copied

    def is_copy_of(self, policy: nn.Module) -> bool:
        return is_copy(self.module, policy)

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        return sample(self, prompts, decoding, seeds)

    def statistics(self, rows: Sequence[Tokens], value: str = "logsumexp", **options: Any) -> list[TokenStatistics]:
        return token_statistics(self, rows, value, **options)

    def next_token_choices(
        self, groups: Sequence[Sequence[Ids]], choices: Sequence[list[int]], max_batch_tokens: int | None = None
    ) -> dict[Ids, list[float]]:
        def read(logits: Tensor) -> Tensor:
            log_probs = logits.float().log_softmax(-1)
            chosen = [log_probs[:, tokens].logsumexp(-1) for tokens in choices]
            return torch.stack([logits.argmax(-1).float(), *chosen], -1)

        return {ids: row.tolist() for ids, row in next_token_logits(self, groups, read, max_batch_tokens).items()}

    def save_pretrained(self, folder: Path) -> None:
        save_self_contained(self.module, folder, self.encoder.tokenizer)

    def head_on(self, device: torch.device) -> Head:
        here = torch.empty(0, device=device).device  # with its index
        return self.head.apart(here, self.is_offloaded or self.head.device != here)

    def offload(self, working_device: torch.device) -> None:
        """Keep the weights in host memory, and bring them to the device only while they are used."""
        if self.is_placed:
            raise ValueError("offload_frozen cannot move a model that is quantised or has a device_map.")
        self.offload_device, self.working_device, self.is_offloaded = torch.device("cpu"), working_device, True
        drop_kernels(self.module)
        self.module.to(self.offload_device)

    def precision(self) -> AbstractContextManager[Any]:
        # cuDNN's attention builds and keeps a plan for each shape, and our shapes seldom repeat. It stays off, because
        # the flag is shared by all threads, and a checkpointed layer must be recomputed with the same kernel.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext()

    def fused_attention(self, tokens: int) -> AbstractContextManager[Any]:
        """Within the block, a pass without gradients over rows of this length takes no quadratic memory."""
        if tokens <= _LONGEST_MASKED_ROW or torch.is_grad_enabled():
            return nullcontext()
        return RepeatedKeys() if self.compute_type == torch.float32 or lacks_bfloat16(self.device) else nullcontext()

    @contextmanager
    def inference(self, layer_by_layer: bool = False) -> Iterator[None]:
        """Compute without gradients or dropout, in the run's precision, with the weights on their working device.

        An offloaded model moves there one layer at a time if it does not fit. `layer_by_layer` asks for that in any
        case, which suits a few short passes.
        """
        placed = on_device(self.module, self.device, layer_by_layer) if self.offload_device else nullcontext()
        with placed, torch.no_grad(), evaluating(self.module), self.precision():
            yield

    def states(self, batch: Sequence[Tokens]) -> Tensor:
        """Return the `[completion tokens, width]` states from which `head` predicts each token, in one pass."""
        return self._pass(self._sequences(batch), lambda states: states)[0]

    def loss(self, batch: Sequence[Tokens], chunk_loss: ChunkLoss, keep: Tensor | None = None) -> Tensor:
        """Return the sum of `chunk_loss` over the logits of the completion tokens, or of those that `keep` indexes.

        A mixture of experts adds a row's balancing loss once for each such token, so the gradient does not depend on
        how a batch is split into passes.
        """
        head, rows = self.head, self._sequences(batch)
        coefficient = balancing_coefficient(self.base) if torch.is_grad_enabled() else 0.0
        loss, imbalance = self._pass(
            rows, lambda states: head.loss(states if keep is None else states[keep], chunk_loss), bool(coefficient)
        )
        if imbalance is None:
            return loss
        owners = [index for index, row in enumerate(rows) for _ in row.completion]
        for_each_token = imbalance.to(loss.device)[to_device(owners, loss.device)]
        return loss + coefficient * (for_each_token if keep is None else for_each_token[keep]).sum()

    def pads(self, longest: int) -> bool:
        """Whether a pass pads every row, given that its longest row has this many tokens."""
        return not (self._packs_in_one_row(longest) or (self.packs and longest <= self._row_limit))

    def _sequences(self, batch: Sequence[Tokens]) -> list[Tokens]:
        turns = [turn for row in batch for turn in row.turns]
        if self.as_sampled and self.rope_switch:
            return [part for turn in turns for part in split_at_switch(turn, self.rope_switch)]
        return turns

    def _pass(
        self, rows: Sequence[Tokens], consume: Callable[[Tensor], Tensor], balance: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Return `consume(states)` and, with `balance`, each row's balancing loss."""
        layout = self._best_layout(rows) if self.separates_head else None
        routing: dict[str, Any] = {"output_router_logits": True} if balance else {}
        watching: Any = taking_router_logits(self.base) if balance else nullcontext([])
        with watching as passes:
            if layout is None:
                result = consume(torch.cat([self.plain_logits(row, **routing) for row in rows]))
            else:
                result = self._run(layout, consume, **routing)
        if not any(passes):  # no balancing loss was asked for, or the model has no expert layer
            return result, None
        paths, top_k = None if layout is None else layout.paths, self.config.num_experts_per_tok
        return result, torch.cat([balancing_losses(router_logits, paths, top_k) for router_logits in passes])

    def plain_logits(self, row: Tokens, **more: Any) -> Tensor:
        """Return the model's own logits for one completion. Every fast path must agree with these."""
        prompt, completion = row
        inputs = {"input_ids": prompt + completion[:-1]}
        if self.encoder.is_encoder_decoder:
            inputs = {"input_ids": prompt, "decoder_input_ids": self.encoder.decoder_prefix + completion[:-1]}
        tensors = {name: to_device([ids], self.device) for name, ids in inputs.items()}
        forward = self.module if self.has_virtual_tokens else self.forward
        mask = torch.ones_like(tensors["input_ids"])
        return forward(**tensors, **more, attention_mask=mask, use_cache=False).logits[0, -len(completion) :]

    def forward(self, **inputs: Any) -> Any:
        """Call the class's own `forward`, because trainers replace the instance's with one of their own."""
        return type(self.base).forward(self.base, **(self.without_routing | inputs), return_dict=True)

    @property
    def without_routing(self) -> dict[str, bool]:
        """Arguments that turn off router logits. The model's own balancing loss would fail on a packed row's mask."""
        return {"output_router_logits": False} if getattr(self.config, "output_router_logits", False) else {}

    def attention_mask(self, mask: Tensor | None) -> Tensor | None:
        """Convert a `[rows, queries, keys]` mask to the form that the model's attention takes. Other masks stay."""
        if mask is None or mask.ndim != 3:
            return mask
        if self.config._attn_implementation == "sdpa":
            return mask[:, None]
        dtype = self.autocast or self.base.dtype
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)[:, None]

    @property
    def separates_head(self) -> bool:
        """Whether `Head` reproduces the model's logits. Large states are injected, so that a soft cap shows."""
        injected: list[Tensor] = []

        def inject(states: Tensor) -> Tensor:
            injected.append(100 * torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states))
            return injected[-1]

        def both() -> tuple[Tensor, Tensor]:
            if self.has_virtual_tokens or (head := Head(self.base)).layer is None:
                raise NotImplementedError("it has virtual tokens, or no output layer")
            with head.intercept(inject):
                logits = self.plain_logits(self.examples()[0])
            return head(injected[0])[0, -len(logits) :], logits

        def in_a_batch() -> tuple[Tensor, Tensor]:
            return self._both_ways(self._padded(self.examples()), Head(self.base))

        slowly = "reads one row at a time, without a cache"
        if self.encoder.is_encoder_decoder:
            return self.agree("head", both, slowly) and self.agree("padding", in_a_batch, slowly)
        # Padding on the right cannot affect a causal model. If it seems to, the cause is rounding or the model is not
        # causal.
        if not (self.agree("head", both, slowly) and self.agree("padding", in_a_batch)):
            self._require_causal()
        return self.agree("head", both, slowly)

    def _require_causal(self) -> None:
        """Refuse a model whose predictions see later tokens, as PaliGemma's do. It gives no probabilities of text."""
        if (key := ("causal", self.device.type)) in self._fast_paths:
            return
        prompt, (first, *rest) = self.examples()[0]
        refusal = f"{type(self.base).__name__} does not predict the next token from the text so far"
        try:
            with self.inference(layer_by_layer=True):
                one, other = (self.plain_logits(Tokens(prompt, (first, *[token] * 4)))[:2] for token in rest)
        except (TypeError, ValueError, AttributeError) as error:  # such as a missing image
            raise ValueError(f"{refusal}: {error}") from error
        if self._fault_of(lambda: (one, other)):
            raise ValueError(f"{refusal}: it sees later tokens too.")
        self._fast_paths[key] = True

    @property
    def packs(self) -> bool:
        """Whether several sequences can share a row, because the model obeys a custom mask and custom positions."""
        if self.encoder.is_encoder_decoder:
            positions_follow = hasattr(self.config, "relative_attention_num_buckets")
        else:
            positions_follow = self.takes("position_ids")
        kinds = set(getattr(self.config, "layer_types", None) or ())
        attends_only = kinds <= {"full_attention", "sliding_attention"}
        attends_only &= not hasattr(self.config, "expert_capacity")  # a row's tokens compete for an expert's places
        takes_masks = self.config._attn_implementation in ("sdpa", "eager")
        if not (self.separates_head and positions_follow and attends_only and takes_masks):
            return False
        return self.agree("packing", lambda: self._both_ways(self._packed(self.examples(), self._row_limit), self.head))

    def _packs_in_one_row(self, longest: int) -> bool:
        is_causal_sdpa = self.config._attn_implementation == "sdpa" and not self.encoder.is_encoder_decoder
        if not (is_causal_sdpa and longest > _SHORT_SEQUENCE and self.packs):
            return False
        if self.window and longest > self.window and (self.rope_switch or not self._has_layer_windows):
            return False
        return self.agree("one row", lambda: self._both_ways(self._packed(self.examples(), None), self.head))

    @property
    def _has_layer_windows(self) -> bool:
        """Whether the model takes a mask for each kind of layer. The sliding window must then be in that mask."""
        return "sliding_attention" in (getattr(self.config, "layer_types", None) or ())

    def _both_ways(self, examples: packing.Layout, head: Head) -> tuple[Tensor, Tensor]:
        return self._run(examples, head, head), torch.cat([self.plain_logits(row) for row in self.examples()])

    def try_fast_paths(self) -> None:
        """Run the self-checks for packing now. Otherwise each one runs when its fast path is first needed."""
        if self.packs:
            self._packs_in_one_row(_SHORT_SEQUENCE + 1)

    def require_same_in_training(self) -> None:
        """Refuse a model whose updates would compute other probabilities than its sampler, even without dropout."""

        def both() -> tuple[Tensor, Tensor]:
            with WithoutDropout(self.module):
                trained = torch.cat([self.plain_logits(row) for row in self.examples()])
            self.module.eval()
            return trained, torch.cat([self.plain_logits(row) for row in self.examples()])

        was_training, fault = self.module.training, self._fault_of(both)
        self.module.train(was_training)
        if fault:
            raise ValueError(
                f"{type(self.base).__name__} computes other probabilities in training mode, even without dropout: "
                f"{fault}. Turn that behavior off in its config, or set disable_dropout=False to train with it."
            )

    def examples(self) -> list[Tokens]:
        """A few rows of unequal lengths, two of them with one prompt, on which to try a fast path."""
        size = self.config.vocab_size
        a, b, c, d, e = (size * share // 10 for share in (5, 6, 7, 8, 9))
        return [Tokens((a, b, c), (d, e, a)), Tokens((a, b, c), (e, c)), Tokens((c,), (b, a, d))]

    def agree(self, path: str, both: Callable[[], tuple[Tensor, Tensor]], otherwise: str | None = None) -> bool:
        """Whether the fast and the plain logits from `both` match. If they do not, `otherwise` goes into a warning."""
        if (key := (path, self.device.type)) not in self._fast_paths:
            fault = self._fault_of(both)
            self._fast_paths[key] = fault is None
            if fault and otherwise:
                logger.warning(f"{type(self.base).__name__} {otherwise}, which is slow: {fault}.")
        return self._fast_paths[key]

    def _fault_of(self, both: Callable[[], tuple[Tensor, Tensor]]) -> str | None:
        with self.inference(layer_by_layer=True):
            device, dtype = self.device.type, self.compute_type
            try:
                fast, plain = (logits.float().to(self.device) for logits in both())
                error = (fast.log_softmax(-1) - plain.log_softmax(-1)).square().mean().sqrt()
            except torch.OutOfMemoryError:
                raise
            except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as failure:
                return f"{failure!s:.200}".rstrip(".")
        exact = dtype == torch.float32 and device == "cpu" and not getattr(self.base, "is_quantized", False)
        allowed = (_EXACT if exact else _ROUNDED) * plain.std(-1).mean() + torch.finfo(dtype).eps * plain.abs().mean()
        return None if error <= allowed else f"the log-probabilities are off by {error:.2g}"

    @property
    def _row_limit(self) -> int:
        return min(_LONGEST_MASKED_ROW, self.window or _LONGEST_MASKED_ROW, self.encoder.max_length)

    def _best_layout(self, rows: Sequence[Tokens]) -> packing.Layout:
        longest = max(len(row.prompt) + len(row.completion) for row in rows)
        if self.pads(longest) or (len(rows) == 1 and longest <= (self.window or longest)):
            return self._padded(rows)
        if self._packs_in_one_row(longest):
            return self._packed(rows, None)
        padded, packed = self._padded(rows), self._packed(rows, self._row_limit)
        return packed if packed.size < (1 - _LEAST_SAVING) * padded.size else padded

    def _padded(self, rows: Sequence[Tokens]) -> packing.Layout:
        joins_turns = not (self.encoder.is_encoder_decoder or self.rope_switch)  # LongRoPE depends on a row's length
        return packing.padded(rows, self.encoder.decoder_prefix, self.encoder.pad_id, self.device, joins_turns)

    def _packed(self, rows: Sequence[Tokens], limit: int | None) -> packing.Layout:
        encoder, width = self.encoder, self.width
        if encoder.is_encoder_decoder and limit:
            return packing.packed_encoder_decoder(
                rows, encoder.decoder_prefix, width, limit, encoder.pad_id, self.device
            )
        return packing.packed_causal(rows, width, limit, encoder.pad_id, self.device)

    def _run(
        self, layout: packing.Layout, consume: Callable[[Tensor], Tensor], head: Head | None = None, **more: Any
    ) -> Tensor:
        with ExitStack() as stack:
            lengths = [len(path) for path in layout.paths]
            if self.rope_switch and min(lengths) <= self.rope_switch < max(lengths):
                is_long = to_device(lengths, self.device) > self.rope_switch
                stack.enter_context(frequencies_by_row(self.base, is_long, self.rope_switch))
            stack.enter_context(self.fused_attention(layout.ids.shape[1]))
            inputs = self._inputs(layout)
            return (head or self.head).divert(
                lambda: self.forward(**inputs, **more, use_cache=False),
                lambda states: consume(states.flatten(0, 1).to(layout.picks.device).index_select(0, layout.picks)),
            )

    @property
    def compute_type(self) -> torch.dtype:
        device = self.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.base.dtype

    def _inputs(self, layout: packing.Layout) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": layout.ids, "attention_mask": self.attention_mask(layout.mask)}
        if isinstance(layout.mask, TreeMask) and self._has_layer_windows:
            sliding = layout.mask.within(self.config.sliding_window)
            inputs["attention_mask"] = {"full_attention": layout.mask, "sliding_attention": sliding}
        if layout.positions is not None:
            inputs["position_ids"] = layout.positions
        if layout.encoder_ids is not None:
            encoded = self.base.get_encoder()(
                input_ids=layout.encoder_ids, attention_mask=self.attention_mask(layout.encoder_mask)
            )[0]
            inputs = {
                "encoder_outputs": BaseModelOutput(
                    encoded if layout.encoder_rows is None else encoded[layout.encoder_rows.to(encoded.device)]
                ),
                "attention_mask": self.attention_mask(layout.cross_mask),
                "decoder_input_ids": layout.ids,
                "decoder_attention_mask": self.attention_mask(layout.mask),
            }
        return inputs


def frozen_model(
    module: Model, tokenizer: Any = None, view: View | None = None, max_length: int | None = None
) -> LanguageModel:
    """Freeze a module in place and wrap it. The caller must not use the module for anything else."""
    tokenizer = tokenizer or load_tokenizer(module.config._name_or_path)
    return LanguageModel(module.requires_grad_(False).eval(), Encoder(module, tokenizer, view, max_length))
