"""Which columns hold the prompt and the completion, in TRL's layouts and in those of well-known corpora."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..text import plain

Row = dict[str, Any]

# The first whose columns are all present wins.
_PAIRS = [
    ("prompt", "completion"),
    ("question1", "question2"),  # Quora, from GLUE or Kaggle
    ("article", "highlights"),  # CNN/DailyMail
    ("document", "summary"),  # XSum
    ("source", "target"),
    ("input", "output"),
    ("question", "answer"),
]
_OWN_NAMES = ("prompt", "completion", "chosen", "rejected", "messages", "candidates", "score")
HEADER_NAMES = {*_OWN_NAMES, *(name for pair in _PAIRS for name in pair)} - {"score"}

MAX_ROW_CHARACTERS = 5_000_000
MAX_NESTING = 32


def key(name: str) -> str:
    """A column's name without regard to letter case, spacing, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@dataclass(frozen=True)
class Columns:
    """The user's names for the two columns, where they are not the usual ones."""

    prompt: str | None = None
    completion: str | None = None

    @property
    def header_names(self) -> set[str]:
        return {key(self.prompt)} if self.prompt else HEADER_NAMES

    def converter(self, names: Iterable[str], source: str) -> Callable[[Row], Row | None]:
        """A function from a row with these columns to one with ours, or to None if the row is no example."""
        names = list(names)
        found = {key(name): name for name in names}
        listing = f"The columns are: {', '.join(map(repr, names))}."
        if len(found) < len(names):
            raise ValueError(f"{source} has two columns of the same name. {listing}")
        renames = {found[name]: name for name in _OWN_NAMES if name in found}
        pair = next((p for p in _PAIRS if p[0] in found and (p[1] in found or p[0] == "prompt")), None)
        for ours, given, usual in zip(_PAIRS[0], (self.prompt, self.completion), pair or (None, None), strict=True):
            if given and key(given) not in found:
                raise ValueError(f"{source} has no column {given!r}. {listing}")
            if (chosen := key(given) if given else usual) in found and not (not given and renames.get(found[chosen])):
                displaced = {old: f"original_{new}" for old, new in renames.items() if new == ours}
                renames = {**renames, **displaced, found[chosen]: ours}
        if not {"prompt", "messages", "chosen"} & set(renames.values()):
            raise ValueError(f"{source} has no prompt column. Name it with prompt_column. {listing}")
        is_quora = renames.get(found.get("question1", "")) == "prompt"
        label = (found.get("isduplicate") or found.get("label")) if is_quora else None

        def convert(row: Row) -> Row | None:
            if label and not _is_paraphrase(row.get(label)):
                return None
            return _complete({renames.get(name, name): value for name, value in row.items()})

        return convert


def _is_paraphrase(label: object) -> bool:
    text = str(label).strip().casefold()
    if text not in ("1", "1.0", "true", "0", "0.0", "false", "-1"):
        raise ValueError(f"the duplicate label is {label!r}, not 0 or 1")
    return text in ("1", "1.0", "true")


def _complete(row: Row) -> Row:
    """Make TRL's implicit prompts explicit, and check that text is text."""
    if row.get("prompt") is None and row.get("messages"):
        messages = row.pop("messages")
        plain(messages)
        replied = len(messages) > 1 and messages[-1].get("role") == "assistant"
        row.update({"prompt": messages[:-1], "completion": messages[-1:]} if replied else {"prompt": messages})
    elif "prompt" not in row and row.get("chosen") and row.get("rejected"):
        from trl import extract_prompt

        row.update(extract_prompt(row))
    for name in ("prompt", "completion", "chosen", "rejected"):
        value = row.get(name)
        if isinstance(value, int | float):
            row[name] = str(value)
        elif value is not None:
            plain(value)
            if isinstance(value, list) and not all("role" in m and {"content", "tool_calls"} & m.keys() for m in value):
                raise ValueError(f"each message of the {name} needs a role and a content")
    if row.get("prompt") is None or not plain(row["prompt"]).strip():
        raise ValueError("the prompt is empty")
    if row.get("completion") in (None, "") and row.get("chosen") and row.get("rejected"):
        row.pop("completion", None)  # a preference pair among demonstrations
    elif row.get("completion") and not (row.get("chosen") or row.get("rejected")):
        row = {name: value for name, value in row.items() if name not in ("chosen", "rejected")}
    if "completion" in row and row["completion"] is None:
        raise ValueError("the completion is missing")
    return row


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
