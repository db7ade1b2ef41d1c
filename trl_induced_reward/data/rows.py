"""Normalizes one row to `prompt` and `completion`, or `chosen` and `rejected`. Each is text or chat messages."""

import json
import math
from contextlib import suppress
from typing import Any

from ..text.messages import as_messages, plain
from .lines import MAX_ROW_CHARACTERS

Row = dict[str, Any]

MAX_NESTING = 32
REPLIES = ("completion", "chosen", "rejected")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "chatgpt": "assistant"}


class Placed(dict[str, Any]):
    """A row that knows its file and line, for error messages."""

    def __init__(self, row: Row, place: str) -> None:
        super().__init__(row)
        self.place = place


class Formatted(str):
    """A spreadsheet cell's stored value, where the sheet shows that value in a format that is not reproduced here."""


def place_of(row: Row, number: int) -> str:
    return getattr(row, "place", f"Row {number}")


def is_undesirable(row: Row) -> bool:
    """Whether a completion has a false label, as in KTO's data. The completion "false" is just an answer."""
    labels = [str(row.get(name)).strip().casefold() for name in ("label", "kto_tag")]
    if "false" not in labels or row.get("completion") is None:
        return False
    return plain(row["completion"]).strip(" .\n").casefold() != "false"


def normalized(row: Row, unprompted: bool = False) -> Row:
    """Makes TRL's implicit prompts explicit, and checks that text is text."""
    for name in row.keys() & {"prompt", *REPLIES}:
        row[name] = as_text(row[name], name)
    if isinstance(row.get("completions"), list) and isinstance(row.get("labels"), list) and "completion" not in row:
        steps = [str(step) for step in row.pop("completions")]  # of one solution, each with its label
        row["completion"] = "".join(f"\n{x}" if i and not x[:1].isspace() else x for i, x in enumerate(steps))
        row["label"] = all(row["labels"])
    if isinstance(row.get("messages"), list) and row["messages"] and "completion" not in row:
        _split_conversation(row, as_text(row.pop("messages"), "conversation"))
    if "prompt" not in row and row.get("chosen") and row.get("rejected"):
        from trl import extract_prompt

        row.update(extract_prompt({name: row[name] for name in ("chosen", "rejected")}))
    _remove_repeated_prompt(row)
    if row.get("prompt") is None or not (unprompted or plain(row["prompt"]).strip()):
        raise ValueError("the prompt is empty")
    if row.get("completion") in (None, "") and row.get("chosen") and row.get("rejected"):
        row.pop("completion", None)  # a preference pair among demonstrations
    elif row.get("completion") and not (row.get("chosen") or row.get("rejected")):
        row = {name: value for name, value in row.items() if name not in ("chosen", "rejected")}
    if "completion" in row and row["completion"] is None:
        raise ValueError("the completion is missing")
    return row


def as_text(value: Any, name: str) -> Any:
    """Text, a list of messages with a role and a content, or None for a missing value."""
    if isinstance(value, Formatted):
        raise ValueError(f"the {name} is a date or a number in a format, stored as {value}. Save the sheet as CSV")
    if isinstance(value, int | float):
        return str(value) if math.isfinite(value) else None  # pandas writes NaN for a missing value
    if isinstance(value, str | None):
        return value
    plain(messages := [value] if isinstance(value, dict) else value)
    messages = [_from_sharegpt(message) if {"from", "value"} <= message.keys() else message for message in messages]
    if not all("role" in message and {"content", "tool_calls"} & message.keys() for message in messages):
        raise ValueError(f"each message of the {name} needs a role and a content")
    return messages


