import os
import signal

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tiny import PAIRS, flat, settings, synced, tiny_model, word_tokenizer
from transformers import TrainerCallback

from trl_induced_reward import (
    InducedRewardModel,
    OfflineGOLDTrainer,
    SelfTrainingTrainer,
    SyncedReinforceTrainer,
    TeacherForcingTrainer,
)
from trl_induced_reward.trainers.core.checkpoints import STATE_FILE

SAVING = {"max_steps": 6, "save_strategy": "steps", "save_steps": 1}
STEERED = {"sync_steps": 3, "steps_per_generation": 2, "probe_steps": 2, "target_length": 3, "beta": 0.1}


@pytest.mark.parametrize(
    ("trainer_class", "kind", "options", "variant"),
    [
        (SyncedReinforceTrainer, "t5", STEERED, "plain"),
        (SyncedReinforceTrainer, "llama", STEERED, "lora"),
        (SyncedReinforceTrainer, "gpt2", {"sync_steps": 3, "gradient_accumulation_steps": 2}, "stream"),
        (OfflineGOLDTrainer, "t5", {"sync_steps": 3}, "plain"),
        (OfflineGOLDTrainer, "llama", {"sync_steps": 3}, "lora"),
        (SelfTrainingTrainer, "bart", {"pseudo_labels": "sample"}, "plain"),
        (TeacherForcingTrainer, "t5", {}, "stream"),
    ],
)
def test_a_run_resumed_from_any_step_equals_an_unbroken_one(trainer_class, kind, options, variant, tmp_path):
    def run(folder, checkpoint=None):
        trainer = trainer_class(
            tiny_model(kind),
            args=trainer_class.config_class(**settings(folder, **SAVING, **options)),
            train_dataset=Dataset.from_list(PAIRS).to_iterable_dataset() if variant == "stream" else PAIRS,
            processing_class=word_tokenizer(),
            peft_config=LoraConfig(lora_dropout=0.1) if variant == "lora" else None,
        )
        trainer.train(checkpoint)
        return flat(trainer.model)

    unbroken = run(tmp_path / "whole")
    for step in (1, 3, 4, 5):
        assert torch.equal(run(tmp_path / "resumed", tmp_path / "whole" / f"checkpoint-{step}"), unbroken)


def test_ctrl_c_leaves_a_run_that_can_be_resumed(tmp_path):
    class CtrlC(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3:
                os.kill(os.getpid(), signal.SIGINT)

    unbroken, resumed = (synced(tmp_path, max_steps=6, sync_steps=3) for _ in range(2))
    unbroken.train()
    with pytest.raises(KeyboardInterrupt):
        synced(tmp_path, max_steps=6, sync_steps=3, extra={"callbacks": [CtrlC()]}).train()
    resumed.train(resume_from_checkpoint=True)
    assert (tmp_path / "checkpoint-4").is_dir() and torch.equal(flat(resumed.model), flat(unbroken.model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sync_steps": 2}, "sync_steps was 3 and is now 2"),
        ({"per_device_train_batch_size": 8}, "completions in a step was 4"),
        ({"reward_weights": [2.0]}, "its reward was"),
        ({"model": tiny_model(seed=1)}, "its reward was"),
        ({"reward": InducedRewardModel(tiny_model(), word_tokenizer(), "logsumexp")}, "its reward was"),
    ],
)
def test_resuming_another_run_is_refused_with_the_reason(change, message, tmp_path):
    synced(tmp_path, sync_steps=3, save_strategy="steps").train()
    with pytest.raises(ValueError, match=message):
        synced(tmp_path, **{"sync_steps": 3, **change}).train(True)


def test_a_half_written_or_newer_checkpoint_is_not_used(tmp_path):
    synced(tmp_path, **SAVING).train()
    (tmp_path / "checkpoint-6" / STATE_FILE).unlink()
    (tmp_path / "checkpoint-5" / STATE_FILE).write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        synced(tmp_path).train(tmp_path / "checkpoint-6")
    with pytest.raises(ValueError, match=r"checkpoint-5.*format version 99"):
        synced(tmp_path).train(True)
