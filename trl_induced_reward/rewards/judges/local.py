"""Asks a judge whose tokenizer is at hand: a model in this process, or one on a vLLM server."""

import math
import re
from collections.abc import Sequence

from ...models.interface import LocalOrServedModel
from ...protocols import Ids
from ...text.chat_settings import ChatSettings
from ...text.encoding import Encoder
from ...text.messages import as_messages
from .scale import Answer, Scale

_NO_THINKING = {"enable_thinking": False, "thinking": False}  # chat templates use either name
_MARK = "ASKED HERE"
_LEAST_KNOWN = 0.9  # if the tokenizer keeps a smaller share of a message's characters, the user gets a warning


class LocalReader:
    """Puts each message in the judge's chat template, and reads the answers' probabilities from the next token."""

    def __init__(self, encoder: Encoder, chat_settings: ChatSettings, scale: Scale) -> None:
        self._encoder, tokenizer = encoder, encoder.tokenizer
        tags = {
            token: entry.content
            for token, entry in tokenizer.added_tokens_decoder.items()
            if (entry.special or re.search(r"[<\[]", entry.content)) and token != tokenizer.unk_token_id
        }
        self._tags = tags | {token: tokenizer.convert_ids_to_tokens(token) for token in encoder.stop_ids}
        self._start: Ids = ()
        self._end: Ids = ()
        if encoder.chat:
            settings = {**_NO_THINKING, **chat_settings}
            frame = encoder.chat.opening(as_messages(_MARK), settings) + encoder.chat.lead_in(settings)
            self._before, found, self._after = frame.partition(_MARK)
            if not found:
                raise ValueError("The judge's chat template leaves out the user's message.")
        else:
            self._before, self._after = "", "" if encoder.is_encoder_decoder else "\nAnswer:"
            encoded = tokenizer("a", return_special_tokens_mask=True)
            own = [place for place, added in enumerate(encoded.special_tokens_mask) if not added]
            self._start = tuple(encoded.input_ids[: own[0]])
            self._end = tuple(encoded.input_ids[own[-1] + 1 :]) if encoder.is_encoder_decoder else ()
        self._tags_before, self._tags_after = (
            sum(token in self._tags for token in ids) for ids in self._tokenise([self._before, self._after])
        )
        self._spellings = [self._tokens_for(word) for word in scale.words]

    def ask(
        self, model: LocalOrServedModel, groups: Sequence[Sequence[str]], max_batch_tokens: int | None = None
    ) -> dict[str, Answer]:
        """The answer to each message that fits. A causal model reads the common beginning of a group only once."""
        encoded = {message: ids for group in groups for message in group if (ids := self._encode(message))}
        sequences = [[encoded[message] for message in group if message in encoded] for group in groups]
        rows = model.next_token_choices(sequences, self._spellings, max_batch_tokens)
        return {message: self._answer(*rows[ids]) for message, ids in encoded.items()}

    def too_long(self, _: object, messages: Sequence[str]) -> list[int]:
        """The indices of the messages that do not fit. A token is at least a byte, so short ones need no tokenising."""
        room = self._encoder.max_length - len((self._before + self._after).encode()) - len(self._start + self._end)
        return [i for i, text in enumerate(messages) if len(text.encode()) > room // 2 and not self._encode(text)]

    def limit(self, _: object) -> str:
        return f"does not fit the judge's limit of {self._encoder.max_length:,} tokens"

    def _encode(self, message: str) -> Ids | None:
        """The message's tokens in the template, or None if they are too many. A tag in the message is spelled out."""
        if len(self._encoder.shortened(message)) < len(message):
            return None
        [ids] = self._tokenise([self._before + message + self._after])
        self._warn_of_unknown(message, ids)
        places = [place for place, token in enumerate(ids) if token in self._tags]
        for place in reversed(places[self._tags_before : len(places) - self._tags_after]):
            letters = self._tokenise(list(self._tags[ids[place]]))
            ids[place : place + 1] = [token for letter in letters for token in letter if token not in self._tags]
        whole = (*self._start, *ids, *self._end)
        return whole if len(whole) <= self._encoder.max_length else None

    def _warn_of_unknown(self, message: str, ids: list[int]) -> None:
        """T5's tokenizer, for example, has no tokens for Chinese."""
        tokenizer = self._encoder.tokenizer
        if tokenizer.unk_token_id in ids and tokenizer.unk_token_id not in self._tags:
            kept = tokenizer.decode(ids, skip_special_tokens=True)
            if sum(map(str.isalnum, kept)) < _LEAST_KNOWN * sum(map(str.isalnum, message)):
                self._encoder.warn("The judge's tokenizer does not know many of the characters in a text.", message)

    def _answer(self, likeliest: float, *log_probs: float) -> Answer:
        if any(map(math.isnan, log_probs)):
            raise ValueError("The judge's logits are NaN or infinite. If it runs in float16, try bfloat16 or float32.")
        is_answer = any(likeliest in tokens for tokens in self._spellings)
        other = None if is_answer else self._encoder.tokenizer.decode([int(likeliest)])
        return Answer(tuple(map(math.exp, log_probs)), other)

    def _tokens_for(self, word: str) -> list[int]:
        """The tokens that spell this whole word, in any case, and with or without a space before it."""
        forms = [space + form for form in (word, word.lower(), word.title(), word.upper()) for space in ("", " ")]
        encoded, decode = self._tokenise(forms), self._encoder.tokenizer.decode
        found = {token for ids in encoded for token in ids if decode([token]).strip().lower() == word.lower()}
        if not any(ids[0] in found for ids in encoded if ids):
            raise ValueError(f"The judge has no single token for {word!r}. Choose other words for answers.")
        return sorted(found)

    def _tokenise(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._encoder.tokenizer(texts, **options).input_ids
