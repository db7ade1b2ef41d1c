"""Settings are resolved once, by a pure function, and no way of handing over a config changes them."""

import dataclasses
from functools import partial

import pytest
from peft import LoraConfig
from tiny import PROMPTS, WORDS, assert_close, flat, synced, tiny_model, word_tokenizer, wrap

from trl_induced_reward import (
    AverageReward,
    ContrastReward,
    InducedRewardModel,
    LengthReward,
    PatternReward,
    RatioReward,
    RoutedReward,
    SyncedReinforceConfig,
    SyncedReinforceTrainer,
    TeacherForcingConfig,
)
from trl_induced_reward.trainers.settings import RunFacts, completion_limit, resolve


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a trainer makes its output folder


def config(**given):
    return SyncedReinforceConfig(**{"output_dir": "unused", "use_cpu": True, "max_steps": 40} | given)


def teacher(seed=1, words=WORDS, **options):
    return InducedRewardModel(tiny_model(seed=seed), word_tokenizer(words), **options)


def trainer_for(args, reward, **more):
    return SyncedReinforceTrainer(tiny_model(), reward, args, PROMPTS, None, word_tokenizer(), **more)


def verifier(prompts, **_):
    return [1.0] * len(prompts)


verifier.kind = "verifier"


@pytest.mark.parametrize("kinds", [["teacher"], ["teacher", "verifier"], ["own"], ["score"]], ids=str)
def test_giving_one_setting_changes_no_other(kinds):
    facts = RunFacts(rows=64, kinds=frozenset(kinds), likelihood_weight=1.0, penalised_ratio_weights=(0.0,))
    given = config()
    defaults = resolve(given, facts)
    for name, default in defaults.of(given).items():
        before = getattr(given, name)
        for value in (default, "other" if isinstance(default, str) else default + 1):
            setattr(given, name, value)
            assert resolve(given, facts) == dataclasses.replace(defaults, **{name: value})
        setattr(given, name, before)


def test_a_given_value_wins_then_the_checkpoints_then_the_tables():
    facts = RunFacts(kinds=frozenset({"teacher"}), likelihood_weight=3.0)
    resolved = resolve(config(discount=0.7), facts, {"discount": 0.2, "sync_steps": 7})
    assert (resolved.discount, resolved.sync_steps, resolved.entropy_coef) == (0.7, 7, 1.5)


@pytest.mark.parametrize(
    ("steps", "period"), [(1, 1), (2, 1), (4, 2), (16, 4), (17, 5), (32, 8), (128, 32), (5000, 32)]
)
def test_a_run_under_a_teacher_syncs_four_times_or_more(steps, period):
    assert resolve(config(max_steps=steps), RunFacts(kinds=frozenset({"teacher"}))).sync_steps == period


@pytest.mark.parametrize(
    ("size", "adapter", "rate"), [(6e7, False, 1e-4), (1.7e9, False, 1.5e-5), (1e8, True, 3e-4), (8e9, True, 9.4e-5)]
)
def test_the_learning_rate_suits_the_models_size_and_lora(size, adapter, rate):
    facts = RunFacts(parameters=int(size), has_adapter=adapter)
    assert resolve(config(), facts).learning_rate == rate
    assert resolve(TeacherForcingConfig("unused", use_cpu=True), facts).learning_rate > 1.9 * rate


@pytest.mark.parametrize(
    ("positions", "words", "limit"), [(4096, 0, 512), (128, 0, 64), (4096, 3, 64), (4096, 999, 1500), (128, 99, 100)]
)
def test_the_length_limit_fits_the_references_or_is_trls(positions, words, limit):
    rows = [{"prompt": "a", "completion": "b " * count} for count in (words // 2, words, 0)]
    assert completion_limit(wrap(tiny_model(max_position_embeddings=positions)).encoder, rows) == limit


TAUGHT = {"divergence": "symmetric_kl", "num_generations": 1, "beta": 0, "verifier_likelihood": False}
VERIFIED = TAUGHT | {"divergence": "forward_kl", "verifier_likelihood": True}
OWN = {"divergence": "reverse_kl", "beta": 0, "entropy_coef": 0.3, "whole_output": True, "target_length": "start"}
SCORED = {"divergence": "reverse_kl", "num_generations": 8, "beta": 0.06, "entropy_coef": 0, "target_kl": 0}


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (teacher, TAUGHT),
        (lambda: teacher(0, system_prompt="i"), TAUGHT),
        (lambda: ContrastReward(teacher()), TAUGHT | {"entropy_coef": 0.25}),
        (lambda: AverageReward([teacher(words=WORDS[::-1])]), TAUGHT),
        (lambda: [teacher(), verifier], VERIFIED),
        (lambda: [teacher(), partial(partial(verifier), unused=1)], VERIFIED),
        (lambda: RoutedReward({row["prompt"]: [teacher(), verifier] for row in PROMPTS}, "prompt"), VERIFIED),
        (lambda: [teacher(), LengthReward()], {"beta": 0, "verifier_likelihood": False}),
        (lambda: [teacher(), lambda **_: []], {"beta": 0, "verifier_likelihood": False}),
        (lambda: AverageReward([RatioReward(teacher(), teacher(2))]), SCORED | {"beta": 0.5, "teacher_rows": False}),
        (lambda: verifier, SCORED | {"verifier_likelihood": False}),
        (lambda: PatternReward("a"), SCORED),
        (lambda: teacher(0), OWN),
        (lambda: [None, LengthReward()], {"beta": 0, "whole_output": False, "target_length": "none"}),
    ],
)
def test_a_reward_says_what_it_is_through_any_wrapper(reward, expected):
    settings = trainer_for(config(), reward()).settings
    assert {name: getattr(settings, name) for name in expected} == expected


