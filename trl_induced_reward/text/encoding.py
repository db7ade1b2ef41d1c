"""Turns prompts and completions into token ids, and back. All tokenising in the package goes through here."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..protocols import Ids, Messages, Row, Span, Text, Tokens, Turns, View
from .chat import Chat, reasoning_of
from .chat_settings import ChatSettings, settings_for
from .messages import answer, as_messages, plain, replies
from .spans import moved_spans
from .spelling import Spelling, unmarked
from .views import TemplateView

logger = logging.getLogger(__name__)

# For models without a table of positions, such as T5 and Mamba.
DEFAULT_MAX_LENGTH = 4096
_LONGEST_LEAD_IN = 24  # in tokens
_ALWAYS_READ = 20_000  # a text of up to this many characters is never cut before it is tokenised
_START_CHARACTERS = 64  # kept from the start of a text that is cut, since they may hold a start token
_MOST_UNKNOWN = 0.3  # the share of a completion's characters that may be unknown without a warning


class _WarnOnce:
    """Logs each message once. Copies of an encoder share this object."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str, example: str | None = None) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message if example is None else f"{message} It begins {example[:60]!r}.")

    def __deepcopy__(self, _: Any) -> "_WarnOnce":
        return self


def tokenizer_checksum(tokenizer: PreTrainedTokenizerBase) -> str:
    """A digest of the vocabulary, the chat template, and how a sample text is tokenised."""
    sample = tokenizer("A  Sample\ttext: 1234 caf\u00e9s.\n").input_ids
    content = sorted(tokenizer.get_vocab().items()), sample, tokenizer.chat_template
    return hashlib.blake2b(repr(content).encode(), digest_size=4).hexdigest()


