"""Tool calls and their results as one model's tokens."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from ..protocols import Ids, Messages, Row, Tokens, Turns
from .chat_settings import settings_for
from .encoding import Encoder
from .vocabularies import SharedVocabulary

_BREAK = "\U0010fffc"  # a private-use character that marks where a result's text is tokenised in separate pieces
_TRL_HELPERS = ("add_response_schema", "parse_response", "supports_tool_calling")


class ReplyParser:
    """Turns a sampled reply into a chat message with `tool_calls`, using TRL's parser for the model's template."""

    def __init__(self, encoder: Encoder) -> None:
        from trl import chat_template_utils as helpers

        if missing := [name for name in _TRL_HELPERS if not hasattr(helpers, name)]:
            raise ImportError(f"Tools need TRL's {missing[0]}, which this version lacks. Run: pip install -U trl")
        self._tokenizer = tokenizer = copy.copy(encoder.tokenizer)
        self._parse, self._size = helpers.parse_response, encoder.size
        if encoder.is_encoder_decoder or not helpers.supports_tool_calling(tokenizer) or not call_syntax(encoder):
            raise ValueError(
                f"The chat template of {tokenizer.name_or_path or 'the model'} cannot write a tool call and its "
                "result. Use a causal model that was trained to call tools, or set tokenizer.chat_template."
            )
        if not (getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)):
            helpers.add_response_schema(tokenizer)
        assert encoder.chat
        opening, call = (tokenizer(text, add_special_tokens=False).input_ids for text in encoder.chat.example_call)
        if not self.parse(opening, encoder.until_stop(call))[0].get("tool_calls"):
            raise ValueError(
                "The tokenizer's response_template does not parse the tool calls that its chat template writes. "
                "Correct it, or upgrade trl and transformers."
            )

    def parse(self, context: Sequence[int], ids: Ids, tools: Any = None) -> tuple[dict[str, Any], bool]:
        """Return the message, and whether the reply attempts a tool call that cannot be parsed."""
        ids = tuple(token for token in ids if token < self._size)  # a model may have more tokens than its tokenizer
        message = _with_known(self._parse, self._tokenizer, list(ids), prefix=list(context), tools=tools)
        if message.get("tool_calls"):
            return message, False
        try:  # TRL returns a malformed call as plain text, so the tokenizer's own parser is asked what went wrong
            parsed = _with_known(self._tokenizer.parse_response, list(ids), prefix=list(context))
        except (ValueError, TypeError):
            return message, True
        return message, bool(parsed and parsed.get("tool_calls"))


def _with_known(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call the function with those of the keywords that its installed version takes."""
    known = inspect.signature(function).parameters
    return function(*arguments, **{name: value for name, value in keywords.items() if name in known})


def call_syntax(encoder: Encoder) -> str | None:
    """Equal for two models that write tool calls in the same way, and None for a model that cannot write them."""
    return encoder.chat.call_syntax if encoder.chat else None


def shared_vocabulary(reader: Encoder, writer: Encoder) -> SharedVocabulary | None:
    """The vocabulary in which one model can read another's episodes token by token, if there is one."""
    if not call_syntax(reader):
        raise ValueError(
            f"{reader.tokenizer.name_or_path or 'A reward model'} cannot read episodes, because its chat template "
            "cannot write a tool call and its result. Give it a tokenizer with such a template, such as the policy's."
        )
    return SharedVocabulary.of(reader, writer) if call_syntax(reader) == call_syntax(writer) else None


def transcript(messages: Messages) -> str:
    """An episode on one line, for the logs."""
    calls = ([call.get("function", call) for call in message.get("tool_calls") or ()] for message in messages)
    written = (" ".join(f"{call['name']}({call['arguments']})" for call in own) for own in calls)
    return " ".join(f"[{m['role']}] {m['content']}{own}" for m, own in zip(messages, written, strict=True))


def result_ids(encoder: Encoder, row: Row, results: Messages) -> Ids:
    """The tokens between a reply that calls tools and the next reply: the results, in the model's chat template.

    A control token inside a result is tokenised as ordinary text, so a result cannot end its turn or start another.
    """
    assert encoder.chat
    broken = [{**r, "name": _broken(encoder, r["name"]), "content": _broken(encoder, r["content"])} for r in results]
    ids: list[int] = []
    before = encoder.tokenizer.convert_ids_to_tokens(encoder.chat.closers[1])
    for piece in encoder.chat.after_call(broken, settings_for(row, encoder.chat_settings), before).split(_BREAK):
        ids += encoder.spelling.after(before, piece)[0]
        before = piece
    return tuple(ids)


def _broken(encoder: Encoder, text: str) -> str:
    """The text with a break after the first character of each control token."""
    text = encoder.shortened(text)  # a text that is shortened is too long for the model either way
    tokens = zip(*encoder.spelling.after("", text), strict=True)
    cuts = [end - len(text[start:end].lstrip()) + 1 for token, (start, end) in tokens if token in encoder.control_ids]
    return _BREAK.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))


def reply_ids(reader: Encoder, writer: Encoder, row: Row, message: Row, ids: Ids, stop: bool) -> Ids:
    """One model's reply in another's tokens, without a lead-in. A tool call is rewritten in the reader's syntax."""
    if is_rewritten(reader, writer, message, ids):
        with suppress(ValueError):  # some templates refuse several calls in one reply, which are then read as text
            rewritten, lead_in = reader.pair(row, [dict(message)]).completion, lead_in_ids(reader, writer, row)
            return rewritten[len(lead_in) :] if rewritten[: len(lead_in)] == lead_in else rewritten
    return reader.continued(row, writer.decode(ids), stop)[0].completion


def is_rewritten(reader: Encoder, writer: Encoder, message: Row, ids: Ids) -> bool:
    is_call = bool(message.get("tool_calls")) and not writer.is_truncated(ids)
    return is_call and call_syntax(reader) != call_syntax(writer)


def lead_in_ids(reader: Encoder, writer: Encoder, row: Row) -> Ids:
    """What the reader would write before a reply that the writer does not, such as an empty think block."""
    return () if writer.lead_in(row) else reader.spelling.after("", reader.lead_in(row))[0]


def read_episode(encoder: Encoder, row: Row, messages: Messages, replies: Sequence[Ids], lead_in: Ids = ()) -> Tokens:
    """An episode as this model reads it: its own prompt, the given tokens of each reply, and the tools' results.

    `lead_in` is read before each reply and is not scored.
    """
    starts = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    results = [(), *(result_ids(encoder, row, messages[start + 1 : end]) for start, end in pairwise(starts))]
    context = encoder.prompt(row, sum(map(len, [*results, *replies])) + len(lead_in) * len(replies))
    turns = []
    for read, reply in zip(results, replies, strict=True):
        turns.append(Tokens(context + read + lead_in, reply))
        context = turns[-1].prompt + reply
    return Turns.of(turns)
