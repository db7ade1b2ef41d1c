"""The `induced-reward` command: arguments and output."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from safetensors import SafetensorError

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
        getattr(import_module(f".{module}", __package__), function)(args)
    except KeyboardInterrupt as error:
        resumes = ["The same command resumes from here."] if hasattr(args, "flags") else []
        print("Interrupted.", *getattr(error, "__notes__", resumes), file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, RuntimeError, ImportError, FloatingPointError, SafetensorError) as error:
        if os.environ.get("INDUCED_REWARD_TRACEBACK"):
            raise
        message = " ".join([*str(error).split(), *getattr(error, "__notes__", ())])
        print(f"induced-reward: error: {printable(message)}", file=sys.stderr)
        sys.exit(1)
