"""Finds the columns that hold the prompt and the completion, in TRL's layouts and in those of well-known corpora."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..storage.tables import key
from .rows import Row, as_conversation, as_text, normalized

_REQUESTS = ("prompt", "instruction", "question", "query", "problem", "input")
_SOURCES = ("source", "article", "document", "question1")  # beside these, `system` is a model's name
_COMPLETIONS = ("completion", "response", "output", "target", "answer", "summary", "highlights", "question2")
# If several columns could be the prompt, choose the one whose usual completion column is there too.
_PAIRS = {"instruction": "output", "question": "answer", "input": "output", "source": "target"}
_PAIRS |= {"article": "highlights", "document": "summary", "question1": "question2"}  # CNN/DailyMail, XSum, Quora
# Columns that are joined into one prompt, in this order. None marks the place of any other prompt column.
_PARTS = ("instruction", "input", "context", "passage", "article", "document", None, "choices", "options")
_SYSTEMS = ("system", "systemprompt", "systemmessage", "systeminstruction")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_OWN_NAMES = ("prompt", "completion", "chosen", "rejected", "candidates", "score")
_HEADER_NAMES = {*_REQUESTS, *_SOURCES, *_COMPLETIONS, *_CONVERSATIONS, *_OWN_NAMES, "text"} - {"score"}


@dataclass(frozen=True)
class Layout:
    """How to read rows that have certain columns."""

    renames: Mapping[str, str]  # our name for each column that is taken
    kept: tuple[str, ...]  # renamed columns that also keep their own name, for templates and rewards
    parts: tuple[str, ...]  # the columns that make up the prompt, if there are several
    turns: Mapping[str, str]  # the columns of the `system` message and of the `history`
    duplicate: str | None  # the column with Quora's duplicate label
    unprompted: bool  # whether the rows are whole texts, as for language modelling

    def __call__(self, row: Row) -> Row | None:
        """The row with its columns renamed, or None for a Quora pair that is not a duplicate."""
        if self.duplicate and not _is_paraphrase(row[self.duplicate]):
            return None
        read = {self.renames.get(name, name): value for name, value in row.items()}
        read |= {name: row[name] for name in self.kept}
        if self.parts:
            read["prompt"] = "\n\n".join(filter(None, (_prompt_part(row[name], name) for name in self.parts)))
        read = normalized({"prompt": "", **read} if self.unprompted else read, self.unprompted)
        return as_conversation(read, **{role: row[name] for role, name in self.turns.items()}) if self.turns else read

    def describe(self, names: list[str]) -> str | None:
        """Say which column was read as what. None if the columns already have TRL's names."""
        roles = {"prompt": "prompt", "completion": "completion", "messages": "conversation"}
        taken = {roles[ours]: repr(name) for name, ours in self.renames.items() if ours in roles}
        if self.parts:
            taken["prompt"] = " and ".join(map(repr, self.parts))
        taken |= {role.replace("system", "system message"): repr(name) for role, name in self.turns.items()}
        others = [repr(name) for name in names if name not in (*self.renames, *self.parts, *self.turns.values())]
        if "prompt" in taken and all(self.renames.get(name) == name for name in names):
            return None
        said = [f"{name} as the {role}" for role, name in taken.items()]
        if self.unprompted:
            said.append("no prompt (if it holds prompts, name it with prompt_column)")
        elif "chosen" in self.renames.values():
            said.append("a chosen and a rejected completion" if taken else "pairs, whose common opening is the prompt")
        elif not {"completion", "conversation", "candidates", "completions"} & {*taken, *names}:
            said.append("no completion")
        return f"read {', '.join(said)}." + (f" Kept for templates and rewards: {', '.join(others)}." if others else "")


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, and those that a template uses, which are not also added to the prompt."""

    prompt: str | None = None
    completion: str | None = None
    templated: tuple[str, ...] = ()

    @property
    def header_names(self) -> set[str]:
        return {key(self.prompt)} if self.prompt else _HEADER_NAMES

    def layout(self, row: Row) -> Layout:
        """Work out how to read the rows that have the same columns as this row."""
        found = {key(name): name for name in row}
        if len(found) < len(row):
            raise ValueError("it has two columns of the same name")
        for given in filter(None, (self.prompt, self.completion)):
            if key(given) not in found:
                raise ValueError(f"it has no column {given!r}")
        talk = next((name for name in _CONVERSATIONS if isinstance(row.get(found.get(name, "")), list)), None)
        prompt, completion = self._pair(found, has_conversation=bool(talk))
        unprompted = not (prompt or talk or "chosen" in found)
        if unprompted and (completion or "text" not in found or _other_texts(row, found["text"])):
            raise ValueError("it has no prompt column. Name it with prompt_column")
        pair = found.get("chosen"), found.get("rejected")
        if not (prompt or talk) and isinstance(row.get(pair[0] or ""), str) and (texts := _other_texts(row, *pair)):
            raise ValueError(f"it may have its prompts in {texts[0]!r}. Name that with prompt_column, or remove it")

        taken = {prompt: "prompt", "text" if unprompted else completion: "completion"}
        if talk and not self.prompt and not completion:
            taken[talk] = "messages"
        renames = {found[name]: ours for name, ours in taken.items() if name}
        for name in (name for name in _OWN_NAMES if name in found and found[name] not in renames):
            renames[found[name]] = f"original_{name}" if name in renames.values() else name

        free = {name: own for name, own in found.items() if own not in (*renames, *self.templated)}
        parts: list[str] = []
        if prompt and prompt != "prompt" and not self.prompt:  # TRL's `prompt` and a named column get no parts
            places = free | {prompt if prompt in _PARTS else None: found[prompt]}
            parts = [places[name] for name in _PARTS if name in places]
        parts = parts if len(parts) > 1 else []
        systems = [name for name in _SYSTEMS if name in free and (name != "system" or prompt not in _SOURCES)]
        turns = {"system": _only(systems, "system message"), "history": "history" if "history" in free else None}
        kept = [name for name in renames if name in (*parts, *self.templated) and name not in renames.values()]
        if prompt == "prompt" and completion in ("response", "output") and not self.completion:
            kept.append(found[completion])
        duplicate = found.get("isduplicate") or found.get("label") if prompt == "question1" else None
        columns = {role: found[name] for role, name in turns.items() if name}
        return Layout(renames, tuple(kept), tuple(parts), columns, duplicate, unprompted)

    def _pair(self, found: Mapping[str, str], has_conversation: bool) -> tuple[str | None, str | None]:
        prompt, completion = (given and key(given) for given in (self.prompt, self.completion))
        prompts = [name for name in (*_REQUESTS, *_SOURCES) if name in found and name != completion]
        if "prompt" in prompts:
            prompts = ["prompt"]
        elif "instruction" in prompts and "input" in prompts:
            prompts.remove("input")
        paired = [name for name in prompts if _PAIRS.get(name) in found]
        if not paired and prompts != ["prompt"]:  # alone, `source` usually says where a row came from
            prompts = [] if has_conversation else [x for x in prompts if x != "source" or len(found) == 1]
        prompt = prompt or _only(paired or prompts, "prompt")
        if "completion" in found or paired:
            usual = ["completion"] if "completion" in found else [_PAIRS[prompt if prompt in paired else paired[0]]]
        elif has_conversation or self.prompt or found.keys() & {"chosen", "candidates"}:
            usual = []
        else:  # beside a column named `prompt`, an `answer` or a `target` is meant for a verifier
            usual = ["response", "output"] if prompt == "prompt" else list(_COMPLETIONS)
        return prompt, completion or _only([name for name in usual if name in found and name != prompt], "completion")


def _only(names: list[str], role: str) -> str | None:
    if len(names) > 1:
        advice = f"Name one with {role}_column" if role in _OWN_NAMES else "Rename one"
        raise ValueError(f"it may have its {role}s in {' or '.join(map(repr, names))}. {advice}")
    return names[0] if names else None


def _prompt_part(value: Any, name: str) -> str | None:
    """A list of texts, such as a question's choices, gets a line for each."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise ValueError(f"{name!r} belongs to the prompt, and is not text. To read one column, pass prompt_column")
    return "\n".join(as_text(item, name) or "" for item in items)


def _other_texts(row: Row, *taken: Any) -> list[str]:
    """The other columns that hold sentences, rather than a name or a number."""
    texts = {name: value for name, value in row.items() if name not in taken and isinstance(value, str)}
    return [name for name, text in texts.items() if re.search(r"\S\s+\S|[?？。]", text)]


def _is_paraphrase(label: object) -> bool:
    text = str(label).strip().casefold()
    if text not in ("1", "1.0", "true", "0", "0.0", "false", "-1"):
        raise ValueError(f"the duplicate label is {label!r}, not 0 or 1")
    return text in ("1", "1.0", "true")
