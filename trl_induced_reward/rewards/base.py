"""The protocol for per-token rewards, and the base class that saves and loads this package's rewards."""

import hashlib
import inspect
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import nn

from ..models.copies import checksum
from ..models.saving import saving_into
from ..models.server import loading_saved
from ..protocols import Row, Scorer, Span, Text
from ..storage.digests import as_in_format_3
from ..storage.files import PathLike
from ..storage.formats import read_record, write_record
from .adapters.samples import reading_tags
from .adapters.scorers import DenseScorer, FunctionScorer
from .scoring import Scoring

REWARD_FILE = "reward.json"
_PACKAGE = __name__.partition(".")[0]
_SERVER_OPTIONS = ("url", "api_key", "timeout")

# The key under which each class is stored, and the class's place in the package. A class may move, and its key stays.
STORED_CLASSES = {
    "AverageReward": "rewards.combined.AverageReward",
    "ContrastReward": "rewards.combined.ContrastReward",
    "ReverseReward": "rewards.combined.ReverseReward",
    "SparseReward": "rewards.combined.SparseReward",
    "DemonstrationReward": "rewards.fitted.reward.DemonstrationReward",
    "FittedReward": "rewards.fitted.format_2.FittedReward",
    "RatioReward": "rewards.fitted.ratio.RatioReward",
    "JudgeReward": "rewards.judges.judge.JudgeReward",
    "ClassifierReward": "rewards.judges.classifier.ClassifierReward",
    "ReferenceReward": "rewards.judges.reference.ReferenceReward",
    "RegressionRewardModel": "rewards.judges.regression.RegressionRewardModel",
    "RoutedReward": "rewards.routed.RoutedReward",
    "CopyReward": "rewards.rules.CopyReward",
    "LengthReward": "rewards.rules.LengthReward",
    "PatternReward": "rewards.rules.PatternReward",
    "RepetitionReward": "rewards.rules.RepetitionReward",
    "InducedRewardModel": "induced_reward_model.InducedRewardModel",
    "ServedRewardModel": "rewards.teacher.served.ServedRewardModel",
}


@dataclass
class TokenCredit:
    """One completion's per-token rewards, and the characters that each belongs to.

    Attributes:
        credits: A reward for each token, word or other piece.
        spans: Each piece's `(start, end)` in the completion's text. They may overlap and leave gaps. An empty span at
            the end of the text stands for the stop token.
    """

    credits: list[float]
    spans: list[Span]

    @property
    def score(self) -> float:
        """The sum of the rewards."""
        return math.fsum(self.credits)


def added_credits(parts: Iterable[tuple[float, TokenCredit | None]]) -> TokenCredit | None:
    """The weighted sum of the rewards that judge a row, each on its own spans. It is None if none of them does."""
    judged = [(weight, part) for weight, part in parts if part is not None]
    if len(judged) == 1 and judged[0][0] == 1:
        return judged[0][1]
    credits = [weight * credit for weight, part in judged for credit in part.credits]
    return TokenCredit(credits, [span for _, part in judged for span in part.spans]) if judged else None


@runtime_checkable
class DenseReward(Protocol):
    """The protocol for a reward that scores each part of a completion. Any object with this `score` method fits."""

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> Sequence[Any]:
        """A `TokenCredit` for each row, or None for one that it does not judge.

        `columns` holds the data set's other columns, a list each, and TRL's extra keywords.
        """
        ...


def is_dense(reward: object) -> bool:
    return isinstance(reward, DenseReward) and not isinstance(reward, nn.Module)  # a classifier's head is `score` too


