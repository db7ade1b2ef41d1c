"""The one way from prompts and completions to token ids, and back."""

import copy
import logging
from collections.abc import Sequence
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from ..protocols import Ids, Tokens, View
from ..text import Row, Span, Text, plain
from ..views import TemplateView
from .loading import Model
from .spans import decoded_spans, moved_spans

logger = logging.getLogger(__name__)

# For models without a table of positions, such as T5 and Mamba.
DEFAULT_MAX_LENGTH = 4096
_BOUNDARY_CHARACTERS = 24


class Encoder:
    """Tokenises for one model, with that model's own view of the prompt."""

    def __init__(
        self, model: Model, tokenizer: PreTrainedTokenizerBase, view: View | None = None, max_length: int | None = None
    ) -> None:
        self.tokenizer = copy.deepcopy(getattr(tokenizer, "tokenizer", tokenizer))
        self.view = view or TemplateView()
        self.is_encoder_decoder: bool = model.config.is_encoder_decoder
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.max_length: int = min(filter(None, (max_length, positions)), default=DEFAULT_MAX_LENGTH)
        self.truncated_prompts = 0

        generation = model.generation_config
        declared = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        embeddings = model.get_input_embeddings().weight.shape[0]
        stops = dict.fromkeys([self.tokenizer.eos_token_id, *declared])
        self.stop_ids: Ids = tuple(token for token in stops if token is not None and token < embeddings)
        if not self.stop_ids:
            raise ValueError("Neither the tokenizer nor the model names a stop token. Set tokenizer.eos_token.")
        self.pad_id: int = self.stop_ids[0]  # always masked, so any real token serves
        self.decoder_prefix: Ids = ()
        self._opening: Ids = ()
        if self.is_encoder_decoder:
            self._read_target_format(model)

    def _read_target_format(self, model: Model) -> None:
        """A language token is given to the decoder; BART's `<s>` is predicted, as it is in teacher forcing."""
        tokenizer, generation = self.tokenizer, model.generation_config
        multilingual = hasattr(tokenizer, "tgt_lang") and hasattr(tokenizer, "src_lang")
        if multilingual and tokenizer.tgt_lang is None:
            if generation.forced_bos_token_id is None:
                raise ValueError("This model translates into many languages. Set its tokenizer's tgt_lang.")
            tokenizer.tgt_lang = tokenizer.convert_ids_to_tokens(generation.forced_bos_token_id)
        empty = tuple(tokenizer(text_target="").input_ids)
        end = next((i for i, token in enumerate(empty) if token in self.stop_ids), len(empty))
        before, after = empty[:end], empty[end + 1 :]
        starts = (*after, generation.decoder_start_token_id, getattr(model.config, "decoder_start_token_id", None))
        start = next((token for token in starts if token is not None), None)
        if start is None:
            raise ValueError("The model's config has no decoder_start_token_id.")
        self._opening = () if multilingual else before
        self.decoder_prefix = (start, *before) if multilingual else (start,)

    def prompt(self, row: Row, room: int = 1) -> Ids:
        """The ids of what the view reads of the row, leaving `room` positions for a completion."""
        return self._fit(self._render(row)[1], room)

    def pair(self, row: Row, completion: Text) -> Tokens:
        return self.located_pair(row, completion, locate=False)[0]

    def located_pair(
        self, row: Row, completion: Text, stop: bool = True, locate: bool = True
    ) -> tuple[Tokens, list[Span]]:
        """A prompt and a whole completion, with each completion token's place in the completion's text."""
        rendered, prompt_ids, is_chat = self._render(row)
        text = plain(completion)
        ids, spans = self._continuation("" if self.is_encoder_decoder else rendered[-_BOUNDARY_CHARACTERS:], text)
        if locate and not self.tokenizer.is_fast:
            spans = self.spans(ids, text)
        ids, spans = self._opening + ids, [(0, 0)] * len(self._opening) + spans
        if stop or not ids:
            ids, spans = (*ids, self._end_of_turn if is_chat else self.stop_ids[0]), [*spans, (len(text), len(text))]
        try:
            return Tokens(self._fit(prompt_ids, len(ids)), ids), spans
        except ValueError as error:
            raise ValueError(f"{error} It begins {text[:60]!r}.") from None

    def ids(self, text: str) -> Ids:
        """The text alone, as a completion would spell it."""
        return self._tokenise(text)[0]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a completion, without its stop token and other special tokens."""
        known = [token for token in ids if token < self._size and token not in self.stop_ids]
        return self.tokenizer.decode(known, skip_special_tokens=True)

    def spells(self, ids: Sequence[int], text: str) -> bool:
        """Whether ids of unknown origin are this text in this vocabulary."""
        return max(ids) < self._size and tuple(ids[: len(self._opening)]) == self._opening and self.decode(ids) == text

    def spans(self, ids: Sequence[int], text: str) -> list[Span]:
        """Where each of these tokens stands in `text`, which is what they decode to or close to it."""
        decoded, spans = decoded_spans(ids, self.decode)
        return spans if decoded == text else moved_spans(spans, decoded, text)

    def until_stop(self, ids: Sequence[int]) -> Ids:
        """The ids up to and including the first stop token."""
        end = next((i + 1 for i, token in enumerate(ids) if token in self.stop_ids), len(ids))
        return tuple(ids[:end])

    def is_truncated(self, ids: Sequence[int]) -> bool:
        return ids[-1] not in self.stop_ids

    def stops_for(self, other: "Encoder") -> dict[int, int]:
        """Our id for each of `other`'s that means something else here: a base and its chat model stop differently."""
        theirs = [token for token in other.stop_ids if token not in self.stop_ids]
        ours = [token for token in self.stop_ids if token not in other.stop_ids and theirs]
        return dict.fromkeys(theirs, self.stop_ids[0]) | {token: theirs[0] for token in ours}

    def shares_vocabulary(self, other: "Encoder") -> bool:
        return self.tokenizer.get_vocab() == other.tokenizer.get_vocab() and self._opening == other._opening

    @cached_property
    def _size(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def _end_of_turn(self) -> int:
        """The stop token with which the chat template closes a reply."""
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "REPLY"}]
        closing = self.tokenizer.apply_chat_template(exchange, tokenize=False).rpartition("REPLY")[2]
        ids = self.tokenizer(closing, add_special_tokens=False).input_ids
        return next((token for token in ids if token in self.stop_ids), self.stop_ids[0])

    def _render(self, row: Row) -> tuple[str, Ids, bool]:
        prompt = self.view(row)
        if not isinstance(prompt, str) and prompt and self.tokenizer.chat_template:
            begun = prompt[-1]["role"] == "assistant"
            text = self.tokenizer.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
            )
            return text, tuple(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids), True
        text = plain(prompt)
        encoded = self.tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids = encoded.input_ids
        if not self.is_encoder_decoder and ids and encoded.special_tokens_mask[-1] and ids[-1] in self.stop_ids:
            ids = ids[:-1]  # the tokenizer closed the text, which a causal model is to continue
        start = self.tokenizer.bos_token_id
        return text, tuple(ids) or (self.stop_ids[0] if start is None else start,), False

    def _continuation(self, boundary: str, text: str) -> tuple[Ids, list[Span]]:
        """Tokenise `text` as it would be after `boundary`, or by itself if a token would straddle the two."""
        before, _ = self._tokenise(boundary)
        ids, spans = self._tokenise(boundary + text)
        if ids[: len(before)] != before:
            return self._tokenise(text)
        shift = len(boundary)
        return ids[len(before) :], [(max(a - shift, 0), max(b - shift, 0)) for a, b in spans[len(before) :]]

    def _tokenise(self, text: str) -> tuple[Ids, list[Span]]:
        if not text:
            return (), []
        encoded = self.tokenizer(
            **{"text_target" if self.is_encoder_decoder else "text": text},
            add_special_tokens=False,
            split_special_tokens=True,  # a completion that spells a stop token has not stopped
            return_offsets_mapping=self.tokenizer.is_fast,
            verbose=False,
        )
        return tuple(encoded.input_ids), list(encoded.get("offset_mapping", []))

    def _fit(self, prompt: Ids, room: int) -> Ids:
        """Cut a long prompt: a causal model keeps its end, an encoder its start. A completion is never cut."""
        if room + max(len(self.decoder_prefix) - 1, not self.is_encoder_decoder) > self.max_length:
            raise ValueError(f"A completion of {room} tokens does not fit the model's limit of {self.max_length}.")
        limit = self.max_length if self.is_encoder_decoder else self.max_length - room
        if len(prompt) <= limit:
            return prompt
        if not self.truncated_prompts:
            lost = "end" if self.is_encoder_decoder else "start"
            logger.warning(
                f"A prompt of {len(prompt)} tokens lost its {lost} to fit {limit}. Further ones are counted."
            )
        self.truncated_prompts += 1
        return prompt[: limit - 1] + prompt[-1:] if self.is_encoder_decoder else prompt[-limit:]
