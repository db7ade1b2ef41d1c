"""The training sides of the speed benchmark: a student under a teacher, with each trainer."""

import tempfile
from typing import NamedTuple

from measuring import CUDA, now, peak_mb
from speed_models import load, prompts, tokenizer_of
from transformers import PrinterCallback, TrainerCallback

from trl_induced_reward import InducedRewardModel, SyncedReinforceConfig, SyncedReinforceTrainer
from trl_induced_reward.trainers.synced_defaults import sync_steps_for


class Run(NamedTuple):
    student: str
    teacher: str
    steps: int
    batch: int
    new_tokens: int


class Stopwatch(TrainerCallback):
    def on_train_end(self, *_, **__):
        self.ended = now()


def settings(run: Run) -> dict:
    """The rate is so small that every side samples from much the same policy throughout."""
    size = {"max_steps": run.steps, "per_device_train_batch_size": run.batch, "max_completion_length": run.new_tokens}
    quiet = {"logging_steps": run.steps, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    return size | quiet | {"output_dir": tempfile.mkdtemp(), "learning_rate": 1e-7, "bf16": CUDA}


def timed_run(trainer, run: Run) -> dict:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(watch := Stopwatch())
    started = now()
    trainer.train()
    tokens = trainer.state.log_history[0]["completions/mean_length"] * run.batch * run.steps
    return {"seconds": watch.ended - started, "tokens": tokens, "peak_mb": peak_mb()}


def reward_of(run: Run) -> InducedRewardModel:
    """By one pass of the teacher, as `DistillationTrainer` makes."""
    if run.teacher.startswith("random"):
        return InducedRewardModel(load(run.teacher, teacher=True), tokenizer_of(run.teacher), reduction="sum")
    return InducedRewardModel.from_pretrained(run.teacher, reduction="sum", dtype="bfloat16" if CUDA else "float32")


def ours(run: Run, **changes) -> dict:
    student, reward, tokenizer = load(run.student), reward_of(run), tokenizer_of(run.student)
    data, config = prompts(run.student, run.steps * run.batch), SyncedReinforceConfig(**settings(run), **changes)
    trainer = SyncedReinforceTrainer(student, reward, config, data, processing_class=tokenizer)
    result = timed_run(trainer, run)

    # Needed work: four passes of the student and one of the teacher, with no padding and the head at completions only.
    read = sum(len(reward.language_model.encoder.prompt(row)) for row in data) + result["tokens"]
    products = [
        read * model.num_parameters(exclude_embeddings=True) + result["tokens"] * model.lm_head.weight.numel()
        for model in (student, reward.language_model.module)
    ]
    return result | dict(trainer._source.seconds) | {"flops": 2 * (4 * products[0] + products[1])}


def fastest(run: Run) -> dict:
    """TRL's trainers without their default of computing activations twice."""
    return settings(run) | {"activation_checkpointing": False, "dataloader_pin_memory": CUDA}


def distillation(run: Run) -> dict:
    from trl import DistillationConfig, DistillationTrainer

    models, data = (load(run.student), load(run.teacher, teacher=True)), prompts(run.student, run.steps * run.batch)
    config = DistillationConfig(**fastest(run))
    return timed_run(DistillationTrainer(*models, config, data, processing_class=tokenizer_of(run.student)), run)


def rloo(run: Run) -> dict:
    """With our reward and our look-ahead, and without a KL term, which would cost it another model."""
    from trl import RLOOConfig, RLOOTrainer

    config = RLOOConfig(**fastest(run), num_generations=2, beta=0.0, steps_per_generation=sync_steps_for(run.steps, 10))
    data, tokenizer = prompts(run.student, run.steps * run.batch // 2), tokenizer_of(run.student)
    return timed_run(RLOOTrainer(load(run.student), reward_of(run), config, data, processing_class=tokenizer), run)
