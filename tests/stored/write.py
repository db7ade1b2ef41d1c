"""Writes `format_N/` for the current format version: `cd tests && python -m stored.write`.

A released version's folder is never written again.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from tiny import PAIRS, flat, settings, synced, tiny_model, word_tokenizer

from trl_induced_reward import (
    AverageReward,
    CopyReward,
    InducedRewardConfig,
    InducedRewardModel,
    InducedRewardTrainer,
    RegressionRewardModel,
)
from trl_induced_reward.cli import main
from trl_induced_reward.models.copies import frozen_copy
from trl_induced_reward.storage.formats import FORMAT_VERSION

CALL = {"prompts": ["a b", "c"], "completions": ["a b d", "e"]}


def trainer_from(model, folder):
    options = {"max_steps": 6, "sync_steps": 3, "probe_steps": 2, "target_length": 3, "adam_epsilon": 1.0}
    return synced(folder, str(model), save_strategy="steps", save_steps=4, **options)


def fitted(model):
    config = InducedRewardConfig(**settings("fit", num_samples=8))
    trainer = InducedRewardTrainer(frozen_copy(model).requires_grad_(), config, PAIRS, None, word_tokenizer())
    trainer.train()
    return trainer.reward


def write(target):
    model = tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2)
    regression = RegressionRewardModel(model, word_tokenizer())
    regression.fit(PAIRS, steps=2, learning_rate=0.1, max_completion_length=4)
    induced = InducedRewardModel(model, word_tokenizer(), template="g {prompt}")
    reward = AverageReward([induced, regression, CopyReward(n=2), fitted(model)])
    reward.save_pretrained("reward")
    trainer = trainer_from("reward/part-0", "run")
    trainer.train()
    Path("pairs.json").write_text(json.dumps(PAIRS))
    flags = (
        "--dataset_name pairs.json --output_dir out --max_steps 1 --teacher_forcing_steps 1 --max_completion_length 4"
    )
    main(["train", "--model_name_or_path", "reward/part-0", *flags.split()])

    target.mkdir()
    save_file({"weights": flat(trainer.model), "scores": torch.tensor(reward(**CALL))}, target / "expected.safetensors")
    Path("run/checkpoint-4/training_args.bin").unlink()  # never read, and it records this machine
    for name in ("reward", "run/checkpoint-4", "out/results.json"):
        shutil.move(name, target)


if __name__ == "__main__":
    destination = Path(__file__).resolve().parent / f"format_{FORMAT_VERSION}"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(destination)
