"""The synced trainer as a TRL trainer: data, syncing, logs, evaluation, errors, and its guard."""

import copy
import math
import threading
from statistics import median

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny import (
    PAIRS,
    PROMPTS,
    STOP,
    assert_close,
    fix_samples,
    flat,
    logs,
    plain_log_probs,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
)
from transformers import AutoModelForCausalLM, TrainerCallback

from trl_induced_reward import InducedRewardModel, PatternReward, SyncedReinforceConfig, SyncedReinforceTrainer
from trl_induced_reward.trainers.checkpoints import last_whole_checkpoint


def watch_samples(trainer):
    calls, sampler = [], trainer.sampler.sample

    def watched(*arguments):
        calls.append((threading.current_thread(), sampler(*arguments)))
        return calls[-1][1]

    trainer.sampler.sample = watched
    return calls


@pytest.mark.parametrize(
    ("sync_steps", "since", "windows"),
    [(1, [0] * 5, [1] * 5), (3, [0, 1, 2, 0, 1], [2, 1, 2]), (0, [0, 1, 2, 3, 4], [2, 2, 1])],
)
def test_ratios_are_1_exactly_after_a_sync_and_the_buffer_never_crosses_one(kind, sync_steps, since, windows, tmp_path):
    trainer = synced(
        tmp_path, tiny_model(kind), sync_steps=sync_steps, steps_per_generation=2, max_steps=5, temperature=1.3
    )
    calls = watch_samples(trainer)
    trainer.train()
    assert [entry["steps_since_sync"] for entry in logs(trainer)] == since
    assert [entry["ratio/max"] - entry["ratio/min"] < 1e-3 for entry in logs(trainer)] == [s == 0 for s in since]
    assert [len(samples) // 4 for _, samples in calls] == windows


@pytest.mark.parametrize("starts_as_adapter", [False, True])
def test_with_lora_the_copies_share_the_base_and_the_reward_stays(kind, starts_as_adapter, tmp_path):
    model, extra = tiny_model(kind), {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")}
    if starts_as_adapter:
        model, extra = get_peft_model(model, LoraConfig(init_lora_weights=False, target_modules="all-linear")), {}
    expected = InducedRewardModel(model, word_tokenizer())(["a b"], ["c d"])
    trainer = synced(tmp_path, model, sync_steps=2, max_steps=3, extra=extra)
    assert step_taken(trainer).any()
    [reward] = trainer.rewards.rewards
    assert_close(reward(["a b"], ["c d"]), expected)
    assert_close([logs(trainer)[2]["ratio/min"], logs(trainer)[2]["ratio/max"]], [1, 1])
    copies = (trainer.model, trainer.sampler.model.module, reward._model.module)
    assert len({m.get_input_embeddings().weight.data_ptr() for m in copies}) == 1


def test_logs_have_the_right_values(tmp_path):
    def noisy(prompts, log_metric, trainer_state, **_):
        log_metric("own", 7.0)
        return [1.0, 2.0, 3.0, 6.0]

    trainer = synced(tmp_path, reward=noisy, max_steps=1, reward_weights=[2.0])
    fix_samples(trainer, tiny_model(), [(4, STOP), (4,) * 6, (STOP,), (5, 5, STOP)])
    trainer.train()
    expected = {
        "reward": 6,
        "rewards/noisy/mean": 3,
        "own": 7,
        "completions/mean_length": 3,
        "completions/max_length": 6,
        "completions/clipped_ratio": 0.25,
        "ratio/mean": 1,
        "effective_sample_size": 1,
    }
    assert {name: logs(trainer)[0][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert 0 < logs(trainer)[0]["entropy"] < math.log(16)


def test_a_stale_behavior_policy_is_named(tmp_path, caplog):
    trainer = synced(tmp_path, sync_steps=0, max_steps=8, learning_rate=0.1, per_device_train_batch_size=16)
    trainer.train()
    assert logs(trainer)[-1]["effective_sample_size"] < 0.3
    assert caplog.text.count("a lower sync_steps") == 1


def test_chat_prompts_in_a_stream_with_printed_completions(kind, tmp_path, capsys):
    rows = [{"prompt": [{"role": "user", "content": f"{row['prompt']} \x1b[2J[bold]"}]} for row in PROMPTS[:3]]
    stream, extra = Dataset.from_list(rows).to_iterable_dataset(), {"processing_class": word_tokenizer(chat=True)}
    trainer = synced(tmp_path, tiny_model(kind), data=stream, extra=extra, max_steps=3, log_completions=True)
    assert step_taken(trainer).any() and trainer.state.global_step == 3
    assert r"\x1b[2J[bold]" in capsys.readouterr().out


def test_a_printed_advantage_is_the_reward_less_the_steps_mean(tmp_path, capsys):
    options = {"max_steps": 1, "per_device_train_batch_size": 2, "log_completions": True}
    synced(tmp_path, reward=lambda **_: [10.0, 17.0], **options).train()
    assert "-3.50" in capsys.readouterr().out


def test_an_epoch_uses_every_prompt(tmp_path):
    seen = []
    synced(
        tmp_path,
        reward=lambda prompts, **_: seen.extend(prompts) or [0.0] * len(prompts),
        max_steps=-1,
        num_train_epochs=1,
        num_generations=2,
    ).train()
    assert sorted(seen) == sorted(row["prompt"] for row in PROMPTS * 2)


def test_evaluation_the_best_checkpoint_the_card_and_pushing(tmp_path, monkeypatch):
    pushed = []
    choosing = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "reward", "greater_is_better": False}
    trainer = synced(tmp_path, extra={"eval_dataset": PAIRS}, **choosing, **best)
    trainer.args.push_to_hub = True
    monkeypatch.setattr(trainer, "_push_from_checkpoint", lambda _: pushed.append(last_whole_checkpoint(tmp_path).name))
    trainer.train()
    assert pushed == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    rewards = [entry["eval_reward"] for entry in trainer.state.log_history if "eval_reward" in entry]
    metrics = trainer.evaluate()
    assert metrics["eval_reward"] == pytest.approx(min(rewards)) and {"eval_ibleu4", "eval_loss", "eval_looping"} < set(
        metrics
    )
    assert torch.equal(
        flat(AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)), flat(trainer.model)
    )
    assert "Synced REINFORCE" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"rollout_device": "cpu"},
        {"offload_frozen": True},
        {"gradient_checkpointing": True},
        {"steps_per_generation": 1},
    ],
)
def test_settings_for_speed_and_memory_change_no_sample_and_no_weight(kind, options, tmp_path):
    common = {"max_steps": 6, "sync_steps": 4, "optim": "sgd", "beta": 0.1}
    plain, other = synced(tmp_path, tiny_model(kind), **common), synced(tmp_path, tiny_model(kind), **common, **options)
    calls = [watch_samples(trainer) for trainer in (plain, other)]
    assert_close(step_taken(other), step_taken(plain))
    expected, drawn = ([sample.ids for _, samples in run for sample in samples] for run in calls)
    assert drawn == expected
    assert any(thread is not threading.main_thread() for thread, _ in calls[1]) == ("rollout_device" in options)