class Reward:
    """A TRL reward function that can be saved. Subclasses define `score` if they are dense, or else `__call__`."""

    _read_only: ClassVar[tuple[str, ...]] = ()  # settings that cannot change after the constructor has used them
    _incidental: ClassVar[tuple[str, ...]] = ("max_batch_tokens",)  # settings that change no score
    _takes_server_options: ClassVar[bool] = False  # whether `_restore` gets `load_reward`'s url, api_key and timeout

    def __init__(self, name: str) -> None:
        self.__name__ = name  # TRL logs a reward under this

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in {"score", "__call__"} & vars(cls).keys():
            if inspect.isfunction(method := vars(cls)[name]) and not inspect.iscoroutinefunction(method):
                setattr(cls, name, reading_tags(method))

    def __setattr__(self, name: str, value: Any) -> None:
        # Such an assignment would change the saved reward and not the live one.
        if name in self._read_only and name in vars(self) and value != getattr(self, name):
            raise AttributeError(f"{name} cannot be changed. Make another {type(self).__name__} with the new value.")
        super().__setattr__(name, value)

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """One score for each row, as TRL's trainers ask for it. It is None for a row that the reward does not judge."""
        assert isinstance(self, DenseReward)
        return [None if row is None else row.score for row in self.score(prompts, completions, **columns)]

    def save_pretrained(self, folder: PathLike) -> None:
        """Save the reward with its settings and weights, for `load_reward`."""
        for part in _with_parts(self):
            _require_storable(part)
        with saving_into(folder, last=REWARD_FILE) as path:
            parts = self._parts()
            for index, part in enumerate(parts):
                part.save_pretrained(path / f"part-{index}")
            self._save_weights(path)
            record = {"name": self.__name__, "settings": self._settings(), "parts": len(parts)}
            write_record(path / REWARD_FILE, _class_record(self) | record)

    @property
    def truncated_prompts(self) -> int:
        """How many times a prompt has been cut to fit one of this reward's models."""
        return sum(getattr(part, "truncated_prompts", 0) for part in self._parts())

    def as_scorer(self, name: str, scoring: Scoring) -> Scorer:
        """Return the `Scorer` through which a trainer uses this reward, and move its models to the run's device."""
        self._place(scoring)
        return (DenseScorer if is_dense(self) else FunctionScorer)(name, self, scoring)

    def _place(self, scoring: Scoring) -> None:
        for part in self._parts():
            if isinstance(part, Reward):
                part._place(scoring)

    def _settings(self) -> dict[str, Any]:
        """The JSON values from which `_restore` makes this reward again."""
        return {}

    def _checksums(self) -> Sequence[str]:
        """Digests of whatever else decides the scores, such as weights and tokenizers."""
        return ()

    def _parts(self) -> Sequence[Any]:
        return ()

    def _save_weights(self, folder: Path) -> None:
        pass

    @classmethod
    def _restore(cls, folder: Path, parts: list["Reward"], settings: dict[str, Any], **kwargs: Any) -> "Reward":
        return cls(*parts, **settings)  # type: ignore[arg-type]


def load_reward(folder: PathLike, **kwargs: Any) -> Reward:
    """Load any reward written by its `save_pretrained`. `kwargs`, such as `dtype`, go to the models inside it.

    `url` is the address of a served model, or a mapping from each saved address to its current one. Your API key is
    sent only to addresses that you give here.
    """
    path = Path(folder)
    if not (path / REWARD_FILE).is_file():
        raise FileNotFoundError(f"There is no saved reward in {path}: it has no {REWARD_FILE}.")
    record = read_record(path / REWARD_FILE)
    stored = _class_of(record, path)
    parts = [load_reward(path / f"part-{index}", **kwargs) for index in range(record["parts"])]
    own = {name: value for name, value in kwargs.items() if stored._takes_server_options or name not in _SERVER_OPTIONS}
    with loading_saved(kwargs.get("url")):
        reward = stored._restore(path, parts, record["settings"], **own)
    reward.__name__ = record["name"]
    return reward


def _key(cls: type) -> str | None:
    place = f"{cls.__module__}.{cls.__qualname__}".removeprefix(f"{_PACKAGE}.")
    return next((key for key, stored in STORED_CLASSES.items() if stored == place), None)


def _class_record(reward: Reward) -> dict[str, Any]:
    """The key of the reward's class. A user's subclass has its parent's key, and its own name."""
    key = next(filter(None, map(_key, type(reward).__mro__)), None)
    return {"kind": key} if _key(type(reward)) else {"kind": key, "subclass": type(reward).__name__}


