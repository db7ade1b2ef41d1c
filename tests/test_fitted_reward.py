"""Ratios, the reward from demonstrations, and the KL target."""

import math
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from stored import write_fitted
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

from trl_induced_reward import (
    InducedRewardConfig,
    InducedRewardModel,
    InducedRewardTrainer,
    PatternReward,
    RatioReward,
    Report,
    RoutedReward,
    load_reward,
)
from trl_induced_reward.callbacks.targets import KLTarget
from trl_induced_reward.data.demonstrations import demonstrations_and_pairs
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.protocols import Rollout, Tokens
from trl_induced_reward.rewards.fitted.classifier import RIDGE, fit_classifier
from trl_induced_reward.rewards.fitted.features import Features, Reading
from trl_induced_reward.rewards.fitted.features import marks_of as marks_with
from trl_induced_reward.rewards.fitted.reward import local_credits, running_score

STORED = Path(__file__).parent / "stored"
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
    expected = step_taken(synced(tmp_path, reward=teacher, entropy_coef=1.0, divergence="reverse_kl", **options))
    assert_close(step_taken(synced(tmp_path, reward=ratio(), beta=1.0, target_kl=0, **options)), expected, 1e-5)


def test_a_ratio_has_a_kl_target_only_if_one_is_given(tmp_path):
    def holds_kl(**options):
        return any(isinstance(each, KLTarget) for each in synced(tmp_path, **options).controllers)

    assert holds_kl(reward=ratio(), target_kl=6.0) and not holds_kl(reward=ratio()) and not holds_kl()


def test_beta_follows_the_kl_and_stays_under_its_cap():
    def betas(kl, most=None):
        controller, report = KLTarget(4.0, 0.5), Report(1, {"kl/completion": kl})
        controller.max_beta = most
        return [controller.observe(report)["kl/beta"] for _ in range(60)]

    assert betas(0.0)[0] == pytest.approx(0.5 * math.exp(-1.02))
    assert betas(8.0)[-1] > betas(8.0)[30] > 1 == betas(8.0, most=1.0)[-1]
    assert betas(4.0)[-1] == pytest.approx(betas(4.0)[40])


@pytest.mark.slow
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


def marks_of(ids):
    return marks_with(ids, [""] * len(ids))


def readings(completions, width=4, shift=0.0, seed=0):
    """Random states, of which the first dimension is shifted."""
    generator, offset = torch.Generator().manual_seed(seed), shift * torch.eye(width)[0]
    states = [torch.randn(len(ids), width, generator=generator) + offset for ids in completions]
    return [Reading(x, marks_of(ids), torch.zeros(len(ids), 2)) for x, ids in zip(states, completions, strict=True)]


def features(rows):
    return Features.joined([row.summary() for row in rows])


def logits(classifier, rows):
    return torch.stack([classifier.running_logits(row)[-1] for row in rows])


@pytest.mark.parametrize("width", [3, 30])
def test_the_probe_is_ridge_discriminant_analysis(width):
    good, rest = (features(readings([(1, 2)] * 20, width, shift, seed)) for seed, shift in enumerate((5.0, 0.0)))
    states = torch.cat([good.states, rest.states])
    scale = states.std(0, correction=0)
    standard, gap = (states - states.mean(0)) / scale, good.states.mean(0) - rest.states.mean(0)
    expected = torch.linalg.solve(standard.T @ standard / 40 + RIDGE * 2 * width * torch.eye(2 * width), gap / scale)
    weights = fit_classifier(good, rest).state_weights
    assert_close(weights / weights.norm(), expected / scale / (expected / scale).norm())


def test_logits_are_calibrated_so_that_noise_earns_nothing():
    def held_out(shift):
        sides = [readings([(1, 2)] * 100, 100, own, seed) for seed, own in enumerate((shift, 0.0, shift))]
        return logits(fit_classifier(features(sides[0]), features(sides[1])), sides[2])

    assert held_out(0.0).abs().mean() < 0.2 and held_out(4.0).mean() > 1


@pytest.mark.parametrize(("shift", "least", "most"), [(0.0, 0, 0.3), (0.7, 2.5, 3.5)])
def test_a_faint_style_is_scaled_up_and_noise_is_not(shift, least, most):
    good, rest, unseen = (readings([(1, 2)] * 200, 4, own, seed) for seed, own in enumerate((shift, 0.0, shift / 2)))
    assert logits(fit_classifier(features(good), features(rest)), unseen).std() < 1
    assert least < logits(fit_classifier(features(good), features(rest), least_spread=3.0), unseen).std() < most


