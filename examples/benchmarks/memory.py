"""The memory that training holds between steps, by formula, and the formula checked on a small model.

    python examples/benchmarks/memory.py

It counts weights, gradients and AdamW's two moments on one device. Activations and the rollout buffer come on top.
"""

import gc
import tempfile

import torch
from measuring import CUDA
from peft import LoraConfig
from speed_training import small_model
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

from trl_induced_reward import SyncedReinforceConfig, SyncedReinforceTrainer

ADAPTER_SHARE = 0.005

# For each way: the settings, and the bytes for P weights, of which H are the head's, with A in an adapter.
WAYS = {
    "float32 copies": ({}, lambda p, h, a: 16 * p + 8 * p),
    "frozen_dtype='bfloat16'": ({"frozen_dtype": "bfloat16"}, lambda p, h, a: 16 * p + 4 * p),
    "offload_frozen=True": ({"offload_frozen": True}, lambda p, h, a: 16 * p + 4 * h),
    "LoRA on float32 weights": ({"lora": "float32"}, lambda p, h, a: 4 * p + 24 * a),
    "LoRA on bfloat16 weights": ({"lora": "bfloat16"}, lambda p, h, a: 2 * p + 24 * a),
}


def measure(tokenizer, formula, lora=None, **settings) -> float:
    """The bytes of the distinct tensors on the training device after a step, as a share of the formula's."""
    gc.collect()  # the last way's models
    model = small_model(tokenizer, len(tokenizer), 128)
    weights, head = model.num_parameters(), model.lm_head.weight.numel()
    config = SyncedReinforceConfig(
        tempfile.mkdtemp(), max_steps=1, max_completion_length=4, save_strategy="no", disable_tqdm=True, **settings
    )
    model = model.bfloat16() if lora == "bfloat16" else model
    adapter = LoraConfig(target_modules="all-linear") if lora else None
    trainer = SyncedReinforceTrainer(
        model, None, config, [{"prompt": "a"}], processing_class=tokenizer, peft_config=adapter
    )
    held = {}

    class Count(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, optimizer, **_):
            alive = [item for item in gc.get_objects() if type(item) is torch.nn.Parameter]
            tensors = [t for p in alive for t in (p, p.grad) if t is not None]
            tensors += [t for moments in optimizer.state.values() for t in moments.values()]
            held.update({t.data_ptr(): t.nbytes for t in tensors if t.device.type == args.device.type})

    trainer.add_callback(Count())
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return sum(held.values()) / formula(weights, head, trainer.model.get_nb_trainable_parameters()[0] if lora else 0)


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    print("| Way | 1B | 7B | Measured / formula |\n| --- | --- | --- | --- |")
    for name, (settings, formula) in WAYS.items():
        sizes = [f"{formula(p, h, ADAPTER_SHARE * p) / 1e9:.1f} GB" for p, h in ((1e9, 0.26e9), (7e9, 0.54e9))]
        checked = f"{measure(tokenizer, formula, **settings):.3f}" if CUDA or "offload" not in name else "needs a GPU"
        print(f"| {name} | {' | '.join(sizes)} | {checked} |", flush=True)