def _class_of(record: dict[str, Any], folder: Path) -> type[Reward]:
    """Find the stored class. A user's subclass must already be defined, so that a file never causes an import."""
    parent, subclass = Reward, record["kind"]  # formats 1 and 2 stored a subclass's name as the key
    if record["kind"] in STORED_CLASSES:
        module, _, name = STORED_CLASSES[record["kind"]].rpartition(".")
        parent, subclass = getattr(import_module(f".{module}", _PACKAGE), name), record.get("subclass")
    if subclass is None:
        return parent
    found = [cls for cls in _subclasses(parent) if cls.__name__ == subclass]
    if not found:
        raise ValueError(
            f"{folder} holds a reward of the unknown kind {subclass!r}. Define or import that class first."
        )
    if len(modules := {cls.__module__ for cls in found}) > 1:
        raise ValueError(f"{folder} holds a {subclass}, and {' and '.join(sorted(modules))} each define one.")
    return found[-1]  # the newest, when a notebook's cell has run twice


def _subclasses(cls: type[Reward]) -> Iterator[type[Reward]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _require_storable(reward: Any) -> None:
    if not isinstance(reward, Reward) or _class_record(reward)["kind"] is None:
        raise ValueError(f"{name_of(reward)} is not one of this package's rewards, so it cannot be saved.")
    lineage = type(reward).__mro__
    stored = next(cls for cls in lineage if _key(cls))
    added = {name for cls in lineage if cls not in stored.__mro__ for name in vars(cls)}
    if own := sorted(added & {"__init__", *vars(reward)} - reward._settings().keys()):
        raise ValueError(
            f"{type(reward).__name__} cannot be saved: it has its own {own[0]}, and only the settings of "
            f"{stored.__name__} are stored. Make its own settings class attributes, or build it again in your script."
        )
    for name, value in reward._settings().items():
        if callable(value):
            raise ValueError(f"A reward whose {name} is a function cannot be saved. Pass it when loading.")


def name_of(reward: Any) -> str:
    if isinstance(reward, nn.Module):
        return getattr(reward.config, "_name_or_path", "").rpartition("/")[2] or type(reward).__name__
    if isinstance(reward, list | tuple):
        return "+".join(map(name_of, reward))
    return getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__)


def _with_parts(reward: Any) -> list[Any]:
    """The reward, and every reward that it is made of."""
    parts = reward._parts() if isinstance(reward, Reward) else ()
    return [reward, *(inner for part in parts for inner in _with_parts(part))]


def fingerprint(reward: Any) -> str:
    """A digest of a reward's settings, weights, tokenizer and chat template. For a function, only its name counts."""
    if isinstance(reward, Reward):
        settings = {name: value for name, value in reward._settings().items() if name not in reward._incidental}
        kind = _class_record(reward)
        name, content = kind["kind"], [kind, settings, reward._checksums(), [*map(fingerprint, reward._parts())]]
    elif isinstance(reward, list | tuple):
        name, content = "list", [*map(fingerprint, reward)]
    else:
        model = getattr(reward, "model", None)
        name, content = name_of(reward), [checksum(model)] if isinstance(model, nn.Module) else []
    text = json.dumps(content, sort_keys=True, default=name_of)
    sampled = hashlib.blake2b(as_in_format_3(text).encode(), digest_size=4).hexdigest()
    return f"{name} {sampled}+{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def check_rows(prompts: Sequence[Text], completions: Sequence[Text]) -> None:
    if isinstance(prompts, str) or isinstance(completions, str):
        raise ValueError("Pass a list of prompts and a list of completions, even for one row.")
    if len(prompts) != len(completions):
        raise ValueError(f"There are {len(prompts)} prompts and {len(completions)} completions.")


def rows_of(prompts: Sequence[Text], columns: dict[str, Any], needed: Collection[str] = ()) -> list[Row]:
    """Turn the columns that TRL passes to a reward function back into rows."""
    whole = {
        name: column
        for name, column in columns.items()
        if isinstance(column, Sized) and not isinstance(column, str | Mapping) and len(column) == len(prompts)
    }
    if bad := sorted((columns.keys() - whole.keys()) & set(needed)):
        raise ValueError(f"The column {bad[0]!r} must be a list with a value for each of the {len(prompts)} rows.")
    names, values = [*whole, "prompt"], [*whole.values(), prompts]
    return [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]  # type: ignore[call-overload]
