"""Which columns hold the prompt and the completion, in TRL's layouts and in those of well-known corpora."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .rows import Row, as_conversation, completed

# Any of the first is a prompt, and any of the second a completion. Among several, only one of the pairs decides.
_PROMPTS = (
    "prompt",
    "instruction",
    "question",
    "query",
    "problem",
    "input",
    "source",
    "article",
    "document",
    "question1",
)
_COMPLETIONS = ("completion", "response", "output", "target", "answer", "summary", "highlights", "question2")
_PAIRS = {"instruction": "output", "question": "answer", "input": "output", "source": "target"}
_PAIRS |= {"article": "highlights", "document": "summary", "question1": "question2"}  # CNN/DailyMail, XSum, Quora
_CONVERSATIONS = ("messages", "conversations", "conversation")
_OWN_NAMES = ("prompt", "completion", "chosen", "rejected", "candidates", "score")
HEADER_NAMES = {*_PROMPTS, *_COMPLETIONS, *_CONVERSATIONS, *_OWN_NAMES, "text"} - {"score"}


def key(name: str) -> str:
    """A column's name without regard to letter case, spacing, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@dataclass(frozen=True)
class Layout:
    """How to read rows that have certain columns.

    Attributes:
        renames: Our name for each column that is taken.
        context: Alpaca's `input`, which follows the instruction.
        duplicate: Quora's label.
        unprompted: Whether the rows are whole texts, as for language modelling.
        kept: A completion's column that also stays under its own name, by which a reward may read it.
    """

    renames: Mapping[str, str]
    context: str | None = None
    duplicate: str | None = None
    unprompted: bool = False
    kept: str | None = None

    def __call__(self, row: Row) -> Row | None:
        """The row with our columns, or None if it is no example."""
        if self.duplicate and not _is_paraphrase(row[self.duplicate]):
            return None
        read = {self.renames.get(name, name): value for name, value in row.items()}
        if self.kept:
            read[self.kept] = row[self.kept]
        if "messages" in self.renames.values():
            read["messages"] = as_conversation(read["messages"])
        if self.context:
            instruction = next(name for name, ours in self.renames.items() if ours == "prompt")
            texts = [completed({"prompt": row[instruction]})["prompt"], row[self.context]]
            read |= {
                instruction: texts[0],
                "prompt": "\n\n".join(str(x) for x in texts if x == x and x not in (None, "")),
            }
        return completed({"prompt": "", **read} if self.unprompted else read, self.unprompted)

    def describe(self, names: list[str]) -> str | None:
        """What was taken from which column, unless the names say so themselves."""
        taken = {
            ours: repr(name) for name, ours in self.renames.items() if ours in ("prompt", "completion", "messages")
        }
        if self.context:
            taken["prompt"] += f" and {self.context!r}"
        parts = [f"{name} as the {ours.replace('messages', 'conversation')}" for ours, name in taken.items()]
        others = [repr(name) for name in names if name not in self.renames and name != self.context]
        if not others and all(name == ours for name, ours in self.renames.items()) and "prompt" in taken:
            return None
        if self.unprompted:
            parts.append("no prompt (if it holds prompts, name it with prompt_column)")
        elif "chosen" in self.renames.values():
            parts.append("a chosen and a rejected completion" + ", whose common opening is the prompt" * (not taken))
        elif taken.keys() == {"prompt"} and not {"candidates", "completions"} & {*names}:
            parts.append("no completion")
        return f"read {', '.join(parts)}." + f" Kept for templates and rewards: {', '.join(others)}." * bool(others)


