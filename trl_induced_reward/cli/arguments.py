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
  --dataset_name DATA      A data file, a folder with a file for each split, or a Hub name. Required.
  --output_dir FOLDER      The folder for the trained model and its scores. Required.
  --reward_model NAME      A teacher, a saved reward or a vLLM server's address.
  --question TEXT          A question that --reward_model answers about each completion. See also --rubric.
  --max_steps N            Optimizer steps in the second stage. Default: three epochs. Raise it to extend a run.
  --learning_rate RATE     By default it depends on the model's size and on whether LoRA is used.
  --use_peft               Train a LoRA adapter. See also --lora_r, --lora_target_modules and --merge_adapter.
  --template TEXT          The prompt template, such as 'Translate: {{prompt}}'.
  --config FILE            A YAML file with any of the settings. Flags override the file.

{settings}

Every setting of the method's trainer config and of TRL's ModelConfig is also a flag, such as
--per_device_train_batch_size and --max_completion_length. docs/settings.md lists them.
To use several GPUs, run: accelerate launch -m trl_induced_reward train ..."""

_FIT_HELP = """\
  --model
      The policy that you will later train with the reward. Required.
  --dataset_name
      Demonstrations (prompt and completion), preference pairs (prompt, chosen and rejected), or both. Required.
  --output_dir
      The folder for the reward. Pass it later to --model, --reward_model or load_reward. Required.
  --unlabeled_dataset_name
      Ordinary completions to contrast with the demonstrations. By default the model's own samples are used.

fit also takes --config, --chat, --overwrite, --validation_fraction, --max_pairs, --max_eval_rows, train's flags
for reading files, and every setting of InducedRewardConfig and of TRL's ModelConfig, such as --use_peft."""
_DTYPE_HELP = "the model's dtype (default: float32 on a CPU, and the checkpoint's dtype on a GPU)"
_ROW_FILES = "a .jsonl, .csv or .tsv file to write (default: JSON Lines on standard output)"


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
    _add_reward(score, "prompt and completion", _ROW_FILES)
    rerank = add("judging", "rerank", "Keep the best of each prompt's candidates, or make preference pairs.")
    _add_reward(rerank, "prompt and a list of candidates, or a row for each completion", _ROW_FILES)
    rerank.add_argument("--pairs", action="store_true", help="write prompt, chosen and rejected, for DPOTrainer")
    rerank.add_argument("--min_margin", type=_margin, default=0.0, help="leave out pairs whose scores are closer")
    keep = add("judging", "filter", "Keep the best-scoring share of a file, for fine-tuning.")
    _add_reward(keep, "prompt and completion", _ROW_FILES)
    keep.add_argument("--keep", type=_share, default=0.5, help="the share of the rows to keep (default: %(default)s)")
    check = add("judging", "check", "Measure whether a reward is a good judge of your data.")
    _add_reward(
        check,
        "prompt with chosen and rejected, or completion and perhaps score or label",
        "a .json file for the figures",
    )
    check.add_argument("--limit", type=_positive, default=2000, help="use this many rows (default: %(default)s)")
    show = add("judging", "show", "Color each token by its advantage, or each sentence by a judge's answer.")
    _add_reward(
        show, "prompt and completion", "a .html page to write (default: print to the terminal)", optional_file=True
    )
    show.add_argument("--prompt", help="a prompt to show, instead of a file")
    show.add_argument("--completion", action="append", help="a completion for --prompt; may be repeated")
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
    add("training", "train", "Fine-tune on labeled pairs, then train with one method, and report.", **training)
    add("training", "compare", "Run several methods from one SFT model, and write a report.", **training)

    evaluate = add("training", "evaluate", "Score a model, or a file of predictions, against references.")
    evaluate.add_argument("file", help="a file, a folder of splits or a Hub name, with prompts and references")
    source = evaluate.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", "--model_name_or_path", help="the model whose outputs are scored")
    source.add_argument(
        "--predictions", type=Path, help="a .txt file with a line for each row, or a table with a `prediction` column"
    )
    evaluate.add_argument("--task", choices=TASKS, default="generic", help="chooses the metrics and the decoding")
    evaluate.add_argument("--split", help="the split to score (default: test, else validation, else the only one)")
    evaluate.add_argument("--decoding", help="such as greedy, num_beams=5 or temperature=0.7,top_k=20")
    evaluate.add_argument("--max_completion_length", type=_positive, help="in tokens (default: no limit)")
    evaluate.add_argument("--limit", type=_positive, help="use this many rows")
    _add_shared(evaluate, "a .json file for the scores and the predictions")
    return parser