def test_samples_that_differ_only_in_fluency_teach_the_classifier_nothing():
    def drawn(fluency, attribute):
        own = fluency + torch.randn(400)
        states = torch.stack([own, torch.full_like(own, attribute)], 1).repeat(1, 2) + 0.5 * torch.randn(400, 4)
        return own, Features(states, torch.zeros(400, 1, dtype=torch.long), torch.zeros(400, 2))

    torch.manual_seed(0)
    (wanted, good), (own, samples) = drawn(-3.0, 0.5), drawn(-5.0, 0.0)
    fluency, attribute = fit_classifier(good, samples).state_weights.view(2, 2).sum(0)
    assert fluency > attribute / 2 > 0
    fluency, attribute = fit_classifier(good, samples.at_fluency(own, wanted.mean())).state_weights.view(2, 2).sum(0)
    assert abs(fluency) < attribute / 10
    assert_close(samples.at_fluency(own, 100.0).states, samples.at_fluency(own, own.max()).states)
    assert_close(samples.at_fluency(torch.zeros(400), -3.0).states, samples.states)


def test_a_token_is_paid_what_its_state_adds_to_the_score_to_first_order():
    good, rest = (readings([(1, 2, 3)] * 40, 4, shift, seed) for seed, shift in enumerate((1.0, 0.0)))
    classifiers, reading = {"style": fit_classifier(features(good), features(rest))}, rest[0]
    moved = reading._replace(states=reading.states + torch.tensor([0, 1e-2, 0])[:, None])  # the first token's
    gain = running_score(classifiers, moved)[-1] - running_score(classifiers, reading)[-1]
    slope = torch.sigmoid(-classifiers["style"].running_logits(reading)[-1])
    paid = slope * classifiers["style"].mean_shares(moved) - local_credits(classifiers, reading)
    assert gain > 1e-3 and paid.tolist() == pytest.approx([gain.item(), 0, 0], rel=0.05)


def test_marks_tell_exactly_one_from_none_and_from_two():
    def with_stops(count):
        return (*[3, 4, 5][: 3 - count], *[9] * count, 6, STOP)

    good, rest = readings([with_stops(1)] * 60), readings([with_stops(n % 3) for n in range(60)], seed=1)
    none, one, two = logits(fit_classifier(features(good), features(rest)), readings(list(map(with_stops, range(3)))))
    assert one > 0 and max(none, two) < -1


