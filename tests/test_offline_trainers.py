"""Teacher forcing, GOLD and self-training."""

import copy

import pytest
import torch
from datasets import Dataset
from tiny import (
    ONE_SGD_STEP,
    PAIRS,
    PROMPTS,
    STOP,
    assert_close,
    flat_gradient,
    ids_of,
    plain_log_probs,
    plain_logits,
    settings,
    step_taken,
    tiny_model,
    word_tokenizer,
    wrap,
)
from trl import SFTConfig, SFTTrainer

from trl_induced_reward import (
    InducedRewardModel,
    OfflineGOLDConfig,
    OfflineGOLDTrainer,
    PatternReward,
    SelfTrainingConfig,
    SelfTrainingTrainer,
    TeacherForcingConfig,
    TeacherForcingTrainer,
)
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.models.copies import frozen_copy
from trl_induced_reward.protocols import Decoding

TOKENS = [(ids_of(row["prompt"]), (*ids_of(row["completion"]), STOP)) for row in PAIRS]
WHOLE = {"per_device_train_batch_size": len(PAIRS), "disable_dropout": True}


def test_teacher_forcing_smooths_labels(kind, tmp_path):
    model = tiny_model(kind)
    log_probs = torch.cat([plain_logits(model, *row) for row in TOKENS]).log_softmax(-1)
    targets = [token for _, completion in TOKENS for token in completion]
    expected = flat_gradient((0.9 * log_probs[range(len(targets)), targets] + 0.1 * log_probs.mean(-1)).mean(), model)
    config = TeacherForcingConfig(**settings(tmp_path, **ONE_SGD_STEP, **WHOLE))
    assert_close(step_taken(TeacherForcingTrainer(model, config, PAIRS, processing_class=word_tokenizer())), expected)


def test_a_completion_that_cannot_fit_is_refused_before_training(tmp_path):
    rows, config = [*PAIRS, {"prompt": "a", "completion": "b " * 200}], TeacherForcingConfig(**settings(tmp_path))
    with pytest.raises(ValueError, match=r"201 tokens does not fit the model's limit of 128\. It begins 'b b"):
        TeacherForcingTrainer(tiny_model(), config, rows, processing_class=word_tokenizer())


def gold(folder, model, **overrides):
    config = OfflineGOLDConfig(**settings(folder, **{**WHOLE, **overrides}))
    return OfflineGOLDTrainer(model, config, PAIRS, processing_class=word_tokenizer())


def test_gold_equals_trls_dft_where_they_coincide(tmp_path):
    options = {**ONE_SGD_STEP, "max_steps": 3, "per_device_train_batch_size": len(PAIRS)}
    ours = gold(tmp_path, tiny_model(), **options, weight_floor=0.0, reward_floor=1.0, return_window=1, sync_steps=1)
    rows = [{"input_ids": [*p, *c], "completion_mask": [0] * len(p) + [1] * len(c)} for p, c in TOKENS]
    shared = {k: v for k, v in settings(tmp_path, **options).items() if k != "max_completion_length"}
    config = SFTConfig(**shared, loss_type="dft", completion_only_loss=True)
    theirs = SFTTrainer(tiny_model(), config, train_dataset=Dataset.from_list(rows), processing_class=word_tokenizer())
    assert_close(step_taken(ours), step_taken(theirs))


@pytest.mark.parametrize(("reward", "window"), [("s", 3), ("p", None)])
def test_gold_weights_come_from_the_start_and_the_lagged_copy_whatever_the_batch(kind, reward, window, tmp_path):
    start = tiny_model(kind)
    trainer = gold(
        tmp_path,
        copy.deepcopy(start),
        gold_reward=reward,
        return_window=window,
        sync_steps=2,
        weight_floor=0.05,
        max_steps=4,
    )
    steps = record_examples(trainer)
    trainer.train()
    for step, (examples, _) in enumerate(steps):
        lagged = steps[step - step % 2][1]
        for row, weights in zip(examples.rows, examples.weights.split(examples.lengths), strict=True):
            log_p = plain_log_probs(start, *row).tolist()
            rewards = [
                torch.tensor(x).exp() if reward == "s" else max(x + 10, 0) for x in log_p + [0.0] * (window or 0)
            ]
            returns = torch.tensor([sum(rewards[t : t + window] if window else rewards[t:]) for t in range(len(log_p))])
            assert_close(weights, plain_log_probs(lagged, *row).exp().clamp(min=0.05) * returns)
    assert len(steps) == 4


