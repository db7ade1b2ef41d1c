"""Flags and a YAML file as one flat dictionary of the settings that were given, and its split into configs."""

import argparse
import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers.hf_argparser import string_to_bool
from trl import ModelConfig, TrlParser

from ..storage.runs import RENAMED_SETTINGS
from ..trainers.gold import OfflineGOLDConfig
from ..trainers.induced_reward import InducedRewardConfig
from ..trainers.self_training import SelfTrainingConfig
from ..trainers.synced_config import SyncedReinforceConfig
from .settings import RunSettings

Options = dict[str, Any]

_CLASSES: tuple[Any, ...] = (
    RunSettings,
    ModelConfig,
    InducedRewardConfig,
    OfflineGOLDConfig,
    SelfTrainingConfig,
    SyncedReinforceConfig,
)


class _Parser(TrlParser):
    def __init__(self) -> None:
        super().__init__(_CLASSES, conflict_handler="resolve", allow_abbrev=False)
        self.add_argument("--config", help="A YAML file of settings. Flags override it.")
        self.add_argument("--model", dest="model_name_or_path")
        for action in self._actions:
            action.default = argparse.SUPPRESS  # each trainer has its own defaults
            action.type = str if action.type is Any else action.type

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def typed(self, settings: Mapping[str, Any]) -> Options:
        """YAML reads 1e-4 as text, and people write one item where a list may stand."""
        # A flag that is on by default has a later twin, --no_flag, which has no type.
        actions, options = {action.dest: action for action in reversed(self._actions)}, {}
        for key, value in settings.items():
            check_names([name := "model_name_or_path" if key == "model" else str(key).replace("-", "_")])
            if name in ("tools", "routes"):  # nested values, which their readers check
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
    parser = _Parser()
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        check_names([unknown[0].lstrip("-").partition("=")[0].replace("-", "_")])
        raise ValueError(f"Unexpected argument {unknown[0]!r}.")
    flags = vars(namespace)
    if "config" not in flags:
        return flags
    path = Path(flags.pop("config"))
    try:
        file = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(file, dict):
        raise ValueError(f"{path} must hold lines of the form `setting: value`.")
    os.environ.update({name: str(value) for name, value in (file.pop("env", None) or {}).items()})
    arms = {str(name): parser.typed(settings or {}) for name, settings in (file.pop("arms", None) or {}).items()}
    return {**parser.typed(file), **flags, **({"arms": arms} if arms else {})}


def field_names(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind) if field.init}


def subset(options: Mapping[str, Any], kind: Any) -> Options:
    """The options that a dataclass takes."""
    names = field_names(kind)
    return {name: value for name, value in options.items() if name in names}


def given(options: Mapping[str, Any], *names: str) -> Options:
    """Those of these options that have a value."""
    return {name: options[name] for name in names if options.get(name) is not None}


def run_settings(options: Mapping[str, Any]) -> RunSettings:
    return RunSettings(**subset(options, RunSettings))


def require_model_and_folder(options: Mapping[str, Any]) -> None:
    for name in ("model_name_or_path", "output_dir"):
        if not options.get(name):
            raise ValueError(f"{name} is missing.")


def check_names(names: Any) -> None:
    known = set().union(*map(field_names, _CLASSES))
    for name in names:
        if name not in known:
            close = [RENAMED_SETTINGS[name]] if name in RENAMED_SETTINGS else difflib.get_close_matches(name, known, 1)
            raise ValueError(f"There is no setting {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
