"""Tiny agents, trained here and by TRL's `DistillationTrainer` and `GRPOTrainer`: accuracy and wall time.

    python examples/benchmarks/agents.py accuracy
    python examples/benchmarks/agents.py longer
    python examples/benchmarks/agents.py speed

Every method starts from the same model, takes 80 steps of 16 episodes, and gets the same search for its learning rate
on validation shops. `DistillationTrainer` also tries the forward KL (`beta=0`) beside its default, the reverse KL. The
best settings are then run with new seeds and measured on test shops. Models and scores are cached.
"""

import argparse
import asyncio
import functools
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean

import trl
from agent_tasks import ITEMS, TASKS, Shop, accuracy, correct, model_by, rows, tokenizer
from datasets import Dataset
from transformers import PrinterCallback

from trl_induced_reward import SyncedReinforceConfig, SyncedReinforceTrainer

RATES = (1e-3, 3e-3, 1e-2, 3e-2)
OURS = SyncedReinforceTrainer, SyncedReinforceConfig
DISTILLATION, GRPO = (trl.DistillationTrainer, trl.DistillationConfig), (trl.GRPOTrainer, trl.GRPOConfig)
METHODS = {  # the classes, the teacher, and whether the environment's reward is used
    "DistillationTrainer, good teacher": (DISTILLATION, "good", False),
    "SyncedReinforceTrainer, good teacher": (OURS, "good", False),
    "GRPOTrainer, reward": (GRPO, None, True),
    "SyncedReinforceTrainer, flawed teacher and reward": (OURS, "flawed", True),
}


def verifier(**arguments):
    return correct(**arguments)


verifier.kind = "verifier"


def train(method, task, rate, seed, cache, tools=None, **settings):
    """The trained model, and the seconds of wall time and of processor time that training took."""
    (trainer_class, config_class), teacher, rewarded = METHODS[method]
    settings = {"max_steps": 80, **settings}
    settings |= {"per_device_train_batch_size": 16, "max_completion_length": 32, "seed": seed}
    settings |= {"max_tool_calling_iterations": 2, "learning_rate": rate, "activation_checkpointing": False}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    parts = dict(tools or {"environment_factory": Shop})
    parts |= {"teacher_model": model_by(teacher, task, cache)} if teacher else {}
    parts |= {"reward_funcs": verifier if "reward_weights" in settings else correct} if rewarded else {}
    trainer = trainer_class(
        model_by("start", task, cache),
        args=config_class(tempfile.mkdtemp(), **settings),
        train_dataset=Dataset.from_list(rows(task, 1280, f"train {seed}")),
        processing_class=tokenizer(),
        **parts,
    )
    trainer.remove_callback(PrinterCallback)
    wall, processor = time.perf_counter(), time.process_time()
    trainer.train()
    return trainer.model, time.perf_counter() - wall, time.process_time() - processor


def score(method, task, seed, cache, learning_rate, **settings):
    """Seed 0 is measured on validation shops, and the other seeds on test shops."""
    file = cache / f"{method} {task} {seed} {learning_rate} {list(settings.values())}.json"
    if not file.exists():
        model, *_ = train(method, task, learning_rate, seed, cache, **settings)
        file.write_text(json.dumps(accuracy(model, rows(task, 270, "test" if seed else "validation"))))
    return json.loads(file.read_text())


def compare_accuracy(options):
    for task in options.tasks:
        for author in ("start", "good", "flawed"):
            print(f"{task}, {author}: {accuracy(model_by(author, task, options.cache), rows(task, 270, 'test')):.2f}")
        for method in (method for method in METHODS if options.only in method):
            variants = [{"beta": 0.0}, {"beta": 1.0}] if METHODS[method][0] is DISTILLATION else [{}]
            tried = [{"learning_rate": rate, **variant} for variant in variants for rate in RATES]
            search = [round(score(method, task, 0, options.cache, **settings), 2) for settings in tried]
            best = tried[search.index(max(search))]
            scores = [score(method, task, seed + 1, options.cache, **best) for seed in range(options.seeds)]
            shown = " ".join(f"{each:.2f}" for each in scores)
            print(f"{task}, {method}: {fmean(scores or [0]):.2f} ({shown}) with {best}. Search: {search}", flush=True)


def compare_longer(options):
    """Five times the steps, with one seed on test shops. Ours has the reward marked as a verifier, with weight 4."""
    grpo, ours = list(METHODS)[2:]
    for method, rate, settings in ((ours, 3e-3, {"reward_weights": [4.0]}), (grpo, 1e-3, {}), (grpo, 3e-4, {})):
        right = score(method, TASKS[0], 1, options.cache, rate, max_steps=400, **settings)
        print(f"{method}, 400 steps at {rate:g}: {right:.2f}", flush=True)


def compare_speed(options):
    """The same 50 ms tool, as an environment's method, a function, and an async function."""

    class SlowShop(Shop):
        delay = 0.05

    shop = SlowShop()
    shop.reset(0, ITEMS[0])

    @functools.wraps(shop.price, updated=())
    async def async_price(key):
        await asyncio.sleep(shop.delay)
        return shop.prices[key]

    theirs, ours = list(METHODS)[:2]
    for method, kind, tools, settings in (
        (theirs, "an environment", {"environment_factory": SlowShop}, {"beta": 0.0}),
        (ours, "an environment", {"environment_factory": SlowShop}, {}),
        (ours, "an async function", {"tools": [async_price]}, {}),
        (ours, "a function", {"tools": [shop.price]}, {}),
        (ours, "a function in threads", {"tools": [shop.price]}, {"threaded_tools": "all"}),
    ):
        _, wall, processor = train(method, TASKS[0], 1e-2, 1, options.cache, tools, **settings)
        print(f"{method}, {kind}: {wall:.1f} s, with {processor:.1f} s of processor time", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["accuracy", "longer", "speed"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--only", default="", help="Run only the methods whose names contain this text.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=Path("runs/agents"))
    options = parser.parse_args()
    {"accuracy": compare_accuracy, "longer": compare_longer, "speed": compare_speed}[options.measure](options)