@pytest.mark.parametrize("endings", [[".", "!", '?"', "。"], ["\n", ":\n\n"]])
def test_sentences_and_lines_are_counted_whatever_ends_them(endings):
    generator = random.Random(0)

    def written(count):
        """Every text has the same tokens, so only their texts tell."""
        pieces = [piece for n in range(3) for piece in ("a", *(generator.choices(endings, k=2) if n < count else "bb"))]
        return Reading(torch.randn(9, 4), marks_with(tuple(range(9)), pieces), torch.zeros(9, 2))

    torch.manual_seed(0)
    good, rest = [written(2) for _ in range(60)], [written(1 + n % 3) for n in range(60)]
    one, two, three = logits(fit_classifier(features(good), features(rest)), [written(n) for n in (1, 2, 3)])
    assert two > 0 and max(one, three) < -1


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


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A folder with the fine-tuned model and its reward."""
    trainer = fitting(tmp_path_factory.mktemp("fitted"), rows=texts("abcd", 48), num_samples=64)
    trainer.train()
    trainer.save_model()
    return trainer.args.output_dir


def test_it_prefers_unseen_texts_like_the_demonstrations_and_says_so(kind, tmp_path):
    trainer = fitting(tmp_path, tiny_model(kind), extra={"eval_dataset": texts("abcd", 20, 1)})
    with pytest.raises(ValueError, match="Call train"):
        trainer.save_model()
    trainer.train()
    assert mean_score(trainer.reward, texts("abcd", 20, 1)) > mean_score(trainer.reward, texts("fghi", 20, 1)) + 1
    scores, _, metrics = trainer.predict(texts("abcd", 20, 1))
    assert metrics["test_accuracy"] == pytest.approx((scores[:, 0] > scores[:, 1]).mean())
    assert trainer.evaluate()["eval_accuracy_low"] > 0.5
    reversed_pairs = [{"prompt": "a", "chosen": "f g h", "rejected": "b c d"}]
    assert trainer.evaluate(reversed_pairs)["eval_accuracy"] == 0


def test_the_score_against_a_plain_computation(fitted):
    reward, initial, ids = load_reward(fitted), tiny_model(), (*ids_of("b c f"), STOP)
    relevance = reward.classifiers["relevance"]
    reward.classifiers["relevance"] = relevance._replace(gain_weights=torch.tensor([0.7, 0.3]))
    gains = plain_log_probs(initial, ids_of("a"), ids) - plain_log_probs(initial, (STOP,), ids)
    states = initial.model(torch.tensor([(*ids_of("a"), *ids[:-1])])).last_hidden_state[0]
    marks = [mark for own in marks_of(ids) for mark in own]

    def logit(c):
        owed = c.gain_weights @ torch.stack([gains[gains > 0].sum(), gains[gains < 0].sum()])
        worded = sum(weight for mark, weight in zip(c.marks, c.mark_weights, strict=True) if mark in marks)
        return c.bias + (torch.cat([states[1:].mean(0), states[-1]]) - c.centre) @ c.state_weights + worded + owed

    def bent(*logits):
        return sum(each.sigmoid().log() for each in logits)

    three = [reward.classifiers[name] for name in ("style", "relevance", "variety")]
    expected = bent(*map(logit, three)) - bent(*(each.bias for each in three))
    assert_close(reward(["a"], ["b c f"]), [expected.item()], 1e-3)


@pytest.mark.slow
def test_a_reply_outscores_another_prompts_reply_in_the_same_style(tmp_path):
    replies = {prompt: f"{WORDS[i + 4]} {WORDS[8 - i]}" for i, prompt in enumerate("abcd")}
    rows = [{"prompt": prompt, "completion": reply} for prompt, reply in replies.items()] * 12
    knowing = fitting(tmp_path, rows=rows, max_steps=40, per_device_train_batch_size=8, num_samples=2)
    knowing.train()
    trainer = fitting(tmp_path, knowing.model, rows, learning_rate=0.0, max_steps=1)
    trainer.train()
    table = torch.tensor([trainer.reward([prompt] * 4, list(replies.values())) for prompt in replies])
    assert (table.diag()[:, None] > table + 0.2).sum() == 12


@pytest.mark.slow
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
    held = (model.get_input_embeddings().weight for model in (trainer.model, trainer.reward.language_model.module))
    assert len({weight.data_ptr() for weight in held}) == (2 if adapter == "none" else 1)


@pytest.mark.slow
def test_a_resumed_fit_gives_the_same_reward(tmp_path):
    whole, resumed = (fitting(tmp_path, save_strategy="steps", save_steps=2) for _ in range(2))
    whole.train()
    resumed.train(tmp_path / "checkpoint-2")
    assert resumed.reward(**CALL) == whole.reward(**CALL)


def test_only_the_models_samples_are_moved_to_the_demonstrations_fluency(tmp_path, monkeypatch):
    calls, rows, encode = [], texts("abcd", 24), word_tokenizer().encode
    monkeypatch.setattr(Features, "at_fluency", lambda self, own, wanted: calls.append((len(own), wanted)) or self)
    fitting(tmp_path / "samples", rows=rows).train()
    fitting(tmp_path / "given", rows=rows, extra={"unlabeled_dataset": texts("efg", 8)}, num_samples=None).train()
    pairs = [(encode(row["prompt"]), [*encode(row["completion"]), STOP]) for row in rows]
    means = [plain_log_probs(tiny_model(), *pair).mean().item() for pair in pairs]
    assert calls == [(32, pytest.approx(sum(means) / 24, abs=1e-4))]


@pytest.mark.slow
def test_unlabeled_text_and_pairs_each_move_the_reward(tmp_path):
    def preference(rows=None, **extra):
        trainer = fitting(tmp_path, rows=rows, extra=extra, learning_rate=0.0, num_samples=None if extra else 32)
        trainer.train()
        return mean_score(trainer.reward, texts("abe", 12, 1)) - mean_score(trainer.reward, texts("cdf", 12, 1))

    assert preference(unlabeled_dataset=texts("cdf", 24)) > 1 > -1 > preference(unlabeled_dataset=texts("abe", 24))
    sides = [[row["completion"] for row in texts(letters, 40)] for letters in ("abe", "cdf")]
    pairs = [{"prompt": "a", "chosen": chosen, "rejected": rejected} for chosen, rejected in zip(*sides, strict=True)]
    assert preference(texts("abcd", 24) + pairs) > preference() + 1


@pytest.mark.slow
def test_a_policy_gains_from_the_fine_tuned_model_and_is_warned_of_any_earlier_start(fitted, tmp_path, caplog):
    policy = synced(tmp_path, fitted, load_reward(fitted), max_steps=16, per_device_train_batch_size=16)
    policy.train()
    rewards = [entry["reward"] for entry in logs(policy)]
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.3 and "before fine-tuning" not in caplog.text
    synced(tmp_path, reward=load_reward(fitted))
    assert "before fine-tuning" in caplog.text


@pytest.mark.slow
def test_a_stock_trainer_takes_it(fitted, tmp_path):
    config, data = GRPOConfig(**settings(tmp_path, num_generations=2)), Dataset.from_list(PROMPTS)
    assert step_taken(GRPOTrainer(fitted, load_reward(fitted), config, data)).any()


def test_refitting_turns_against_a_stock_reply_and_leaves_the_given_reward_alone(fitted, tmp_path):
    reward = load_reward(fitted)
    before, scorer = reward(**CALL), synced(tmp_path, fitted, reward).rewards.terms[0].scorer

    def rollout(text):
        return Rollout({"prompt": "a"}, Tokens(ids_of("a"), (*ids_of(text), STOP)), None, text, False, None)

    stock, other = rollout("a b c"), rollout("d c a")
    first = scorer.signals([stock, other])
    scorer.on_sync([stock] * 32)
    later = scorer.signals([stock, other])
    before_sync, after_sync = (each.scalars + each.sampled.view(2, -1).sum(1) for each in (first, later))
    assert_close(before_sync, first.scores.float())
    assert after_sync.diff() > before_sync.diff() + 1
    assert later.scores.equal(first.scores) and reward(**CALL) == before


def test_a_run_that_refits_resumes_exactly_between_syncs(fitted, tmp_path):
    options = {"max_steps": 6, "sync_steps": 2, "per_device_train_batch_size": 16, "save_steps": 3}
    whole, resumed = (synced(tmp_path, fitted, load_reward(fitted), save_strategy="steps", **options) for _ in "ab")
    whole.train()
    resumed.train(tmp_path / "checkpoint-3")
    assert logs(whole)[-1]["rewards/fitted/refitted"] < 0 and flat(resumed.model).equal(flat(whole.model))


def test_a_routed_reward_waits_through_periods_without_its_rows(fitted, tmp_path):
    reward = RoutedReward({"fitted": load_reward(fitted), "rule": PatternReward("b")}, "kind")
    rows = [{"prompt": "a", "kind": kind} for kind in ("rule", "fitted", "rule")]
    options = {"max_steps": 3, "sync_steps": 1, "per_device_train_batch_size": 32, "num_generations": 32}
    trainer = synced(tmp_path, fitted, reward, rows, **options)
    trainer.train()
    [kept] = [x for name, x in trainer.rewards.state_dict().items() if name.endswith("samples.states")]
    assert len(kept) == 32


@pytest.mark.parametrize("folder", sorted(STORED.glob("fitted_*")), ids=lambda path: path.name)
def test_a_stored_reward_gives_its_scores_and_its_run_resumes(folder, tmp_path):
    expected = load_file(folder / "expected.safetensors")
    assert_close(load_reward(folder / "reward")(**write_fitted.CALL), expected["scores"])
    trainer = write_fitted.trainer_from(folder / "reward", tmp_path)
    trainer.train(folder / "checkpoint-3")
    assert_close(flat(trainer.model), expected["weights"], 1e-5)


def test_the_finished_reward_keeps_the_runs_precision(tmp_path):
    trainer = fitting(tmp_path, max_steps=1, bf16=True)
    trainer.train()
    assert trainer.reward.language_model.autocast == torch.bfloat16


def test_a_saved_reward_holds_no_rare_word_of_a_demonstration(tmp_path):
    trainer = fitting(tmp_path, rows=[*texts("abcd", 24), {"prompt": "a", "completion": "i"}], max_steps=1)
    trainer.train()
    trainer.save_model()
    kept = load_file(tmp_path / "classifiers.safetensors")["demonstrations.marks"]
    common, rare = (marks_of(ids_of(word))[0][0] for word in "ai")
    assert common in kept and rare not in kept


def test_progress_is_shown_to_the_end(tmp_path, capsys):
    fitting(tmp_path, max_steps=1, disable_tqdm=False).train()
    assert "Fitting the reward: 100%" in capsys.readouterr().err


def test_defaults_follow_the_demonstrations_and_the_adapter(tmp_path):
    config, lora = InducedRewardConfig(str(tmp_path)), LoraConfig(target_modules="all-linear")
    chosen = InducedRewardTrainer(tiny_model(), config, PAIRS * 6, None, word_tokenizer(), lora).settings
    assert (chosen.learning_rate, chosen.num_train_epochs, chosen.max_completion_length) == (1e-3, 8, 6)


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


def test_beta_follows_the_ratios_weight_and_scale(tmp_path):
    trainer = synced(tmp_path, reward=ratio(), reward_weights=[3.0], reward_scale=0.1)
    assert trainer.settings.beta == pytest.approx(0.3 / 2)
