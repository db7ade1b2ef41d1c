"""Reads flags and a YAML file into one dictionary of the settings that the user gave."""

import argparse
import difflib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import yaml
from transformers.hf_argparser import string_to_bool
from trl import ModelConfig, TrlParser

from ..trainers.gold import OfflineGOLDConfig
from ..trainers.induced_reward import InducedRewardConfig
from ..trainers.self_training import SelfTrainingConfig
from ..trainers.synced_config import SyncedReinforceConfig
from .settings import Options, RunSettings, field_names

_CLASSES: tuple[Any, ...] = (
    RunSettings,
    ModelConfig,
    InducedRewardConfig,
    OfflineGOLDConfig,
    SelfTrainingConfig,
    SyncedReinforceConfig,
)


class _Parser(TrlParser):
    """TRL's parser, changed to return only the given settings, because each trainer has its own defaults."""

    def __init__(self) -> None:
        super().__init__(_CLASSES, conflict_handler="resolve", allow_abbrev=False)
        self.add_argument("--model", dest="model_name_or_path")
        for action in self._actions:
            action.default = argparse.SUPPRESS
            action.type = str if action.type is Any else action.type
        self._from_file: Options = {}

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def set_defaults_with_config(self, **file: Any) -> list[str]:
        arms = {str(name): self._typed(settings or {}) for name, settings in (file.pop("arms", None) or {}).items()}
        self._from_file = self._typed(file) | ({"arms": arms} if arms else {})
        return []

    def parse_args_into_dataclasses(self, args: Any = None, *_: Any, **__: Any) -> Any:
        flags, unknown = self.parse_known_args(args)
        if unknown:
            check_names([unknown[0].lstrip("-").partition("=")[0].replace("-", "_")])
            raise ValueError(f"Unexpected argument {unknown[0]!r}.")
        return self._from_file | vars(flags)

    def _typed(self, settings: Mapping[str, Any]) -> Options:
        """Convert the file's values as flags are converted, because YAML reads a number such as 1e-4 as text."""
        # A flag that is on by default has a second action, --no_flag, which comes later and has no type.
        actions, options = {action.dest: action for action in reversed(self._actions)}, {}
        for key, value in settings.items():
            check_names([name := "model_name_or_path" if key == "model" else str(key).replace("-", "_")])
            if name in ("tools", "routes"):  # these are nested, and are checked where they are used
                options[name] = value
                continue
            convert = actions[name].type if callable(actions[name].type) else str
            is_list = actions[name].nargs == "+"
            items = value if is_list and isinstance(value, list) else [value]
            if value is False and convert is not string_to_bool:  # YAML reads a bare `off` or `no` as false
                items = ["off" if name == "collapse_guard" else "no"]
            try:
                items = [x if x is None or isinstance(x, dict) else convert(str(x)) for x in items]
            except (ValueError, argparse.ArgumentTypeError):
                raise ValueError(f"{value!r} is not a valid {name}.") from None
            options[name] = items if is_list and value is not None else items[0]
        return options


def parse_options(argv: Sequence[str] | None = None) -> Options:
    given = sys.argv[1:] if argv is None else argv
    words = [part for word in given for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    try:
        return _Parser().parse_args_and_config(words)  # type: ignore[return-value]
    except (yaml.YAMLError, IndexError, TypeError) as error:
        raise ValueError(f"--config needs a YAML file with lines of the form `setting: value`: {error}") from None


def require_model_and_folder(options: Mapping[str, Any]) -> None:
    for name in ("model_name_or_path", "output_dir"):
        if not options.get(name):
            raise ValueError(f"{name} is missing.")


def check_names(names: Any) -> None:
    known = set().union(*map(field_names, _CLASSES))
    for name in names:
        if name not in known:
            close = " or ".join(map(repr, difflib.get_close_matches(name, known, 2)))
            raise ValueError(f"There is no setting {name!r}." + (f" Did you mean {close}?" if close else ""))
