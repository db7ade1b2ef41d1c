"""The command's two-stage run, and the parts of it that you can use in your own scripts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .experiment import Experiment
    from .predictions import generate_texts
    from .splits import split_dataset

__all__ = ["Experiment", "generate_texts", "split_dataset"]
_MODULES = {"Experiment": "experiment", "generate_texts": "predictions", "split_dataset": "splits"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` can list the settings without importing torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
