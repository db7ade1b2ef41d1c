"""Positive film reviews from 400 demonstrations, beside a preference model, DPO and fine-tuning.

    python examples/benchmarks/sentiment.py DATA/sst2 [--only ranking policies] [--split validation]

The initial policy is distilgpt2, tuned on 1,000 mixed reviews of 6 to 20 words. A prompt is a review's first two words.
"""

import argparse
import random
import tempfile
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import numpy as np
from datasets import Dataset
from matplotlib.figure import Figure
from preference_peers import LEARNING_RATES, QUIET, fitted_reward, kept, preference_model, read, scores
from transformers import pipeline
from trl import DPOConfig, DPOTrainer, RLOOConfig, RLOOTrainer

import trl_induced_reward as tir
from trl_induced_reward.compute.inference import generate
from trl_induced_reward.compute.language_model import frozen_model
from trl_induced_reward.compute.statistics import token_statistics
from trl_induced_reward.evaluation.degeneration import distinct
from trl_induced_reward.models.loading import load_model, load_tokenizer
from trl_induced_reward.protocols import Decoding, Tokens

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # which no method sees
SEEDS, ROWS, SAMPLES = (0, 1, 2), 400, 200
RL = {"max_steps": 40, "per_device_train_batch_size": 16, "max_completion_length": 32, **QUIET}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--only", nargs="+", default=["ranking", "policies"])
parser.add_argument("--split", default="test")
parser.add_argument("--output_dir", type=Path, default=Path("runs/sentiment"))
args = parser.parse_args()
keep, initial = partial(kept, args.output_dir / args.split), str(args.output_dir / "initial")


def reviews(split: str) -> list[dict]:
    rows = [(row["text"].split(), row["label"]) for row in read(args.data / f"{split}.jsonl")]
    rows = [
        {"prompt": " ".join(w[:2]), "completion": " " + " ".join(w[2:]), "label": y}
        for w, y in rows
        if 6 <= len(w) <= 20
    ]
    random.Random(0).shuffle(rows)
    return rows


train, validation, held_out = reviews("train"), reviews("validation")[:ROWS], reviews(args.split)[:ROWS]
mixed, unlabeled = train[:1000], train[1000:2000]
positive, negative = ([row for row in train[2000:] if row["label"] == label] for label in (1, 0))
demonstrations = positive[:400]


def pairs(count: int) -> list[dict]:
    """Two different reviews have no prompt in common, so they are compared whole."""
    texts = [[row["prompt"] + row["completion"] for row in side[-count:]] for side in (positive, negative)]
    return [{"prompt": "", "chosen": chosen, "rejected": rejected} for chosen, rejected in zip(*texts, strict=True)]


def ranking(reward, rows: list[dict] = held_out) -> float:
    """How often a positive review outscores a negative one, over all such pairs."""
    values, labels = np.array(scores(reward, rows)), np.array([row["label"] for row in rows], bool)
    return 100 * (values[labels][:, None] > values[~labels]).mean().item()


@cache
def ours(seed: int):
    folder = args.output_dir / f"reward-{seed}"
    if not (folder / "reward.json").exists():
        fitted_reward(initial, demonstrations, seed).save_pretrained(folder)
    return tir.load_reward(folder)


@cache
def peer(count: int, learning_rate: float | None = None, seed: int = 0):
    def validated(rate: float) -> float:
        return kept(args.output_dir, f"peer-{count}-{rate}", lambda: ranking(peer(count, rate, 0), validation))

    if learning_rate is None:
        return peer(count, max(LEARNING_RATES, key=validated), seed)
    return preference_model(initial, pairs(count), learning_rate, 2 if count > 100 else 4, seed)


def fine_tuned(model: str, rows: list[dict]):
    settings = {"learning_rate": 1e-4, "num_train_epochs": 2, "label_smoothing_factor": 0.0, **QUIET}
    return trained(tir.TeacherForcingTrainer(model, tir.TeacherForcingConfig(tempfile.mkdtemp(), **settings), rows))


def trained(trainer):
    trainer.train()
    return trainer.model


def synced(seed: int, **settings):
    config = tir.SyncedReinforceConfig(tempfile.mkdtemp(), seed=seed, **RL | settings)
    return trained(
        tir.SyncedReinforceTrainer(initial, ours(seed), config, [{"prompt": row["prompt"]} for row in unlabeled])
    )


def rloo(beta: float):
    settings = {"learning_rate": 1e-4, "num_generations": 4, "beta": beta, "activation_checkpointing": False, **RL}
    prompts = Dataset.from_list([{"prompt": row["prompt"]} for row in unlabeled])
    return trained(RLOOTrainer(initial, peer(200), RLOOConfig(tempfile.mkdtemp(), **settings), prompts))


