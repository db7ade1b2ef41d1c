"""Each way of learning from a teacher, as a trainer that is ready to start. Only these settings are given."""

from datasets import Dataset
from teacher_tasks import QUIET, Task, adapter
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer

from trl_induced_reward import (
    InducedRewardModel,
    SelfTrainingConfig,
    SelfTrainingTrainer,
    SyncedReinforceConfig,
    SyncedReinforceTrainer,
)
from trl_induced_reward.models.loading import load_model, load_tokenizer

# TRL recomputes activations by default, which only costs time here.
FAST = {"activation_checkpointing": False, "disable_dropout": True}


def trainer_for(method: str, task: Task, settings: dict):
    settings = QUIET | {"per_device_train_batch_size": task.batch, "max_completion_length": task.limit} | settings
    rows = Dataset.from_list([{"prompt": row["prompt"], "answer": row.get("completion")} for row in task.train])
    student = load_model(task.student)
    given = {"train_dataset": rows, "processing_class": load_tokenizer(task.student)}
    given["peft_config"] = adapter() if task.lora else None

    def verifier(completions: list[str], answer: list[str], **_) -> list[float]:
        return [float(task.passes(*pair)) for pair in zip(completions, answer, strict=True)]

    verifier.kind = "verifier"
    if method.startswith("ours"):
        rewards = [InducedRewardModel(task.teacher)] + ([verifier] if method.endswith("verifier") else [])
        return SyncedReinforceTrainer(student, rewards, SyncedReinforceConfig(**settings), **given)
    if method == "outputs":
        config = SelfTrainingConfig(**settings, **FAST, labeler_name_or_path=task.teacher, collapse_guard="off")
        return SelfTrainingTrainer(student, config, **given)
    if method == "distillation":
        return DistillationTrainer(student, load_model(task.teacher), DistillationConfig(**settings, **FAST), **given)
    if method == "grpo":
        return GRPOTrainer(student, verifier, GRPOConfig(**settings, **FAST), **given)

    from trl.experimental.gold import GOLDConfig, GOLDTrainer

    across = {"use_uld_loss": True, "uld_use_hybrid_loss": True, "teacher_tokenizer_name_or_path": task.teacher}
    given["train_dataset"] = Dataset.from_list(task.train)  # it wants completions, though on-policy it uses none
    config = GOLDConfig(**settings, **FAST, **across, lmbda=1.0)
    return GOLDTrainer(student, load_model(task.teacher), config, **given)


# One more try for each peer: the other divergence, since choosing one was part of our defaults, or a lower rate.
SECOND_TRY = {"distillation": {"beta": 0.0}, "gold": {"beta": 0.0}, "grpo": {"learning_rate": 3e-5}}
