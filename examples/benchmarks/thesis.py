"""The thesis's methods side by side, on unlabeled prompts and in about the same processor time. It prints one table.

    python examples/benchmarks/thesis.py DATA --task de-en --seeds 1 2 3

The tasks "de-en" and "en-de" train a small translator first, and "quora" fine-tunes t5-small. In "student", the small
translator teaches a smaller one. Finished runs are kept with their outputs, so the command resumes.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from preference_peers import kept
from small_models import LABELED_PAIRS, QUIET, read, translation_rows, translator
from transformers import PrinterCallback

from trl_induced_reward import (
    InducedRewardModel,
    RegressionRewardModel,
    SelfTrainingConfig,
    SelfTrainingTrainer,
    SyncedReinforceConfig,
    SyncedReinforceTrainer,
    TeacherForcingConfig,
    TeacherForcingTrainer,
)
from trl_induced_reward.evaluation import generation_metrics, paired_bootstrap
from trl_induced_reward.evaluation.degeneration import is_copy
from trl_induced_reward.pipeline import generate_texts

LIMIT = 40  # tokens in an output


@dataclass
class Task:
    model: str  # after fine-tuning
    pairs: list[dict]
    unlabeled: list[dict]
    validation: list[dict]
    test: list[dict]
    metric: str
    batch: int
    runs: dict[str, tuple[int, float]]  # each method's steps and learning rate
    template: str | None = None
    teacher: str | None = None
    bf16: bool = False  # faster for t5-small, on a CPU that supports it


def translation(direction: str, data: Path, work: Path) -> Task:
    train, *held_out = (translation_rows(data, split, direction) for split in ("train", "validation", "test"))
    unlabeled = [{"prompt": row["prompt"]} for row in train[LABELED_PAIRS:] if len(row["prompt"].split()) <= 16]
    runs = {"self-training": (200, 1e-3), "regression": (200, 1e-4), "algorithm-1": (300, 1e-4), "ours": (300, 1e-3)}
    return Task(translator(data, work, direction), train[:LABELED_PAIRS], unlabeled, *held_out, "sacrebleu", 32, runs)


def student(data: Path, work: Path) -> Task:
    task = translation("de-en", data, work)
    task.teacher, task.model = task.model, translator(data, work, "de-en", student=True)
    task.runs = {"greedy-outputs": (450, 3e-3), "self-training": (220, 3e-3), "ours": (300, 3e-3)}
    return task


def quora(data: Path, work: Path) -> Task:
    pairs, template = read(data, "quora", "train")[::15][:LABELED_PAIRS], "paraphrase: {prompt}"
    if not ((folder := work / "quora") / "config.json").exists():
        settings = QUIET | {"bf16": True}
        config = TeacherForcingConfig(str(folder), template=template, max_steps=250, learning_rate=5e-4, **settings)
        trainer = TeacherForcingTrainer("google-t5/t5-small", config, pairs)
        trainer.train()
        trainer.save_model()
    held_out = read(data, "quora", "validation")[:500], read(data, "quora", "test")[:1000]
    runs = {"self-training": (30, 3e-4), "regression": (30, 1e-4), "algorithm-1": (60, 1e-4), "ours": (60, 3e-4)}
    runs["ours-no-copies"] = runs["ours"]
    return Task(
        str(folder), pairs, read(data, "quora", "unlabeled"), *held_out, "ibleu4", 16, runs, template, bf16=True
    )


TASKS = {"de-en": partial(translation, "de-en"), "en-de": partial(translation, "en-de")}
TASKS |= {"student": student, "quora": quora}


def not_copied(prompts: list[str], completions: list[str], **_) -> list[float]:
    return [float(not is_copy(text, prompt)) for prompt, text in zip(prompts, completions, strict=True)]


def trainer_for(task: Task, method: str, settings: dict):
    if method in ("self-training", "greedy-outputs"):
        labels = {"pseudo_labels": "beam", "num_beams": 4} if method == "self-training" else {}
        config = SelfTrainingConfig(**labels, labeler_name_or_path=task.teacher, collapse_guard="off", **settings)
        return SelfTrainingTrainer(task.model, config, task.unlabeled)
    if method.startswith("ours"):
        rewards = [task.teacher and InducedRewardModel(task.teacher)] + [not_copied] * (method == "ours-no-copies")
        return SyncedReinforceTrainer(task.model, rewards, SyncedReinforceConfig(**settings), task.unlabeled)
    reward, settings = None, {"sync_steps": 20} | settings  # the thesis's 5,000 would never sync in so short a run
    if method == "regression":
        reward, settings = RegressionRewardModel(task.model, template=task.template), {"reward_scale": 1.0} | settings
        reward.fit(task.pairs, settings["max_steps"], max_completion_length=LIMIT, seed=settings["seed"])
    return SyncedReinforceTrainer(task.model, reward, SyncedReinforceConfig.thesis(**settings), task.unlabeled)


def outputs(task: Task, model: str, rows: list[dict]) -> list[str]:
    return generate_texts(model, rows, max_completion_length=LIMIT + 10, template=task.template)


def run(task: Task, method: str, given: dict, rows: list[dict]) -> dict:
    steps, rate = task.runs[method]
    with tempfile.TemporaryDirectory() as folder:
        settings = QUIET | {"output_dir": folder, "template": task.template, "max_completion_length": LIMIT}
        settings["bf16"] = task.bf16
        settings |= {"max_steps": steps, "learning_rate": rate, "per_device_train_batch_size": task.batch}
        started = time.process_time()
        trainer = trainer_for(task, method, settings | given)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        seconds = time.process_time() - started
        trainer.save_model()
        return {"outputs": outputs(task, folder, rows), "seconds": seconds, "failure": trainer.failure}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with multi30k and quora")
    parser.add_argument("--task", choices=TASKS, default="de-en")
    parser.add_argument("--methods", nargs="*", help="by default all of the task's")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--settings", type=json.loads, default={}, help="other settings for the methods, as JSON")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/thesis"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    task = TASKS[args.task](args.data, args.output_dir)
    rows, name = getattr(task, args.split), f"{args.task}_{args.split}"
    prompts, references = ([row[column] for row in rows] for column in ("prompt", "completion"))
    start = kept(args.output_dir, name, partial(outputs, task, task.model, rows))
    found = {"copying": [{"outputs": prompts}], "fine-tuning": [{"outputs": start}]}
    for method in task.runs if args.methods is None else args.methods:
        for given in (args.settings | {"seed": seed} for seed in args.seeds):
            label = "_".join([name, method, *(f"{key}={value}" for key, value in given.items())])
            found.setdefault(method, []).append(kept(args.output_dir, label, partial(run, task, method, given, rows)))

    print(
        f"| Method | {task.metric} | Gain | Our lead | Copies, % | Words | Seconds | Stopped |",
        "| --- " * 8 + "|",
        sep="\n",
    )
    texts = {method: [each["outputs"] for each in runs] for method, runs in found.items()}
    for method, runs in found.items():
        scores = [generation_metrics(own, references, prompts, [task.metric]) for own in texts[method]]
        score, copied, words = (fmean(each[key] for each in scores) for key in (task.metric, "copied", "length"))
        gain, lead = (
            "{:+.2f} ({:+.2f} to {:+.2f})".format(*paired_bootstrap(task.metric, *sides, references, prompts))
            if "seconds" in runs[0] and sides[0] and sides[0] is not sides[1]
            else ""
            for sides in ((texts[method], [start]), (texts.get("ours"), texts[method]))
        )
        seconds, stopped = fmean(each.get("seconds", 0) for each in runs), sum(bool(r.get("failure")) for r in runs)
        print(f"| {method} | {score:.2f} | {gain} | {lead} | {copied:.0f} | {words:.1f} | {seconds:.0f} | {stopped} |")


if __name__ == "__main__":
    main()
