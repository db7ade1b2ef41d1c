import copy
import os
import random
import shutil
import signal
import sys
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tiny import PAIRS, PROMPTS, flat, logs, settings, synced, tiny_model, word_tokenizer
from transformers import TrainerCallback, set_seed

from trl_induced_reward import (
    InducedRewardModel,
    LengthReward,
    OfflineGOLDTrainer,
    RegressionRewardModel,
    RoutedReward,
    SelfTrainingTrainer,
    SparseReward,
    SyncedReinforceTrainer,
    TeacherForcingTrainer,
)
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.trainers.checkpoints import STATE_FILE, last_whole_checkpoint

SAVING = {"max_steps": 6, "save_strategy": "steps", "save_steps": 1}
STEERED = {"sync_steps": 3, "steps_per_generation": 2, "probe_steps": 2, "target_length": 3, "beta": 0.1}


@pytest.mark.parametrize(
    ("trainer_class", "kind", "options", "variant"),
    [
        (SyncedReinforceTrainer, "t5", STEERED, "plain"),
        (SyncedReinforceTrainer, "llama", STEERED, "lora"),
        (SyncedReinforceTrainer, "gpt2", {"sync_steps": 3, "gradient_accumulation_steps": 2}, "stream"),
        (OfflineGOLDTrainer, "t5", {"sync_steps": 3, "collapse_guard": "warn"}, "plain"),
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
        assert torch.equal(run(tmp_path / f"from-{step}", tmp_path / "whole" / f"checkpoint-{step}"), unbroken)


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
        ({"data": PROMPTS[:-1]}, "its train_dataset was '8 rows .* now '7 rows"),
        ({"data": PROMPTS[::-1]}, "its train_dataset was"),
        ({"data": [*PROMPTS[:-1], {**PROMPTS[-1], "answer": 1}]}, "its train_dataset was"),
        ({"extra": {"labeled_dataset": PAIRS}}, "its labeled_dataset was 'not given'"),
        ({"reward_weights": [2.0]}, "its reward was"),
        ({"model": tiny_model(seed=1)}, "its reward was"),
        ({"reward": InducedRewardModel(tiny_model(), word_tokenizer(), "logsumexp")}, "its reward was"),
    ],
)
def test_resuming_another_run_is_refused_with_the_reason(change, message, tmp_path):
    synced(tmp_path, sync_steps=3, save_strategy="steps").train()
    with pytest.raises(ValueError, match=message):
        synced(tmp_path, **{"sync_steps": 3, **change}).train(True)


def test_the_same_rows_resume_in_any_container_and_so_do_rows_that_are_drawn_at_random(tmp_path):
    class Drawn(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (random.SystemRandom().choice(PROMPTS) for _ in count())

    rows = [{"hint": "a", **PROMPTS[0]}, *PROMPTS[1:]]
    for name, first, second in (("same", rows, Dataset.from_list(rows)), ("drawn", Drawn(), Drawn())):
        synced(tmp_path / name, data=first, max_steps=1, sync_steps=1, save_strategy="steps").train()
        assert synced(tmp_path / name, data=second, sync_steps=1).train(True).global_step == 2


@pytest.mark.slow
def test_an_eval_dataset_changes_nothing_in_training(tmp_path):
    def noisy(completion_ids, **_):
        return [len(ids) + random.random() + np.random.rand() + torch.rand(1).item() for ids in completion_ids]

    def run(**extra):
        options = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True} if extra else {}
        options |= {"max_completion_length": None, "teacher_rows": None}
        teacher = RoutedReward(
            {"x": InducedRewardModel(tiny_model(seed=1), word_tokenizer()), "y": LengthReward()}, "kind"
        )
        model, rows = tiny_model(max_position_embeddings=160), [{**row, "kind": "x"} for row in PROMPTS]
        trainers = [
            synced(tmp_path, copy.deepcopy(model), each, rows, extra=extra, **options) for each in (teacher, noisy)
        ]
        for trainer in trainers:
            set_seed(0)
            trainer.train()
        return [(trainer.settings, flat(trainer.model).tolist()) for trainer in trainers]

    assert run(eval_dataset=[{**PAIRS[0], "kind": "y"}]) == run()


def test_a_length_target_reads_the_reference_dataset_and_not_the_eval_dataset(tmp_path):
    with pytest.raises(ValueError, match="reference_dataset"):
        synced(tmp_path, target_length="references", extra={"eval_dataset": PAIRS})
    pairs = [{"prompt": "a", "completion": " b c d"}]
    trainer = synced(tmp_path, target_length="references", probe_steps=1, extra={"reference_dataset": pairs})
    trainer.train()
    assert logs(trainer)[0]["length/target"] == 4


def test_rotation_leaves_a_folder_that_the_user_named_like_a_checkpoint(tmp_path):
    (tmp_path / "checkpoint-0-best").mkdir()
    synced(tmp_path, save_strategy="steps", save_steps=1, save_total_limit=1).train()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-0-best", "checkpoint-2"]


def test_a_half_written_or_newer_checkpoint_is_not_used(tmp_path):
    synced(tmp_path, **SAVING).train()
    (tmp_path / "checkpoint-6" / STATE_FILE).unlink()
    (tmp_path / "checkpoint-5" / STATE_FILE).write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        synced(tmp_path).train(tmp_path / "checkpoint-6")
    with pytest.raises(ValueError, match=r"checkpoint-5.*format version 99"):
        synced(tmp_path).train(True)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
