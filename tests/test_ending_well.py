"""A run keeps its work and other runs' work, and says when it collapsed or learned nothing."""

from unittest import mock

import pytest
import torch
from tiny import PAIRS, STOP, flat, logs, settings, synced, tiny_model, word_tokenizer
from transformers import TrainerCallback

from trl_induced_reward import InducedRewardModel, PatternReward, Scorer, Signals, TeacherForcingTrainer
from trl_induced_reward.callbacks.guard import CollapseGuard
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.trainers import base
from trl_induced_reward.trainers.checkpoints import STATE_FILE, checkpoints_in

WATCHED = {"per_device_train_batch_size": 16, "sync_steps": 2, "learning_rate": 1e-4, "num_generations": 1}


class Silencing(TrainerCallback):
    """Makes the model say nothing from this step on, and keeps its weights after each step."""

    def __init__(self, step):
        self.step, self.weights = step, {}

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 == self.step:
            model.lm_head.bias.data[STOP] = 100
        self.weights[state.global_step + 1] = flat(model)


def talkative():
    model = tiny_model("phi")
    model.lm_head.bias.data[:3] = -100
    return model


@pytest.mark.parametrize(("steps", "silenced", "stopped"), [(20, 5, 6), (6, 6, 6)])
def test_a_collapse_stops_the_run_and_leaves_the_last_healthy_weights(steps, silenced, stopped, tmp_path):
    sabotage, options = Silencing(silenced), {"max_steps": steps, "save_strategy": "steps", "save_steps": 5, **WATCHED}
    trainer = synced(tmp_path, talkative(), PatternReward("a"), extra={"callbacks": [sabotage]}, **options)
    trainer.train()
    assert trainer.state.global_step == stopped and "100% of outputs are empty" in trainer.failure
    assert flat(trainer.model).equal(sabotage.weights[4]) and flat(load_model(tmp_path / "healthy-4")).equal(
        sabotage.weights[4]
    )

    resumed = synced(tmp_path, talkative(), PatternReward("a"), extra={"callbacks": [Silencing(silenced)]}, **options)
    resumed.train(True)
    assert flat(resumed.model).equal(sabotage.weights[4])


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="samples"),
        pytest.param({"frozen_dtype": "bfloat16"}, id="rounded behavior policy", marks=pytest.mark.slow),
        pytest.param({"sync_steps": 0, "probe_steps": 2}, id="probes", marks=pytest.mark.slow),
        pytest.param({"per_device_train_batch_size": 12}, id="samples that wait", marks=pytest.mark.slow),
    ],
)
def test_a_run_resumed_from_any_step_collapses_as_the_unbroken_one_does(options, tmp_path):
    class Fading(TrainerCallback):
        """Sets the share of empty outputs, so that the guard first warns for a few steps and then stops the run."""

        def on_step_end(self, args, state, control, **_):
            silent[0] = 0.165 if 4 <= state.global_step < 8 else 1.0 if state.global_step >= 8 else 0.0

        on_train_begin = on_step_end

    def check(self, step, outputs, *arguments, **keywords):
        texts = ["" if i < silent[0] * len(outputs.texts) else f"a {i}" for i in range(len(outputs.texts))]
        return real(self, step, outputs._replace(texts=texts, truncated=[False] * len(texts)), *arguments, **keywords)

    def run(folder, checkpoint=None):
        every = {**WATCHED, "max_steps": 12, "save_strategy": "steps", "save_steps": 1, "probe_size": 8}
        every |= {"per_device_train_batch_size": 32, **options}
        trainer = synced(folder, talkative(), PatternReward("a"), extra={"callbacks": [Fading()]}, **every)
        with mock.patch.object(CollapseGuard, "check", check):
            trainer.train(checkpoint)
        return trainer.failure.replace(str(folder), ""), trainer.guard.findings, flat(trainer.model).tolist()

    silent, real = [0.0], CollapseGuard.check
    unbroken = run(tmp_path / "whole")
    assert "collapsed" in unbroken[0] and "those of step 0" not in unbroken[0]
    for step in (2, 3, 7):
        assert run(tmp_path / str(step), tmp_path / "whole" / f"checkpoint-{step}") == unbroken


