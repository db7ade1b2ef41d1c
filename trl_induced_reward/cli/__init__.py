"""The `induced-reward` command: arguments and output."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from ..text.messages import printable
from .arguments import build_parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    module, function = args.handler
    if module == "training" and function != "evaluate":
        args.flags = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    logging.basicConfig(format="%(message)s")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    try:
        with _saying_once():
            getattr(import_module(f".{module}", __package__), function)(args)
    except KeyboardInterrupt as error:
        goes_on = ["The same command goes on from here."] * hasattr(args, "flags")
        print("Interrupted.", *getattr(error, "__notes__", goes_on), file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, RuntimeError, ImportError, FloatingPointError) as error:
        if os.environ.get("INDUCED_REWARD_TRACEBACK"):
            raise
        message = " ".join([*str(error).split(), *getattr(error, "__notes__", ())])
        print(f"induced-reward: error: {printable(message)}", file=sys.stderr)
        sys.exit(1)


@contextmanager
def _saying_once() -> Iterator[None]:
    """A file may be read twice, and what is said of it would be too."""
    said: set[str] = set()
    loggers = [logging.getLogger(f"trl_induced_reward.data.{name}") for name in ("readers", "tables", "spreadsheets")]

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in said
        said.add(record.getMessage())
        return not known

    for logger in loggers:
        logger.addFilter(is_new)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_new)
