"""Learning from a teacher: the divergences, the defaults, a verifier beside it, and the guard."""

import copy
import random

import pytest
import torch
from datasets import Dataset
from tiny import (
    ONE_SGD_STEP,
    PAIRS,
    STOP,
    assert_close,
    fix_samples,
    flat_gradient,
    logs,
    piece_tokenizer,
    plain_log_probs,
    plain_logits,
    settings,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
    wrap,
)
from torch.nn.functional import kl_div
from transformers import TrainerCallback
from trl import GRPOConfig

from trl_induced_reward import (
    DenseGRPOTrainer,
    InducedRewardModel,
    OfflineGOLDTrainer,
    PatternReward,
    SelfTrainingTrainer,
    TeacherForcingConfig,
    TeacherForcingTrainer,
)
from trl_induced_reward.compute.inference import generate
from trl_induced_reward.protocols import Decoding

SAMPLES = [(4, 5, STOP), (6, STOP), (7, 7, 8, 9, 4, 5), (STOP,)]


def teacher(seed=1, **options):
    return InducedRewardModel(tiny_model(seed=seed), word_tokenizer(), **options)


def one_step(folder, rewards, **options):
    trainer = synced(folder, None, rewards, [{"prompt": "a b"}], **ONE_SGD_STEP, discount=0.0, **options)
    fix_samples(trainer, tiny_model(), SAMPLES)
    return step_taken(trainer)


def kl(log_p, log_q):
    return kl_div(log_q, log_p, log_target=True, reduction="sum")


def jsd(log_p, log_q):
    middle = ((log_p.exp() + log_q.exp()) / 2).log()
    return (kl(log_p, middle) + kl(log_q, middle)) / 2


@pytest.mark.parametrize(
    ("name", "divergence"),
    [
        ("reverse_kl", kl),
        ("forward_kl", lambda pi, q: kl(q, pi)),
        ("symmetric_kl", lambda pi, q: (kl(pi, q) + kl(q, pi)) / 2),
        ("jsd", lambda pi, q: 4 * jsd(pi, q)),
    ],
)
def test_each_divergence_is_lowered_toward_the_tempered_teacher(name, divergence, tmp_path):
    policy, judge = tiny_model(), tiny_model(seed=1)
    ours, theirs = (torch.cat([plain_logits(m, (3, 4), ids) for ids in SAMPLES]) for m in (policy, judge))
    loss = 0.7 * divergence(ours.log_softmax(-1), (theirs.detach() / 0.7).log_softmax(-1)) / len(ours)
    assert_close(one_step(tmp_path, teacher(), divergence=name, entropy_coef=0.7), flat_gradient(-loss, policy))


def test_a_verifier_raises_the_likelihood_of_its_verdicts(tmp_path):
    policy, verdicts = tiny_model(), [1.0, 0.0, None, 0.0]
    a, b, _, d = (plain_log_probs(policy, (3, 4), ids).sum() for ids in SAMPLES)
    likelihood = 3 * (a + (-b.exp()).log1p() + (-d.exp()).log1p()) / sum(map(len, SAMPLES))
    rewards = [teacher(), lambda **_: verdicts]
    rewards[1].kind = "verifier"
    both = one_step(tmp_path, rewards, reward_weights=[1.0, 3.0])
    assert_close(both - one_step(tmp_path, teacher(), divergence="forward_kl"), flat_gradient(likelihood, policy))


def knowing(folder, rows, tokenizer, seed, steps=80):
    model = tiny_model(
        seed=seed, vocab_size=len(tokenizer), hidden_size=64, intermediate_size=96, initializer_range=0.02
    )
    options = settings(folder, max_steps=steps, label_smoothing_factor=0.0, per_device_train_batch_size=16)
    TeacherForcingTrainer(
        model, TeacherForcingConfig(**options | {"learning_rate": 5e-3}), rows, None, tokenizer
    ).train()
    return model


def right_after(folder, student, tokenizer, rewards, rows, **changes):
    options = {"max_steps": 200, "learning_rate": 1e-3, "per_device_train_batch_size": 16, "probe_size": 8}
    options["teacher_rows"] = None  # the default, which `synced` turns off
    synced(folder, student, rewards, rows, extra={"processing_class": tokenizer}, **options, **changes).train()
    outputs = generate(wrap(student, tokenizer), rows, Decoding(6))
    return sum(ids == (*tokenizer(row["completion"]).input_ids, STOP) for ids, row in zip(outputs, rows, strict=True))


