"""Prompts and completions as text: chat messages, templates, words, and printing them safely."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import regex

if TYPE_CHECKING:  # `protocols` imports torch, and `induced-reward --help` must not
    from ..protocols import Messages, Row, Span, Text

# In scripts that are written without spaces, each character counts as a word: Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# Combining marks, such as the vowel signs of Hindi, belong to a word. The `re` module does not know them.
WORD_CHARACTER = rf"[[\p{{L}}\p{{N}}\p{{M}}_]--[{_UNSPACED}]]"
_WORD = regex.compile(rf"{WORD_CHARACTER}+(?:['’]{WORD_CHARACTER}+)*|\S\p{{M}}*", regex.VERSION1)
_DIRECTION_OVERRIDES = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def plain(text: Text) -> str:
    """The text itself, or the messages' contents joined by newlines."""
    if isinstance(text, str):
        return text
    if not isinstance(text, list) or not all(isinstance(message, Mapping) for message in text):
        raise ValueError(f"Expected text or a list of chat messages, not {text!r:.80}.")
    return "\n".join(_content(message.get("content")) for message in text)


def _content(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise ValueError(f"A message's content must be text, not {content!r:.40}. Put it in quotation marks.")
    for part in content:
        if (kind := part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__) != "text":
            raise ValueError(f"A message has a part of type {kind!r}. Only text is read: no images, audio or video.")
    return "".join(part.get("text") or "" for part in content)


def replies(completion: Text) -> Messages:
    """The assistant's messages in a completion, without the tools' results between them."""
    messages = as_messages(completion, "assistant")
    return [message for message in messages if message.get("role") == "assistant"] or messages


def answer(completion: Text) -> str:
    """The contents of the assistant's messages in a completion. Spans refer to this text."""
    plain(completion)
    return plain(replies(completion))


def as_messages(text: Text, role: str = "user") -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def request(prompt: Text) -> str:
    """The text itself, or a conversation's last message."""
    return plain(prompt if isinstance(prompt, str) else prompt[-1:])


@contextmanager
def naming_row(index: int, prompts: Sequence[Text]) -> Iterator[None]:
    """Add the row's number and prompt to any ValueError that is raised inside."""
    try:
        yield
    except ValueError as error:
        prompt = prompts[index]
        asked = (
            prompt[-1].get("content")
            if isinstance(prompt, list) and prompt and isinstance(prompt[-1], Mapping)
            else prompt
        )
        place = f"row {index + 1} of the {len(prompts)} scored together"
        raise ValueError(f"{error} This is {place}, with the prompt {str(asked)[:60]!r}.") from error


def template_fields(template: str) -> list[str]:
    """The names in a template's braces."""
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise ValueError(f"Bad template {template!r}: {error}. Write a literal brace twice.") from None
    for field in fields:
        if not re.fullmatch(r"[^\W\d][\w -]*", field):
            raise ValueError(f"Bad template {template!r}: {{{field}}} names no column. Write a literal brace twice.")
    return fields


def fill(template: str, row: Row) -> str:
    """Fill the template with the row's columns. Braces inside a column's value stay as they are.

    `{reference}` is the row's `reference`, or else its `completion`. `{reference_completion}` prefers the `completion`.
    """
    given = {name: value for name, value in row.items() if value is not None}
    completion = given.get("completion", given.get("reference"))
    values = {"reference": completion, "reference_completion": completion, **given}
    for field in template_fields(template):
        if (value := values.get(field)) is None:
            raise ValueError(f"The template {template!r} needs the column {field!r}. The row has: {', '.join(given)}.")
        if field in ("prompt", "completion", "reference", "reference_completion") and isinstance(value, list):
            values[field] = plain(value) if all(isinstance(part, Mapping) for part in value) else value
    return template.format_map(values)


def words(text: str) -> tuple[list[str], list[Span]]:
    """Lowercased words and punctuation marks, with their places in the text."""
    matches = list(_WORD.finditer(text))
    return [match.group().lower() for match in matches], [match.span() for match in matches]


def ngrams(items: Sequence[Hashable], n: int) -> list[tuple[Hashable, ...]]:
    return [tuple(items[start : start + n]) for start in range(len(items) - n + 1)]


def repeats(items: Sequence[Hashable], n: int) -> list[bool]:
    """For each item, whether it completes an n-gram that has occurred before."""
    seen: set[tuple[Hashable, ...]] = set()
    repeated = [False] * min(n - 1, len(items))
    for gram in ngrams(items, n):
        repeated.append(gram in seen)
        seen.add(gram)
    return repeated


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) == "Cc" or char in _DIRECTION_OVERRIDES else char
        for char in text
    )
