"""Writes `fitted_N/`: a reward from demonstrations, and a checkpoint of a run that refits it.

Run `cd tests && python -m stored.write_fitted`. A released version's folder is never written again.
"""

import contextlib
import random
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from tiny import flat, settings, synced, tiny_model, word_tokenizer

from trl_induced_reward import InducedRewardConfig, InducedRewardTrainer, load_reward
from trl_induced_reward.storage.formats import FORMAT_VERSION

CALL = {"prompts": ["a b", "c", "e"], "completions": ["a b d", "e f", "c c c c"]}


def trainer_from(reward, folder):
    options = {"max_steps": 4, "sync_steps": 2, "per_device_train_batch_size": 16, "adam_epsilon": 1.0}
    return synced(folder, str(reward), load_reward(reward), save_strategy="steps", save_steps=3, **options)


def write(target):
    generator = random.Random(0)
    rows = [{"prompt": prompt, "completion": " ".join(generator.sample("abcd", 3))} for prompt in "abcdefgh" * 5]
    model = tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2)
    fitting = InducedRewardTrainer(model, InducedRewardConfig(**settings("reward")), rows, None, word_tokenizer())
    fitting.train()
    fitting.save_model()
    trainer = trainer_from("reward", "run")
    trainer.train()

    target.mkdir()
    expected = {"weights": flat(trainer.model), "scores": torch.tensor(fitting.reward(**CALL))}
    save_file(expected, target / "expected.safetensors")
    for path in Path().rglob("training_args.bin"):  # It is never read, and it records the machine.
        path.unlink()
    for name in ("reward", "run/checkpoint-3"):
        shutil.move(name, target)


if __name__ == "__main__":
    destination = Path(__file__).resolve().parent / f"fitted_{FORMAT_VERSION}"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(destination)
