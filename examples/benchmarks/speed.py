"""A student under a teacher, by our trainer and by TRL's `DistillationTrainer`, each with its defaults.

    python examples/benchmarks/speed.py
    python examples/benchmarks/speed.py --works pilot-32 --sides ours   # the other figures are kept in --output

The clock runs from building the trainer to the end of training.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from measuring import CUDA, in_new_process, load, peak_bytes, prompts, seconds, settings, tokenizer_of
from peft import LoraConfig
from transformers import PrinterCallback
from trl import DistillationConfig, DistillationTrainer

from trl_induced_reward import InducedRewardModel, SyncedReinforceConfig, SyncedReinforceTrainer


class Work(NamedTuple):
    student: str
    teacher: str
    steps: int
    batch: int
    new_tokens: int
    lora: bool = False


WORKS = {
    "pilot-32": Work("narrow", "narrow", 32, 8, 512),
    "pilot-128": Work("narrow", "narrow", 128, 8, 512),
    "smol": Work("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", 4, 16, 128, lora=True),
    "gpu": Work("1.7B", "8B", 32, 32, 512),
}
PEERS = {"trl": {}, "trl-without-checkpointing": {"activation_checkpointing": False}}


def measure(work: Work, side: str) -> dict:
    student, teacher, tokenizer = load(work.student), load(work.teacher, teacher=True), tokenizer_of(work.student)
    data, options = prompts(work.student, work.steps * work.batch), settings(work.steps, work.batch, work.new_tokens)
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if work.lora else None
    common = {"processing_class": tokenizer, "peft_config": adapter}
    started = seconds()
    if side == "ours":
        reward = InducedRewardModel(teacher, tokenizer)
        trainer = SyncedReinforceTrainer(student, reward, SyncedReinforceConfig(**options), data, **common)
    else:
        config = DistillationConfig(**options, **PEERS[side], dataloader_pin_memory=CUDA)
        trainer = DistillationTrainer(student, teacher, config, data, **common)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    elapsed = seconds() - started
    if trainer.state.global_step != work.steps:
        raise RuntimeError(f"{side} stopped after {trainer.state.global_step} of {work.steps} steps.")
    tokens = trainer.state.log_history[0]["completions/mean_length"] * work.batch * work.steps
    return {"seconds": elapsed, "tokens": tokens, "peak_bytes": peak_bytes()}


def print_table(results: dict) -> None:
    print("| Work | Trainer | Seconds | Completion tokens | Ours is faster: a run, a token | Peak GB |")
    print("| --- " * 6 + "|")
    for work, sides in results.items():
        for side, result in sides.items():
            ours = sides.get("ours", result)
            ratio = result["seconds"] / ours["seconds"]
            lead = "" if result is ours else f"{ratio:.1f}×, {ratio * ours['tokens'] / result['tokens']:.1f}×"
            figures = f"{result['seconds']:.0f} | {result['tokens']:,.0f} | {lead} | {result['peak_bytes'] / 1e9:.1f}"
            print(f"| {work} | {side} | {figures} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=[work for work in WORKS if work != "gpu"])
    parser.add_argument("--sides", nargs="+", choices=["ours", *PEERS], default=["ours", "trl"])
    parser.add_argument("--output", type=Path, default=Path("runs/speed.json"))
    args = parser.parse_args()

    args.output.parent.mkdir(parents=True, exist_ok=True)
    for work in args.works:
        for side in args.sides:
            result = in_new_process(measure, WORKS[work], side)
            results = json.loads(args.output.read_text()) if args.output.exists() else {}
            results.setdefault(work, {})[side] = result
            args.output.write_text(json.dumps(results, indent=2))
    print_table(results)


if __name__ == "__main__":
    main()