def record_examples(trainer):
    """Fills with each step's examples, and the policy as it then was."""
    steps, examples_of = [], trainer.collect

    def recorded(step):
        steps.append((examples_of(step), frozen_copy(trainer.model)))
        return steps[-1][0]

    trainer.collect = recorded
    return steps


def first_examples(trainer):
    steps = record_examples(trainer)
    trainer.train()
    return steps[0][0].rows


def self_training(folder, model, reward=None, **overrides):
    config = SelfTrainingConfig(**settings(folder, **{**WHOLE, **overrides}))
    return SelfTrainingTrainer(model, config, PROMPTS, processing_class=word_tokenizer(), reward_funcs=reward)


@pytest.mark.parametrize(("labels", "beams"), [("greedy", 1), ("beam", 5)])
def test_self_training_is_teacher_forcing_on_the_starts_outputs(kind, labels, beams, tmp_path):
    model, prompts = tiny_model(kind), [prompt for prompt, _ in TOKENS]
    outputs = sample(wrap(model), prompts, Decoding(6, num_beams=beams))
    likelihood = torch.cat(
        [plain_log_probs(model, p, drawn.ids) for p, drawn in zip(prompts, outputs, strict=True)]
    ).mean()
    expected = flat_gradient(likelihood, model)
    trainer = self_training(tmp_path, model, **ONE_SGD_STEP, pseudo_labels=labels, collapse_guard="off")
    assert_close(step_taken(trainer), expected)  # the guard could undo so large a step


def test_self_training_keeps_the_best_sample(tmp_path):
    def kept_matches(value):
        trainer = self_training(tmp_path, tiny_model(), PatternReward("b", value), pseudo_labels="sample", best_of=12)
        return sum(example.completion.count(4) for example in first_examples(trainer))

    assert kept_matches(-1.0) == 0 and kept_matches(1.0) >= len(PROMPTS)


def test_a_list_around_rewards_that_abstain_changes_no_label(tmp_path):
    def abstains_on_b(completions, **_):
        return [None if "b" in text.split() else 100.0 for text in completions]

    rewards, options = [PatternReward("b", 1.0), abstains_on_b], {"pseudo_labels": "sample", "best_of": 6}
    flat, nested = (first_examples(self_training(tmp_path, tiny_model(), x, **options)) for x in (rewards, [rewards]))
    assert flat == nested and any(4 in example.completion for example in flat)


def test_another_model_can_write_the_labels(tmp_path):
    labeler = tiny_model(seed=3)
    labeler.save_pretrained(tmp_path / "labeler")
    word_tokenizer().save_pretrained(tmp_path / "labeler")
    examples = first_examples(self_training(tmp_path, tiny_model(), labeler_name_or_path=str(tmp_path / "labeler")))
    expected = sample(wrap(labeler), [example.prompt for example in examples], Decoding(6))
    assert [example.completion for example in examples] == [drawn.ids for drawn in expected]


def test_best_of_ranks_by_the_rewards_own_score(tmp_path):
    reward = InducedRewardModel(tiny_model(seed=1), word_tokenizer())
    rewards, options = (reward, lambda **call: reward(**call)), {"pseudo_labels": "sample", "best_of": 6}
    direct, called = (first_examples(self_training(tmp_path, tiny_model(), each, **options)) for each in rewards)
    assert direct == called