def test_a_model_with_weight_0_is_only_logged():
    assert trainer_for(config(reward_weights=[0, 1]), [teacher(), LengthReward()]).rewards.kinds == {"score"}


def test_a_beta_of_0_means_no_penalty():
    trainer = trainer_for(config(beta=0), verifier)
    assert trainer.rewards.penalty is None and trainer_for(config(), verifier).rewards.penalty is not None
    assert resolve(config(beta=0), RunFacts(), {"beta": 0.075, "target_kl": 9.0}).target_kl == 0
    with pytest.raises(ValueError, match="beta=0 turns the KL penalty off"):
        config(beta=0, target_kl=3)


def test_scores_without_a_baseline_are_not_divided_by_their_spread():
    raw = {"baseline": "none", "exact_term": False, "discount": 1.0}
    assert resolve(config(**raw), RunFacts()).score_objective == "mean"
    with pytest.raises(ValueError, match="needs baseline='centred'"):
        config(**raw, score_objective="log_mean")


def test_a_target_kl_gives_a_penalty_to_a_resumed_run_that_had_none():
    facts = RunFacts(kinds=frozenset({"teacher"}), likelihood_weight=1.0)
    resolved = resolve(config(target_kl=3.0), facts, {"beta": 0.0, "target_kl": 0.0})
    assert resolved.target_kl == 3 and resolved.beta > 0


def test_a_function_is_a_verifier_only_if_it_says_so():
    with pytest.raises(ValueError, match="kind = 'verifier'"):
        trainer_for(config(verifier_likelihood=True), [teacher(), lambda **_: []])


def test_a_copied_assigned_or_shared_config_trains_as_a_constructed_one():
    given, lora = config(), LoraConfig(target_modules="all-linear")
    before, first = dict(vars(given)), trainer_for(given, teacher())
    expected = first.settings
    assert trainer_for(given, None, peft_config=lora).settings.divergence != expected.divergence
    assert vars(given) == before and lora.task_type is None and first.args.divergence == expected.divergence
    assert trainer_for(dataclasses.replace(given, seed=1), teacher()).settings == expected
    given.sync_steps, given.divergence = 20, "reverse_kl"
    assert trainer_for(given, teacher()).settings == dataclasses.replace(
        expected, sync_steps=20, divergence="reverse_kl"
    )
    given.discount = 2.0
    with pytest.raises(ValueError, match="discount"):
        trainer_for(given, teacher())


def test_a_setting_assigned_to_the_trainers_own_args_is_used(tmp_path):
    assigned, constructed = synced(tmp_path, max_steps=3), synced(tmp_path, max_steps=3, sync_steps=1, discount=0.9)
    assigned.args.sync_steps, assigned.args.discount = 1, 0.9
    assigned.train(), constructed.train()
    assert flat(assigned.model).equal(flat(constructed.model))


def test_a_run_prints_its_settings_and_resumes_with_them_however_long_it_becomes(tmp_path, caplog):
    options = {"reward": teacher(), "lr_scheduler_type": "constant", "min_effective_sample_size": 0.0}
    synced(tmp_path, max_steps=3, save_strategy="steps", **options).train()
    assert "sync_steps=2, divergence='symmetric_kl', entropy_coef=0.5, discount=0.1" in caplog.text
    longer, unbroken = (
        synced(tmp_path, max_steps=17, **options),
        synced(tmp_path, max_steps=17, sync_steps=2, **options),
    )
    assert longer.args.sync_steps == 5
    longer.train(True), unbroken.train()
    assert_close(flat(longer.model), flat(unbroken.model), 1e-3)


@pytest.mark.parametrize(("kind", "rate"), [("t5", 3e-4), ("mt5", 3e-4), ("bart", 1e-4)])
def test_t5_gets_a_higher_learning_rate_under_any_reward(kind, rate, tmp_path):
    assert synced(tmp_path, tiny_model(kind), verifier, learning_rate=None).settings.learning_rate == rate
