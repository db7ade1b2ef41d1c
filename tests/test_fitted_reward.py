"""Ratios, the reward from demonstrations, and the KL target."""

import math
import pickle
import random
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import (
    PAIRS,
    PROMPTS,
    STOP,
    WORDS,
    assert_close,
    byte_tokenizer,
    flat,
    ids_of,
    logs,
    plain_log_probs,
    settings,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
)
from trl import GRPOConfig, GRPOTrainer
from trl_induced_reward.callbacks.divergence import KLTarget

from trl_induced_reward import (
    InducedRewardConfig,
    InducedRewardModel,
    InducedRewardTrainer,
    RatioReward,
    Report,
    SyncedReinforceConfig,
    SyncedReinforceTrainer,
    load_reward,
)
from trl_induced_reward.data.demonstrations import demonstrations_and_pairs
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.rewards.fitted.readout import RIDGE, fit_direction
from trl_induced_reward.storage.formats import read_record, write_record

CALL = {"prompts": ["a b", "c"], "completions": ["d e f", "a a b"]}


def ratio(kind="llama", **options):
    return RatioReward(*(InducedRewardModel(tiny_model(kind, seed), word_tokenizer(), **options) for seed in (1, 0)))


def test_a_ratio_is_the_difference_of_log_probabilities_whatever_its_parts_settings(kind, tmp_path):
    ids = (*ids_of("d e f"), STOP)
    tuned, base = (plain_log_probs(tiny_model(kind, seed), ids_of("g a b"), ids) for seed in (1, 0))
    reward = ratio(kind, value="max", reduction="mean", template="g {prompt}")
    assert_close(reward.score(**CALL)[0].credits, tuned - base)
    reward.save_pretrained(tmp_path)
    assert_close(load_reward(tmp_path)(**CALL)[0], (tuned - base).sum())
    assert_close(RatioReward(tmp_path / "part-0", str(tmp_path / "part-1"))(**CALL), reward(**CALL))


def test_a_ratio_of_two_tokenizers_sums_each_ones_own_tokens():
    tuned = InducedRewardModel(tiny_model(), word_tokenizer(), "logsumexp", reduction="sum")
    base = InducedRewardModel(tiny_model("t5", vocab_size=300), byte_tokenizer(), "logsumexp", reduction="sum")
    assert_close(RatioReward(tuned, base)(**CALL), torch.tensor(tuned(**CALL)) - torch.tensor(base(**CALL)))


def test_at_beta_1_a_ratio_to_the_initial_policy_is_distillation_of_the_tuned_model(tmp_path):
    options = {"optim": "sgd", "max_steps": 3, "sync_steps": 2, "discount": 0.5, "num_generations": 2}
    teacher = InducedRewardModel(tiny_model(seed=1), word_tokenizer(), "logsumexp")
    expected = step_taken(synced(tmp_path, reward=teacher, entropy_coef=1.0, limit_copying=False, **options))
    assert_close(step_taken(synced(tmp_path, reward=ratio(), beta=1.0, **options)), expected, 1e-5)


def test_a_ratio_has_its_own_defaults_and_given_settings_keep_their_meaning(tmp_path):
    def chosen(config, reward):
        trainer = SyncedReinforceTrainer(tiny_model(), reward, config, PROMPTS, None, word_tokenizer())
        return config.sync_steps, config.target_length, [type(each).__name__ for each in trainer.controllers]

    shared = SyncedReinforceConfig(**settings(tmp_path, max_steps=200))
    assert chosen(shared, ratio()) == (2, None, ["KLTarget", "CollapseGuard"])
    assert chosen(shared, None) == (20, None, ["CollapseGuard"])
    shared.sync_steps = 7
    assert chosen(shared, ratio())[0] == 7
    given = SyncedReinforceConfig(**settings(tmp_path, sync_steps=20, target_length="start", target_kl=0))
    assert chosen(given, ratio()) == (20, "start", ["LengthTarget", "CollapseGuard"])


def test_beta_follows_the_kl_and_stays_under_its_cap():
    def betas(kl, **options):
        controller = KLTarget(4.0, 0.5, **options)
        report = Report(1, {"kl": kl / 2, "completions/mean_length": 2.0})
        return [controller.observe(report)["kl/beta"] for _ in range(60)]

    assert betas(0.0)[0] == pytest.approx(0.5 * math.exp(-1.02))
    assert betas(8.0)[-1] > betas(8.0)[30] > 1 == betas(8.0, most=1.0)[-1]
    assert betas(4.0)[-1] == pytest.approx(betas(4.0)[40])


def test_training_on_a_ratio_holds_the_kl_near_its_target_and_resumes(tmp_path):
    def build(target):
        options = {"max_steps": 60, "per_device_train_batch_size": 16, "learning_rate": 3e-3, "collapse_guard": "off"}
        saving = {"save_strategy": "steps", "save_steps": 55, "lr_scheduler_type": "constant"}
        return synced(tmp_path / str(target), reward=ratio(), target_kl=target, **options, **saving)

    def last_kl(trainer):
        trainer.train()
        return sum(entry["kl/completion"] for entry in logs(trainer)[-15:]) / 15

    held, resumed = build(2.0), build(2.0)
    assert 1.3 < last_kl(held) < 3 and last_kl(build(8.0)) > 5
    resumed.train(True)
    assert flat(resumed.model).equal(flat(held.model))


