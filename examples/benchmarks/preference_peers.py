"""What the benchmarks against a preference model share: kept results, and TRL's `RewardTrainer` as the peer."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed
from trl import RewardConfig, RewardTrainer

from trl_induced_reward.storage.files import write_text

QUIET = {"save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no", "bf16": False}


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def kept(folder: Path, name: str, compute: Callable):
    """`compute()`, once: an interrupted benchmark goes on where it stopped."""
    path = folder / f"{name}.json"
    if not path.exists():
        write_text(path, json.dumps(compute()))
    return json.loads(path.read_text(encoding="utf-8"))


def preference_model(model: str, pairs: list[dict], learning_rate: float, epochs: int, seed: int = 0) -> Callable:
    """A Bradley-Terry model, as a TRL reward function."""
    set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})  # or the model could not read the stop token
    classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, dtype=torch.float32)
    classifier.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    classifier.config.pad_token_id = tokenizer.pad_token_id
    settings = {"learning_rate": learning_rate, "num_train_epochs": epochs, "seed": seed, **QUIET}
    config = RewardConfig(tempfile.mkdtemp(), activation_checkpointing=False, **settings)
    RewardTrainer(classifier, config, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer).train()

    @torch.no_grad()
    def preference(prompts: list[str], completions: list[str], **_) -> list[float]:
        texts = [
            prompt + completion + tokenizer.eos_token for prompt, completion in zip(prompts, completions, strict=True)
        ]
        batches = [tokenizer(texts[i : i + 16], padding=True, return_tensors="pt") for i in range(0, len(texts), 16)]
        return [
            score
            for batch in batches
            for score in classifier.eval()(**batch.to(classifier.device)).logits[:, 0].tolist()
        ]

    return preference


def scores(reward: Callable, rows: list[dict]) -> list[float]:
    return reward(prompts=[row["prompt"] for row in rows], completions=[row["completion"] for row in rows])
