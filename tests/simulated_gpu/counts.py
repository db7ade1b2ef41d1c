"""Counts of what a block of code asks of the simulated devices."""

import ctypes
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

from .library import listener

_LAUNCH = 0


@dataclass
class Counts:
    """Every operator but a view is a launch. The host waits at a blocking copy, and when it reads a value."""

    launches: Counter = field(default_factory=Counter)  # by operator
    syncs: Counter = field(default_factory=Counter)  # by the line of code that waits
    attention: Counter = field(default_factory=Counter)  # by the kernel that CUDA would choose


active: list[Counts] = []


@contextmanager
def counting():
    active.append(Counts())
    listener.value = ctypes.cast(_listen, ctypes.c_void_p).value
    try:
        yield active[-1]
    finally:
        active.pop()
        if not active:
            listener.value = None


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)
def _listen(activity, operator):
    name = operator.decode().removeprefix("aten::")
    for counts in active:
        if activity == _LAUNCH:
            counts.launches[name] += 1
        else:
            counts.syncs[f"{_caller()} {name}"] += 1


def _caller():
    frame = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", __package__):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}" if frame else "backward"
