"""What a reward is: the protocol for rewarding each token, and the saving that our own rewards share."""

import hashlib
import math
import os
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import nn

from ..models.copies import checksum
from ..protocols import Row, Scorer, Span, Text
from ..storage.files import PathLike, reading, writing
from ..storage.formats import read_record, write_record
from .adapters.scorers import BoundedScorer, DenseScorer, FunctionScorer
from .scoring import Scoring

REWARD_FILE = "reward.json"


@dataclass
class TokenCredit:
    """One completion's rewards, and the characters that each belongs to.

    Attributes:
        credits: A number for each token, word or other piece.
        spans: Each piece's `(start, end)` in the completion's text. They may overlap and leave gaps. An empty span at
            the end of the text stands for the stop token.
    """

    credits: list[float]
    spans: list[Span]

    @property
    def score(self) -> float:
        """The sum of the credits."""
        return math.fsum(self.credits)


@runtime_checkable
class DenseReward(Protocol):
    """A reward that rewards each part of a completion. Any object with this method is one."""

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> Sequence[TokenCredit]:
        """Each row's rewards. `columns` holds the data set's other columns, a list each, and TRL's extra keywords."""
        ...


def is_dense(reward: object) -> bool:
    return isinstance(reward, DenseReward) and not isinstance(reward, nn.Module)  # a classifier's head is `score` too


class Reward:
    """A TRL reward function that can be saved. Subclasses define `score` if they are dense, or else `__call__`."""

    _kinds: ClassVar[dict[str, type["Reward"]]] = {}

    def __init_subclass__(cls) -> None:
        Reward._kinds.setdefault(cls.__name__, cls)

    def __init__(self, name: str) -> None:
        self.__name__ = name  # TRL logs a reward under this

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        """One score for each row, as TRL's trainers ask for it."""
        assert isinstance(self, DenseReward)
        return [row.score for row in self.score(prompts, completions, **columns)]

    def save_pretrained(self, folder: PathLike) -> None:
        """Save the reward with its settings and weights, for `load_reward`."""
        path, parts = Path(folder), self._parts()
        record = {"kind": type(self).__name__, "name": self.__name__, "settings": self._settings(), "parts": len(parts)}
        for index, part in enumerate(parts):
            if not isinstance(part, Reward):
                raise ValueError(f"{name_of(part)} is not one of this package's rewards, so it cannot be saved.")
            part.save_pretrained(path / f"part-{index}")
        with writing(path):
            self._save_weights(path)
        write_record(path / REWARD_FILE, record)

    def as_scorer(self, name: str, scoring: Scoring) -> Scorer:
        """This reward as a run's trainer sees it, with its models where the run wants them."""
        self._place(scoring)
        return _adapted(name, self, scoring)

    def _place(self, scoring: Scoring) -> None:
        for part in self._parts():
            if isinstance(part, Reward):
                part._place(scoring)

    def _settings(self) -> dict[str, Any]:
        return {}

    def _identity(self) -> object:
        """What must be the same for a run to resume."""
        return self._settings()

    def _details(self) -> object:
        """More that must be the same, which a checkpoint in format 1 did not record."""

    def _parts(self) -> Sequence[Any]:
        return ()

    def _save_weights(self, folder: Path) -> None:
        pass

    @classmethod
    def _restore(cls, folder: Path, parts: list["Reward"], settings: dict[str, Any], **kwargs: Any) -> "Reward":
        return cls(*parts, **settings)  # type: ignore[arg-type]


def load_reward(folder: PathLike, **kwargs: Any) -> Reward:
    """Load any reward written by its `save_pretrained`. `kwargs`, such as `dtype`, go to the models inside it."""
    path = Path(folder)
    if not (path / REWARD_FILE).is_file():
        raise FileNotFoundError(f"There is no saved reward in {path}: it has no {REWARD_FILE}.")
    record = read_record(path / REWARD_FILE)
    for module in ("fitted.reward", "teacher.served", "combined", "rules", "judges.reference", "judges.regression"):
        import_module(f".{module}", __package__)
    if record["kind"] not in Reward._kinds:
        raise ValueError(f"{os.fspath(folder)} holds a reward of the unknown kind {record['kind']!r}.")
    parts = [load_reward(path / f"part-{index}", **kwargs) for index in range(record["parts"])]
    with reading(path):
        reward = Reward._kinds[record["kind"]]._restore(path, parts, record["settings"], **kwargs)
    reward.__name__ = record["name"]
    return reward


def scorer_of(name: str, reward: Any, scoring: Scoring) -> Scorer:
    return reward.as_scorer(name, scoring) if hasattr(reward, "as_scorer") else _adapted(name, reward, scoring)


def _adapted(name: str, reward: Any, scoring: Scoring) -> Scorer:
    if isinstance(reward, Scorer):
        return BoundedScorer(name, reward, scoring)
    if not (callable(reward) or is_dense(reward)):
        raise ValueError(f"{reward!r} is no reward: it is not callable, has no score method and is no Scorer.")
    return (DenseScorer if is_dense(reward) else FunctionScorer)(name, reward, scoring)


def name_of(reward: Any) -> str:
    if isinstance(reward, nn.Module):
        return getattr(reward.config, "_name_or_path", "").rpartition("/")[2] or type(reward).__name__
    return getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__)


def _parts_within(reward: Any) -> list[Any]:
    """The reward, and every reward that it is made of."""
    parts = reward._parts() if isinstance(reward, Reward) else ()
    return [reward, *(inner for part in parts for inner in _parts_within(part))]


def fingerprint(reward: Any) -> str:
    """Changes with the settings and weights of our own rewards. Any other is known by its name."""
    parts = [(type(p).__name__, p._identity()) if isinstance(p, Reward) else name_of(p) for p in _parts_within(reward)]
    kind = type(reward).__name__ if isinstance(reward, Reward) else name_of(reward)
    return f"{kind} {hashlib.blake2b(repr(parts).encode(), digest_size=4).hexdigest()}"


def details(reward: Any) -> str:
    """Changes with what `fingerprint` leaves out: a reduction, a head's or a classifier's weights."""
    parts = [part._details() for part in _parts_within(reward) if isinstance(part, Reward)]
    weights = checksum(reward.model) if isinstance(getattr(reward, "model", None), nn.Module) else None
    return ", ".join(map(str, filter(None, [*parts, weights])))


def check_rows(prompts: Sequence[Text], completions: Sequence[Text]) -> None:
    if isinstance(prompts, str) or isinstance(completions, str):
        raise ValueError("Pass a list of prompts and a list of completions, even for one row.")
    if len(prompts) != len(completions):
        raise ValueError(f"There are {len(prompts)} prompts and {len(completions)} completions.")


def rows_of(prompts: Sequence[Text], columns: dict[str, Any], needed: Collection[str] = ()) -> list[Row]:
    """TRL's keywords as the data set's rows again."""
    whole = {
        name: column
        for name, column in columns.items()
        if isinstance(column, Sized) and not isinstance(column, str | Mapping) and len(column) == len(prompts)
    }
    for name in (columns.keys() - whole.keys()) & set(needed):
        raise ValueError(f"The column {name!r} must be a list with a value for each of the {len(prompts)} rows.")
    names, values = [*whole, "prompt"], [*whole.values(), prompts]
    return [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]  # type: ignore[call-overload]
