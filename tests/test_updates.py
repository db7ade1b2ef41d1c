"""The synced trainer's gradients against full enumeration and plain formulas."""

import copy
import itertools

import pytest
import torch
from tiny import (
    ONE_SGD_STEP,
    PAIRS,
    STOP,
    assert_close,
    fix_samples,
    flat_gradient,
    ids_of,
    logs,
    plain_log_probs,
    plain_logits,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
    wrap,
)

from trl_induced_reward import AverageReward, ContrastReward, InducedRewardModel, PatternReward, SparseReward
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.protocols import Decoding

PROMPT, VOCABULARY = (3,), 4
SEQUENCES = [(STOP,), *((a, b) for a in range(VOCABULARY) if a != STOP for b in range(VOCABULARY))]
SAMPLES = [(4, 5, STOP), (6, STOP), (7, 7, 8, 9, 4, 5), (STOP,)]
ALONE = {**ONE_SGD_STEP, "target_length": "none", "collapse_guard": "off"}


def expected_step(folder, kind, thesis, **overrides):
    """The trainer's step for every possible sample, weighted by its probability under another behavior policy."""
    policy, judge, behavior = (tiny_model(kind, seed, VOCABULARY) for seed in range(3))
    tokenizer = word_tokenizer(["a"])
    options = {**ALONE, "per_device_train_batch_size": 1, "num_generations": 1, "max_completion_length": 2, **overrides}
    reward, total = InducedRewardModel(judge, tokenizer), 0
    for sequence in SEQUENCES:
        extra = {"processing_class": tokenizer}
        trainer = synced(folder, copy.deepcopy(policy), reward, [{"prompt": "a"}], thesis, extra, **options)
        fix_samples(trainer, behavior, [sequence])
        total += plain_log_probs(behavior, PROMPT, sequence).sum().exp().item() * step_taken(trainer)
    return total, policy, judge, behavior


def tables(model):
    """Logits at the first state, and at the second state after each first token."""
    rows = [plain_logits(model, PROMPT, (first, 0)) for first in range(VOCABULARY)]
    return rows[0][0], torch.stack([row[1] for row in rows])


GOES_ON = torch.arange(VOCABULARY) != STOP


def test_algorithm_1_is_the_off_policy_gradient_of_equation_3_20(kind, tmp_path):
    step, policy, judge, behavior = expected_step(tmp_path, kind, thesis=True, reward_scale=1.0, reward_clip=None)
    (pi_1, pi_2), (b_1, b_2) = ([x.softmax(-1) for x in tables(model)] for model in (policy, behavior))
    f_1, f_2 = tables(judge)
    q_1 = f_1 + GOES_ON * ((b_2 * f_2).sum(-1) - f_2.amax(-1))
    objective = (pi_1 * q_1).sum() + (GOES_ON * b_1 * (pi_2 * f_2).sum(-1)).sum()
    assert_close(step, flat_gradient(objective, policy))


VARIANTS = {
    "default": {},
    "contrast": {"mix": (1.0, -0.25)},
    "average": {"mix": (0.5, 0.5), "reward_weights": [2.0], "entropy_coef": None},
    "beta": {"beta": 0.3},
    "temperature": {"beta": 0.3, "temperature": 1.7},
    "clip": {"mix": (1.0, -0.25), "reward_scale": 0.5, "reward_clip": 0.4, "entropy_coef": None},
    "mask": {"mask_truncated_completions": True},
}