class Encoder:
    """Tokenises a row for one model, exactly as that model would read the prompt and write the completion."""

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase,
        view: View | None = None,
        max_length: int | None = None,
        chat_settings: ChatSettings | None = None,
    ) -> None:
        self.tokenizer = own = copy.deepcopy(getattr(tokenizer, "tokenizer", tokenizer))
        own.chat_template = getattr(tokenizer, "chat_template", None) or own.chat_template  # a processor has its own
        self.view, self.chat_settings, self.warn = view or TemplateView(), chat_settings or {}, _WarnOnce()
        self.chat = Chat(own, self.warn) if own.chat_template else None
        self.is_encoder_decoder: bool = model.config.is_encoder_decoder
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.max_length: int = min(filter(None, (max_length, positions)), default=DEFAULT_MAX_LENGTH)
        self.truncated_prompts = 0

        generation = model.generation_config
        declared = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        embeddings = getattr(model.config.get_text_config(decoder=True), "vocab_size", None) or len(own)
        stops = dict.fromkeys([own.eos_token_id, *declared, *(self.chat.closers if self.chat else ())])
        self.stop_ids: Ids = tuple(token for token in stops if token is not None and token < embeddings)
        if not self.stop_ids:
            raise ValueError("Neither the tokenizer nor the model names a stop token. Set tokenizer.eos_token.")
        self.pad_id: int = self.stop_ids[0]  # padding is always masked, so any real token serves
        self.decoder_prefix: Ids = ()
        self.opening: Ids = ()  # what every completion begins with
        if self.is_encoder_decoder:
            self._read_target_format(model)
        added = own.added_tokens_decoder
        framing = [tag for tag in self.chat.role_tags if added[tag].special] if self.chat else []
        reserved = {*self.stop_ids, own.bos_token_id, own.pad_token_id, own.unk_token_id, *framing} - {None}
        self.spelling = Spelling(own, reserved, as_target=self.is_encoder_decoder)

    def with_view(self, view: View, chat_settings: ChatSettings | None = None) -> "Encoder":
        other = copy.copy(self)
        other.view, other.chat_settings = view, self.chat_settings if chat_settings is None else chat_settings
        return other

    def _read_target_format(self, model: Any) -> None:
        """Find how a target begins. A language token is given to the decoder, while BART must predict its `<s>`."""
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
        start = next((token for token in (*starts, generation.bos_token_id) if token is not None), None)
        if start is None:
            raise ValueError("The model's config has no decoder_start_token_id.")
        self.opening = () if multilingual else before
        self.decoder_prefix = (start, *before) if multilingual else (start,)

    def prompt(self, row: Row, room: int = 1) -> Ids:
        """The ids of the row's prompt, cut if necessary to leave `room` positions for a completion."""
        return self._fit(self._prompt_ids(*self._opened(row)), room)

    def pair(self, row: Row, completion: Text) -> Tokens:
        return self.located_pair(row, completion)[0]

    def located_pair(self, row: Row, completion: Text, stop: bool = True) -> tuple[Tokens, list[Span]]:
        """The tokens of the prompt and of the assistant's replies, and each reply token's span in the `answer` text."""
        prompt, messages = self._read(row), as_messages(completion or "", "assistant")
        said = replies(messages)
        if isinstance(prompt, str):
            self._require_text_alone(messages)
            return self.continued(row, answer(completion), stop)
        turns, spans, start = [], [], 0
        for place, message in enumerate(messages):
            if any(message is reply for reply in said):
                tokens, own = self._turn(row, prompt + messages[:place], message, stop or message is not said[-1])
                turns.append(tokens)
                spans += [(start + a, start + b) for a, b in own]
                start += len(plain([message])) + 1
        return Turns.of(turns), spans

    def continued(self, row: Row, text: str, stop: bool = True, lead_in: str = "") -> tuple[Tokens, list[Span]]:
        """As `located_pair`, for text that a model sampled. The chat template is applied only to the prompt."""
        opened, is_chat = self._opened(row)
        before, written = opened + lead_in, self.spelling.as_typed(text)
        return self._joined(before, is_chat, written, text, self.stop_for(row) if stop else None)

    def lead_in(self, row: Row) -> str:
        """What this model writes before a plain answer to the row."""
        if not self.chat or isinstance(prompt := self._read(row), str):
            return ""
        settings = settings_for(row, self.chat_settings)
        return "" if self.chat.continues(prompt, settings) else self.chat.lead_in(settings)

    def stop_for(self, row: Row) -> int:
        """The token with which this model ends a plain answer to the row."""
        closer = self.chat.closers[0] if self.chat and not isinstance(self.view(row), str) else None
        return closer if closer is not None and closer in self.stop_ids else self.stop_ids[0]

    def ids(self, text: str) -> Ids:
        """The token ids of the text alone, tokenised as a completion."""
        return self.spelling.after("", self.spelling.as_typed(text))[0]

    def shortened(self, text: str) -> str:
        """Cut a huge text to a part that still exceeds the model's limit. Tokenising takes 300 bytes a character."""
        size = max(8 * self.max_length, _ALWAYS_READ)
        while size < len(text):
            part = text[:size] if self.is_encoder_decoder else text[:_START_CHARACTERS] + text[-size:]
            if len(self.tokenizer(part, verbose=False).input_ids) > self.max_length + 4 * _START_CHARACTERS:
                return part if len(part) < len(text) else text
            size *= 2
        return text

    def decode(self, ids: Sequence[int], special: bool = True) -> str:
        """A completion's text, without stop, start and padding tokens or the chat template's markup.

        Other special tokens, such as a user's `<answer>`, stay unless `special` is False, as in TRL's trainers.
        """
        hidden = self._markup if special else self.stop_ids
        known = [token for token in ids if token < self.size and token not in hidden]
        return self.tokenizer.decode(known, skip_special_tokens=not special)

    def says_nothing(self, row: Row, ids: Ids) -> bool:
        """Whether a completion is empty, apart from special tokens and what the template puts before every answer."""
        text = "".join(self.decode(ids, special=False).split())
        if not text or not self.chat or len(ids) > _LONGEST_LEAD_IN:
            return not text
        lead_in = self.spelling.after("", self.lead_in(row))[0]
        return text == "".join(self.decode(lead_in, special=False).split())

    def spans(self, ids: Sequence[int], text: str) -> list[Span]:
        """Each token's span in `text`. The text may be a part of what the tokens decode to, or differ slightly."""
        shown = {token for token in self.spelling.special.intersection(ids) if self.spelling.piece(token) in text}
        spans = self.spelling.spans(ids, text, self.spelling.special - shown | set(self.stop_ids))
        return spans if self.is_truncated(ids) else [*spans[:-1], (len(text), len(text))]

    def until_stop(self, ids: Sequence[int]) -> Ids:
        """The ids up to and including the first stop token."""
        end = next((i + 1 for i, token in enumerate(ids) if token in self.stop_ids), len(ids))
        return tuple(ids[:end])

    def is_truncated(self, ids: Sequence[int]) -> bool:
        return ids[-1] not in self.stop_ids

    @cached_property
    def size(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def control_ids(self) -> set[int]:
        """The special tokens, and the other added tokens that the chat template writes, such as `<tool_response>`."""
        template, added = str(self.tokenizer.chat_template), self.tokenizer.added_tokens_decoder
        written = {token for token, entry in added.items() if entry.content.strip() and entry.content in template}
        return (self.spelling.special | written) - {self.tokenizer.unk_token_id} | set(self.stop_ids)

    @cached_property
    def _markup(self) -> set[int]:
        """The tokens that `decode` leaves out."""
        own, framing = self.tokenizer, self.chat.turn_tags if self.chat else []
        named = (own.bos_token_id, own.pad_token_id, own.unk_token_id)
        return {*self.stop_ids, *self.opening, *named, *self.spelling.special.intersection(framing)} - {None}

    @property
    def checksum(self) -> str:
        """Changes with the tokenizer, its chat template, and the tokens that start and stop a completion."""
        return f"{tokenizer_checksum(self.tokenizer)} {self.decoder_prefix} {self.stop_ids}"

    def _read(self, row: Row) -> Text:
        """The row's prompt: messages if the chat template will be applied, and otherwise text."""
        for name in {"image", "images"} & row.keys():
            items = row[name] if isinstance(row[name], list) else [row[name]]
            if any(hasattr(item, "getpixel") for item in items):  # and not only their files' names
                raise ValueError(f"The column {name!r} holds images. Only text is read: remove the column.")
        prompt = self.view(row)
        if self.chat and prompt and not isinstance(prompt, str):
            return prompt
        text = plain(prompt)
        if any(message.get("tool_calls") for message in as_messages(prompt)):
            raise ValueError("A prompt holds a tool call, and the model has no chat template to write it.")
        if self.chat and text and not self.chat.is_rendered(text):
            self.warn(
                "The model has a chat template, but a prompt is plain text, so the template is not applied. "
                "For a chat model, give prompts as messages, or pass --chat."
            )
        elif not self.chat and (self.chat_settings or row.get("chat_template_kwargs")):
            self.warn("chat_template_kwargs and tools have no effect on a model without a chat template.")
        return text

    def _opened(self, row: Row) -> tuple[str, bool]:
        if isinstance(prompt := self._read(row), str):
            return prompt, False
        assert self.chat
        return self.chat.opening(prompt, settings_for(row, self.chat_settings)), True

    def _require_text_alone(self, messages: Messages) -> None:
        if any(message.get("tool_calls") or message.get("role") == "tool" for message in messages):
            raise ValueError("A completion holds a tool call, which needs a chat template and a prompt of messages.")
        if any(map(reasoning_of, messages)):
            self.warn("Without a chat template and a prompt of messages, a reply's reasoning is left out.")

    def _turn(self, row: Row, history: Messages, reply: Row, stop: bool) -> tuple[Tokens, list[Span]]:
        assert self.chat
        content = plain([dict(reply)])
        typed = {name: self.spelling.as_typed(value) for name, value in reply.items() if isinstance(value, str)}
        marked = {**reply, **typed, "role": "assistant", "content": self.spelling.as_typed(content)}
        opened, written = self.chat.turn(history, marked, settings_for(row, self.chat_settings))
        if not stop:
            return self._joined(opened, True, written.removesuffix(self.chat.closing), content, None)
        if self.chat.closing.isspace():
            written = written.removesuffix(self.chat.closing)
        after_call = self.chat.closers[1] if reply.get("tool_calls") else None
        return self._joined(
            opened, True, written, content, after_call if after_call in self.stop_ids else self.stop_for(row)
        )

    def _joined(
        self, opened: str, is_chat: bool, written: str, text: str, stop: int | None
    ) -> tuple[Tokens, list[Span]]:
        """Tokenise `written` up to its stop token, or else add `stop`. The spans refer to `text`, a part of it."""
        if len(self.shortened(written)) < len(written):
            limit = f"does not fit the model's limit of {self.max_length} tokens"
            raise ValueError(f"A completion of {len(text):,} characters {limit}. It begins {text[:60]!r}.")
        ids, spans = self.spelling.after("" if self.is_encoder_decoder else opened, written)
        ids = self.until_stop(ids)
        spans, stopped = spans[: len(ids)], bool(ids) and not self.is_truncated(ids)
        unknown = sum(b - a for token, (a, b) in zip(ids, spans, strict=True) if token == self.tokenizer.unk_token_id)
        if self.tokenizer.unk_token_id not in self.stop_ids and unknown > _MOST_UNKNOWN * len(text):
            self.warn(
                "The tokenizer does not know much of a completion's text, so such completions all look alike.", text
            )
        if stopped:
            stop, ids, written, spans = ids[-1], ids[:-1], unmarked(written)[: spans[-1][0]], spans[:-1]
        source = unmarked(written)
        spans = moved_spans([(min(a, len(source)), min(b, len(source))) for a, b in spans], source, text)
        ids, spans = self.opening + ids, [(0, 0)] * len(self.opening) + spans
        if stop is not None or not ids:
            ids, spans = (*ids, self.stop_ids[0] if stop is None else stop), [*spans, (len(text), len(text))]
        try:
            return Tokens(self._fit(self._prompt_ids(opened, is_chat), len(ids)), ids), spans
        except ValueError as error:
            raise ValueError(f"{error} It begins {text[:60]!r}.") from None

    def _prompt_ids(self, text: str, is_chat: bool) -> Ids:
        text = self.shortened(text)
        encoded = self.tokenizer(text, add_special_tokens=not is_chat, return_special_tokens_mask=True, verbose=False)
        ids, added, start = encoded.input_ids, encoded.special_tokens_mask, self.tokenizer.bos_token_id
        if not (is_chat or self.is_encoder_decoder) and ids and added[-1] and ids[-1] in self.stop_ids:
            ids = ids[:-1]  # the tokenizer added a stop token, but a causal model must continue the text
        if not is_chat and ids[:2] == [start, start]:
            ids = ids[1:]  # a prompt that was rendered beforehand already has a start token
        return tuple(ids) or (self.stop_ids[0] if start is None else start,)

    def _fit(self, prompt: Ids, room: int) -> Ids:
        """Cut a long prompt. A causal model keeps the start token and the end, and an encoder keeps the start."""
        if room + max(len(self.decoder_prefix) - 1, not self.is_encoder_decoder) > self.max_length:
            raise ValueError(f"A completion of {room} tokens does not fit the model's limit of {self.max_length}.")
        limit = self.max_length if self.is_encoder_decoder else self.max_length - room
        if len(prompt) <= limit:
            return prompt
        if not self.truncated_prompts:
            lost = "end" if self.is_encoder_decoder else "start"
            logger.warning(f"A prompt lost its {lost} to fit {limit} tokens. Later cuts are only counted.")
        self.truncated_prompts += 1
        if self.is_encoder_decoder:
            return prompt[: limit - 1] + prompt[-1:]
        kept, rest = prompt[-limit:], prompt[len(prompt) - limit + 1 :]
        return prompt[:1] + rest if prompt[0] == self.tokenizer.bos_token_id and rest[:1] != prompt[:1] else kept
