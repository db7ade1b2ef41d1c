"""The command's arguments. Nothing heavy is imported here, so that `--help` is instant."""

import argparse
import dataclasses
import textwrap
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..pipeline.settings import RunSettings
from ..pipeline.tasks import TASKS
from ..text.messages import printable

_TRAINING_HELP = """\
  --model NAME             The model to train. Required.
  --dataset_name DATA      A file, a folder of splits or a Hub name. Required.
  --output_dir FOLDER      Where the model and the scores go. Required.
  --reward_model NAME      A teacher, a saved reward or a vLLM server's address.
  --question TEXT          Ask --reward_model this about each completion; or give --rubric FILE.
  --max_steps N            Optimizer steps after teacher forcing. By default three epochs. More extend a finished run.
  --learning_rate RATE     By default it suits the model's size, and LoRA.
  --use_peft               Train a LoRA adapter; see also --lora_r, --lora_target_modules, --merge_adapter.
  --per_device_train_batch_size N, --max_completion_length N, --template TEXT
  --config FILE            A YAML file of any settings. Flags override it.

{settings}

Every setting of the method's trainer config and of TRL's ModelConfig is a flag too: see docs/settings.md.
Several GPUs: accelerate launch -m trl_induced_reward train ..."""

_FIT_HELP = """\
  --model
      The policy that the reward will train. Required.
  --dataset_name
      Rows of prompt and completion, and any of prompt, chosen and rejected. Required.
  --output_dir
      Where the reward goes, for --model, --reward_model and load_reward. Required.
  --unlabeled_dataset_name
      Ordinary completions to set the demonstrations against, in place of the model's samples.

It also takes --config, --chat, --overwrite, --validation_fraction, --max_pairs, --max_eval_rows and train's flags
for reading files, and every setting of InducedRewardConfig and of TRL's ModelConfig, such as --use_peft."""
_DTYPE_HELP = "by default float32 on a CPU, and the checkpoint's own on a GPU"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}\n")


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _margin(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def _share(text: str) -> float:
    if not 0 < (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 0.25 or 25%")
    return share


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="induced-reward", description="Use a language model's logits as a reward, and learn from it.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(module: str, name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)
        command.set_defaults(handler=(module, name))
        return command

    score = add("judging", "score", "Score each completion of a file, and each of its tokens.")
    _add_reward(score, "prompt and completion", ".jsonl, .csv or .tsv; by default JSON Lines on standard output")
    rerank = add("judging", "rerank", "Keep the best of each prompt's candidates, or make preference pairs.")
    _add_reward(rerank, "prompt and a list of candidates, or a row for each completion", ".jsonl, .csv or .tsv")
    rerank.add_argument("--pairs", action="store_true", help="write prompt, chosen and rejected, for DPOTrainer")
    rerank.add_argument("--min_margin", type=_margin, default=0.0, help="the least gap between a pair's two scores")
    keep = add("judging", "filter", "Keep the best-scoring share of a file, for fine-tuning.")
    _add_reward(keep, "prompt and completion", ".jsonl, .csv or .tsv")
    keep.add_argument("--keep", type=_share, default=0.5, help="the share of the rows to keep (default: %(default)s)")
    check = add("judging", "check", "Measure whether a reward is a good judge of your data.")
    _add_reward(
        check, "prompt with chosen and rejected, or completion and perhaps score or label", "a .json of the figures"
    )
    check.add_argument("--limit", type=_positive, default=2000, help="use this many rows (default: %(default)s)")
    show = add("judging", "show", "Show tokens coloured by advantage, or sentences by a judge's answer.")
    _add_reward(show, "prompt and completion", "a .html page, in place of the terminal", optional_file=True)
    show.add_argument("--prompt", help="a prompt, in place of a file")
    show.add_argument("--completion", action="append", help="a completion for it; may be repeated")
    show.add_argument("--limit", type=_positive, default=20, help="show this many rows (default: %(default)s)")

    settings = "\n".join(
        f"  --{field.name}\n"
        + textwrap.fill(
            field.metadata["help"] + (f" Default: {field.default}." if field.default else ""),
            100,
            initial_indent=" " * 6,
            subsequent_indent=" " * 6,
        )
        for field in dataclasses.fields(RunSettings)
        if field.name not in ("dataset_name", "reward_model", "question")
    )
    training: dict[str, Any] = {
        "epilog": _TRAINING_HELP.format(settings=settings),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }
    add(
        "training",
        "fit",
        "Fit a reward to demonstrations, and test it on held-out ones.",
        **training | {"epilog": _FIT_HELP},
    )
    add("training", "train", "Teacher forcing on pairs, then one method.", **training)
    add("training", "compare", "Run several methods from one SFT model, and write a report.", **training)

    evaluate = add("training", "evaluate", "Score a model, or a file of predictions, against references.")
    evaluate.add_argument("file", help="prompts and references: a file, a folder of splits or a Hub name")
    source = evaluate.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", "--model_name_or_path", help="a model to decode with")
    source.add_argument("--predictions", type=Path, help="a .txt with a line for each row, or a `prediction` column")
    evaluate.add_argument("--task", choices=TASKS, default="generic", help="sets the metrics and the decoding")
    evaluate.add_argument("--split", help="by default test, or else validation, or else the only one")
    evaluate.add_argument("--decoding", help="greedy, num_beams=5, temperature=0.7,top_k=20 and the like")
    evaluate.add_argument("--max_completion_length", type=_positive, help="by default each output runs to its end")
    evaluate.add_argument("--limit", type=_positive, help="use this many rows")
    _add_shared(evaluate, "a .json of the scores and the predictions")
    return parser


def _add_reward(command: argparse.ArgumentParser, columns: str, output: str, optional_file: bool = False) -> None:
    command.add_argument("file", type=Path, nargs="?" if optional_file else None, help=f"a file with {columns}")
    command.add_argument(
        "--model",
        "--model_name_or_path",
        required=True,
        help="a model, a saved reward's folder or a vLLM server's address",
    )
    command.add_argument("--question", action="append", help="make the model a judge of this; may be repeated")
    command.add_argument("--rubric", type=Path, metavar="FILE", help="a judge's questions and weights")
    command.add_argument("--rubric_column", help="a column with each row's own questions for a judge")
    command.add_argument("--tokenizer", help="by default the model's")
    command.add_argument("--base_model", help="score the ratio of --model to this one, such as its base")
    command.add_argument("--value", choices=("max", "logsumexp"), help="V(s) (default: max)")
    reductions = ("informative", "balanced", "sum", "mean", "discounted")
    command.add_argument("--reduction", choices=reductions, help="default: informative")
    command.add_argument("--device", help="such as cpu or cuda:1; by default a GPU if there is one")
    command.add_argument("--device_map", help="auto splits the model over the GPUs and offloads the rest")
    for bits in (4, 8):
        command.add_argument(f"--load_in_{bits}bit", action="store_true", help=f"quantise the model to {bits} bits")
    _add_shared(command, output)


def _add_shared(command: argparse.ArgumentParser, output: str) -> None:
    command.add_argument("--template", help="the model's view of the prompt, such as 'Translate: {prompt}'")
    command.add_argument("--system_prompt", help="a system message; like the template, it may name columns")
    command.add_argument("--chat", action="store_true", help="present text prompts as a user's message")
    command.add_argument("--chat_template_kwargs", metavar="JSON", help='such as {"enable_thinking": false}')
    command.add_argument("--tools", metavar="JSON", help="a list of the tools' schemas, for the chat template")
    command.add_argument("--dtype", choices=("float32", "bfloat16", "float16", "auto"), help=_DTYPE_HELP)
    command.add_argument("--trust_remote_code", action="store_true", help="run the model's own Python code")
    command.add_argument("--prompt_column", help="if its name is unusual")
    command.add_argument("--completion_column", help="if its name is unusual")
    command.add_argument("--output", "-o", type=Path, help=output)
    command.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


READING = ("template", "system_prompt", "chat_template_kwargs", "tools")  # how a model reads a row


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these arguments that the user set."""
    return {name: getattr(args, name) for name in names if getattr(args, name) not in (None, False)}