@pytest.mark.parametrize("exact_term", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_update_against_enumeration(variant, exact_term, tmp_path):
    """A step of every possible sample, from a behavior policy, a policy and an initial policy that all differ."""
    kind = "t5" if variant == "default" else "llama"
    policy, behavior, initial, *judges = (tiny_model(kind, seed, VOCABULARY) for seed in range(5))
    options = {"discount": 0.6, "entropy_coef": 0.4, "ratio_cap": 1.5, "exact_term": exact_term, **VARIANTS[variant]}
    options["divergence"] = "reverse_kl"
    mix, tokenizer = options.pop("mix", (1.0, 0.0)), word_tokenizer(["a"])
    first, second = (InducedRewardModel(judge, tokenizer) for judge in judges)
    reward = {0.0: first, -0.25: ContrastReward(first, second, 0.25), 0.5: AverageReward([first, second])}[mix[1]]
    options |= {
        **ALONE,
        "per_device_train_batch_size": len(SEQUENCES),
        "num_generations": 1,
        "max_completion_length": 2,
    }
    trainer = synced(
        tmp_path, copy.deepcopy(initial), reward, [{"prompt": "a"}], False, {"processing_class": tokenizer}, **options
    )
    trainer.model.load_state_dict(policy.state_dict())
    fix_samples(trainer, behavior, SEQUENCES)

    args = trainer.args
    [weight], beta, clip = args.reward_weights or [1.0], args.beta, args.reward_clip or 1e9
    alpha = args.entropy_coef or weight * args.reward_scale * sum(mix) / 2
    rows = []
    for ids in (ids for ids in SEQUENCES if ids[-1] == STOP or not args.mask_truncated_completions):
        drawn, log_b = (range(len(ids)), ids), plain_log_probs(behavior, PROMPT, ids).detach()
        log_pi, log_initial = (
            (plain_logits(m, PROMPT, ids) / args.temperature).log_softmax(-1) for m in (policy, initial)
        )
        table = beta * log_initial.detach()
        for share, f in zip(mix, (plain_logits(judge, PROMPT, ids).detach() for judge in judges), strict=True):
            table = table + weight * share * (args.reward_scale * (f - f.amax(-1, keepdim=True))).clamp(min=-clip)
        exact = (log_pi.exp() * ((table - beta * log_pi) * exact_term - alpha * log_pi)).sum()
        own = table[drawn] - beta * log_b
        rows.append((exact, log_pi[drawn], log_b, own, own - alpha * log_b))
    mean_own, mean_later = (torch.cat([row[k] for row in rows]).mean() for k in (3, 4))
    objective = 0
    for exact, log_pi, log_b, own, later in rows:
        returns = (own - mean_own) * (not exact_term) + 0.6 * torch.cat([later[1:] - mean_later, torch.zeros(1)])
        objective += exact + ((log_pi.detach() - log_b).exp().clamp(max=1.5) * returns * log_pi).sum()
    assert_close(step_taken(trainer), flat_gradient(objective / sum(len(row[1]) for row in rows), policy))


def one_step(folder, policy, reward, thesis=False, **overrides):
    options = {**ALONE, **overrides}
    trainer = synced(folder, copy.deepcopy(policy), reward, [{"prompt": "a b"}], thesis, **options)
    fix_samples(trainer, policy, SAMPLES)
    return step_taken(trainer)


def reinforce(policy, returns, divisor):
    terms = [
        (torch.as_tensor(g) * plain_log_probs(policy, (3, 4), s)).sum() for g, s in zip(returns, SAMPLES, strict=True)
    ]
    return flat_gradient(sum(terms) / divisor, policy)


def test_the_thesis_scales_and_clips_each_reward(tmp_path):
    policy, judge = tiny_model("bart"), tiny_model("bart", 1)
    judge.final_logits_bias += 150
    returns = []
    for ids in SAMPLES:
        f = plain_logits(judge, (3, 4), ids).detach()
        rewards = [f[t, a] - (f[t + 1].max() if t + 1 < len(ids) else 0) for t, a in enumerate(ids)]
        returns.append([sum(min(r / 100, 1.0) for r in rewards[t:]) for t in range(len(ids))])
    step = one_step(tmp_path, policy, InducedRewardModel(judge, word_tokenizer()), thesis=True)
    assert_close(step, reinforce(policy, returns, 4))


@pytest.mark.parametrize("exact_term", [True, False])
def test_an_offset_of_each_states_logits_changes_nothing(exact_term, tmp_path):
    policy, judge = tiny_model(), tiny_model(seed=1, tie_word_embeddings=False)
    before = one_step(tmp_path, policy, InducedRewardModel(judge, word_tokenizer()), exact_term=exact_term)
    judge.lm_head.weight.data += 3 * torch.randn(32)
    assert_close(one_step(tmp_path, policy, InducedRewardModel(judge, word_tokenizer()), exact_term=exact_term), before)


AS_GIVEN = {"score_objective": "mean", "beta": 0.0}


def lengths(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


@pytest.mark.parametrize(("group", "advantages"), [(2, [1, -1, 5, -5]), (1, [0, -1, 3, -2])])
def test_a_scalar_reaches_every_token_less_its_baseline(group, advantages, tmp_path):
    step = one_step(tmp_path, tiny_model(), lengths, num_generations=group, reward_weights=[0.5], **AS_GIVEN)
    assert_close(step, reinforce(tiny_model(), [0.5 * a for a in advantages], 12))


def test_a_dense_rule_is_centred_and_discounted(tmp_path):
    # c is token 5, and the mean credit is 1.
    step = one_step(tmp_path, tiny_model(), PatternReward("c", 6.0), discount=0.5, **AS_GIVEN)
    returns = [[1.25, 4.5, -1], [-1.5, -1], [-1.78125, -1.5625, -1.125, -0.25, 1.5, 5], [-1]]
    assert_close(step, reinforce(tiny_model(), returns, 12))


def test_a_sparse_reward_is_the_same_total_as_a_scalar(tmp_path):
    totals = one_step(tmp_path, tiny_model(), SparseReward(PatternReward("b", 2.0)), num_generations=1)
    assert_close(totals, reinforce(tiny_model(), [1, -1, 1, -1], 12))


def test_masked_truncated_samples_enter_no_gradient_and_no_baseline(tmp_path):
    step = one_step(tmp_path, tiny_model(), lengths, num_generations=1, mask_truncated_completions=True)
    assert_close(step, reinforce(tiny_model(), [1, 0, 0, -1], 6))


def test_a_step_of_only_truncated_samples_changes_nothing_and_warns(tmp_path, caplog):
    trainer = synced(tmp_path, mask_truncated_completions=True, max_steps=4, target_length=None)
    fix_samples(trainer, tiny_model(), [SAMPLES[2]])
    assert not step_taken(trainer).any()
    assert "Raise max_completion_length" in caplog.text


def test_accumulation_and_the_token_budget_give_the_same_gradient(kind, tmp_path):
    def step(batch, **budget):
        rewards = [InducedRewardModel(tiny_model(kind, 1), word_tokenizer()), lengths]
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch}
        return step_taken(synced(tmp_path, tiny_model(kind), rewards, **ALONE, **sizes, **budget))

    whole = step(4)
    assert_close(step(2), whole)
    assert_close(step(1), whole)
    assert_close(step(4, max_batch_tokens=20), whole)
    assert_close(step(2, max_batch_tokens=1), whole)


def test_the_kl_penalty_is_the_gradient_of_the_divergence(tmp_path):
    start, moved = tiny_model(), tiny_model(seed=5)
    trainer = synced(
        tmp_path,
        copy.deepcopy(start),
        lambda prompts, **_: [0.0] * 4,
        [{"prompt": "a b"}],
        **ALONE,
        beta=0.3,
        discount=0.0,
        score_objective="mean",
    )
    trainer.model.load_state_dict(moved.state_dict())
    fix_samples(trainer, moved, SAMPLES)
    ours, theirs = (torch.cat([plain_logits(m, (3, 4), s) for s in SAMPLES]).log_softmax(-1) for m in (moved, start))
    assert_close(step_taken(trainer), flat_gradient(-0.3 * (ours.exp() * (ours - theirs)).sum(-1).mean(), moved))


def test_teacher_forcing_mixes_in(tmp_path):
    policy, row = tiny_model(), PAIRS[0]
    extra = {"labeled_dataset": [row]}
    mixed = one_step(tmp_path, policy, lengths, extra=extra, labeled_weight=0.25) - one_step(tmp_path, policy, lengths)
    likelihood = plain_log_probs(policy, ids_of(row["prompt"]), (*ids_of(row["completion"]), STOP)).mean()
    assert_close(mixed, flat_gradient(0.25 * likelihood, policy))


@pytest.mark.parametrize(("kind", "exact_term"), [("llama", True), ("t5", True), ("llama", False)])
@pytest.mark.slow
def test_a_tiny_policy_learns_the_reward_models_greedy_output(kind, exact_term, tmp_path):
    judge, targets = tiny_model(kind, 1), {(3,): (6, 4, STOP), (4,): (7, 9, 8, STOP)}
    optimizer = torch.optim.Adam(judge.parameters(), 1e-2)
    for _, (prompt, target) in itertools.product(range(30), targets.items()):
        optimizer.zero_grad()
        (-plain_log_probs(judge, prompt, target).mean()).backward()
        optimizer.step()
    options = {"max_steps": 120, "sync_steps": 4, "per_device_train_batch_size": 32, "learning_rate": 4e-3}
    options["entropy_coef"] = None if exact_term else 2.0  # a sampled update learns only the tokens that it draws
    reward, data = InducedRewardModel(judge, word_tokenizer()), [{"prompt": "a"}, {"prompt": "b"}]
    trainer = synced(tmp_path, tiny_model(kind), reward, data, exact_term=exact_term, **options, target_length=None)
    trainer.train()
    assert [drawn.ids for drawn in sample(wrap(trainer.model), list(targets), Decoding(6))] == list(targets.values())
    assert logs(trainer)[-1]["reward"] > logs(trainer)[0]["reward"]


@pytest.mark.parametrize("exact_term", [True, False])
def test_a_reward_that_stops_with_another_token_teaches_the_same(exact_term, tmp_path):
    judge, other = (tiny_model("phi", seed=1, eos_token_id=stop) for stop in (STOP, 15))
    judge.lm_head.bias.data[15] = -50
    for weight, swapped in zip(judge.lm_head.parameters(), other.lm_head.parameters(), strict=True):
        swapped.data[[STOP, 15]] = weight.data[[15, STOP]]
    tokenizer = word_tokenizer()
    tokenizer.eos_token = "<end>"
    rewards = InducedRewardModel(judge, word_tokenizer()), InducedRewardModel(other, tokenizer)
    assert_close(*(one_step(tmp_path, tiny_model(), reward, exact_term=exact_term) for reward in rewards))


def test_a_policys_own_reward_gives_later_tokens_their_log_probabilities(tmp_path):
    """The default is the update of a `logsumexp` reward, which differs from that of the greedy advantages."""
    summed = InducedRewardModel(tiny_model(), word_tokenizer(), value="logsumexp")
    default, greedy = (one_step(tmp_path, tiny_model(), None, whole_output=x) for x in (None, False))
    assert_close(default, one_step(tmp_path, tiny_model(), summed, whole_output=False))
    assert (default - greedy).norm() > 0.1 * default.norm()
