"""Two tiny teachers that each know half of SCAN: `python examples/benchmarks/routing.py DATA`."""

import sys
import time
from pathlib import Path

import torch
from teacher_tasks import QUIET, scan, taught
from teachers import outputs, score

from trl_induced_reward import InducedRewardModel, RoutedReward, SyncedReinforceConfig, SyncedReinforceTrainer

STEPS, BATCH = 500, 32

torch.set_num_threads(1)
work = Path("runs/teachers")
task = scan(Path(sys.argv[1]), work)
for row in (*task.train, *task.test):
    row["half"] = "after" if " after " in row["prompt"] else "and"
train, test = (
    {half: [row for row in rows if row["half"] == half] for half in ("and", "after")}
    for rows in (task.train, task.test)
)
teachers = {
    half: InducedRewardModel(taught(work / f"scan-{half}", task.student, None, rows, max_steps=600, learning_rate=3e-3))
    for half, rows in train.items()
}


def report(name: str, reward: object, rows: list[dict], batch: int) -> None:
    settings = {"max_steps": STEPS, "per_device_train_batch_size": batch, "max_completion_length": task.limit}
    config = SyncedReinforceConfig(str(work / "scratch"), learning_rate=2e-3, disable_tqdm=True, **settings, **QUIET)
    trainer, started = SyncedReinforceTrainer(task.student, reward, config, rows), time.process_time()
    trainer.train()
    seconds = time.process_time() - started
    right = {half: round(score(task, outputs(task, trainer.model, own), own), 1) for half, own in test.items()}
    print(f"{name}: {right} % right, in {seconds:.1f} s")


for half, teacher in teachers.items():
    report(f"The teacher of '{half}', on its half", teacher, train[half], BATCH)
report("One teacher on all rows", teachers["and"], task.train, 2 * BATCH)
report("Routed", RoutedReward(teachers, "half"), task.train, 2 * BATCH)
