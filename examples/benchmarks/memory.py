"""The memory that a trainer expects beside its measured peak, and what a larger step adds under one budget.

python examples/benchmarks/memory.py
"""

import psutil
import torch
from measuring import CUDA, in_new_process, load, peak_bytes, random_text, settings, tokenizer_of
from peft import LoraConfig
from transformers import PrinterCallback

from trl_induced_reward import InducedRewardModel, SyncedReinforceConfig, SyncedReinforceTrainer


def train(
    name: str, steps: int, rows: int, prompt_tokens: int, new_tokens: int, lora: bool, budget: int | None
) -> dict:
    tokenizer, data = tokenizer_of(name), [{"prompt": random_text(prompt_tokens, i)} for i in range(steps * rows)]
    trainer = SyncedReinforceTrainer(
        load(name),
        InducedRewardModel(load(name, teacher=True), tokenizer),
        SyncedReinforceConfig(**settings(steps, rows, new_tokens), max_batch_tokens=budget),
        data,
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, target_modules="all-linear") if lora else None,
    )
    trainer.remove_callback(PrinterCallback)
    before = torch.cuda.memory_allocated() if CUDA else psutil.Process().memory_info().rss
    trainer.train()
    return {"expected": trainer.memory_plan.peak, "peak": peak_bytes(), "added": peak_bytes() - before}


if __name__ == "__main__":
    for name, lora in ("1.7B, 2 layers", True), ("1.7B, 2 layers, 32K words", False):
        run = in_new_process(train, name, 2, 4, 232, 24, lora, None)
        way = "LoRA" if lora else "every weight"
        print(f"{name}, {way}: expected {run['expected'] / 1e9:.2f} GB, measured {run['peak'] / 1e9:.2f} GB")
    few, many = (in_new_process(train, "small", 1, rows, 20, 480, False, 2048)["added"] for rows in (8, 64))
    print(f"A step adds {few / 1e6:.0f} MB for 8 rows of 500 tokens, and {many / 1e6:.0f} MB for 64: {many / few:.2f}×")