def _from_sharegpt(message: Row) -> Row:
    if message["from"] in ("function_call", "observation"):
        raise ValueError("a tool call is in ShareGPT's form. Write it as a message with tool_calls")
    others = {name: value for name, value in message.items() if name not in ("from", "value")}
    return {**others, "role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message["value"]}


def as_conversation(row: Row, system: Any = None, history: Any = None) -> Row:
    """Turn the row into messages. The system message and the history go before the prompt, unless it has them."""
    turns, earlier = as_messages(row["prompt"]), _earlier_turns(history)
    opening = [message for message in turns[:1] if message["role"] == "system"]
    turns = turns[len(opening) :]
    if (system := plain(as_text(system, "system message") or "")).strip():
        if opening and plain(opening).strip() != system.strip():
            raise ValueError("the conversation has another system message than the row. Remove one of the two")
        opening = opening or as_messages(system, "system")
    if (opening + turns)[: len(earlier)] != earlier and turns[: len(earlier)] != earlier:
        turns = earlier + turns
    replies = {name: as_messages(row[name], "assistant") for name in REPLIES if row.get(name) is not None}
    return {**row, "prompt": opening + turns, **replies}


def _earlier_turns(history: Any) -> list[Row]:
    """Read a history of messages, or of Alpaca's [request, reply] pairs. A table's cell holds either as JSON."""
    with suppress(ValueError, TypeError):
        history = json.loads(history)
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": x} for pair in history for role, x in zip(roles, pair, strict=True)]
    if isinstance(history, list) and all(isinstance(message, dict) for message in history):
        return as_text(history, "history")
    if history and history == history:  # NaN is a missing value
        raise ValueError(
            "the history is neither messages nor [request, reply] pairs. Rename it, or put it in a template"
        )
    return []


def _split_conversation(row: Row, messages: list[Row]) -> None:
    """A `prompt` column beside a conversation must repeat a part of it, unless the conversation is only the reply."""
    if row.get("prompt") and not any(message["role"] == "user" for message in messages):
        row["completion"] = messages
    elif row.get("prompt") and not _contains(messages, row["prompt"]):
        raise ValueError("the prompt is not among the messages. Remove one of the two columns")
    elif messages[-1]["role"] == "assistant" and len(messages) > 1:
        row.update(prompt=messages[:-1], completion=messages[-1:])
    else:
        row["prompt"] = messages


def _remove_repeated_prompt(row: Row) -> None:
    """UltraFeedback and similar data sets repeat the question inside each answer."""
    replies = {name: row[name] for name in REPLIES if isinstance(row.get(name), list) and row[name]}
    replies = {name: reply for name, reply in replies.items() if reply[0]["role"] in ("system", "user")}
    if not replies or not (prompt := row.get("prompt")):
        return
    sides = list(replies.values())
    shared = shared_turns(sides)
    if isinstance(prompt, list) and all(side[: len(prompt)] == prompt for side in sides):
        shared = min(len(prompt), shared)
    else:  # tool calls and their results belong to the answer
        shared = max((i + 1 for i in range(shared) if sides[0][i]["role"] == "user"), default=0)
    if not shared or not _contains(sides[0][:shared], prompt):
        raise ValueError(f"the {next(iter(replies))} holds another question than the prompt. Remove one of the two")
    row.update({name: side[shared:] for name, side in replies.items()}, prompt=sides[0][:shared])


def shared_turns(sides: list[list[Row]]) -> int:
    """How many opening messages the conversations have in common. Each keeps at least one of its own."""
    last = min(len(side) for side in sides) - 1
    return next((i for i in range(last) if any(side[i] != sides[0][i] for side in sides)), last)


def _contains(messages: list[Row], prompt: Any) -> bool:
    asked = plain(prompt if isinstance(prompt, str) else prompt[-1:])
    return " ".join(asked.split()) in " ".join(plain(messages).split())


def check_size(value: Any, depth: int = 0) -> int:
    """Count a row's characters, and refuse a row that is too long or nested too deep."""
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    if isinstance(value, dict | list):
        size = sum(check_size(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    elif isinstance(value, str):
        value.encode()  # JSON can hold half a surrogate pair, which no tokenizer or output file takes
        size = len(value)
    else:
        size = 1
    if size > MAX_ROW_CHARACTERS:
        raise ValueError(f"it has more than {MAX_ROW_CHARACTERS:,} characters")
    return size
