"""Kernel launches and host synchronisations on the simulated GPU, beside transformers and TRL.

    PYTHONPATH=tests python examples/benchmarks/gpu_launches.py

The models have the 28 layers of Qwen3-1.7B but a width of 32, since a layer's width does not change its launches.
"""

import os

os.environ |= {"SIMULATED_GPUS": "1", "USE_HUB_KERNELS": "0"}  # with two GPUs, TRL would use DataParallel
import simulated_gpu

# isort: split
from collections import Counter

import torch
from measuring import load, prompts, settings, tokenizer_of
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback, TrainerCallback
from trl import DistillationConfig, DistillationTrainer

from trl_induced_reward import InducedRewardModel, SyncedReinforceConfig, SyncedReinforceTrainer
from trl_induced_reward.protocols import Decoding

MODEL, PERIOD, ROWS, TOKENS = "narrow, 28 layers", 4, 8, 4
PROMPTS = [(3, 4, 5), (4, 5)]


def adapter():
    return LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def totals(counts) -> Counter:
    return Counter(launches=counts.launches.total(), syncs=counts.syncs.total())


def our_trainer(collapse_guard: str | None = None, **more) -> SyncedReinforceTrainer:
    own = {"sync_steps": PERIOD, "teacher_rows": False, "collapse_guard": collapse_guard}
    config = SyncedReinforceConfig(**settings(2 * PERIOD, ROWS, TOKENS), **own)
    tokenizer, policy = tokenizer_of(MODEL), load(MODEL, teacher="peft_config" in more)  # LoRA's base is in bfloat16
    reward = InducedRewardModel(load(MODEL, teacher=True), tokenizer)
    return SyncedReinforceTrainer(policy, reward, config, prompts(MODEL, 64), processing_class=tokenizer, **more)


def trl_trainer(**options) -> DistillationTrainer:
    config = DistillationConfig(**settings(2 * PERIOD, ROWS, TOKENS), **options)
    student, teacher = load(MODEL), load(MODEL, teacher=True)
    return DistillationTrainer(student, teacher, config, prompts(MODEL, 64), processing_class=tokenizer_of(MODEL))


def sampling_with(model):
    return lambda tokens: model.sample(PROMPTS, Decoding(tokens, 1.0, stop_bias=-1000), range(len(PROMPTS)))


def generating_with(model):
    ids = torch.tensor([[3, 4, 5], [0, 4, 5]], device="cuda")
    return lambda tokens: model.eval().generate(
        input_ids=ids, attention_mask=ids.sign(), max_new_tokens=tokens, do_sample=True, top_k=0, eos_token_id=None
    )


def for_each_token(write) -> dict[str, float]:
    """The difference between 32 tokens and 16, so that reading the prompts does not count."""
    write(1)
    runs = []
    for tokens in (16, 32):
        with simulated_gpu.counting() as counts:
            write(tokens)
        runs.append(totals(counts))
    return {name: (runs[1][name] - runs[0][name]) / 16 for name in ("launches", "syncs")}


def for_each_update(trainer, sampler, method: str) -> dict[str, float]:
    """The mean over the second sync period of everything but sampling: scoring, the loss and the optimizer step."""
    sample, sampling, marks = getattr(sampler, method), Counter(), []

    def counted_sample(*args, **kwargs):
        with simulated_gpu.counting() as own:
            samples = sample(*args, **kwargs)
        sampling.update(totals(own))
        return samples

    class Mark(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            marks.append(totals(counts) - sampling)

    setattr(sampler, method, counted_sample)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Mark())
    with simulated_gpu.counting() as counts:
        trainer.train()
    assert sampling and len(marks) == 2 * PERIOD
    return {name: (marks[-1][name] - marks[PERIOD - 1][name]) / PERIOD for name in ("launches", "syncs")}


def print_table(title: str, rows: dict[str, dict[str, float]]) -> None:
    print(f"\n| {title} | Launches | Host synchronisations |\n| --- | --- | --- |")
    for name, row in rows.items():
        print(f"| {name} | {row['launches']:,.0f} | {row['syncs']:.1f} |", flush=True)


if __name__ == "__main__":
    ours, with_lora = our_trainer(), our_trainer(peft_config=adapter())
    writers = {
        "Our sampler": sampling_with(ours.sampler.model),
        "Our evaluation": sampling_with(ours.readable_model()),
        "`generate`": generating_with(load(MODEL, teacher=True)),
        "Our sampler, with LoRA": sampling_with(with_lora.sampler.model),
        "`generate`, with LoRA": generating_with(get_peft_model(load(MODEL, teacher=True), adapter())),
    }
    print_table("One decoded token", {name: for_each_token(write) for name, write in writers.items()})
    updates = {}
    for name, trainer in {"": ours, " without its collapse guard": our_trainer("off")}.items():
        updates[f"`SyncedReinforceTrainer`{name}"] = for_each_update(trainer, trainer.sampler, "sample")
    for name, options in {"": {}, " without activation checkpointing": {"activation_checkpointing": False}}.items():
        peer = trl_trainer(**options)
        updates[f"`DistillationTrainer`{name}"] = for_each_update(peer, peer.model, "generate")
    print_table("One update, without its sampling", updates)