def test_frozen_copies_in_half_precision(kind, tmp_path):
    trainer = synced(tmp_path, tiny_model(kind), frozen_dtype="bfloat16", sync_steps=1)
    trainer.train()
    assert (trainer.model.dtype, trainer.sampler.model.module.dtype) == (torch.float32, torch.bfloat16)
    assert logs(trainer)[1]["ratio/mean"] == pytest.approx(1, abs=0.05)


def test_a_failure_in_the_overlapped_sampler_stops_the_run_with_its_error(tmp_path):
    trainer = synced(tmp_path, rollout_device="cpu", steps_per_generation=1, max_steps=4)
    sampler = trainer.sampler.sample
    trainer.sampler.sample = lambda *a: sampler(*a) if threading.current_thread() is threading.main_thread() else 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()


@pytest.mark.parametrize(
    ("result", "message"), [(lambda: 1 / 0, "ZeroDivision"), (lambda: [math.nan] * 4, "NaN"), (lambda: [1.0], "1 rows")]
)
def test_a_faulty_reward_is_named_and_the_weights_are_untouched(result, message, tmp_path):
    def faulty(**_):
        return result()

    trainer = synced(tmp_path, reward=[None, faulty], max_steps=1)
    with pytest.raises((ValueError, RuntimeError), match=f"'faulty'.*{message}"):
        trainer.train()
    assert torch.equal(flat(trainer.model), flat(tiny_model()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sync_steps": -1}, "sync_steps"),
        ({"temperature": 0}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"discount": 2}, "discount"),
        ({"baseline": "none"}, "offsets"),
        ({"target_length": "long"}, "target_length"),
        ({"target_length": "references"}, "completion column"),
        ({"num_generations": 3}, "multiple of num_generations"),
        ({"reward_weights": [1, 2]}, "reward_weights"),
        ({"max_completion_length": 200}, "does not fit"),
        ({"template": "{topic}"}, "'topic'"),
        ({"use_vllm": True, "rollout_device": "cpu"}, "Leave out rollout_device"),
        ({"data": []}, "empty"),
        ({"data": [{"question": "a"}]}, "no 'prompt'. The columns are: question"),
    ],
)
def test_mistakes_are_refused_at_the_start(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        synced(tmp_path, **options)


def test_the_default_config_works_untouched(tmp_path):
    config = SyncedReinforceConfig(str(tmp_path))
    assert step_taken(SyncedReinforceTrainer(tiny_model(), None, config, PROMPTS, None, word_tokenizer())).any()
    assert config.bf16 == torch.cuda.is_available()


@pytest.mark.parametrize(("usual", "target"), [(9, 3), (2, 8)])
@pytest.mark.slow
def test_feedback_steers_the_greedy_length_both_ways(usual, target, tmp_path):
    model = tiny_model()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(60):  # it counts a, b, c, ... and stops anywhere, but mostly at its usual length
        optimizer.zero_grad()
        rows = [(*range(3, 3 + length), STOP) for length in (*range(1, 10), *[usual] * 9)]
        (-sum(rows.count(row) * plain_log_probs(model, (15,), row).sum() for row in dict.fromkeys(rows))).backward()
        optimizer.step()

    def lengths(target_length):
        options = {
            "max_steps": 60,
            "sync_steps": 2,
            "probe_steps": 5,
            "entropy_coef": 0.5,  # at the default, this model soon becomes too certain to stop early
            "learning_rate": 2e-3,
            "max_completion_length": 12,
        }
        trainer = synced(
            tmp_path, copy.deepcopy(model), data=[{"prompt": "<end>"}], target_length=target_length, **options
        )
        trainer.train()
        probed = [entry["length/greedy"] for entry in logs(trainer) if "length/greedy" in entry][-5:]
        return median(probed) if probed else len(trainer.predict([{"prompt": "<end>"}]).predictions[0])

    assert abs(lengths(target) - target) <= 2 and lengths("none") == usual + 1


def test_on_request_the_guard_stops_and_keeps_the_last_healthy_checkpoint(tmp_path):
    class Sabotage(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 4:
                model.final_logits_bias[0, STOP] = 100

    model, extra = tiny_model("bart"), {"callbacks": [Sabotage()]}
    model.final_logits_bias[0, :3] = -100
    options = {"collapse_guard": "stop", "probe_steps": 2, "max_steps": 20, "save_strategy": "steps", "save_steps": 5}
    trainer = synced(tmp_path, copy.deepcopy(model), PatternReward("a"), extra=extra, learning_rate=1e-6, **options)
    trainer.train()
    assert (trainer.state.global_step, last_whole_checkpoint(tmp_path).name) == (6, "checkpoint-4")


def test_the_last_steps_probe_is_logged_and_does_not_steer(tmp_path):
    trainer = synced(tmp_path, target_length=3, probe_steps=2, max_steps=3, sync_steps=0)
    trainer.train()
    probed = [("length/greedy" in entry, "length/bonus" in entry) for entry in logs(trainer)]
    assert probed == [(False, False), (True, True), (True, False)]
