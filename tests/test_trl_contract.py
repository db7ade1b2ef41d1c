"""What TRL's users expect of reward functions' arguments, of evaluation, and of the Trainer's settings."""

import asyncio

import pytest
from tiny import PAIRS, PROMPTS, STOP, ids_of, logs, settings, synced, tiny_model, word_tokenizer, wrap

from trl_induced_reward import (
    OfflineGOLDTrainer,
    SelfTrainingConfig,
    SelfTrainingTrainer,
    TeacherForcingTrainer,
)
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.protocols import Decoding

EVALUATING = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}


def best_of_two(folder, reward, extra=None, **overrides):
    config = SelfTrainingConfig(**settings(folder, pseudo_labels="sample", best_of=2, **overrides))
    return SelfTrainingTrainer(
        tiny_model(), config, PROMPTS, processing_class=word_tokenizer(), reward_funcs=reward, **(extra or {})
    )


@pytest.mark.parametrize("build", [synced, best_of_two])
def test_a_reward_sees_the_step_that_trains_and_its_logs_stay_with_that_step(build, tmp_path):
    def stepwise(prompts, trainer_state, log_metric, **_):
        log_metric("own", trainer_state.global_step + 100 * (prompts[0] == "i"))
        return [float(trainer_state.global_step)] * len(prompts)

    trainer = build(
        tmp_path, reward=stepwise, extra={"eval_dataset": [{"prompt": "i"}]}, reward_weights=[2], **EVALUATING
    )
    trainer.train()
    assert [(entry["own"], entry["rewards/stepwise/mean"]) for entry in logs(trainer)] == [(s, s) for s in range(4)]
    names = ("eval_own", "eval_rewards/stepwise/mean", "eval_reward")
    evaluated = [[entry[name] for name in names] for entry in trainer.state.log_history if "eval_own" in entry]
    assert evaluated == [[100, 0, 0], [102, 2, 4], [104, 4, 8]]


def test_extra_columns_are_printed_with_their_own_rows(tmp_path, capsys):
    def noting(prompts, trainer_state, log_extra, **_):
        log_extra("note", [f"{'eval' if prompt == 'i' else 'step'}{trainer_state.global_step}" for prompt in prompts])
        return [0.0] * len(prompts)

    options = EVALUATING | {"log_completions": True, "num_completions_to_print": 1, "max_steps": 2}
    synced(tmp_path, reward=noting, extra={"eval_dataset": [{"prompt": "i"}]}, **options).train()
    notes = [word for word in capsys.readouterr().out.split() if word[:4] in ("eval", "step") and word[4:].isdigit()]
    assert notes == ["eval0", "step0", "step1", "eval2"]


def test_async_rewards_share_one_lasting_loop_even_inside_a_running_one(tmp_path):
    loops = []

    async def remote(prompts, **_):
        loops.append(asyncio.get_running_loop())
        return [1.0] * len(prompts)

    async def notebook():
        synced(tmp_path, reward=remote, sync_steps=1).train()

    asyncio.run(notebook())
    assert len(loops) == 2 and loops[0] is loops[1] and loops[0].is_running()


def offline(folder, kind=TeacherForcingTrainer, data=PAIRS, eval_dataset=None, **overrides):
    config = kind.config_class(**settings(folder, **overrides))
    return kind(tiny_model(), config, data, eval_dataset, word_tokenizer())


def test_predict_and_evaluating_a_part_by_name(tmp_path):
    trainer = offline(tmp_path, eval_dataset={"few": PAIRS[:2], "all": PAIRS}, per_device_eval_batch_size=3)
    predictions, references, metrics = trainer.predict(PAIRS)
    expected = sample(wrap(tiny_model()), [ids_of(row["prompt"]) for row in PAIRS], Decoding(6))
    assert [tuple(row[: len(e.ids)]) for row, e in zip(predictions, expected, strict=True)] == [e.ids for e in expected]
    assert references[0].tolist() == [*ids_of("d e"), *[STOP] * 4]
    both = trainer.evaluate()
    assert (
        metrics["test_loss"] == both["eval_all_loss"] != both["eval_few_loss"] == trainer.evaluate("few")["eval_loss"]
    )
    with pytest.raises(ValueError, match="no part named 'most'"):
        trainer.evaluate("most")
    assert offline(tmp_path, prediction_loss_only=True).evaluate(PAIRS).keys() == {"eval_loss", "eval_runtime"}


def test_the_order_of_rows_the_last_batch_and_the_count_of_tokens_follow_their_settings(tmp_path):
    options = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 3, "dataloader_drop_last": True}
    trainer = offline(tmp_path, train_sampling_strategy="sequential", include_num_input_tokens_seen="all", **options)
    trainer.train()
    tokens = [len(f"{row['prompt']} {row['completion']} </s>".split()) for row in PAIRS]
    assert [entry["num_input_tokens_seen"] for entry in logs(trainer)] == [sum(tokens[:3]), sum(tokens[:6])]
    assert offline(tmp_path, OfflineGOLDTrainer, **options | {"num_train_epochs": 3}).train().global_step == 6


@pytest.mark.parametrize(
    "setting",
    [
        {"ignore_data_skip": True},
        {"batch_eval_metrics": True},
        {"include_for_metrics": ["inputs"]},
        {"label_names": ["labels"]},
        {"train_sampling_strategy": "group_by_length"},
        {"average_tokens_across_devices": False},
        {"auto_find_batch_size": True},
    ],
    ids=str,
)
def test_a_setting_that_cannot_work_is_refused_by_name(setting, tmp_path):
    with pytest.raises(ValueError, match=next(iter(setting))):
        synced(tmp_path, **setting)


@pytest.mark.parametrize(
    "setting",
    [
        {"dataloader_num_workers": 2},
        {"remove_unused_columns": True},
        {"label_smoothing_factor": 0.1},
        {"labeled_weight": 0.5},
        {"model_init_kwargs": {"dtype": "bfloat16"}},
    ],
    ids=str,
)
def test_a_setting_with_nothing_to_act_on_is_named(setting, tmp_path, caplog):
    synced(tmp_path)
    assert "no effect" not in caplog.text
    synced(tmp_path, **setting)
    assert f"{next(iter(setting))} has no effect" in caplog.text
