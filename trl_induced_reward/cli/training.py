"""`train`, `compare` and `evaluate`."""

from argparse import Namespace

from ..data.judged import read_predictions, require_columns
from ..data.loading import load_text_dataset
from ..data.writers import check_output
from ..evaluation import generation_metrics
from ..pipeline import commands, fitting
from ..pipeline.experiment import Experiment
from ..pipeline.options import parse_options
from ..pipeline.predictions import open_model, predict
from ..pipeline.tasks import TASKS, parse_decoding
from ..storage import write_record
from ..text import answer, as_messages, plain
from .arguments import READING, given


def train(args: Namespace) -> None:
    commands.train(Experiment.from_command_line(args.flags))


def fit(args: Namespace) -> None:
    fitting.fit(parse_options(args.flags))


def compare(args: Namespace) -> None:
    commands.compare(Experiment.from_command_line(args.flags))


def evaluate(args: Namespace) -> None:
    check_output(args.output, args.overwrite, [".json"])
    task = TASKS[args.task]
    parse_decoding(decoding := args.decoding or task.decoding)
    splits = load_text_dataset(args.file, args.prompt_column, args.completion_column)
    split = args.split or next(name for name in ("test", "validation", *splits) if name in splits)
    if split not in splits:
        raise ValueError(f"{args.file} has no split {split!r}. It has: {', '.join(splits)}.")
    rows = list(require_columns(splits[split].to_list(), ["completion"], args.file))
    if args.predictions:
        predictions = read_predictions(args.predictions, len(rows))[: args.limit]
    else:
        model = open_model(args.model, given(args, *READING), given(args, "dtype", "trust_remote_code"))
        asked = [{**row, "prompt": as_messages(row["prompt"])} if args.chat else row for row in rows[: args.limit]]
        predictions = predict(model, asked, decoding, args.max_completion_length)
    rows = rows[: args.limit]
    references, sources = [answer(row["completion"]) for row in rows], [plain(row["prompt"]) for row in rows]
    scores = generation_metrics(predictions, references, sources, task.metrics)
    for name, value in scores.items():
        print(f"{name:<12}{value:7.2f}")
    if args.output:
        write_record(args.output, {"task": args.task, "split": split, "scores": scores, "predictions": predictions})