@pytest.mark.parametrize(
    "kind", [SyncedReinforceTrainer, SelfTrainingTrainer, OfflineGOLDTrainer, TeacherForcingTrainer]
)
@pytest.mark.slow
def test_resuming_from_the_last_steps_checkpoint_takes_no_step_and_leaves_it_alone(kind, strategy, tmp_path):
    def run(resume):
        options = settings(tmp_path, max_steps=3, per_device_train_batch_size=2, save_strategy=strategy)
        trainer = kind(
            tiny_model(), args=kind.config_class(**options), train_dataset=PAIRS, processing_class=word_tokenizer()
        )
        trainer.train(resume)
        return (
            trainer.state.global_step,
            flat(trainer.model).tolist(),
            (tmp_path / "checkpoint-3" / STATE_FILE).stat().st_mtime_ns,
        )

    assert run(None) == run(True)


@pytest.mark.parametrize("best", [False, True])
@pytest.mark.slow
def test_a_run_that_dies_at_any_change_to_its_folder_resumes_to_the_same_weights(best, tmp_path):
    """Each try dies a little later than the last one did, just before a file is opened, moved or deleted."""
    left, folder = [-1], tmp_path / "killed"

    def die(event, arguments):
        changes = event in ("os.remove", "os.rename", "os.rmdir") or (event == "open" and "w" in str(arguments[1]))
        if changes and left[0] > 0 and not str(arguments[0]).endswith((".lock", ".partial")):
            left[0] -= 1
            if not left[0]:
                raise SystemExit

    def run(folder):
        options = {"max_steps": 3, "sync_steps": 2, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
        options |= (
            {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
            if best
            else {}
        )
        trainer = synced(folder, **options, collapse_guard="off", extra={"eval_dataset": PAIRS[:1]})
        trainer.train(last_whole_checkpoint(folder))
        return flat(trainer.model)

    expected = run(tmp_path / "unbroken")
    sys.addaudithook(die)
    for moment in count(1 + best, 2):
        shutil.rmtree(folder, ignore_errors=True)
        left[0] = moment
        with suppress(SystemExit):
            run(folder)
        died, left[0] = not left[0], -1
        if not died:
            break
        assert torch.equal(run(folder), expected) and len(list(folder.glob("checkpoint-*"))) == 1
    assert moment > 20


@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("optimizer.pt", None, "lacks the optimizer"),
        ("scheduler.pt", None, "lacks the scheduler"),
        ("trainer_state.json", None, "lacks the state"),
        (STATE_FILE, 50, "is cut short"),
    ],
)
def test_a_checkpoint_with_a_missing_or_truncated_file_is_refused(file, keep, message, tmp_path):
    synced(tmp_path, save_strategy="steps").train()
    path = tmp_path / "checkpoint-2" / file
    path.write_bytes(path.read_bytes()[:keep]) if keep else path.unlink()
    with pytest.raises(ValueError, match=message):
        synced(tmp_path).train(True)


def test_another_reduction_or_regression_head_is_another_reward(tmp_path):
    def regression(bias):
        reward = RegressionRewardModel(tiny_model(), word_tokenizer())
        reward.fit(PAIRS, steps=1, batch_size=2, learning_rate=0.0, max_completion_length=3)
        reward._head.bias.data += bias
        return reward

    def sparse(reduction):
        return SparseReward(InducedRewardModel(tiny_model(), word_tokenizer(), reduction=reduction))

    for make, first, second in ((sparse, "sum", "mean"), (regression, 0, 1)):
        folder = tmp_path / make.__name__
        synced(folder, reward=make(first), save_strategy="steps").train()
        synced(folder, reward=make(first)).train(True)
        with pytest.raises(ValueError, match="its reward was"):
            synced(folder, reward=make(second)).train(True)


@pytest.mark.parametrize(
    ("spoil", "message"), [(1e39, "too large for float32"), (1e30, "gradient of step 3"), ("rate", "not finite")]
)
def test_a_run_stops_at_its_first_step_that_is_not_finite_and_keeps_a_good_checkpoint(spoil, message, tmp_path):
    def reward(completion_ids, trainer_state, **_):
        return [
            i % 2 * (spoil if trainer_state.global_step == 2 and spoil != "rate" else 1.0)
            for i in range(len(completion_ids))
        ]

    class HugeRate(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            for group in optimizer.param_groups if state.global_step == 2 and spoil == "rate" else ():
                group["lr"] = 1e38

    options = {**SAVING, "score_objective": "mean", "save_total_limit": 1}
    trainer = synced(tmp_path, reward=reward, **options, extra={"callbacks": [HugeRate()]})
    with pytest.raises((FloatingPointError, ValueError), match=message):
        trainer.train()
    assert (
        last_whole_checkpoint(tmp_path).name == "checkpoint-2"
        and flat(load_model(tmp_path / "checkpoint-2")).abs().max() < 10
    )


def test_a_run_does_not_rotate_away_the_checkpoint_that_is_its_model(tmp_path):
    synced(tmp_path, **SAVING).train()
    with pytest.raises(FileExistsError, match="which this run would replace"):
        synced(tmp_path, str(tmp_path / "checkpoint-6"), save_strategy="steps", save_total_limit=1).train()