def dpo(beta: float):
    settings = {"learning_rate": 5e-5, "num_train_epochs": 1, "beta": beta, "activation_checkpointing": False, **QUIET}
    rows = Dataset.from_list([{**row, "prompt": "<|endoftext|>"} for row in pairs(200)])
    return trained(DPOTrainer(initial, args=DPOConfig(tempfile.mkdtemp(), **settings), train_dataset=rows))


def judged(module) -> dict:
    """Samples at temperature 1. The KL is in nats for each completion."""
    policy, start = (frozen_model(model.cpu(), load_tokenizer(initial)) for model in (module, load_model(initial)))
    rows = held_out[:SAMPLES]
    drawn = [
        Tokens(policy.encoder.prompt(r), ids)
        for r, ids in zip(rows, generate(policy, rows, Decoding(32, 1.0)), strict=True)
    ]
    log_pi, log_start = (fmean(row.advantages.sum() for row in token_statistics(m, drawn)) for m in (policy, start))
    completions = [policy.encoder.decode(tokens.completion) for tokens in drawn]
    texts = [row["prompt"] + completion for row, completion in zip(rows, completions, strict=True)]
    labels = [result["label"] == "POSITIVE" for result in pipeline("text-classification", JUDGE)(texts, batch_size=16)]
    return {
        "positive": 100 * fmean(labels),
        "kl": log_pi - log_start,
        "distinct": distinct(completions, 2),
        "texts": texts[:30],
    }


def rankings() -> None:
    rewards = {
        "400 demonstrations": (ours, SEEDS),
        "RewardTrainer, 200 pairs": (lambda seed: peer(200, None, seed), SEEDS),
        "their ratio alone": (lambda seed: tir.RatioReward(ours(seed).tuned, ours(seed).base), SEEDS[:1]),
        "400 demonstrations, 1,000 unlabeled reviews": (
            lambda s: fitted_reward(initial, demonstrations, s, unlabeled),
            SEEDS[:1],
        ),
    }
    for n in (32, 256):
        rewards[f"400 demonstrations, {n} pairs"] = (
            lambda s, n=n: fitted_reward(initial, demonstrations + pairs(n), s),
            SEEDS[:1],
        )
        rewards[f"RewardTrainer, {n} pairs"] = lambda seed, n=n: peer(n, None, seed), SEEDS[:1]
    print("| Reward | Ranks a positive review above a negative one | Seeds |\n| --- | --- | --- |")
    for name, (make, seeds) in rewards.items():
        values = [keep(f"{name}-{seed}", lambda make=make, seed=seed: ranking(make(seed))) for seed in seeds]
        print(f"| {name} | {fmean(values):.1f}% | {', '.join(f'{value:.1f}' for value in values)} |", flush=True)


def policies() -> None:
    methods = {
        "initial policy": {"": lambda: load_model(initial)},
        "ours": {f"seed {seed}": partial(synced, seed) for seed in SEEDS},
        "fine-tuning": {"2 epochs": partial(fine_tuned, initial, demonstrations)},
        "RewardTrainer and RLOO": {"beta 0.1": partial(rloo, 0.1)},
        "DPO": {f"beta {beta}": partial(dpo, beta) for beta in (0.1, 0.5)},
    }
    figure = Figure(figsize=(5.5, 3.5), layout="constrained")
    axes = figure.subplots()
    print("| Method | Run | Positive | KL | Distinct bigrams |\n| --- | --- | --- | --- | --- |")
    for (method, runs), marker in zip(methods.items(), "xos^v", strict=True):
        results = {run: keep(f"policy {method} {run}", lambda make=make: judged(make())) for run, make in runs.items()}
        for run, r in results.items():
            print(f"| {method} | {run} | {r['positive']:.0f}% | {r['kl']:.1f} | {r['distinct']:.0f}% |", flush=True)
        axes.plot(*([r[key] for r in results.values()] for key in ("kl", "positive")), marker, label=method)
    axes.set(xlabel="KL from the initial policy, nats", ylabel="Positive by the judge, %")
    axes.legend()
    figure.savefig(args.output_dir / "sentiment.png", dpi=110)


if __name__ == "__main__":
    if not Path(initial, "tokenizer.json").exists():
        fine_tuned("distilbert/distilgpt2", mixed).save_pretrained(initial)
        load_tokenizer("distilbert/distilgpt2").save_pretrained(initial)
    for part in args.only:
        {"ranking": rankings, "policies": policies}[part]()