def codes(seed, low, high):
    draw = random.Random(seed).randint
    return [{"prompt": name, "completion": f" {draw(low, high)}"} for name in "abcdefgh"]


@pytest.mark.parametrize("numbers", [(), range(100, 1000)], ids=["digits", "whole numbers"])
@pytest.mark.slow
def test_the_defaults_teach_eight_codes_of_eight_however_the_teacher_splits_them(numbers, tmp_path):
    digits, theirs = (piece_tokenizer([*"abcdefgh 0123456789", *(f" {n}" for n in more)]) for more in ((), numbers))
    student, judge = knowing(tmp_path, codes(1, 100, 999), digits, 1), knowing(tmp_path, codes(0, 100, 999), theirs, 0)
    assert right_after(tmp_path, student, digits, InducedRewardModel(judge, theirs), codes(0, 100, 999)) == 8


@pytest.mark.slow
def test_a_verifier_overrules_a_teachers_mistakes(tmp_path):
    tokenizer, truth = piece_tokenizer("abcdefgh 0123456789"), codes(0, 1, 4)
    mistaken = [row | {"completion": f" {int(row['completion']) % 4 + 1}"} for row in truth[:3]] + truth[3:]
    guesses = [row | {"completion": f" {n}"} for row in truth for n in range(1, 5)]
    student, judge = knowing(tmp_path, guesses, tokenizer, 1, 30), knowing(tmp_path, mistaken, tokenizer, 0)

    def verifier(completions, reference, **_):
        return [float(text == right) for text, right in zip(completions, reference, strict=True)]

    verifier.kind = "verifier"
    rewards = [InducedRewardModel(judge, tokenizer), verifier]
    assert right_after(tmp_path, copy.deepcopy(student), tokenizer, rewards, truth, verifier_likelihood=False) < 8
    assert right_after(tmp_path, student, tokenizer, rewards, truth) == 8


class Silence(TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **_):
        model.lm_head.bias.data[STOP] = 100


def talkative():
    model = tiny_model("phi")
    model.lm_head.bias.data[:3] = -100
    return model


@pytest.mark.parametrize("kind", [OfflineGOLDTrainer, SelfTrainingTrainer])
def test_the_guard_stops_the_offline_trainers_too(kind, tmp_path):
    config = kind.config_class(**settings(tmp_path, max_steps=9, probe_steps=2, collapse_guard="stop"))
    trainer = kind(talkative(), config, PAIRS, None, word_tokenizer(), callbacks=[Silence()])
    trainer.train()
    assert trainer.state.global_step == 2 and "fewer steps" in trainer.guard.findings["are empty"]


def test_the_guard_reads_dense_grpos_samples(tmp_path, caplog):
    config = GRPOConfig(**settings(tmp_path, per_device_train_batch_size=96, num_generations=2))
    data, options = Dataset.from_list(PAIRS * 12), {"processing_class": word_tokenizer(), "callbacks": [Silence()]}
    DenseGRPOTrainer(talkative(), PatternReward("a"), config, data, **options).train()
    assert "100% of outputs are empty" in caplog.text


@pytest.mark.parametrize(("first", "second", "target"), [(None, 3, 3), (9, 2, 2), (9, "start", 4)])
def test_a_length_target_given_on_resume_takes_effect(first, second, target, tmp_path):
    rows = [{"prompt": "a", "completion": " 12"}]
    tokenizer = piece_tokenizer("a 12")
    model, options = (
        knowing(tmp_path, rows, tokenizer, 0, 20),
        {"extra": {"processing_class": tokenizer}, "probe_steps": 1},
    )

    def sabotage(*_, model, **__):
        model.model.norm.weight.data *= 0

    broken = synced(tmp_path, copy.deepcopy(model), None, rows, target_length=first, save_strategy="steps", **options)
    broken.add_callback(type("Sabotage", (TrainerCallback,), {"on_optimizer_step": sabotage}))
    broken.train()
    resumed = synced(tmp_path, model, None, rows, target_length=second, max_steps=3, **options)
    resumed.train(True)
    assert logs(resumed)[-1]["length/target"] == target
