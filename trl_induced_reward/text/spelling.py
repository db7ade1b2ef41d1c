"""Tokenising a completion, and the offsets of each of its tokens in the text."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from ..protocols import Ids, Span
from .spans import moved_spans

PART_OF_A_CHARACTER = "\ufffd"

_TYPED = "\U0010fffd"  # inserted into a reserved token that a user typed, so that it is read as plain text
_BOUNDARY_CHARACTERS = 64
_OTHER_BOUNDARIES = ("", "\n", "0", "]")
_LONGEST_CHARACTER = 8  # in tokens, which may each end one character and begin the next


class Spelling:
    """Converts between text and tokens, with offsets.

    A `reserved` token, such as a stop token, is ordinary text when a user types it. Other special tokens stay whole.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, reserved: Collection[int], as_target: bool) -> None:
        self._tokenizer, self._reserved, self._as_target = tokenizer, set(reserved), as_target
        self._pieces: dict[Ids, str] = {}
        added = tokenizer.added_tokens_decoder
        self.added = set(added)
        self.special = {token for token, entry in added.items() if entry.special} | self._reserved
        self._typed, self._special = (
            re.compile(
                "|".join(sorted((re.escape(added[i].content) for i in ids if i in added), key=len)[::-1]) or "(?!)"
            )
            for ids in (self._reserved, self.special)
        )

    def as_typed(self, text: str) -> str:
        """The text with its reserved tokens marked, so that `after` can tell them from a template's."""
        return self._typed.sub(lambda name: name[0][0] + _TYPED + name[0][1:], text)

    def after(self, before: str, text: str) -> tuple[Ids, list[Span]]:
        """The tokens of `text` when it follows `before`, and their spans in `text` without the marks of `as_typed`."""
        if _TYPED not in text:
            return self._continuation(before, text, literal=False)
        ids: Ids = ()
        spans: list[Span] = []
        done = ""
        for marked in filter(None, re.split(f"({self._special.pattern})", text)):
            part = unmarked(marked)
            more, places = self._continuation(before + done, part, literal=part != marked)
            ids, spans, done = ids + more, spans + [(a + len(done), b + len(done)) for a, b in places], done + part
        return ids, spans

    def piece(self, *ids: int) -> str:
        """The text that these tokens add in the middle of a text, including any leading space."""
        if (known := self._pieces.get(ids)) is None:
            known = self._decode([self._anchor, *ids])[self._anchor_length :]
            if len(ids) == 1:
                self._pieces[ids] = known
        return known

    def spans(self, ids: Sequence[int], text: str, silent: Collection[int]) -> list[Span]:
        """Each token's span in `text`, which is roughly what they decode to. A `silent` token has an empty span."""
        run: list[int] = []  # the tokens of a character that is not yet whole
        pieces, spans, end = [], [], 0
        for place, token in enumerate(ids, 1):
            run.append(token)
            piece = "" if token in silent and len(run) == 1 else self.piece(*(t for t in run if t not in silent))
            if piece.endswith(PART_OF_A_CHARACTER) and len(run) < _LONGEST_CHARACTER and place < len(ids):
                continue
            start = end
            for count in range(1, len(run)):  # tokens that hold bytes of one character all cover it
                begun = self.piece(*(t for t in run[:count] if t not in silent))
                whole = max(end + len(commonprefix([begun, piece])), start)
                spans.append((start, min(whole + begun.endswith(PART_OF_A_CHARACTER), end + len(piece))))
                start = whole
            pieces.append(piece)
            end, run = end + len(piece), []
            spans.append((start, end))
        return moved_spans(spans, "".join(pieces), text)

    def _continuation(self, before: str, text: str, literal: bool) -> tuple[Ids, list[Span]]:
        """Tokenise `text` after some context, because some tokenizers add a space to a text that stands alone.

        If a token would span the end of `before` and the start of `text`, another context is tried.
        """
        if not (before and text):
            return self._tokenise(text, literal)
        for attempt, boundary in enumerate((before[-_BOUNDARY_CHARACTERS:], *_OTHER_BOUNDARIES)):
            known, shift = self._tokenise(boundary, literal)[0], len(boundary)
            ids, spans = self._tokenise(boundary + text, literal)
            if ids[: len(known)] != known or len(ids) == len(known) or (known and spans[len(known) - 1][1] > shift):
                continue
            if not attempt or self.piece(ids[len(known)]).startswith(" ") <= text.startswith(" "):
                return ids[len(known) :], [(max(a - shift, 0), max(b - shift, 0)) for a, b in spans[len(known) :]]
        return self._tokenise(text, literal)

    def _tokenise(self, text: str, literal: bool) -> tuple[Ids, list[Span]]:
        if not text:
            return (), []
        tokenizer = self._tokenizer
        encoded = tokenizer(
            **{"text_target" if self._as_target else "text": text},
            add_special_tokens=False,
            split_special_tokens=literal,
            return_offsets_mapping=tokenizer.is_fast,
            verbose=False,
        )
        ids = encoded.input_ids
        pairs = list(zip(ids, encoded.get("offset_mapping") or self.spans(ids, text, ()), strict=True))
        if literal:  # T5's vocabulary has `</s>` as a word too, so splitting special tokens is not enough
            pairs = [(each, span) for token, span in pairs for each in self._letters(token)]
        return tuple(token for token, _ in pairs), [span for _, span in pairs]

    def _letters(self, token: int) -> list[int]:
        if token not in self._reserved or token == self._tokenizer.unk_token_id:
            return [token]
        return self._tokenizer.convert_tokens_to_ids(list(self._tokenizer.convert_ids_to_tokens(token)))

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer.is_fast:  # several times quicker than the wrapper
            return self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    @cached_property
    def _anchor(self) -> int:
        """A token to put before others when decoding them, since a text's first token loses its leading space."""
        return next(reversed(self._tokenizer("a", add_special_tokens=False).input_ids), 0)

    @cached_property
    def _anchor_length(self) -> int:
        return len(self._decode([self._anchor]))


def unmarked(text: str) -> str:
    return text.replace(_TYPED, "")
