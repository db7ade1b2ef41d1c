"""The peak memory of a Qwen3 recipe at its real size, on one simulated GPU of 80 GB.

    PYTHONPATH=tests python examples/benchmarks/gpu_recipes.py 1.7b
    PYTHONPATH=tests python examples/benchmarks/gpu_recipes.py 8b

Large tensors are allocated but not computed, so no weights are needed. Every prompt has 128 tokens, and every
completion reaches the length limit. The trainer takes two steps, so that the optimizer's state exists.
"""

import simulated_gpu

# isort: split
import argparse
import gc
import random
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
import yaml
from measuring import load, random_text, tokenizer_of
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback

from trl_induced_reward import (
    InducedRewardModel,
    Sample,
    Scorer,
    Signals,
    SyncedReinforceConfig,
    SyncedReinforceTrainer,
    trainers,
)
from trl_induced_reward.compute import language_model
from trl_induced_reward.compute.budget import SamplerBudget
from trl_induced_reward.compute.language_model import frozen_model
from trl_induced_reward.protocols import Decoding

RECIPES, PROMPT_TOKENS = Path(__file__).parents[1] / "recipes", 128
peaks = Counter()


@contextmanager
def phase(name: str):
    torch.cuda.reset_peak_memory_stats()
    yield
    peaks[name] = max(peaks[name], torch.cuda.max_memory_allocated())


class ServedTeacher(Scorer):
    """Stands in for a teacher on other GPUs, which sends 21 log-probabilities for each token."""

    likelihood_weight = 1.0

    def signals(self, rollouts):
        tokens = torch.tensor([token for rollout in rollouts for token in rollout.tokens.completion])
        return Signals.from_log_probs(tokens[:, None] + torch.arange(21), torch.full((len(tokens), 21), -4.0))


class MeasuredTrainer(SyncedReinforceTrainer):
    def collect(self, step):
        with phase("Scoring"):
            return super().collect(step)

    def training_step(self, model, inputs, *args):
        inputs["passes"] = inputs["passes"][:2]  # the second pass is the first to run beside the gradients
        with phase("Update"):
            return super().training_step(model, inputs, *args)

    # These checks read values, which large tensors do not have here.
    def _get_grad_norm(self, model, grad_norm=None):
        self._had_gradient = True

    def _require_sound_weights(self):
        pass


class TwoSteps(TrainerCallback):
    def on_optimizer_step(self, *args, **kwargs):
        peaks["Update"] = max(peaks["Update"], torch.cuda.max_memory_allocated())

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 2


def trainer_of(recipe: dict) -> MeasuredTrainer:
    policy, teacher = (recipe[key].rpartition("-")[2] for key in ("model_name_or_path", "reward_model"))
    tokenizer, uses_lora = tokenizer_of(policy), recipe.get("use_peft", False)
    is_served = recipe["reward_model"].startswith("http")
    reward = ServedTeacher() if is_served else InducedRewardModel(frozen_model(load(teacher, teacher=True), tokenizer))
    sizes = {name: recipe[name] for name in ("max_completion_length", "per_device_train_batch_size", "max_steps")}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    config = SyncedReinforceConfig(tempfile.mkdtemp(), **sizes, **quiet, teacher_rows=False, collapse_guard="off")
    adapter = LoraConfig(r=recipe["lora_r"], target_modules=recipe["lora_target_modules"]) if uses_lora else None
    data = [{"prompt": random_text(PROMPT_TOKENS, seed)} for seed in range(8192)]
    model = load(policy, teacher=uses_lora)  # LoRA's base is in bfloat16, as a teacher is
    return MeasuredTrainer(model, reward, config, data, None, tokenizer, adapter, [TwoSteps()])


def random_samples(prompts, decoding, seeds) -> list[Sample]:
    tokens = decoding.max_new_tokens
    ids = (tuple(random.Random(seed).choices(range(2, 128), k=tokens)) for seed in seeds)
    return [Sample(each, torch.full((tokens,), -12.0)) for each in ids]


def measure_sampling(name: str, model, decoding: Decoding, wanted: int) -> None:
    """The cache is largest at the last tokens, so the rows are given all but their last two as prompts."""
    with model.inference():
        rows = SamplerBudget(model, decoding).rows(PROMPT_TOKENS, wanted)
    prompts = [(2 + row,) * (PROMPT_TOKENS + decoding.max_new_tokens - 2) for row in range(rows)]
    with phase(f"{name}, {rows} of {wanted} rows at once"):
        model.sample(prompts, Decoding(2, decoding.temperature), range(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=["1.7b", "8b"])
    recipe = yaml.safe_load((RECIPES / f"qwen3_{parser.parse_args().size}.yaml").read_text())
    trainer = trainer_of(recipe)
    trainer.remove_callback(PrinterCallback)
    trainer.sampler.sample = random_samples
    trainer.train()
    gc.collect()
    args, held = trainer.args, torch.cuda.memory_allocated()
    measure_sampling("Sampling", trainer.sampler.model, args.decoding, args.sync_steps * args.train_batch_size)
    measure_sampling("Evaluation", trainer.readable_model(), args.decoding, recipe["max_eval_rows"])
    for name, size in {"Held between steps": held, **peaks, "The trainer's estimate": trainer.memory_plan.peak}.items():
        print(f"{name}: {size / 1e9:.1f} GB")


if __name__ == "__main__":
    # These two would read every weight, and write the base of an adapter to disk.
    language_model.checksum, trainers.policy.keep_base = (lambda model: "no values"), (lambda *_: None)
    with simulated_gpu.sizes_only():
        main()