def _add_reward(command: argparse.ArgumentParser, columns: str, output: str, optional_file: bool = False) -> None:
    command.add_argument("file", type=Path, nargs="?" if optional_file else None, help=f"a file with {columns}")
    command.add_argument(
        "--model",
        "--model_name_or_path",
        required=True,
        help="a model, a saved reward's folder or a vLLM server's address",
    )
    command.add_argument("--question", action="append", help="a question for the model to judge; may be repeated")
    command.add_argument("--rubric", type=Path, metavar="FILE", help="a file of questions, with their weights")
    command.add_argument("--rubric_column", help="a column with each row's own questions for a judge")
    command.add_argument("--answers", help="a judge's words for yes and no, as ja,nein, or a scale, as 1=0,2=0.5,3=1")
    command.add_argument("--base_url", help="the OpenAI-compatible API that hosts the judge; the key is OPENAI_API_KEY")
    command.add_argument("--hide_prompt", action="store_true", help="show a judge the completion without its prompt")
    command.add_argument("--by_sentence", action="store_true", help="ask a hosted judge after each sentence")
    command.add_argument("--tokenizer", help="a tokenizer's name or folder (default: the model's own)")
    command.add_argument("--base_model", help="score the log-ratio of --model to this model, such as its base model")
    command.add_argument(
        "--value", choices=("max", "logsumexp"), help="how a state's logits become its value (default: max)"
    )
    reductions = ("informative", "balanced", "sum", "mean", "discounted")
    command.add_argument("--reduction", choices=reductions, help="how tokens become one score (default: informative)")
    command.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")
    command.add_argument("--device_map", help="'auto' splits the model over the GPUs and offloads what does not fit")
    for bits in (4, 8):
        command.add_argument(f"--load_in_{bits}bit", action="store_true", help=f"quantize the model to {bits} bits")
    _add_shared(command, output)


def _add_shared(command: argparse.ArgumentParser, output: str) -> None:
    command.add_argument("--template", help="the prompt template, such as 'Translate: {prompt}'")
    command.add_argument("--system_prompt", help="a system message; like the template, it may name columns")
    command.add_argument("--chat", action="store_true", help="turn each text prompt into a user's chat message")
    command.add_argument(
        "--chat_template_kwargs", metavar="JSON", help='for the chat template, such as {"enable_thinking": false}'
    )
    command.add_argument("--tools", metavar="JSON", help="a list of the tools' schemas, for the chat template")
    command.add_argument("--dtype", choices=("float32", "bfloat16", "float16", "auto"), help=_DTYPE_HELP)
    command.add_argument("--trust_remote_code", action="store_true", help="run the model's own Python code")
    command.add_argument("--prompt_column", help="the column that holds the prompts, if its name is unusual")
    command.add_argument("--completion_column", help="the column that holds the completions, if its name is unusual")
    command.add_argument("--output", "-o", type=Path, help=output)
    command.add_argument("--overwrite", action="store_true", help="replace the output file if it exists")


READING = ("template", "system_prompt", "chat_template_kwargs", "tools")  # how a model reads a row


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The named arguments, leaving out those that the user did not set."""
    return {name: getattr(args, name) for name in names if getattr(args, name) not in (None, False)}