def test_a_resumed_run_without_any_gradient_says_so_too(tmp_path):
    for resume, steps in ((None, 1), (True, 2)):
        trainer = synced(
            tmp_path,
            reward=lambda prompts, **_: [1.0] * len(prompts),
            max_steps=steps,
            sync_steps=1,
            save_strategy="steps",
        )
        trainer.train(resume)
        assert "nothing was learned" in trainer.failure


@pytest.mark.parametrize(("score", "exact_term"), [(1.0, True), (0.1, True), (None, True), (1.0, False)])
def test_a_run_without_any_gradient_says_that_it_failed(score, exact_term, tmp_path):
    options = {"exact_term": exact_term, "per_device_train_batch_size": 8}
    trainer = synced(tmp_path, reward=lambda prompts, **_: [score] * len(prompts), **options)
    trainer.train()
    assert "nothing was learned" in trainer.failure


@pytest.mark.parametrize("writer", ["ours", "another trainer"])
def test_a_fresh_run_leaves_an_earlier_runs_checkpoint_alone(writer, tmp_path):
    synced(tmp_path, save_strategy="steps").train()
    if writer != "ours":
        (tmp_path / "checkpoint-2" / STATE_FILE).unlink()
    before = (tmp_path / "checkpoint-2" / "model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="checkpoint-2 is an earlier run's"):
        synced(tmp_path, save_strategy="steps", learning_rate=0.1).train()
    assert (tmp_path / "checkpoint-2" / "model.safetensors").read_bytes() == before


def test_a_slow_run_saves_by_the_clock_and_keeps_only_the_newest_of_those(tmp_path, monkeypatch):
    seen = []

    class Looking(TrainerCallback):
        def on_step_begin(self, *_, **__):
            seen.append([path.name[-1] for path in checkpoints_in(tmp_path)])

    monkeypatch.setattr(base, "_SECONDS_BETWEEN_SAVES", 0)
    synced(tmp_path, max_steps=6, save_strategy="steps", save_steps=3, extra={"callbacks": [Looking()]}).train()
    assert [names[-1] for names in seen[1:]] == list("12345")
    assert [path.name for path in checkpoints_in(tmp_path)] == ["checkpoint-3", "checkpoint-6"]


def test_a_finished_run_goes_on_at_its_longer_schedules_rate_and_misses_no_tied_weight(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("transformers.trainer.logger.warning", warnings.append)

    def run(steps, resume):
        args = TeacherForcingTrainer.config_class(**settings(tmp_path, max_steps=steps, save_strategy="steps"))
        trainer = TeacherForcingTrainer(tiny_model(tie_word_embeddings=True), args, PAIRS, None, word_tokenizer())
        trainer.train(resume)
        return logs(trainer)

    run(2, None)
    assert run(4, True)[2]["learning_rate"] == pytest.approx(5e-3) and warnings == []


class Counting(Scorer):
    """Learns the mean length of all the samples that it has seen, and rewards the distance from it."""

    lengths = torch.zeros(0)

    def on_sync(self, rollouts):
        self.lengths = torch.cat([self.lengths, torch.tensor([len(r.tokens.completion) for r in rollouts])])

    def signals(self, rollouts):
        return Signals(scalars=(torch.tensor([len(r.tokens.completion) for r in rollouts]) - self.lengths.mean()).abs())

    def state_dict(self):
        return {"lengths": self.lengths}

    def load_state_dict(self, state):
        self.lengths = state["lengths"]


def test_a_scorer_learns_at_each_sync_and_resumes_with_what_it_learned(tmp_path):
    scorers, options = (
        [Counting(), Counting()],
        {"max_steps": 5, "sync_steps": 2, "save_strategy": "steps", "save_steps": 3},
    )
    whole, resumed = (synced(tmp_path, reward=scorer, **options) for scorer in scorers)
    whole.train()
    resumed.train(tmp_path / "checkpoint-3")
    assert len(scorers[0].lengths) == 20 and scorers[1].lengths.equal(scorers[0].lengths)
    assert flat(resumed.model).equal(flat(whole.model))


def test_a_verifier_that_gives_another_score_is_refused(tmp_path):
    rewards = [InducedRewardModel(tiny_model(seed=1), word_tokenizer()), lambda prompts, **_: [0.5] * len(prompts)]
    rewards[1].kind = "verifier"
    with pytest.raises(ValueError, match="other than 0 or 1"):
        synced(tmp_path, reward=rewards).train()
