"""A completion as its user would see it: the replies, tool calls and tool results, without the reasoning."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import regex

from ...protocols import Span, Text
from ...text.chat import reasoning_of
from ...text.messages import answer, as_messages, plain

Block = tuple[str, str]  # a role, or "tool call", and its text

# The judge reads the text again up to each sentence. This limit keeps that cost in proportion to the text's length.
MOST_READINGS = 32
IN_REASONING = "starts_in_reasoning"  # the column in which our trainer passes `in_reasoning`

# The tags with which chat templates open and close a model's reasoning.
_REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_SENTENCE_END = regex.compile(
    r"[。！？]++[」』”]*+|(?<![\p{STerm}…])[\p{STerm}…]++[\"'”’)\]*]*+(?=\s)|(?<=\S)(?=[^\S\n]*+\n)"
)


def readings(completion: Text, in_reasoning: bool | None, by_sentence: bool) -> list[tuple[Span, list[Block]]]:
    """Each part of the completion's text, with what the judge reads up to its end. An episode is read as a whole."""
    text, messages = answer(completion), as_messages(completion, "assistant")
    if not by_sentence or len(messages) != 1 or messages[0].get("tool_calls"):
        return [((0, len(text)), list(blocks(completion, in_reasoning)))]
    start = reply_start(messages[0], in_reasoning)
    return [(span, [("assistant", text[start : span[1]].strip())]) for span in sentences(text, start)]


def blocks(messages: Text, in_reasoning: bool | None = None) -> Iterator[Block]:
    """The visible parts of a completion or a conversation, in order. `in_reasoning` is for the last message."""
    messages = as_messages(messages, "assistant")
    for message in messages:
        role, text = message.get("role", "assistant"), plain([message])
        if role == "assistant":
            text = text[reply_start(message, None if in_reasoning and message is not messages[-1] else in_reasoning) :]
        if text.strip() or role == "tool":
            yield role, text.strip()
        for call in message.get("tool_calls") or ():
            function = call.get("function") or call
            yield "tool call", f"{function.get('name')}({as_text(function.get('arguments') or '')})"


def reply_start(message: Mapping[str, Any], in_reasoning: bool | None = None) -> int:
    """The index in an assistant message's text at which the reasoning ends and the reply starts.

    Some chat templates put the opening tag in the prompt, so the text holds only the closing one. `in_reasoning` says
    whether this is so. If it is None, a closing tag without an opening tag is taken for the end of such reasoning.
    """
    if reasoning_of(message):
        return 0
    text = plain([dict(message)])
    for opening, closing in _REASONING_TAGS.items():
        end = text.find(closing)
        if text.lstrip().startswith(opening):
            return len(text) if end < 0 else end + len(closing)
        if in_reasoning is not False and end >= 0 and (in_reasoning or opening not in text[:end]):
            return end + len(closing)
    return len(text) if in_reasoning else 0


def in_reasoning(prompts: Sequence[Text], columns: Mapping[str, Any]) -> Sequence[bool | None]:
    """`reply_start`'s `in_reasoning` for each row of a reward function's call.

    In training, the policy's own template decides. Otherwise a policy could hide text from the judge by writing a
    closing tag after it. TRL's trainers pass `log_metric` as a bound method, which leads to their tokenizer.
    """
    if IN_REASONING in columns:
        return columns[IN_REASONING]
    trainer: Any = getattr(columns.get("log_metric"), "__self__", None)
    if not hasattr(trainer, "chat_template_kwargs") or "completion_ids" not in columns:
        return [None] * len(prompts)
    policy = trainer.processing_class
    options = {"add_generation_prompt": True, "tokenize": False, **(trainer.chat_template_kwargs or {})}
    return [
        starts_in_reasoning(
            prompt if isinstance(prompt, str) else policy.apply_chat_template(prompt, **options), policy.decode(ids)
        )
        for prompt, ids in zip(prompts, columns["completion_ids"], strict=True)
    ]


def opens_reasoning(text: str) -> bool:
    return text.lstrip().startswith(tuple(_REASONING_TAGS))


def starts_in_reasoning(rendered_prompt: str, sampled: str) -> bool | None:
    """`reply_start`'s `in_reasoning`, from the exact texts that a policy read and wrote."""
    for opening, closing in _REASONING_TAGS.items():
        if rendered_prompt.rstrip().endswith(opening):
            return None if closing in sampled else True  # a trainer may have removed finished reasoning already
    return False


def sentences(text: str, start: int = 0) -> list[Span]:
    """Spans that cover the text, each a sentence or a line. The first one includes everything before `start`.

    A piece without letters, such as a list's number, joins the next one. In a text of more than `MOST_READINGS`
    sentences, each span holds several.
    """
    ends: list[int] = []
    for match in _SENTENCE_END.finditer(text, start):
        if any(map(str.isalpha, text[start : match.end()])):
            ends.append(match.end())
        start = match.end()
    if ends and not any(map(str.isalnum, text[ends[-1] :])):
        ends.pop()
    ends.append(len(text))
    count = min(len(ends), MOST_READINGS)
    kept = [ends[number * len(ends) // count - 1] for number in range(1, count + 1)]
    return list(zip([0, *kept], kept, strict=False))


def says_something(reply: Sequence[Block]) -> bool:
    """Whether a reply has a letter, a digit or a symbol. Judges often pass blanks and bare punctuation."""
    return any(regex.search(r"[\p{L}\p{N}\p{S}]", text) for _, text in reply)


def as_text(value: Any) -> str:
    """A column's value as the judge reads it. A conversation gets a line for each of its visible parts."""
    if isinstance(value, list) and all(isinstance(part, Mapping) and "role" in part for part in value):
        parts = list(blocks(value))
        return parts[0][1] if len(parts) == 1 else "\n".join(f"{role}: {text}" for role, text in parts)
    if isinstance(value, list):
        return "\n".join(map(as_text, value))
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, Mapping) else str(value)
