"""`train`, `compare` and `evaluate`."""

from argparse import Namespace
from collections.abc import Callable
from itertools import islice

from ..data.judged import read_predictions, require_columns
from ..data.loading import load_text_dataset
from ..data.writers import check_output
from ..evaluation import generation_metrics
from ..pipeline import commands, fitting
from ..pipeline.experiment import Experiment
from ..pipeline.folders import let_go
from ..pipeline.options import parse_options
from ..pipeline.predictions import open_model, predict
from ..pipeline.splits import as_chat
from ..pipeline.tasks import TASKS, parse_decoding
from ..storage.formats import write_record
from ..text.messages import answer, plain
from .arguments import READING, given


def train(args: Namespace) -> None:
    _alone(lambda: commands.train(Experiment.from_command_line(args.flags)))


def fit(args: Namespace) -> None:
    _alone(lambda: fitting.fit(parse_options(args.flags)))


def compare(args: Namespace) -> None:
    _alone(lambda: commands.compare(Experiment.from_command_line(args.flags)))


def _alone(work: Callable[[], object]) -> None:
    try:
        work()
    finally:
        let_go()


def evaluate(args: Namespace) -> None:
    check_output(args.output, args.overwrite, [".json"])
    task = TASKS[args.task]
    parse_decoding(decoding := args.decoding or task.decoding)
    splits = load_text_dataset(args.file, args.prompt_column, args.completion_column)
    split = args.split or next(name for name in ("test", "validation", *splits) if name in splits)
    if split not in splits:
        raise ValueError(f"{args.file} has no split {split!r}. It has: {', '.join(splits)}.")
    rows = list(require_columns(islice(splits[split], args.limit), ["completion"], args.file))
    if args.predictions:
        predictions = read_predictions(args.predictions, len(splits[split]))[: args.limit]
    else:
        model = open_model(args.model, given(args, *READING), given(args, "dtype", "trust_remote_code"))
        asked = [as_chat(row) if args.chat else row for row in rows]
        predictions = predict(model, asked, decoding, args.max_completion_length)
    references, sources = [answer(row["completion"]) for row in rows], [plain(row["prompt"]) for row in rows]
    scores = generation_metrics(predictions, references, sources, task.metrics)
    for name, value in scores.items():
        print(f"{name:<12}{value:7.2f}")
    if args.output:
        write_record(args.output, {"task": args.task, "split": split, "scores": scores, "predictions": predictions})
