"""The two-stage run that the examples and the command share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .experiment import Experiment

__all__ = ["Experiment"]


def __getattr__(name: str) -> Any:
    if name != "Experiment":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .experiment import Experiment  # late, so that `--help` can list the settings without importing torch

    return Experiment
