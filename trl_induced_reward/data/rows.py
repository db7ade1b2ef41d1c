"""One row as `prompt` and `completion`, or `chosen` and `rejected`: each of them text, or messages said once."""

import math
from typing import Any

from ..text.messages import plain
from .lines import MAX_ROW_CHARACTERS

Row = dict[str, Any]

MAX_NESTING = 32
_REPLIES = ("completion", "chosen", "rejected")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "chatgpt": "assistant"}
_SHAREGPT_TOOL_ROLES = ("function_call", "observation")


class Placed(dict[str, Any]):
    """A row that knows where it stands in its file."""

    place = ""


class Formatted(str):
    """A spreadsheet's value, which the sheet shows otherwise."""


def place_of(row: Row, number: int) -> str:
    return getattr(row, "place", "") or f"Row {number}"


def as_conversation(messages: Any) -> Any:
    """ShareGPT's `from` and `value` as a role and a content."""
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "from" in m for m in messages)):
        return messages
    from trl import maybe_convert_to_chatml

    converted = maybe_convert_to_chatml({"messages": [dict(message) for message in messages]})["messages"]
    if any(message["role"] in _SHAREGPT_TOOL_ROLES for message in converted):
        raise ValueError("a tool call is in ShareGPT's form. Write it as a message with tool_calls")
    return [{**message, "role": _SHAREGPT_ROLES.get(message["role"], message["role"])} for message in converted]


def completed(row: Row, unprompted: bool = False) -> Row:
    """Make TRL's implicit prompts explicit, and check that text is text."""
    for name in row.keys() & {"prompt", *_REPLIES}:
        row[name] = _text(row[name], name)
    if isinstance(row.get("completions"), list) and isinstance(row.get("labels"), list) and "completion" not in row:
        steps = row.pop("completions")  # of one solution, each with its label
        row["completion"] = "".join("\n" * (i > 0 and not x[:1].isspace()) + x for i, x in enumerate(map(str, steps)))
        row["label"] = all(row["labels"])
    if isinstance(row.get("messages"), list) and row["messages"] and "completion" not in row:
        _split_conversation(row, _text(row.pop("messages"), "conversation"))
    if "prompt" not in row and row.get("chosen") and row.get("rejected"):
        from trl import extract_prompt

        row.update(extract_prompt({name: row[name] for name in ("chosen", "rejected")}))
    _take_out_prompt(row)
    if row.get("prompt") is None or not (unprompted or plain(row["prompt"]).strip()):
        raise ValueError("the prompt is empty")
    if row.get("completion") in (None, "") and row.get("chosen") and row.get("rejected"):
        row.pop("completion", None)  # a preference pair among demonstrations
    elif row.get("completion") and not (row.get("chosen") or row.get("rejected")):
        row = {name: value for name, value in row.items() if name not in ("chosen", "rejected")}
    if "completion" in row and row["completion"] is None:
        raise ValueError("the completion is missing")
    return row


def is_undesirable(row: Row) -> bool:
    """In TRL's unpaired preferences, a completion whose label is false."""
    return row.get("completion") is not None and str(row.get("label")).strip().casefold() == "false"


def _text(value: Any, name: str) -> Any:
    if isinstance(value, Formatted):
        raise ValueError(f"the {name} is a date or a number in a format, stored as {value}. Save the sheet as CSV")
    if isinstance(value, int | float):
        return str(value) if math.isfinite(value) else None  # pandas writes NaN for a missing value
    if value is None or isinstance(value := as_conversation([value] if isinstance(value, dict) else value), str):
        return value
    plain(value)
    if not all("role" in message and {"content", "tool_calls"} & message.keys() for message in value):
        raise ValueError(f"each message of the {name} needs a role and a content")
    return value


def _split_conversation(row: Row, messages: list[Row]) -> None:
    """Beside a conversation, a `prompt` column repeats a part of it."""
    replied, asked = messages[-1]["role"] == "assistant", any(m["role"] == "user" for m in messages)
    if row.get("prompt") and not asked:
        row["completion"] = messages
    elif row.get("prompt") and not _holds(messages, row["prompt"]):
        raise ValueError("the prompt is not among the messages. Remove one of the two columns")
    elif replied and len(messages) > 1:
        row.update(prompt=messages[:-1], completion=messages[-1:])
    else:
        row["prompt"] = messages


def _take_out_prompt(row: Row) -> None:
    """UltraFeedback and its like repeat the question inside each answer."""
    whole = {
        n: row[n]
        for n in _REPLIES
        if isinstance(row.get(n), list) and row[n] and row[n][0]["role"] in ("system", "user")
    }
    if not whole or not row.get("prompt"):
        return
    sides = list(whole.values())
    last = min(len(side) for side in sides) - 1
    shared = next((i for i in range(last) if any(side[i] != sides[0][i] for side in sides)), last)
    if isinstance(prompt := row["prompt"], list) and all(side[: len(prompt)] == prompt for side in sides):
        shared = min(len(prompt), shared)
    else:  # tool calls and their results belong to the answer
        shared = max((i + 1 for i in range(shared) if sides[0][i]["role"] == "user"), default=0)
    if not shared or not _holds(sides[0][:shared], prompt):
        raise ValueError(f"the {next(iter(whole))} holds another question than the prompt. Remove one of the two")
    row.update({name: side[shared:] for name, side in whole.items()}, prompt=sides[0][:shared])


def _holds(messages: list[Row], prompt: Any) -> bool:
    asked = plain(prompt if isinstance(prompt, str) else prompt[-1:])
    return " ".join(asked.split()) in " ".join(plain(messages).split())


def check_size(value: Any, depth: int = 0) -> int:
    """The characters in a row, which must stay within the limits."""
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    if isinstance(value, dict | list):
        size = sum(check_size(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    else:
        size = len(value) if isinstance(value, str) else 1
    if size > MAX_ROW_CHARACTERS:
        raise ValueError(f"it has more than {MAX_ROW_CHARACTERS:,} characters")
    return size
