"""The message that a judge reads: the prompt and the reply in quotation marks, and then the question."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...protocols import Row
from .scale import Scale
from .transcript import Block, as_text

_LONGEST_INLINE = 200  # characters. A longer column is quoted above the reply, so that the question stays readable
_FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)\}")


class Question(NamedTuple):
    """A question with one row's columns filled in."""

    context: tuple[Block, ...]  # the prompt and the long columns
    text: str


def question_for(text: str, row: Row, scale: Scale, show_prompt: bool, is_template: bool) -> Question:
    """Fill in the columns that `text` names. In a row's own rubric, which is no template, other braces stay text."""
    context = {"prompt": prompt} if show_prompt and (prompt := as_text(row["prompt"])).strip() else {}

    def fill(field: re.Match[str]) -> str:
        if (name := field[1]) is None:
            return field[0][0] if is_template else field[0]
        if row.get(name) is None:
            if is_template:
                given = ", ".join(key for key, value in row.items() if value is not None)
                raise ValueError(f"The question {text!r} needs the column {name!r}. The row has: {given}.")
            return field[0]
        if len(value := as_text(row[name])) <= _LONGEST_INLINE:
            return value
        context[name] = value
        return f"the {name} above"

    asked = _FIELD.sub(fill, text)
    if not (is_template or re.search("[?？؟]", text)):  # published rubrics write their criteria as statements
        asked = f"{'How well does' if scale.is_graded else 'Does'} the reply meet this criterion? {asked}"
    return Question(tuple(context.items()), asked)


def message(question: Question, reply: Sequence[Block], scale: Scale, as_one_text: bool) -> str:
    """The prompt comes first, so that a causal model reads it once for all of a row's messages.

    `as_one_text` is for encoder-decoders such as flan-t5. Shown a prompt and a reply as equals, they tend to say
    whether the two agree, whatever the question. A policy could then score well by copying its prompt.
    """
    context = dict(question.context)
    aside = context.pop("prompt", None) if as_one_text else None
    names = {"assistant": "Reply" if "prompt" in context else "Text", "tool": "Tool result"}
    labels = [label.capitalize() for label in (*context, *(names.get(role, role) for role, _ in reply))]
    ending = f"{question.text} Answer {scale}."
    if aside:
        labels[len(context)] += f" (written in reply to the prompt {_quoted(aside)})"
        ending = "\n- ".join([f"\n{question.text}\nOPTIONS:", *scale.words])
    texts = [*context.values(), *(text for _, text in reply)]
    return "\n".join([*(f"{label}: {_quoted(text)}" for label, text in zip(labels, texts, strict=True)), ending])


def _quoted(text: str) -> str:
    """The text between more quotation marks than it has in a row, so that it cannot close the quotation."""
    longest = max(map(len, re.findall('["“”＂]+', text)), default=0)
    fence = '"' * max(longest + 1, 3) if longest else '"'
    return f"{fence}\n{text}\n{fence}" if longest else f"{fence}{text}{fence}"
