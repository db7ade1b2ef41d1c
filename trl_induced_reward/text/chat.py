"""Renders conversations with a chat template, and splits the text into what a model reads and what it writes."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import product, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..protocols import Messages
from .chat_settings import ChatSettings
from .messages import plain

Message = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

# Made-up messages. Rendering them shows how a template writes a reply, a tool call and a result.
_MARK = "MARKED"
_QUESTION = {"role": "user", "content": "ASKED"}
_REPLY = {"role": "assistant", "content": _MARK}
_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "f", "arguments": {"x": _MARK}}}
_CALLING = {"role": "assistant", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": "1"}


class _Dialect(NamedTuple):
    """The form in which a chat template accepts messages."""

    parts: bool = False  # whether content must be a list of parts
    no_content: str | None = ""  # the content of a message that only calls tools
    json_arguments: bool = False  # whether a call's arguments must be JSON text
    calls: bool = False  # whether it writes tool calls at all


class Chat:
    """One tokenizer's chat template. A tag is an added token, such as `<|im_end|>` or `<think>`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, warn: Callable[[str], None]) -> None:
        self._tokenizer, self._warn, self._added = tokenizer, warn, tokenizer.added_tokens_decoder

    def opening(self, messages: Messages, settings: ChatSettings) -> str:
        """The text that the model reads before it writes its reply."""
        begun = self.continues(messages, settings)
        options = {**settings, "add_generation_prompt": not begun, "continue_final_message": begun}
        text = self._render(messages, options)
        if (tools := settings.get("tools")) and str(tools[0].get("function", tools[0]).get("name", "")) not in text:
            self._warn("The chat template leaves out the tools, so the model does not see them.")
        return text

    @staticmethod
    def continues(messages: Messages, settings: ChatSettings) -> bool:
        """Whether the last message is an unfinished reply that the model should continue."""
        return messages[-1]["role"] == "assistant" and not settings.get("add_generation_prompt")

    def turn(self, messages: Messages, reply: Message, settings: ChatSettings) -> tuple[str, str]:
        """The text that the model reads, and the text that it writes for this reply, including the end of the turn."""
        opening, content = self.opening(messages, settings), plain([dict(reply)])
        if self.continues(messages, settings):
            if reply.get("tool_calls") or reasoning_of(reply):
                raise ValueError("The prompt ends in an unfinished reply, so the completion must be plain text.")
            return opening, content + self.closing
        whole = self._render([*messages, reply], {**settings, "add_generation_prompt": False})
        if whole.startswith(opening):
            written = whole[len(opening) :]
        else:
            opening, written = self._reconciled(opening, reply, settings)
        if (tag := re.match(r"\s*(<[^<>]+>)", content)) and written.count(tag[1]) > content.count(tag[1]):
            written = content + self.closing  # the reply's think block is unclosed, so the template added a second
        if _thought(reply) not in written:
            self._warn("The chat template leaves out a reply's reasoning, so it is not scored or trained on.")
        return opening, written

    def lead_in(self, settings: ChatSettings) -> str:
        """What the model writes before a plain answer, such as an empty think block or a channel's name."""
        return self.turn([_QUESTION], _REPLY, settings)[1].partition(_MARK)[0]

    def after_call(self, results: Messages, settings: ChatSettings, stop: str) -> str:
        """What the model reads between the `stop` token of a tool call and its next reply.

        It is cut from a short made-up conversation, so the real one is never rendered or tokenised again.
        """
        call = {**_CALL, "id": f"{0:09}", "function": {"name": results[0]["name"], "arguments": {"x": _MARK}}}
        numbered = [{**result, "tool_call_id": f"{number:09}"} for number, result in enumerate(results)]
        options = {name: value for name, value in settings.items() if name != "tools"} | {"add_generation_prompt": True}
        text = self._render([_QUESTION, {**_CALLING, "tool_calls": [call]}, *numbered], options)
        return text.partition(_MARK)[2].partition(stop)[2]

    @cached_property
    def example_call(self) -> tuple[str, str]:
        """What the model reads before a made-up tool call, and the call as it would write it."""
        return self.turn([_QUESTION], _CALLING, {})

    @cached_property
    def call_syntax(self) -> str | None:
        """`example_call` without spaces and stop token, to compare two templates. None if it cannot be written."""
        if (closer := self.closers[1]) is None:
            return None
        call = self.example_call[1].removeprefix(self.lead_in({})).partition(self._added[closer].content)[0]
        return "".join(call.split())

    @cached_property
    def closing(self) -> str:
        """The text that the template puts after a plain answer."""
        return self._tried([_QUESTION, _REPLY]).rpartition(_MARK)[2]

    @cached_property
    def closers(self) -> tuple[int | None, int | None]:
        """The token that ends a plain reply, and the token that ends a tool call. None if the template has none."""
        opener = self.tags(self._tried([_QUESTION]).removeprefix(self._tokenizer.bos_token or ""))[:1]

        def closer(reply: Message, following: Message) -> int | None:
            last, earlier = (
                self.tags(self._tried([_QUESTION, reply, *more]).partition(_MARK)[2]) for more in ([], [following])
            )
            if not self.closing.strip():  # the next role's tag ends a turn
                return next(iter(earlier[len(last) :]), None)
            always = list(takewhile(lambda tag: tag not in opener, commonprefix([last, earlier])))
            return next(reversed(always or last[:1]), None)

        return closer(_REPLY, _QUESTION), closer(_CALLING, _RESULT) if self._dialect.calls else None

    @cached_property
    def role_tags(self) -> list[int]:
        """The tags that the template puts around a user's message."""
        return self.tags(self._tried([_QUESTION]))

    @cached_property
    def turn_tags(self) -> list[int]:
        """The tags between messages. They leave out think tags, which the model writes, and a system prompt's tags."""
        text = self._tried([_QUESTION, _REPLY, _QUESTION]).partition(_QUESTION["content"])[2]
        tags = self.tags(text) if text else self.role_tags
        return [tag for tag in tags if "think" not in self._added[tag].content.lower()]

    def is_rendered(self, text: str) -> bool:
        """Whether the chat template has already been applied to this text."""
        return any(self._added[tag].content in text for tag in self.role_tags)

    def tags(self, text: str) -> list[int]:
        """The added tokens in a text, other than spaces."""
        added, unknown = self._added, self._tokenizer.unk_token
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return [
            i
            for i in ids
            if i in added and added[i].content.strip() and (unknown != added[i].content or unknown in text)
        ]

    def _reconciled(self, opening: str, reply: Message, settings: ChatSettings) -> tuple[str, str]:
        """`turn` for a template whose generation prompt differs from how it starts a finished reply."""
        asked = self.opening([_QUESTION], settings)
        whole = self._render([_QUESTION, reply], {**settings, "add_generation_prompt": False})
        shared = re.sub(r"<[^<>\s]*$", "", commonprefix([asked, whole]))
        unmatched, written = asked[len(shared) :], whole[len(shared) :]
        if opened := re.fullmatch(r"<(\w+)>\s*", unmatched):  # a think block, which the model must close
            close, thought = f"</{opened[1]}>", _thought(reply).removeprefix(opened[0].strip()).lstrip()
            return opening, written if close in written else f"{thought}\n{close}\n\n{written.lstrip()}"
        if (thought := _thought(reply)) and thought in written:  # reasoning, though the opening turns it off
            return opening.removesuffix(unmatched), written
        return opening, written

    @cached_property
    def _dialect(self) -> _Dialect:
        parts = _MARK not in self._tried([_QUESTION, _REPLY], _Dialect())
        parts = parts and _MARK in self._tried([_QUESTION, _REPLY], _Dialect(True))
        forms = (_Dialect(parts, empty, dumps, True) for dumps, empty in product((False, True), ("", None)))
        return next((form for form in forms if _MARK in self._tried([_QUESTION, _CALLING], form)), _Dialect(parts))

    def _tried(self, messages: list[Any], dialect: _Dialect | None = None) -> str:
        try:
            return self._render(messages, {}, dialect)
        except ValueError:
            return ""

    def _render(self, messages: list[Any], options: ChatSettings, dialect: _Dialect | None = None) -> str:
        spoken = [_in_dialect(message, dialect or self._dialect) for message in messages]
        if isinstance(stand_ins := options.get("chat_template"), Mapping):  # a trainer's replacement templates
            options = {**options, "chat_template": stand_ins.get(str(self._tokenizer.chat_template))}
        try:
            return self._tokenizer.apply_chat_template(spoken, tokenize=False, **options)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(str(message.get("role")) for message in messages)
            raise ValueError(f"The chat template refuses a conversation of {roles}: {error}") from None


