"""The commands `train`, `fit`, `compare` and `evaluate`."""

import logging
from argparse import Namespace

from ..data.judged import read_predictions, require_columns
from ..data.layouts import Columns
from ..data.loading import load_all_rows
from ..data.writers import check_output
from ..evaluation import generation_metrics
from ..pipeline import commands, fitting
from ..pipeline.experiment import Experiment
from ..pipeline.options import parse_options
from ..pipeline.predictions import Outputs, decode, open_model
from ..pipeline.splits import as_chats, first, templated_columns
from ..pipeline.tasks import TASKS, parse_decoding
from ..storage.formats import write_record
from ..text.messages import answer, plain
from .arguments import READING, given

logger = logging.getLogger(__name__)

_CUT_ROWS_NAMED = 10


def train(args: Namespace) -> None:
    commands.train(Experiment.from_command_line(args.flags))


def fit(args: Namespace) -> None:
    fitting.fit(parse_options(args.flags))


def compare(args: Namespace) -> None:
    commands.compare(Experiment.from_command_line(args.flags, load_best_model_at_end=True))


def evaluate(args: Namespace) -> None:
    check_output(args.output, args.overwrite, [args.file, args.predictions], ".json")
    task = TASKS[args.task]
    parse_decoding(decoding := args.decoding or task.decoding)
    splits = load_all_rows(
        args.file, Columns(args.prompt_column, args.completion_column, templated_columns(vars(args)))
    )
    split = args.split or next(name for name in ("test", "validation", *splits) if name in splits)
    if split not in splits:
        raise ValueError(f"{args.file} has no split {split!r}. It has: {', '.join(splits)}.")
    dataset = first(splits[split], args.limit)
    rows = list(require_columns(as_chats(dataset) if args.chat else dataset, ["completion"], args.file))
    if args.predictions:
        outputs = Outputs(read_predictions(args.predictions, len(splits[split]))[: args.limit], [])
    else:
        model = open_model(args.model, given(args, *READING), given(args, "dtype", "trust_remote_code"))
        outputs = decode(model, rows, decoding, args.max_completion_length)
    references, sources = [answer(row["completion"]) for row in rows], [plain(row["prompt"]) for row in rows]
    truncated = None if args.predictions else outputs.truncated
    scores = generation_metrics(outputs.texts, references, sources, task.metrics, truncated)
    cut = outputs.cut_rows

    print(f"{'rows':<12}{len(rows):7,}")
    for name, value in (scores | {"cut": 100 * len(cut) / len(rows)} if cut else scores).items():
        print(f"{name:<12}{value:7.2f}")
    if cut:
        logger.warning(
            f"{len(cut):,} rows were cut: the prompt was too long for the model, or the output reached a length limit "
            f"or looped. The first are rows {', '.join(map(str, cut[:_CUT_ROWS_NAMED]))}."
        )
    if args.output:
        record = {"task": args.task, "split": split, "scores": scores}
        write_record(args.output, record | {"predictions": outputs.texts, "cut_rows": cut})
