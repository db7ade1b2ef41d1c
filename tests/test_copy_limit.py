"""The controller that holds copying at the reward model's own rate."""

import pytest
import torch
from tiny import STOP, logs, plain_log_probs, synced, tiny_model, word_tokenizer

from trl_induced_reward import Chunk, InducedRewardModel, Report, Rollout
from trl_induced_reward.callbacks.copying import MAX_PENALTY, CopyLimit
from trl_induced_reward.protocols import Tokens


def chunk_of(prompt, completion, log_probs, first=0):
    rollout = Rollout({}, Tokens(prompt, completion), None, "", False, None)
    return Chunk([(rollout, t) for t in range(first, len(completion))], log_probs, entropy_coef=0.5)


def test_a_copy_continues_the_prompt_from_the_last_token_and_stopping_is_none():
    limit, zeros = CopyLimit((STOP,)), torch.zeros(5, 10)
    limit.load_state_dict({"integral": 0.0, "penalty": 1.0})
    shaped = limit.shape(zeros, chunk_of((3, 4, 5, STOP), (3, 9, 4, 5, STOP), zeros))
    assert shaped.nonzero().tolist() == [[1, 4], [3, 5]] and not zeros.any()


def after_steps(steps, policy_choices, reward_choices):
    """Each token's penalty at two states, of which only the first has a token that copies."""
    limit, advantages = CopyLimit((9,)), torch.eye(3)[reward_choices]
    chunk = chunk_of((1, 2), (1, 0, 0), torch.eye(3)[policy_choices], first=1)
    for step in range(steps):
        limit.observe(Report(step, {name: x.mean().item() for name, x in limit.measure(advantages, chunk).items()}))
    return (advantages - limit.shape(advantages, chunk)).tolist()


def test_the_penalty_is_proportional_and_integral():
    limit = CopyLimit((STOP,))
    penalties = [limit.observe(Report(1, {"copying/excess": x}))["copying/penalty"] for x in (0.1, 0.05, -0.05)]
    assert penalties == pytest.approx([2, 2, 0.5])


@pytest.mark.parametrize(("policy", "reward"), [([2, 0], [2, 1]), ([1, 0], [2, 0]), ([1, 2], [0, 0])])
def test_copying_no_more_than_the_reward_costs_nothing_and_earns_nothing(policy, reward):
    assert after_steps(5, policy, reward) == [[0, 0, 0], [0, 0, 0]]


def test_only_the_copy_is_charged_and_the_charge_is_bounded():
    assert after_steps(50, [2, 0], [1, 0]) == [[0, 0, 0.5 * MAX_PENALTY], [0, 0, 0]]


def test_the_trainer_charges_a_policy_that_copies_more_than_its_reward(tmp_path):
    def copier():
        model = tiny_model()
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for _ in range(30):
            optimizer.zero_grad()
            (-plain_log_probs(model, (3, 4, 5), (3, 4, 5, STOP)).sum()).backward()
            optimizer.step()
        return model

    def trained(limit_copying):
        reward = InducedRewardModel(tiny_model(seed=1), word_tokenizer())
        options = {"max_steps": 4, "optim": "sgd", "target_length": None, "limit_copying": limit_copying}
        trainer = synced(tmp_path, copier(), reward, [{"prompt": "a b c"}], **options)
        trainer.train()
        return logs(trainer)[-1].get("copying/penalty"), plain_log_probs(trainer.model, (3, 4, 5), (3, 4, 5))[1:].sum()

    (penalty, limited), (none, free) = trained(True), trained(False)
    assert penalty > 0 and none is None and limited < free
