import math

import pytest
import torch
from tiny import assert_close
from transformers import TopKLogitsWarper, TopPLogitsWarper

from trl_induced_reward import functional as fn


def test_equation_3_12_has_no_value_after_the_last_token():
    assert fn.induced_rewards(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 20.0, 30.0])).tolist() == [-19, -28, 3]


@pytest.mark.parametrize("seed", range(5))
def test_the_return_telescopes_to_the_value_plus_the_advantages(seed):
    taken, values = torch.randn(2, 9, generator=torch.Generator().manual_seed(seed))
    returns = fn.discounted_returns(fn.induced_rewards(taken, values), 1.0)
    assert_close(returns, [values[t] + (taken - values)[t:].sum() for t in range(9)])


@pytest.mark.parametrize("seed", range(5))
def test_theorem_4_an_error_in_the_logits_at_most_doubles_in_the_reward(seed):
    generator = torch.Generator().manual_seed(seed)
    true = torch.randn(200, 3, generator=generator)
    error = 0.3 * torch.randn(200, 3, generator=generator).sign()
    rewards = [fn.induced_rewards(q[:, 0], q.amax(-1)) for q in (true, true + error)]
    assert (rewards[0] - rewards[1]).abs().max() == pytest.approx(0.6, abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_theorem_5_an_offset_of_each_state_is_only_a_baseline(seed):
    taken, values, offsets = torch.randn(3, 7, generator=torch.Generator().manual_seed(seed))
    before = fn.discounted_returns(fn.induced_rewards(taken, values), 1.0)
    after = fn.discounted_returns(fn.induced_rewards(taken + offsets, values + offsets), 1.0)
    assert_close(after - before, offsets)


def test_discounted_returns_do_not_underflow_on_long_rows():
    assert fn.discounted_returns(torch.tensor([1.0, 2.0, 4.0]), 0.5).tolist() == [3, 4, 4]
    assert_close(fn.discounted_returns(torch.ones(2000), 0.5)[:1900], torch.full((1900,), 2.0))


def test_a_return_has_its_own_sampled_reward_all_later_rewards_and_its_rows_scalar():
    sampled, exact = torch.tensor([1.0, 2.0, 4.0, 8.0]), torch.tensor([10.0, 20.0, 40.0, 80.0])
    returns = fn.token_returns(sampled, exact, torch.tensor([100.0, 100.0, 100.0, 200.0]), torch.tensor([3, 1]), 0.5)
    assert returns.tolist() == [1 + 11 + 11 + 100, 2 + 22 + 100, 104, 208]


def test_scalar_baselines():
    assert fn.baselined_scores(torch.tensor([[1.0, 2.0, 6.0]])).tolist() == [[-3, -1.5, 4.5]]
    assert fn.baselined_scores(torch.tensor([[1.0], [5.0]])).tolist() == [[-2], [2]]
    assert fn.baselined_scores(torch.tensor([[1.0, math.nan, 3.0]])).tolist() == [[-2, 0, 2]]


def test_a_log_ratio_of_1000_gives_a_finite_loss_and_gradient():
    logits = torch.randn(2, 5, requires_grad=True)
    objective, _ = fn.reinforce_objective(
        logits.log_softmax(-1), torch.tensor([1, 2]), torch.tensor([-1000.0, -1.0]), torch.tensor([0.0, 1.0])
    )
    [gradient] = torch.autograd.grad(objective.sum(), logits)
    assert objective.isfinite().all() and gradient[1].abs().sum() > 0
    assert gradient[0].tolist() == [0] * 5


def test_the_exact_term_is_stationary_at_the_tempered_reward_model():
    advantages = torch.randn(3, 6)
    logits = (advantages / 0.5).requires_grad_()
    zeros = torch.zeros(3)
    objective, _ = fn.reinforce_objective(logits.log_softmax(-1), zeros.long(), zeros, zeros, advantages, 0.5)
    assert_close(torch.autograd.grad(objective.sum(), logits)[0], torch.zeros(3, 6), 1e-6)


def test_gold_returns():
    log_p = torch.tensor([0.5, 0.25, 0.125]).log()
    assert_close(fn.gold_returns(log_p, "s", 10, 0.0, None), [0.875, 0.375, 0.125])
    assert_close(fn.gold_returns(log_p, "s", 10, 0.2, 2), [0.75, 0.45, 1.2])
    assert_close(fn.gold_returns(torch.tensor([-1.0, -20.0]), "p", 10, 0.5, 2), [9.5, 10.5])


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (0, 0.6), (5, 0.8)])
def test_truncation_equals_transformers(top_k, top_p):
    logits = expected = torch.randn(20, 12, generator=torch.Generator().manual_seed(0))
    expected = TopKLogitsWarper(top_k)(None, expected) if top_k else expected
    assert torch.equal(fn.truncate_distribution(logits, top_k, top_p), TopPLogitsWarper(top_p)(None, expected))


def test_draws_follow_the_distribution_and_never_reach_an_excluded_token():
    probs = torch.tensor([0.0, 0.25, 0.0, 0.75, 0.0])
    tokens, log_probs = fn.draw(probs.log().expand(1001, -1), torch.linspace(0, 1, 1001))
    assert tokens.bincount(minlength=5).tolist() == pytest.approx([0, 250, 0, 751, 0], abs=1)
    assert_close(log_probs, probs[tokens].log())


def test_the_objectives_metrics():
    log_probs, behavior = torch.tensor([[0.5, 0.5]] * 2).log(), torch.tensor([0.125, 0.5]).log()
    _, metrics = fn.reinforce_objective(log_probs, torch.tensor([0, 1]), behavior, torch.zeros(2), ratio_cap=2.0)
    assert_close(torch.stack([values.float() for values in metrics.values()]), [[4, 1], [1, 0], [math.log(2)] * 2])
    assert fn.effective_sample_size(2.5, 8.5) == pytest.approx(25 / 34)
