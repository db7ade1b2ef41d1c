"""A folder with two tiny models and some data, in which the tests run the command."""

import json
import signal
from contextlib import contextmanager

import pytest
from tiny import PAIRS, WORDS, saved, tiny_model, word_tokenizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from trl_induced_reward.cli import main

TRAINING = (
    "--dataset_name many.jsonl --output_dir out --max_steps 2 --teacher_forcing_steps 2 --max_completion_length 6 "
    "--per_device_train_batch_size 4 --use_cpu --disable_tqdm true --validation_fraction 0.2"
)


def furnish():
    for kind in ("llama", "t5"):
        saved(tiny_model(kind), kind, word_tokenizer(chat=kind == "llama"))
    write("pairs.jsonl", PAIRS)
    write(
        "many.jsonl", [{"prompt": f"{a} {b} <b>", "completion": f"{b} {a} c d e"} for a in WORDS[:6] for b in WORDS[:5]]
    )


def write(name, rows):
    with open(name, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def read(name):
    with open(name) as file:
        return json.load(file) if name.endswith(".json") else [json.loads(line) for line in file]


def run(command, *more):
    main([*command.split(), *more])


def refusal(command, capsys):
    """The one line with which the command fails."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        run(command)
    error = capsys.readouterr().err
    assert stopped.value.code and "Traceback" not in error
    return error.splitlines()[-1]


@contextmanager
def optimizer_steps(interrupt_at=None):
    """Yields a list that grows by one at each step of any optimizer. Ctrl-C is pressed during that one."""
    taken = []

    def count(*_):
        taken.append(1)
        if len(taken) == interrupt_at:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(count):
        yield taken
