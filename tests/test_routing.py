"""A reward for each kind of row, and rows that the teacher writes."""

import pytest
import torch
from tiny import (
    ONE_SGD_STEP,
    PROMPTS,
    STOP,
    WORDS,
    assert_close,
    fix_samples,
    flat,
    flat_gradient,
    ids_of,
    logs,
    plain_log_probs,
    plain_logits,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
)

from trl_induced_reward import InducedRewardModel, LengthReward, PatternReward, RoutedReward, load_reward
from trl_induced_reward.compute.language_model import LanguageModel
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.protocols import Sample
from trl_induced_reward.rollouts import teacher as teacher_rows

SAMPLES = [(4, 5, STOP), (6, STOP), (7, 7, 8, STOP), (STOP,)]
ROWS = [{"prompt": "a b", "domain": domain} for domain in ("x", "y", "y", "x")]
IN_ORDER = {**ONE_SGD_STEP, "train_sampling_strategy": "sequential", "discount": 0.0, "num_generations": 1}


def teacher(seed, words=WORDS, **options):
    return InducedRewardModel(tiny_model(seed=seed), word_tokenizer(words), **options)


def routed_step(folder, routes, **options):
    trainer = synced(folder, None, RoutedReward(routes, "domain"), ROWS, **IN_ORDER, divergence="forward_kl", **options)
    fix_samples(trainer, tiny_model(), SAMPLES)
    return step_taken(trainer), logs(trainer)[0]


def distillation(policy, seed, prompt, rows):
    ours = torch.cat([plain_logits(policy, (3, 4), SAMPLES[row]) for row in rows]).log_softmax(-1)
    theirs = torch.cat([plain_logits(tiny_model(seed=seed), prompt, SAMPLES[row]) for row in rows]).detach()
    return 0.5 * ((theirs / 0.5).softmax(-1) * ours).sum()


@pytest.mark.parametrize("budget", [None, 1])
def test_each_teacher_keeps_its_full_vocabulary_term_and_template_on_its_own_rows(budget, tmp_path):
    step, logged = routed_step(
        tmp_path, {"x": teacher(1), "y": teacher(2, template="c {prompt}")}, max_batch_tokens=budget
    )
    policy = tiny_model()
    objective = distillation(policy, 1, (3, 4), [0, 3]) + distillation(policy, 2, (5, 3, 4), [1, 2])
    assert_close(step, flat_gradient(objective / 10, policy))
    assert logged["reward"] == pytest.approx((logged["rewards/x/mean"] + logged["rewards/y/mean"]) / 2)


def test_a_route_without_a_teacher_gets_only_its_own_reward(tmp_path):
    step, _ = routed_step(tmp_path, {"x": teacher(1), "y": lambda completion_ids, **_: list(map(len, completion_ids))})
    policy = tiny_model()
    short, long = (plain_log_probs(policy, (3, 4), SAMPLES[row]).sum() for row in (1, 2))
    assert_close(step, flat_gradient((distillation(policy, 1, (3, 4), [0, 3]) - short + long) / 10, policy))


def test_a_routed_teacher_of_another_tokenizer_teaches_as_it_does_alone(tmp_path):
    other = teacher(2, WORDS[::-1])
    alone = synced(tmp_path, None, other, ROWS, **IN_ORDER, divergence="forward_kl")
    fix_samples(alone, tiny_model(), SAMPLES)
    assert_close(routed_step(tmp_path, {"x": other, "y": other})[0], step_taken(alone))


def test_it_scores_saves_and_loads_as_any_reward(tmp_path):
    reward = RoutedReward({1: teacher(1), "y": [PatternReward("c", 3.0), LengthReward(-1.0)]}, "domain")
    call = {"prompts": ["a", "b", "c"], "completions": ["c d", "e", "c c"], "domain": ["y", 1, "y"]}
    reward.save_pretrained(tmp_path)
    assert_close(reward(**call), [1.0, teacher(1)(["b"], ["e"])[0], 4.0])
    assert_close(load_reward(tmp_path)(**call), reward(**call))


@pytest.mark.parametrize(("last", "message"), [("z", "Row 301: The route 'z' is unknown"), (None, "has no 'domain'")])
def test_an_unknown_route_is_refused_before_training(last, message, tmp_path):
    rows = [ROWS[0]] * 300 + [{"prompt": "a", "domain": last}]
    with pytest.raises(ValueError, match=message):
        synced(tmp_path, None, RoutedReward({"x": teacher(1)}, "domain"), rows)


