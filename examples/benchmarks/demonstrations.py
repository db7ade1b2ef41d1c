"""Compares learning from demonstrations with fine-tuning for the same processor time, on five behaviors.

    python examples/benchmarks/demonstrations.py DATA [--only positive question] [--start untuned] [--split validation]

DATA holds `sst2` and `dailydialog`. Results are kept in the output folder, so an interrupted benchmark resumes.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from behaviors import BEHAVIORS, Behavior, load_behavior, replies, reviews
from transformers import TrainerCallback

import trl_induced_reward as tir
from trl_induced_reward.compute.inference import generate, token_losses
from trl_induced_reward.compute.language_model import frozen_model
from trl_induced_reward.compute.statistics import token_statistics
from trl_induced_reward.evaluation.degeneration import distinct
from trl_induced_reward.models.loading import load_frozen, load_tokenizer
from trl_induced_reward.protocols import Decoding, Tokens

QUIET = {"save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
STARTS = {  # how distilgpt2 is fine-tuned on reviews of both sentiments before it sees a demonstration
    "reviews": {"learning_rate": 1e-4, "num_train_epochs": 2, "label_smoothing_factor": 0.0},
    "smoothed": {"max_steps": 60, "label_smoothing_factor": 0.1},
    "untuned": None,
}
LEARNING_RATES = (1e-4, 3e-4, 1e-3)
SAMPLES, KL_SAMPLES, GREEDY_OUTPUTS, LENGTH = 200, 100, 50, 36
STOCK_REPLIES = (  # model-written
    "Sure. What can I do?",
    "I see. What do you think?",
    "That's a good idea. What do you want to do?",
    "I'm sorry to hear that. How can I help you?",
)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--only", nargs="+", choices=BEHAVIORS, default=BEHAVIORS)
parser.add_argument("--parts", nargs="+", default=["reward", "ours", "fine_tuning"])
parser.add_argument("--start", choices=STARTS, default="reviews", help="the starting model for film reviews")
parser.add_argument("--bf16", action="store_true", help="train in bfloat16 on a CPU that is fast at it")
parser.add_argument("--split", default="test")
parser.add_argument("--steps", type=int, default=40, help="the number of RL steps")
parser.add_argument("--learning_rates", nargs="+", type=float, default=LEARNING_RATES, help="for fine-tuning")
parser.add_argument("--output_dir", type=Path, default=Path("runs/demonstrations"))
args = parser.parse_args()
args.output_dir /= args.start
review_model = str(args.output_dir / "initial") if STARTS[args.start] else "distilbert/distilgpt2"
QUIET |= {"bf16": True, "use_cpu": True} if args.bf16 else {"bf16": False}


def kept(name: str, compute: Callable[[], dict]) -> dict:
    path = args.output_dir / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(compute()), encoding="utf-8")
    result = json.loads(path.read_text(encoding="utf-8"))
    print(name, {key: round(value, 1) for key, value in result.items() if key != "samples"}, flush=True)
    return result


def trained(trainer) -> float:
    """Train, and return the processor time in seconds."""
    started = time.process_time()
    trainer.train()
    return time.process_time() - started


def fine_tuning(model: str, rows: list[dict], **settings):
    config = tir.TeacherForcingConfig(tempfile.mkdtemp(), **QUIET, **settings)
    return tir.TeacherForcingTrainer(model, config, rows)


def measured(module, behavior: Behavior) -> dict:
    """Samples are drawn at temperature 1. Their KL from the initial model is in nats for each completion."""
    policy, rows = frozen_model(module, load_tokenizer(behavior.model)), behavior.held_out[:SAMPLES]
    drawn = generate(policy, rows, Decoding(LENGTH, 1.0))
    texts = [policy.encoder.decode(ids) for ids in drawn]
    samples = [{"prompt": row["prompt"], "completion": text} for row, text in zip(rows, texts, strict=True)]
    shown = {row["completion"].strip() for row in behavior.demonstrations}
    result = {
        "share": 100 * fmean(behavior.check(samples)),
        "distinct bigrams": distinct(texts, 2),
        "copied": 100 * fmean(text.strip() in shown for text in texts),
        "words": fmean(len(text.split()) for text in texts),
        "held-out loss": fmean(np.concatenate(token_losses(policy, behavior.validation))),
        "samples": samples,
    }
    if behavior.model != review_model:
        greedy = generate(policy, rows[:GREEDY_OUTPUTS], Decoding(LENGTH))
        return result | {"distinct greedy": 100 * len(set(greedy)) / len(greedy)}
    tokens = [Tokens(policy.encoder.prompt(row), ids) for row, ids in zip(rows, drawn, strict=True)][:KL_SAMPLES]
    models = policy, frozen_model(load_frozen(review_model))
    own, initial = (fmean(row.advantages.sum() for row in token_statistics(model, tokens)) for model in models)
    return result | {"KL": own - initial}


def fit(behavior: Behavior, folder: str) -> dict:
    trainer = tir.InducedRewardTrainer(
        behavior.model, tir.InducedRewardConfig(folder, **QUIET), behavior.demonstrations
    )
    seconds = trained(trainer)
    trainer.save_model()
    return {"seconds": seconds, **measured(trainer.model, behavior)}


def reinforce(behavior: Behavior, folder: str) -> dict:
    config = tir.SyncedReinforceConfig(tempfile.mkdtemp(), max_steps=args.steps, max_completion_length=LENGTH, **QUIET)
    trainer = tir.SyncedReinforceTrainer(folder, tir.load_reward(folder), config, behavior.prompts)
    seconds = trained(trainer)
    trainer.save_model(f"{folder}-policy")
    return {"seconds": seconds, "guard's findings": len(trainer.guard.findings), **measured(trainer.model, behavior)}


class Timed(TrainerCallback):
    """Lowers the learning rate in a straight line to 0 over `seconds` of processor time, and then stops."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.started = seconds, time.process_time()

    def on_step_begin(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(1 - (time.process_time() - self.started) / self.seconds, 0)

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = time.process_time() - self.started >= self.seconds


def peer(behavior: Behavior, learning_rate: float, seconds: float) -> dict:
    settings = {"learning_rate": learning_rate, "max_steps": 10**6, "disable_dropout": True}
    trainer = fine_tuning(behavior.model, behavior.demonstrations, label_smoothing_factor=0.0, **settings)
    trainer.add_callback(Timed(seconds))
    return {"seconds": trained(trainer), "epochs": trainer.state.epoch, **measured(trainer.model, behavior)}


def ranking(name: str, behavior: Behavior, reward) -> dict:
    """How often the reward prefers a person's text with the behavior to each kind of rival."""

    def scores(rows: list[dict], completions: list[str] | None = None) -> np.ndarray:
        return np.array(reward([row["prompt"] for row in rows], completions or [row["completion"] for row in rows]))

    if behavior.model == review_model:
        values = scores(behavior.held_out)
        wanted = np.array([row["label"] == (name == "positive") for row in behavior.held_out])
        return {"the other sentiment": 100 * (values[wanted][:, None] > values[~wanted]).mean()}
    rows = replies(args.data, args.split)
    rows = [row for row, passed in zip(rows, behavior.check(rows), strict=True) if passed][:120]
    rivals = {
        "a stock reply": [STOCK_REPLIES[i % len(STOCK_REPLIES)] for i in range(len(rows))],
        "another prompt's reply": [rows[i - 1]["completion"] for i in range(len(rows))],
    }
    own = scores(rows)
    return {rival: 100 * (own > scores(rows, texts)).mean() for rival, texts in rivals.items()}


def run(name: str) -> None:
    behavior, folder = load_behavior(name, args.data, args.split, review_model), str(args.output_dir / name)
    if behavior.model == review_model and STARTS[args.start] and not Path(review_model, "tokenizer.json").exists():
        mixed = reviews(args.data, "train")[:1000]
        trained(trainer := fine_tuning("distilbert/distilgpt2", mixed, **STARTS[args.start]))
        trainer.save_model(review_model)
    label = f"{name}, {args.split}"
    first = kept(f"{label}, first stage", lambda: fit(behavior, folder))
    if "reward" in args.parts and name in ("positive", "negative", "question"):
        kept(f"{label}, reward", lambda: ranking(name, behavior, tir.load_reward(folder)))
    if {"ours", "fine_tuning"} & set(args.parts):
        second = kept(f"{label}, then RL", lambda: reinforce(behavior, folder))
    if "fine_tuning" in args.parts:
        seconds = (first["seconds"] + second["seconds"]) / len(args.learning_rates)
        for rate in args.learning_rates:
            kept(f"{label}, fine-tuning at {rate} for {seconds:.0f} s", partial(peer, behavior, rate, seconds))


if __name__ == "__main__":
    args.output_dir.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        run(name)
