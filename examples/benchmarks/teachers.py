"""Learning from a teacher: our defaults beside other methods, in equal processor time. It prints one table.

    python examples/benchmarks/teachers.py DATA [--tasks scan style] [--output_dir runs/teachers]

With --tune each method tries three learning rates on validation rows, and only its best is scored on the test rows.
Finished runs are kept, so the command resumes, and processes with other --tasks or --methods can share the folder.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from teacher_methods import SECOND_TRY, trainer_for
from teacher_tasks import TASKS, Task
from transformers import PrinterCallback

from trl_induced_reward.compute.language_model import LanguageModel
from trl_induced_reward.evaluation import generation_metrics, paired_bootstrap
from trl_induced_reward.evaluation.bootstrap import bootstrap
from trl_induced_reward.models.loading import load_model, load_tokenizer
from trl_induced_reward.pipeline.predictions import decode
from trl_induced_reward.storage.files import write_text
from trl_induced_reward.text.encoding import Encoder


def outputs(task: Task, model, rows: list[dict], name: str | None = None) -> list[str]:
    reader = LanguageModel(model, Encoder(model, load_tokenizer(name or task.student)))
    return decode(reader, rows, "greedy", task.limit).texts


def score(task: Task, texts: list[str], rows: list[dict]) -> float:
    references = [row["completion"] for row in rows]
    if task.passes:
        return 100 * fmean(map(task.passes, texts, references))
    return generation_metrics(texts, references, references, ["sacrebleu"])["sacrebleu"]


def lead(task: Task, runs: list[list[str]], others: list[list[str]]) -> str:
    references = [row["completion"] for row in task.test]
    if task.passes:
        sides = [np.mean([list(map(task.passes, texts, references)) for texts in side], 0) for side in (runs, others)]
        interval = bootstrap(lambda rows: 100 * (sides[0] - sides[1])[rows].mean(), len(references))
    else:
        interval = paired_bootstrap("sacrebleu", runs, others, references, references)
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*interval)


def kept(path: Path, compute):
    if not path.exists():
        write_text(path, json.dumps(compute()))
    return json.loads(path.read_text())


def run(task: Task, folder: Path, method: str, settings: dict, split: str) -> dict:
    """Weights are kept where the same run may later be scored on the test rows."""
    name = "_".join([method.replace(" ", "").replace(",", "-"), *(f"{k}={v}" for k, v in sorted(settings.items()))])
    weights, whole = folder / f"{name}.pt", settings["max_steps"] == task.steps[method]

    def compute() -> dict:
        trainer = trainer_for(
            method,
            task,
            {
                "output_dir": str(folder / "scratch"),
                "disable_tqdm": True,
                "logging_strategy": "steps",
                "logging_steps": 1,
                **settings,
            },
        )
        trainer.remove_callback(PrinterCallback)
        model, rows = trainer.model, getattr(task, split)
        if weights.exists():
            saved = torch.load(weights)
            model.load_state_dict(saved.pop("weights"), strict=False)
        else:
            started = time.process_time()
            trainer.train()
            saved = {"seconds": time.process_time() - started, "log": trainer.state.log_history}
            if whole and split == "validation":
                trained = {key: value.data for key, value in model.named_parameters() if value.requires_grad}
                torch.save(saved | {"weights": trained}, weights)
        texts = outputs(task, model, rows)
        print(f"{folder.name} {name} {split}: {score(task, texts, rows):.2f} in {saved['seconds']:.0f} s", flush=True)
        return saved | {"outputs": texts, "score": score(task, texts, rows)}

    return kept(folder / f"{name}.{split}.json", compute)


def tuned(task: Task, folder: Path, method: str) -> dict:
    def validated(settings: dict) -> float:
        return run(task, folder, method, settings, "validation")["score"]

    short = {"max_steps": round(task.steps[method] * task.tuning_share), "seed": 1}
    best = max((short | {"learning_rate": rate} for rate in task.rates), key=validated)
    return max((best, best | SECOND_TRY.get(method, {})), key=validated)


def table_rows(name: str, task: Task, folder: Path, methods: list[str], tune: bool) -> list[list]:
    def untrained(model: str) -> list[str]:
        return kept(folder / f"{Path(model).name}.json", lambda: outputs(task, load_model(model), task.test, model))

    found = {}
    for method in methods:
        best = (tuned(task, folder, method) if tune else task.best[method]) | {"max_steps": task.steps[method]}
        runs = [run(task, folder, method, best | {"seed": seed}, "test") for seed in task.seeds]
        chosen = ", ".join(
            f"{value:g}" if key == "learning_rate" else f"{key} {value:g}"
            for key, value in best.items()
            if key not in ("seed", "max_steps")
        )
        minutes = f"{fmean(r['seconds'] for r in runs) / 60:.1f}"
        found[method] = [r["outputs"] for r in runs], [f"{best['max_steps']} at {chosen}", minutes]
    ours = found[methods[0]][0]
    found = {role: ([untrained(getattr(task, role))], ["", ""]) for role in ("student", "teacher")} | found
    rows, references = [], [row["completion"] for row in task.test]
    for method, (runs, cost) in found.items():
        looping = fmean(generation_metrics(texts, references, texts, [])["looping"] for texts in runs)
        value = fmean(score(task, texts, task.test) for texts in runs)
        ahead = "" if runs is ours else lead(task, ours, runs)
        rows.append([name * (not rows), method, f"{value:.1f}", ahead, f"{looping:.1f}", *cost])
    return rows


def ablation_rows(name: str, task: Task, folder: Path) -> list[list]:
    best, changes = task.best["ours"] | {"max_steps": task.steps["ours"]}, {"the defaults": {}, **task.ablations}
    scores = {
        label: run(task, folder, "ours", best | change, "validation")["score"] for label, change in changes.items()
    }
    return [[name * (not i), label, f"{value:.1f}"] for i, (label, value) in enumerate(scores.items())]


def show(header: list[str], rows: list[list]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with multi30k and scan")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", help="by default all of each task's")
    parser.add_argument("--tune", action="store_true", help="choose the rates anew")
    parser.add_argument("--ablations", action="store_true", help="also change one setting of ours at a time")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/teachers"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    results, ablations = [], []
    for name in args.tasks:
        task, folder = TASKS[name](args.data, args.output_dir), args.output_dir / name
        folder.mkdir(parents=True, exist_ok=True)
        results += table_rows(
            name, task, folder, [m for m in task.steps if m in (args.methods or task.steps)], args.tune
        )
        ablations += ablation_rows(name, task, folder) if task.ablations and args.ablations else []
    show(["Task", "Method", "Score", "Our lead (95% interval)", "Looping %", "Steps, rate", "Minutes"], results)
    show(["Task", "Ablation", "Validation score"], ablations)


if __name__ == "__main__":
    main()
