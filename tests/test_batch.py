"""The loss on a plain batch record, without a trainer."""

import random
from types import SimpleNamespace

import pytest
import torch
from tiny import STOP, assert_close, flat_gradient, plain_log_probs, plain_logits, tiny_model, wrap

from trl_induced_reward import Report
from trl_induced_reward.callbacks.targets import SyncPeriod
from trl_induced_reward.protocols import FullVocabulary, Share, Tokens
from trl_induced_reward.rollouts.batch import Batch, plan_passes
from trl_induced_reward.trainers.reinforce import reinforce_loss

ROWS = [Tokens((3, 4), ids) for ids in [(4, 5, STOP), (6, STOP), (STOP,)]]
ARGS = SimpleNamespace(temperature=1.0, ratio_cap=1.5, divergence="reverse_kl")


@pytest.mark.parametrize("parts", [[[0, 1, 2]], [[2, 0], [1]]])
def test_the_loss_is_the_plain_formula_however_the_rows_are_split(parts):
    policy, generator = tiny_model(), torch.Generator().manual_seed(0)
    table, weights = torch.randn(6, 16, generator=generator), torch.randn(6, generator=generator)
    behavior = torch.cat([plain_log_probs(tiny_model(seed=1), *row) for row in ROWS]).detach()
    rewards = FullVocabulary((Share(lambda positions, _: table[positions], weight=2.0, bound=1.5),))
    batch = Batch(ROWS, weights, [3, 0, 1], behavior, rewards, torch.full((6,), 0.4), torch.zeros(6, dtype=torch.bool))
    loss = sum(reinforce_loss(wrap(policy), batch.select(rows), ARGS)[0] for rows in parts)

    log_pi = torch.cat([plain_logits(policy, *row) for row in ROWS]).log_softmax(-1)
    taken = torch.cat([plain_log_probs(policy, *row) for row in ROWS])
    exact = (log_pi.exp() * ((2 * table).clamp(-1.5, 1.5) - 0.4 * log_pi)).sum(-1)
    objective = exact + (taken.detach() - behavior).exp().clamp(max=1.5) * weights * taken
    assert_close(flat_gradient(-loss, policy), flat_gradient(objective[[0, 1, 2, 5]].sum(), policy))


@pytest.mark.parametrize("seed", range(20))
def test_passes_hold_every_row_once_within_the_budget(seed):
    draw = random.Random(seed).randint
    sizes, budget = [draw(1, 60) for _ in range(draw(1, 30))], draw(1, 200)
    passes = plan_passes(sizes, budget, at_least := draw(1, len(sizes)))
    assert sorted(row for rows in passes for row in rows) == list(range(len(sizes))) and len(passes) >= at_least
    assert all(len(rows) == 1 or len(rows) * max(sizes[row] for row in rows) <= budget for rows in passes)


@pytest.mark.parametrize(
    ("sizes", "syncs"),
    [
        ([1.0] * 20, [0, 8, 16]),
        ([0.3] * 20, [0, 8, 16]),  # as under top_k
        ([1.0, 0.1] + [1.0] * 18, [0, 8, 16]),
        ([1.0, 0.4, 0.3] + [1.0] * 17, [0, 3, 5, 9, 17]),
    ],
)
def test_a_period_ends_early_when_its_samples_go_stale_and_then_grows_again(sizes, syncs):
    period, found = SyncPeriod(8, 0.5), []
    for step, size in enumerate(sizes):
        if period.around(step, 20).start == step:
            found.append(step)
        period.observe(Report(step + 1, {"effective_sample_size": size}))
    assert found == syncs
