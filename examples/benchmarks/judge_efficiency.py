"""How many samples does a policy need under a judge? The score alone, each sentence's reward, and stock GRPO.

    python examples/benchmarks/judge_efficiency.py DATA [--judge google/flan-t5-base]

The policy is a two-layer model, trained here on `multi30k` to write three captions on a topic, so that many runs are
cheap. Without `--judge`, a rule with noise in its log-odds stands in for the judge's model.
"""

import argparse
import random
import re
import tempfile
import zlib
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
from asking import ATTRIBUTES, print_table
from datasets import Dataset
from preference_peers import QUIET, kept, read
from scipy.special import expit
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from trl_induced_reward import JudgedCompletion, JudgeReward, SyncedReinforceConfig, SyncedReinforceTrainer
from trl_induced_reward.rewards.base import Reward
from trl_induced_reward.rewards.judges.scale import sharpened_probability
from trl_induced_reward.rewards.judges.transcript import sentences

TOPICS = """street beach park field water grass snow table road building sidewalk bench
stage city tree wall pool ball car boat"""
PATTERNS = {"animal": ATTRIBUTES["animal"].pattern, "bright colour": r"\b(green|yellow|purple|pink|orange)\b"}
QUESTIONS = {"animal": ATTRIBUTES["animal"].question, "bright colour": "Does this text name a bright colour?"}
GOAL, WINDOW, PRETRAINING_STEPS = 0.85, 64, 900


def pretrain(folder: Path) -> None:
    set_seed(0)
    captions = [row["completion"] for row in read(args.data / "multi30k" / "train.jsonl")]
    short = [text for text in captions if len(text.split()) <= 11 and text.endswith(".")]
    by_topic = {topic: [text for text in short if re.search(rf"\b{topic}\b", text)] for topic in TOPICS.split()}
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    learner = trainers.BpeTrainer(vocab_size=1500, special_tokens=["<pad>", "</s>"], show_progress=False)
    backend.train_from_iterator([*(f" {text}" for texts in by_topic.values() for text in texts), "a:"], learner)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")
    shape = {"vocab_size": len(tokenizer), "n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 96}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, eos_token_id=1, bos_token_id=1, pad_token_id=0))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=PRETRAINING_STEPS, pct_start=0.1)
    for _ in range(PRETRAINING_STEPS):
        topics = random.choices(list(by_topic), k=16)
        texts = [f" {topic}: {' '.join(random.sample(by_topic[topic], 3))}</s>" for topic in topics]
        ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
        model(ids, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


class NoisyRule(Reward):
    """It says yes to about 70% where the pattern is, and to about 17% elsewhere."""

    as_scorer = JudgeReward.as_scorer

    def __init__(self, pattern: str, dense: bool) -> None:
        super().__init__("judge")
        self.pattern, self.dense = pattern, dense

    def check_rows(self, rows) -> int:
        return 1

    def announce(self, completions: int, questions: int) -> None:
        """A rule sends no requests."""

    def log_odds(self, text: str) -> float:
        noise = 0.8 * np.random.default_rng(zlib.crc32(text.encode())).normal()
        return noise + (1 if re.search(self.pattern, text) else -1.8)

    def judged(self, text: str, spans: list) -> JudgedCompletion:
        odds = [self.log_odds(text[:end]) for _, end in spans]
        plain = expit(odds)
        sharpened = [sharpened_probability([yes, 1 - yes])[0] for yes in plain]
        credits, firm_credits = (np.diff([0, *each]).tolist() for each in (plain, sharpened))
        return JudgedCompletion(credits, spans, text, {}, {}, firm_credits)

    def score(self, prompts, completions, **_) -> list[JudgedCompletion]:
        return [self.judged(text, sentences(text)) for text in completions]

    def judge(self, prompts, completions, **_) -> list[JudgedCompletion]:
        return [self.judged(text, [(0, len(text))]) for text in completions]


class Watcher(TrainerCallback):
    """As a reward of weight 0 it sees every sample, and it stops the run when the latest ones reach the goal."""

    __name__ = "watcher"

    def __init__(self, pattern: str) -> None:
        self.pattern, self.holds, self.on_topic = pattern, [], []

    def __call__(self, prompts, completions, **_) -> list[float]:
        self.holds += [bool(re.search(self.pattern, text)) for text in completions]
        self.on_topic += [prompt.strip(" :") in text for prompt, text in zip(prompts, completions, strict=True)]
        return [0.0] * len(prompts)

    @property
    def reached(self) -> bool:
        return len(self.holds) >= WINDOW and fmean(self.holds[-WINDOW:]) >= GOAL

    def on_step_end(self, config, state, control, **_) -> None:
        control.should_training_stop |= self.reached


def run(arm: str, rate: float, attribute: str, seed: int) -> dict:
    dense, watcher = arm == "dense", Watcher(PATTERNS[attribute])
    judge = (
        JudgeReward(args.judge, QUESTIONS[attribute], dense=dense) if args.judge else NoisyRule(watcher.pattern, dense)
    )
    rows = Dataset.from_list([{"prompt": f" {topic}:"} for topic in TOPICS.split() * 8])
    shared = QUIET | {"max_steps": args.max_steps, "per_device_train_batch_size": 16, "max_completion_length": 56}
    shared |= {"learning_rate": rate, "lr_scheduler_type": "constant", "seed": seed, "reward_weights": [1.0, 0.0]}
    if arm.startswith("GRPO"):
        shared["beta"] = args.grpo_beta if arm == "GRPO+KL" else 0.0
        trainer, config = GRPOTrainer, GRPOConfig(tempfile.mkdtemp(), activation_checkpointing=False, **shared)
    else:
        trainer, config = SyncedReinforceTrainer, SyncedReinforceConfig(tempfile.mkdtemp(), **shared)
    trainer(str(policy), [judge, watcher], config, rows, callbacks=[watcher]).train()
    return {
        "samples": len(watcher.holds) if watcher.reached else np.inf,
        "at first": fmean(watcher.holds[:16]),
        "on topic": fmean(watcher.on_topic[-WINDOW:]),
    }


def table():
    yield ["Trainer", "Learning rate", "Median samples to 85%", "Each run", "Then on topic, %"]
    cases = [(attribute, seed) for attribute in args.attributes for seed in args.seeds]
    for arm in args.arms:
        for rate in args.learning_rates:
            name = f"{Path(args.judge or 'rule').name}-{arm}-{rate:g}"
            runs = [kept(args.output_dir, f"{name}-{a}-{seed}", partial(run, arm, rate, a, seed)) for a, seed in cases]
            samples = [each["samples"] for each in runs]
            on_topic = 100 * fmean(each["on topic"] for each in runs)
            yield [arm, f"{rate:g}", median(samples), ", ".join(map(str, samples)), f"{on_topic:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--judge")
    parser.add_argument("--arms", nargs="+", default=["scalar", "dense", "GRPO", "GRPO+KL"])
    parser.add_argument("--attributes", nargs="+", choices=PATTERNS, default=list(PATTERNS))
    parser.add_argument("--learning_rates", nargs="+", type=float, default=[5e-4, 1e-3])
    parser.add_argument("--grpo_beta", type=float, default=0.1)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--max_steps", type=int, default=60)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/judge_efficiency"))
    args = parser.parse_args()
    if not (policy := args.output_dir / "captions").exists():
        pretrain(policy)
    print_table(table())
