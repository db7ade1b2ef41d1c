"""What one GPU holds to train an 8B policy under a 70B teacher, by formula, and the formula checked on small models.

    python examples/benchmarks/memory.py

It counts weights, gradients and AdamW's two moments. Activations, the sampler's cache and the buffer come on top.
"""

import gc
import tempfile
from typing import NamedTuple

import torch
from peft import LoraConfig
from speed_models import load, tokenizer_of
from transformers import PrinterCallback, TrainerCallback

from trl_induced_reward import InducedRewardModel, LengthReward, SyncedReinforceConfig, SyncedReinforceTrainer
from trl_induced_reward.pipeline.opening import large_model


class Size(NamedTuple):
    weights: float
    vocabulary: float  # of those, the embeddings' and the head's, which are not quantised

    @property
    def in_4_bits(self) -> float:
        return (0.5 + 4 / 64) * (self.weights - self.vocabulary) + 2 * self.vocabulary  # a scale for every 64


POLICY, TEACHER, ADAPTER = Size(8.03e9, 1.05e9), Size(70.6e9, 2.1e9), 42e6  # Llama 3, and LoRA of rank 16 throughout

# For each way: the policy, the teacher, the GPUs that train, and the bytes for a policy, a teacher and an adapter.
WAYS = {
    "LoRA, teacher in 4 bits": ("lora", "4 bits", 8, lambda p, t, a, n: 2 * p.weights + 18 * a + t.in_4_bits),
    "QLoRA, teacher in 4 bits": ("qlora", "4 bits", 8, lambda p, t, a, n: p.in_4_bits + 18 * a + t.in_4_bits),
    "LoRA, teacher served": ("lora", "served", 4, lambda p, t, a, n: 2 * p.weights + 18 * a),
    "Every weight, sharded, teacher served": ("whole", "served", 4, lambda p, t, a, n: (16 / n + 2) * p.weights),
}


def saved(name: str) -> tuple[str, Size]:
    model, folder = load(name), tempfile.mkdtemp()
    model.save_pretrained(folder)
    tokenizer_of(name).save_pretrained(folder)
    return folder, Size(model.num_parameters(), model.lm_head.weight.numel())


def measure(policy: str, teacher: str, formula) -> float:
    """The bytes of the distinct tensors after a step in one process, as a share of the formula's."""
    (student, size), (larger, teacher_size), held = saved("random-5M"), saved("random-14M"), {}
    loading = {} if policy == "whole" else large_model(policy == "qlora", dtype="bfloat16")
    quiet = {"save_strategy": "no", "disable_tqdm": True, "collapse_guard": "off", "per_device_train_batch_size": 2}
    config = SyncedReinforceConfig(
        tempfile.mkdtemp(),
        max_steps=1,
        max_completion_length=2,
        model_init_kwargs=loading,
        frozen_dtype="bfloat16",
        **quiet,
    )
    reward = (
        LengthReward()
        if teacher == "served"
        else InducedRewardModel.from_pretrained(larger, **large_model(True, dtype="bfloat16"))
    )
    adapter = None if policy == "whole" else LoraConfig(r=16, target_modules="all-linear")
    trainer = SyncedReinforceTrainer(student, reward, config, [{"prompt": "w2"}], peft_config=adapter)

    class Count(TrainerCallback):
        def on_optimizer_step(self, args, state, control, optimizer, **_):
            gc.collect()  # the last way's models
            alive = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Parameter)]
            tensors = [t for p in alive for t in (p, p.grad, getattr(getattr(p, "quant_state", None), "absmax", None))]
            tensors += [t for moments in optimizer.state.values() for t in moments.values()]
            held.update(
                {t.data_ptr(): t.nbytes for t in tensors if t is not None and t.device.type == args.device.type}
            )

    trainer.add_callback(Count())
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return sum(held.values()) / formula(size, teacher_size, trainer.get_num_trainable_parameters(), 1)


if __name__ == "__main__":
    print("| Way | GPUs that train | GB on each | Measured / formula |\n| --- | --- | --- | --- |")
    for name, (policy, teacher, gpus, formula) in WAYS.items():
        budget = formula(POLICY, TEACHER, ADAPTER, gpus) / 1e9
        print(f"| {name} | {gpus} | {budget:.0f} | {measure(policy, teacher, formula):.3f} |", flush=True)