def sure_teacher(words=WORDS):
    model = tiny_model(seed=1)
    model.lm_head.weight.data *= 8
    return model, InducedRewardModel(model, word_tokenizer(words))


def test_far_from_its_teacher_the_student_is_fine_tuned_on_the_teachers_outputs(tmp_path, monkeypatch):
    (_, reward), policy = sure_teacher(), tiny_model()
    prompts = [ids_of(row["prompt"]) for row in PROMPTS]
    written = [(4, 4, 4, 4, 4, STOP), (4, 5, 6, 7, 8, 9), (6, 6, 6, 6, 6, 6), (4, 5, 4, 5, 4, 5), *SAMPLES]
    outputs = dict(zip(prompts, written, strict=True))
    kept = [(prompt, ids) for prompt, ids in outputs.items() if ids not in written[2:4]]  # those two never end

    def teachers_sample(sampled, asked, decoding, *more):
        if decoding.temperature:
            return sample(sampled, asked, decoding, *more)
        return [Sample(outputs[prompt], torch.zeros(len(outputs[prompt]))) for prompt in asked]

    monkeypatch.setattr(LanguageModel, "sample", teachers_sample)
    trainer = synced(tmp_path, None, reward, **ONE_SGD_STEP, per_device_train_batch_size=8, teacher_rows=None)
    likelihood = torch.cat([plain_log_probs(policy, *row) for row in kept]).mean()
    assert_close(step_taken(trainer), flat_gradient(likelihood, policy))
    assert logs(trainer)[0]["teacher/skipped_rows"] == 2
    assert logs(trainer)[0]["teacher/rows"] == 1 and logs(trainer)[0]["teacher/gap"] > teacher_rows.MAX_GAP


def test_near_its_teacher_nothing_changes(tmp_path):
    near = tiny_model()
    near.lm_head.weight.data *= 1.2
    steps = (
        step_taken(synced(tmp_path, None, InducedRewardModel(near, word_tokenizer()), teacher_rows=x))
        for x in (None, False)
    )
    assert torch.equal(*steps)


@pytest.mark.parametrize("words", [WORDS, WORDS[::-1]], ids=["one tokenizer", "two"])
def test_the_student_takes_over_for_good_and_a_resumed_run_knows_it(words, tmp_path, monkeypatch):
    def run(folder, checkpoint=None):
        options = {"max_steps": 8, "sync_steps": 2, "save_strategy": "steps", "save_steps": 1, "teacher_rows": None}
        trainer = synced(folder, None, sure_teacher(words)[1], **options)
        measure = teacher_rows.TeacherRows.measure_gap

        def scripted(*arguments):
            step = trainer.state.global_step
            monkeypatch.setattr(teacher_rows, "MAX_GAP", 1e9 if step else 0.0)  # it decides only the start
            monkeypatch.setattr(teacher_rows, "CAUGHT_UP_GAP", 1e9 if step == 4 else 0.0)
            return measure(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(teacher_rows.TeacherRows, "measure_gap", scripted)
            trainer.train(checkpoint)
        return trainer

    whole = run(tmp_path / "whole")
    assert [entry["teacher/rows"] for entry in logs(whole)] == [1, 1, 1, 1, 0, 0, 0, 0]
    for step in (1, 5):
        assert flat(run(tmp_path / str(step), tmp_path / "whole" / f"checkpoint-{step}").model).equal(flat(whole.model))


@pytest.mark.parametrize("loops", [True, False])
def test_the_teachers_rows_that_are_left_out_are_counted(loops, tmp_path, caplog):
    model, _ = sure_teacher()
    if loops:  # whatever it reads, it writes token 4
        model.model.embed_tokens.weight.data[:, 0] = 50
        model.lm_head.weight.data[4, 0] = 50
    reward = InducedRewardModel(model, word_tokenizer())
    trainer = synced(tmp_path, None, reward, max_steps=1, teacher_rows=None, max_completion_length=40 if loops else 2)
    trainer.train()
    assert logs(trainer)[0]["teacher/skipped_rows"] == 4 * loops
    assert ("left out of training" in caplog.text) == bool(trainer.failure) == loops
