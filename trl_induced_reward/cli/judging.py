"""`score`, `rerank`, `filter`, `check` and `show`. Each checks its whole file before it loads a model."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

from tqdm import tqdm

from .. import __version__
from ..data.choosing import best_share, reranked
from ..data.journal import Work, journaled
from ..data.judged import candidate_groups, require_columns
from ..data.layouts import Columns
from ..data.readers import read_rows
from ..data.rows import Row, place_of
from ..data.writers import check_output, spooled, write_rows
from ..pipeline.settings import JUDGE_FLAGS
from ..rewards.judges.rubric import Rubric, as_rubric, named_columns, read_rubric
from ..storage.files import write_text
from ..storage.formats import write_record
from ..text.messages import printable, template_fields
from .arguments import READING, given

_SETTINGS = (*READING, "value", "reduction", "tokenizer")
_LARGE = ("dtype", "load_in_4bit", "load_in_8bit", "device_map")


def score(args: Namespace) -> None:
    check_output(args.output, args.overwrite, [args.file, args.rubric])
    with spooled(_rows(args, "completion")) as (total, _, rows), _scoring(args, total, tokens=True) as scored:
        write_rows(args.output, scored(rows))


def rerank(args: Namespace) -> None:
    check_output(args.output, args.overwrite, [args.file, args.rubric])
    if args.min_margin and not args.pairs:
        raise ValueError("--min_margin has an effect only with --pairs.")
    groups = candidate_groups(_rows(args), _template_columns(args))
    rows = [row for group in groups for row in group["candidates"]]
    with _scoring(args, len(rows)) as scored:
        write_rows(args.output, reranked(groups, scored(rows), args.pairs, args.min_margin, args.chat))


def filter(args: Namespace) -> None:
    check_output(args.output, args.overwrite, [args.file, args.rubric])
    rows = list(_rows(args, "completion"))
    with _scoring(args, len(rows)) as scored:
        write_rows(args.output, best_share(scored(rows), args.keep))


def check(args: Namespace) -> None:
    check_output(args.output, args.overwrite, [args.file, args.rubric], ".json")
    first = next(rest := _rows(args))
    needed = ("chosen", "rejected") if "chosen" in first else ("completion",)
    rows = _first(args, require_columns(chain([first], rest), needed, str(args.file)))
    figures, balanced, verdict, judged, truncated = _judge(args).checked(rows)
    cut = f" ({len(truncated):,} with a prompt that was cut to fit)" if truncated else ""
    print(f"{judged:,} rows{cut}, with 95% intervals")
    for title, table in figures.items():
        table = table | ({"balanced for length": balanced} if balanced and "preferences" in title else {})
        print(f"\n{printable(title)}")
        for name, (value, low, high) in table.items():
            print(f"  {name:<22}{value:7.2f}  ({low:.2f} to {high:.2f})")
    print("", *map(printable, verdict.splitlines()), sep="\n")
    if args.output:
        intervals = {title: {name: x._asdict() for name, x in table.items()} for title, table in figures.items()}
        write_record(
            args.output,
            {
                "rows": judged,
                "unjudged_rows": len(rows) - judged,
                "truncated_rows": truncated,
                "figures": intervals,
                "balanced_accuracy": balanced and balanced._asdict(),
                "verdict": verdict,
            },
        )


def show(args: Namespace) -> None:
    check_output(args.output, args.overwrite, [args.file, args.rubric], ".html")
    if (args.file is None) == (args.prompt is None) or (args.prompt is None) != (args.completion is None):
        raise ValueError("Give either a file, or --prompt with --completion.")
    typed = [{"prompt": args.prompt, "completion": completion} for completion in args.completion or ()]
    rows = typed or _first(args, _rows(args, "completion"))
    judge = _judge(args)
    judge.announce(len(rows), 0 if typed else args.own_questions)
    shown = judge.tokens(rows)

    from rich.console import Console

    from ..rewards.teacher.display import html_page, legend, terminal_text

    if args.output:
        write_text(args.output, html_page(f"Completions as {args.model} judges them", shown))
        return
    console = Console()
    if shown:
        console.print(f"{legend(shown[0][1], in_terminal=True)}\n", markup=False)
    for prompt, row in shown:
        console.print(terminal_text(prompt, row))


def _template_columns(args: Namespace) -> list[str]:
    """The columns that the templates or the questions read."""
    fields = [field for text in (args.template, args.system_prompt) for field in template_fields(text or "")]
    return [*fields, *named_columns(_questions(args)), *([args.rubric_column] if args.rubric_column else [])]


def _questions(args: Namespace) -> Rubric:
    if not all(question.strip() for question in args.question or ()):
        raise ValueError("--question is empty.")
    return as_rubric([args.question, args.rubric and read_rubric(args.rubric)])


def _rows(args: Namespace, *needed: str) -> Iterator[Row]:
    """The file's rows. Reading them sets `args.own_questions` to the most questions in any row's rubric."""
    args.own_questions = 0
    named = _template_columns(args)
    rows = read_rows(args.file, Columns(args.prompt_column, args.completion_column, tuple(named)))
    if args.rubric_column and (args.question or args.rubric):
        named.remove(args.rubric_column)  # a row may have only the shared questions
    for number, row in enumerate(require_columns(rows, [*needed, *named], str(args.file)), 1):
        try:
            args.own_questions = max(args.own_questions, len(as_rubric(row.get(args.rubric_column))))
        except ValueError as error:
            raise ValueError(f"{place_of(row, number)}: {error}") from None
        yield row


def _first(args: Namespace, rows: Iterator[Row]) -> list[Row]:
    first = list(islice(rows, args.limit))
    if left := sum(1 for _ in rows):
        print(f"Using the first {args.limit:,} rows and leaving out {left:,}. Raise --limit for more.", file=sys.stderr)
    return first


@contextmanager
def _scoring(args: Namespace, total: int, tokens: bool = False) -> Iterator[Work]:
    judge = _judge(args)
    judge.announce(total, args.own_questions)
    conditions = judge.conditions((given(args, "chat", *_SETTINGS, *_LARGE), tokens, __version__))
    hidden = args.output is None and sys.stdout.isatty()
    with journaled(args.output, conditions, partial(judge.scored, tokens=tokens)) as scored:
        yield lambda rows: iter(tqdm(scored(rows), "Scoring", total, unit="row", disable=hidden or None))


def _judge(args: Namespace) -> Any:
    from ..pipeline.judge import FileJudge

    flags = given(args, *_SETTINGS, *_LARGE, *JUDGE_FLAGS, "base_model", "device", "trust_remote_code")
    return FileJudge(args.model, args.chat, **flags)
