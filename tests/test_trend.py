"""A run that ends while its reward is still rising says so, and no other run does."""

import numpy as np
import pytest
from tiny import synced

from trl_induced_reward.callbacks.trend import RewardTrend


def share_called_short(pass_rates):
    draw, trend, found = np.random.default_rng(0), RewardTrend(), 0
    for _ in range(300):
        trend.rewards = (draw.binomial(16, pass_rates) / 16).tolist()
        found += trend.rise() is not None
    return found / 300


@pytest.mark.parametrize("steps", [6, 30, 300])
def test_a_reward_that_is_flat_or_has_levelled_off_is_seldom_called_rising(steps):
    assert share_called_short(np.full(steps, 0.3)) < 0.025
    assert share_called_short(np.minimum(np.linspace(0, 3, steps), 0.8)) < 0.025


def test_a_reward_that_rises_to_the_end_is_noticed():
    assert share_called_short(np.linspace(0.05, 0.5, 64)) > 0.9


@pytest.mark.parametrize("slope", [0, 1])
def test_the_trainer_says_how_to_continue_and_a_resumed_run_remembers_the_earlier_steps(slope, tmp_path, caplog):
    def reward(prompts, trainer_state, **_):
        return [slope * trainer_state.global_step + i for i in range(len(prompts))]

    options = {"reward": reward, "save_strategy": "steps", "collapse_guard": "off"}
    synced(tmp_path, max_steps=5, **options).train()
    assert "still rising" not in caplog.text
    synced(tmp_path, max_steps=6, **options).train(True)
    assert ("from 4 to 6" in caplog.text and "resume_from_checkpoint=True" in caplog.text) == bool(slope)
