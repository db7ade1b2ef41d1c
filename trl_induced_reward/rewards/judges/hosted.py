"""Asks a judge through an OpenAI-compatible chat API."""

import math
import re
from collections.abc import Sequence
from itertools import permutations

from ...models.chat_api import ChatAPI, TopTokens
from .scale import Answer, Scale

# A server may read a chat tag in a message as a tag, and then a reply could end the user's turn. This matches the
# first character of anything shaped like one: <|im_end|>, <end_of_turn>, </s> or [INST].
_TAG_START = re.compile(r"<(?=/?s>|[^\s<>|｜_]*[|｜_][^\s<>]*>)|\[(?=/?[A-Z_]{4,}\])")


class HostedReader:
    """It has no tokenizer, so it recognises the answers by the text of the tokens that the API lists."""

    def __init__(self, scale: Scale) -> None:
        self._words = [word.lower() for word in scale.words]
        for short, long in permutations(self._words, 2):
            if long.startswith(short):
                raise ValueError(
                    f"The answer {long!r} begins with the answer {short!r}, so a hosted judge's first token may not "
                    "tell them apart. Use other words, or the digits 0 to 9."
                )

    def ask(self, api: ChatAPI, groups: Sequence[Sequence[str]], _: int | None = None) -> dict[str, Answer]:
        """The answer to each message that the API accepts."""
        sent = {message: _TAG_START.sub("\\g<0>\N{ZERO WIDTH SPACE}", message) for group in groups for message in group}
        listed = api.first_tokens(list(sent.values()))
        return {message: self._answer(listed[text]) for message, text in sent.items() if text in listed}

    def too_long(self, api: ChatAPI, messages: Sequence[str]) -> list[int]:
        """Only the API knows its limit, so it is sent the longest message."""
        longest = max(range(len(messages)), key=lambda index: len(messages[index].encode(errors="replace")))
        return [] if self.ask(api, [[messages[longest]]]) else [longest]

    def limit(self, api: ChatAPI) -> str:
        return f"is refused by {api.name}, which said {api.refusal}"

    def _answer(self, tokens: TopTokens) -> Answer:
        probabilities = [0.0] * len(self._words)
        for token, log_prob in tokens:
            if (index := self._index(token)) is not None:
                probabilities[index] += math.exp(log_prob)
        likeliest = max(tokens, key=lambda entry: entry[1])[0]
        return Answer(tuple(probabilities), likeliest if self._index(likeliest) is None else None)

    def _index(self, token: str) -> int | None:
        """The answer that this token spells. A long word takes several tokens, and then its first one counts."""
        text = token.strip().lower()
        found = [i for i, word in enumerate(self._words) if word == text or (len(text) > 1 and word.startswith(text))]
        return found[0] if len(found) == 1 else None