def test_the_direction_is_ridge_discriminant_analysis():
    generator = torch.Generator().manual_seed(0)
    good, rest = (torch.randn(9, 30, generator=generator) * torch.linspace(1, 5, 30) + shift for shift in (1, 0))
    within = torch.cat([good - good.mean(0), rest - rest.mean(0)])
    standard, gap = within / within.std(0), good.mean(0) - rest.mean(0)
    expected = torch.linalg.solve(standard.T @ standard / 18 + RIDGE * 30 * torch.eye(30), gap / within.std(0))
    expected = expected / within.std(0) / (standard @ expected).std()
    weights, separation = fit_direction(good, rest, torch.zeros(0))
    assert_close(weights, expected)
    assert_close(separation, gap @ expected)


def test_pairs_add_what_the_demonstrations_do_not_show_and_noise_adds_little():
    generator = torch.Generator().manual_seed(0)
    good, rest, noise = (torch.randn(800, 8, generator=generator) for _ in range(3))
    good[:, 0] += 1
    alone = fit_direction(good, rest, noise[:0]).weights
    taught = fit_direction(good, rest, noise * noise[:, :2].sum(1, keepdim=True).sign()).weights
    assert alone[0] > 0.9 and alone[1].abs() < 0.2 and (taught[1] - taught[0]).abs() < 0.2
    assert fit_direction(good, rest, noise).weights @ alone > 0.8


def texts(letters, count, seed=0):
    generator = random.Random(seed)
    return [
        {"prompt": generator.choice(WORDS[:9]), "completion": " ".join(generator.sample(letters, 3))}
        for _ in range(count)
    ]


def fitting(folder, model=None, rows=None, extra=None, **overrides):
    config = InducedRewardConfig(**settings(folder, **{"max_steps": 4, "num_samples": 32, **overrides}))
    rows, model = rows or texts("abcd", 24), model or tiny_model()
    return InducedRewardTrainer(model, config, rows, processing_class=word_tokenizer(), **(extra or {}))


def mean_score(reward, rows):
    return sum(reward([row["prompt"] for row in rows], [row["completion"] for row in rows])) / len(rows)


def test_it_prefers_unseen_texts_like_the_demonstrations_and_says_so(kind, tmp_path):
    trainer = fitting(tmp_path, tiny_model(kind), extra={"eval_dataset": texts("abcd", 20, 1)})
    with pytest.raises(ValueError, match="Call train"):
        trainer.save_model()
    trainer.train()
    assert mean_score(trainer.reward, texts("abcd", 20, 1)) > mean_score(trainer.reward, texts("fghi", 20, 1)) + 3
    scores, _, metrics = trainer.predict(texts("abcd", 20, 1))
    assert metrics["test_accuracy"] == pytest.approx((scores[:, 0] > scores[:, 1]).mean())
    assert trainer.evaluate()["eval_accuracy_low"] > 0.5
    reversed_pairs = [{"prompt": "a", "chosen": "f g h", "rejected": "b c d"}]
    assert trainer.evaluate(reversed_pairs)["eval_accuracy"] == 0


def test_the_score_against_a_plain_computation(tmp_path):
    trainer, initial = fitting(tmp_path), tiny_model()
    trainer.train()
    trainer.save_model()
    saved, weights = read_record(tmp_path / "reward.json")["settings"], load_file(tmp_path / "readout.safetensors")
    norms, ids = saved["norms"] | {"least_gain": 50.0, "length": 8}, (*ids_of("b c b c b c"), STOP)
    write_record(
        tmp_path / "reward.json", read_record(tmp_path / "reward.json") | {"settings": saved | {"norms": norms}}
    )
    log_p, log_tuned = (plain_log_probs(model, (3,), ids) for model in (initial, trainer.model))
    gains = log_p - plain_log_probs(initial, (STOP,), ids)
    gain = gains[:3].sum() + gains[3:6].clamp(max=0).sum() + gains[6]
    states = initial.model(torch.tensor([(3, *ids[:-1])])).last_hidden_state[0, 1:]
    reading = 3 * (states @ weights["weights"] - norms["offset"]).sum() / 8
    bent = [x - 0.75 * 1.5 * math.log1p(math.exp((x - 3 * norms["level"]) / 1.5)) for x in (reading.item(), 0)]
    expected = saved["ratio_weight"] * (log_tuned - log_p).sum() + bent[0] - bent[1]
    expected -= 0.25 * 2 + norms["shortfall_cost"] * (50 - gain)
    assert 0 < saved["ratio_weight"] <= 1 and saved["norms"]["length"] == 3
    assert_close(load_reward(tmp_path)(["a"], ["b c b c b c"]), [expected], 1e-3)