@dataclass(frozen=True)
class Columns:
    """The user's names for the two columns, where they are not the usual ones."""

    prompt: str | None = None
    completion: str | None = None

    @property
    def header_names(self) -> set[str]:
        return {key(self.prompt)} if self.prompt else HEADER_NAMES

    def layout(self, row: Row, source: str) -> Layout:
        """The layout of rows with this one's columns."""
        try:
            return self._layout(row)
        except ValueError as error:
            raise ValueError(f"{source} {error}. The columns are: {', '.join(map(repr, row))}.") from None

    def _layout(self, row: Row) -> Layout:
        found = {key(name): name for name in row}
        if len(found) < len(row):
            raise ValueError("has two columns of the same name")
        for given in filter(None, (self.prompt, self.completion)):
            if key(given) not in found:
                raise ValueError(f"has no column {given!r}")
        talk = next((name for name in _CONVERSATIONS if isinstance(row.get(found.get(name, "")), list)), None)
        prompt, completion = self._pair(found, has_conversation=bool(talk))
        unprompted = not (prompt or talk or "chosen" in found)
        if unprompted and (completion or "text" not in found or _other_texts(row, found["text"])):
            raise ValueError("has no prompt column. Name it with prompt_column")
        pair = found.get("chosen"), found.get("rejected")
        if not (prompt or talk) and isinstance(row.get(pair[0] or ""), str) and (texts := _other_texts(row, *pair)):
            raise ValueError(f"may have its prompts in {texts[0]!r}. Name that with prompt_column, or remove it")
        chosen = {prompt: "prompt", "text" if unprompted else completion: "completion"}
        chosen |= {talk: "messages"} if talk and not self.prompt and not completion else {}
        renames = {found[name]: ours for name, ours in chosen.items() if name}
        for name in (name for name in _OWN_NAMES if name in found and found[name] not in renames):
            renames[found[name]] = f"original_{name}" if name in renames.values() else name
        context = found.get("input") or found.get("context") if prompt == "instruction" and not self.prompt else None
        duplicate = found.get("isduplicate") or found.get("label") if prompt == "question1" else None
        kept = (
            found[completion]
            if prompt == "prompt" and completion in ("response", "output") and not self.completion
            else None
        )
        return Layout(renames, None if context in renames else context, duplicate, unprompted, kept)

    def _pair(self, found: Mapping[str, str], has_conversation: bool) -> tuple[str | None, str | None]:
        prompt, completion = (given and key(given) for given in (self.prompt, self.completion))
        prompts = [name for name in _PROMPTS if name in found and name != completion]
        prompts = (
            ["prompt"] if "prompt" in prompts else [x for x in prompts if x != "input" or "instruction" not in found]
        )
        paired = [name for name in prompts if _PAIRS.get(name) in found]
        if not paired and prompts != ["prompt"]:  # a source is more often where a row came from
            prompts = [] if has_conversation else [x for x in prompts if x != "source" or len(found) == 1]
        prompt = prompt or _only(paired or prompts, "prompt")
        if "completion" in found or paired:
            usual = ["completion"] if "completion" in found else [_PAIRS[prompt if prompt in paired else paired[0]]]
        elif has_conversation or self.prompt or found.keys() & {"chosen", "candidates"}:
            usual = []
        else:  # beside TRL's own name for the prompt, an answer or a target is for a verifier
            usual = ["response", "output"] if prompt == "prompt" else list(_COMPLETIONS)
        return prompt, completion or _only([name for name in usual if name in found and name != prompt], "completion")


def _only(names: list[str], role: str) -> str | None:
    if len(names) > 1:
        raise ValueError(f"may have its {role}s in {' or '.join(map(repr, names))}. Name one with {role}_column")
    return names[0] if names else None


def _other_texts(row: Row, *taken: Any) -> list[str]:
    """Columns that hold words, and not only a name or a number."""
    return [
        name for name, x in row.items() if name not in taken and isinstance(x, str) and re.search(r"\S\s+\S|[?？。]", x)
    ]


def _is_paraphrase(label: object) -> bool:
    text = str(label).strip().casefold()
    if text not in ("1", "1.0", "true", "0", "0.0", "false", "-1"):
        raise ValueError(f"the duplicate label is {label!r}, not 0 or 1")
    return text in ("1", "1.0", "true")
