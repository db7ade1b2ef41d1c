"""Learning from a score: our defaults beside GRPO, RLOO and fine-tuning on the samples that pass.

    python examples/benchmarks/scores.py DATA --tasks apology food --methods ours grpo [--settings '{"beta": 0.05}']

Each run is measured on prompts that it did not train on. Finished runs are kept with their samples, so read those too.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from preference_peers import kept
from score_tasks import TASKS, Task
from small_models import QUIET
from transformers import AutoTokenizer, PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from trl_induced_reward import (
    SyncedReinforceConfig,
    SyncedReinforceTrainer,
    TeacherForcingConfig,
    TeacherForcingTrainer,
)
from trl_induced_reward.compute.inference import generate
from trl_induced_reward.compute.language_model import LanguageModel
from trl_induced_reward.compute.statistics import token_statistics
from trl_induced_reward.evaluation.degeneration import repeats_itself
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.protocols import Decoding, Tokens
from trl_induced_reward.text.encoding import Encoder

PEERS = {"grpo": (GRPOTrainer, GRPOConfig), "rloo": (RLOOTrainer, RLOOConfig)}
GOAL, WINDOW = 0.8, 4  # a run reaches the goal when this share of the samples of this many steps pass


def reader(model, name: str) -> LanguageModel:
    return LanguageModel(model.eval(), Encoder(model, AutoTokenizer.from_pretrained(name)))


def measured(task: Task, model, rows: list[dict]) -> dict:
    """The KL is the mean of log π − log π_initial over the policy's samples."""
    policy, initial = reader(model, task.model), reader(load_model(task.model), task.model)
    drawn, greedy = (generate(policy, rows, Decoding(task.limit, temperature)) for temperature in (1.0, 0.0))
    pairs = [Tokens(policy.encoder.prompt(row), ids) for row, ids in zip(rows, drawn, strict=True)]
    ours, theirs = (sum(r.advantages.sum().item() for r in token_statistics(m, pairs)) for m in (policy, initial))
    cut = fmean(map(policy.encoder.is_truncated, greedy))
    samples, greedy = ([policy.encoder.decode(ids) for ids in outputs] for outputs in (drawn, greedy))
    prompts = [row["prompt"] for row in rows]
    by_prompt = list(dict(zip(prompts, greedy, strict=True)).values())
    return {
        "pass %": 100 * fmean(task.passes(prompts, samples)),
        "KL, nats": (ours - theirs) / len(rows),
        "distinct %": 100 * len(set(samples)) / len(samples),
        "tokens": fmean(map(len, drawn)),
        "greedy distinct %": 100 * len(set(by_prompt)) / len(by_prompt),
        "commonest greedy %": 100 * Counter(by_prompt).most_common(1)[0][1] / len(by_prompt),
        "greedy repeats %": 100 * fmean(map(repeats_itself, by_prompt)),
        "greedy cut %": 100 * cut,
        "texts": list(zip(prompts, samples, greedy, strict=True)),
    }


@cache
def passing_samples(task: Task) -> list[dict]:
    """The initial model's samples that the reward passes. The reward reads as many as it does in RL."""
    count = task.steps * task.batch
    rows, initial = (task.train * count)[:count], reader(load_model(task.model), task.model)
    texts = [initial.encoder.decode(ids) for ids in generate(initial, rows, Decoding(task.limit, 1.0))]
    scores = task.reward()(prompts=[row["prompt"] for row in rows], completions=texts)
    return [row | {"completion": text} for row, text, x in zip(rows, texts, scores, strict=True) if (x or 0) > 0.5]


def run(task: Task, method: str, given: dict, split: str) -> dict:
    if method == "start":
        return measured(task, load_model(task.model), getattr(task, split))
    sizes = {"max_steps": task.steps, "per_device_train_batch_size": task.batch, "max_completion_length": task.limit}
    settings = QUIET | sizes | task.settings | {"output_dir": tempfile.mkdtemp(), "logging_steps": 1} | given
    set_seed(0)
    started = time.process_time()
    if method == "filtered":
        config = TeacherForcingConfig(**settings | {"max_steps": -1, "num_train_epochs": 3}, label_smoothing_factor=0.0)
        trainer = TeacherForcingTrainer(task.model, config, passing_samples(task))
    elif method == "ours":
        trainer = SyncedReinforceTrainer(task.model, task.reward(), SyncedReinforceConfig(**settings), task.train)
    else:
        config = PEERS[method][1](**settings, activation_checkpointing=False, disable_dropout=True)
        trainer = PEERS[method][0](task.model, task.reward(), config, Dataset.from_list(task.train))
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    seconds = time.process_time() - started
    curve = [log["reward"] for log in trainer.state.log_history if "reward" in log]
    reached = [end for end in range(WINDOW, len(curve) + 1) if fmean(curve[end - WINDOW : end]) >= GOAL]
    return measured(task, trainer.model, getattr(task, split)) | {
        "samples to 80%": reached[0] * task.batch if reached and task.scores_passes else None,
        "seconds": seconds,
        "stopped": bool(getattr(trainer, "failure", None)),
        "curve": curve,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with dailydialog and sst2")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=["start", "ours", "filtered", *PEERS], default=["ours"])
    parser.add_argument("--settings", nargs="+", type=json.loads, default=[{}], help="one run for each JSON object")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/scores"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.tasks:
        task = TASKS[name](args.data, args.output_dir)
        for method, given in ((method, given) for method in args.methods for given in args.settings):
            label = "_".join([name, method, *(f"{key}={value}" for key, value in given.items()), args.split])
            found = kept(args.output_dir, label, partial(run, task, method, given, args.split))
            figures = {
                key: round(x, 1) if isinstance(x, float) else x for key, x in found.items() if not isinstance(x, list)
            }
            print(f"{label}: {', '.join(f'{key} {value}' for key, value in figures.items())}", flush=True)


if __name__ == "__main__":
    main()