@pytest.mark.parametrize("adapter", ["none", "new", "continued"])
def test_it_is_frozen_saved_whole_and_holds_one_base_with_lora(kind, adapter, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path / "base")
    model, lora = load_model(tmp_path / "base"), {"target_modules": "all-linear", "r": 2}
    if adapter == "continued":
        task = "SEQ_2_SEQ_LM" if kind == "t5" else "CAUSAL_LM"
        model = get_peft_model(model, LoraConfig(init_lora_weights=False, task_type=task, **lora))
    extra = {"peft_config": LoraConfig(**lora)} if adapter == "new" else {}
    trainer = fitting(tmp_path / "out", model, extra=extra, template="g {prompt}")
    trainer.train()
    expected = trainer.reward(**CALL)
    trainer.save_model()
    assert_close(flat(load_model(tmp_path / "out")), flat(trainer.model))
    shutil.rmtree(tmp_path / "base")
    for parameter in trainer.model.parameters():
        parameter.data.add_(parameter.requires_grad)
    for reward in (trainer.reward, load_reward(tmp_path / "out"), pickle.loads(pickle.dumps(trainer.reward))):
        assert_close(reward(**CALL), expected)
        embeddings = {side._model.base.get_input_embeddings().weight.data_ptr() for side in (reward.tuned, reward.base)}
        assert len(embeddings) == (2 if adapter == "none" else 1)


def test_a_resumed_fit_gives_the_same_reward(tmp_path):
    whole, resumed = (fitting(tmp_path, save_strategy="steps", save_steps=2) for _ in range(2))
    whole.train()
    resumed.train(tmp_path / "checkpoint-2")
    assert resumed.reward(**CALL) == whole.reward(**CALL)


def test_unlabeled_text_and_pairs_each_move_the_reward(tmp_path):
    def preference(rows=None, **extra):
        trainer = fitting(tmp_path, rows=rows, extra=extra, learning_rate=0.0, num_samples=None)
        trainer.train()
        return mean_score(trainer.reward, texts("abe", 12, 1)) - mean_score(trainer.reward, texts("cdf", 12, 1))

    assert preference(unlabeled_dataset=texts("cdf", 24)) > 2 > -2 > preference(unlabeled_dataset=texts("abe", 24))
    sides = [[row["completion"] for row in texts(letters, 40)] for letters in ("abe", "cdf")]
    pairs = [{"prompt": "a", "chosen": chosen, "rejected": rejected} for chosen, rejected in zip(*sides, strict=True)]
    assert preference(texts("abcd", 24) + pairs) > 0 > preference()


def test_it_trains_a_policy_with_the_exact_term_and_goes_into_grpo(tmp_path, caplog):
    trainer = fitting(tmp_path, max_steps=12)
    trainer.train()
    policy = synced(tmp_path, reward=trainer.reward, max_steps=25, per_device_train_batch_size=8, learning_rate=3e-3)
    policy.train()
    rewards = [entry["reward"] for entry in logs(policy)]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 3 and "sampled term alone" not in caplog.text
    assert 0 < logs(policy)[-1]["kl/beta"] <= 1
    config, data = GRPOConfig(**settings(tmp_path, num_generations=2)), Dataset.from_list(PROMPTS)
    assert step_taken(GRPOTrainer(tiny_model(), trainer.reward, config, data, processing_class=word_tokenizer())).any()


def test_defaults_follow_the_demonstrations_and_the_adapter(tmp_path):
    config, lora = InducedRewardConfig(str(tmp_path)), LoraConfig(target_modules="all-linear")
    InducedRewardTrainer(tiny_model(), config, PAIRS * 6, None, word_tokenizer(), lora)
    assert (config.learning_rate, config.num_train_epochs, config.max_completion_length) == (1e-3, 4, 6)


def test_pairs_are_read_in_trls_layouts():
    ask, good, bad = (
        {"role": role, "content": x} for role, x in (("user", "a"), ("assistant", "b"), ("assistant", "c"))
    )
    whole = {"chosen": [ask, good], "rejected": [ask, bad]}
    rows = [whole, {"prompt": "a", **whole}, {"prompt": [ask], "chosen": [good], "rejected": [bad], "completion": None}]
    demonstrations, pairs = demonstrations_and_pairs([*rows, PAIRS[0] | {"chosen": None}], "rows")
    assert demonstrations == PAIRS[:1]
    assert [(row["prompt"], row["completion"]) for row in pairs] == [([ask], [good]), ([ask], [bad])] * 3


@pytest.mark.parametrize(
    ("rows", "message"),
    [(PROMPTS, "Row 1 of train_dataset needs"), (PAIRS[:1], "at least two"), (iter(PAIRS), "not a stream")],
)
def test_mistakes_are_refused_at_the_start(rows, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fitting(tmp_path, rows=rows)


def test_the_first_beta_follows_the_ratios_weight_and_scale(tmp_path):
    trainer = synced(tmp_path, reward=ratio(), reward_weights=[3.0], reward_scale=0.1, max_steps=1)
    trainer.train()
    assert logs(trainer)[0]["kl/beta"] == pytest.approx(0.3 / 2 * math.exp(-1.02))