def reasoning_of(message: Message) -> str:
    return next((message[name].strip() for name in REASONING_FIELDS if isinstance(message.get(name), str)), "")


def _thought(reply: Message) -> str:
    return reasoning_of(reply) or plain([dict(reply)]).rpartition("</think>")[0].strip().removeprefix("<think>").strip()


def _in_dialect(message: Message, dialect: _Dialect) -> dict[str, Any]:
    """The message in this dialect. Keys that Arrow filled with None are dropped, since templates test for keys."""
    spoken = {name: value for name, value in message.items() if value is not None and value != []}
    content: Any = plain([spoken])
    if calls := spoken.get("tool_calls"):
        if not dialect.calls:
            raise ValueError("A message holds a tool call, which this model's chat template cannot write.")
        spoken["tool_calls"] = [_call_in_dialect(call, dialect) for call in calls]
        content = content or dialect.no_content
    return {**spoken, "content": [{"type": "text", "text": content}] if dialect.parts else content}


def _call_in_dialect(call: Message, dialect: _Dialect) -> dict[str, Any]:
    function = call.get("function") or call
    arguments: Any = function.get("arguments") or {}
    if isinstance(arguments, str) != dialect.json_arguments:
        arguments = json.dumps(arguments, ensure_ascii=False) if dialect.json_arguments else json.loads(arguments)
    function = {**function, "arguments": arguments}
    return {**{name: value for name, value in call.items() if value is not None}, "function": function}
