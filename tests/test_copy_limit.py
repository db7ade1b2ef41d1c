"""The controller that holds copying at the reward model's own rate."""

import pytest
import torch
from tiny import STOP, logs, plain_log_probs, synced, tiny_model, word_tokenizer

from trl_induced_reward import InducedRewardModel
from trl_induced_reward.models.encoding import Tokens
from trl_induced_reward.trainers.copying import MAX_PENALTY, NO_COPY, CopyLimit, copying_tokens
from trl_induced_reward.trainers.meter import Meter


def test_a_copy_continues_the_prompt_from_the_last_token_and_stopping_is_none():
    batch = [Tokens((3, 4, 5, STOP), (3, 9, 4, 5, STOP)), Tokens((7, 8), (7,))]
    assert copying_tokens(batch, [STOP]).tolist() == [NO_COPY, 4, NO_COPY, 5, NO_COPY, NO_COPY]


def after_steps(steps, policy_choices, reward_choices):
    """What each token is charged at two states, of which only the first has a token that copies."""
    limit = CopyLimit(Meter())
    for _ in range(steps + 1):
        advantages = torch.eye(3)[reward_choices]
        limit.charge(advantages, torch.eye(3)[policy_choices], torch.tensor([2, NO_COPY]), scale=0.5)
        limit.on_step_end()
    return (torch.eye(3)[reward_choices] - advantages).tolist()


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
