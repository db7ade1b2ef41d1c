"""A change to any weight is noticed, both on resuming and in telling a teacher from the initial policy."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import PAIRS, settings, synced, tiny_model, word_tokenizer

from trl_induced_reward import AverageReward, InducedRewardModel, OfflineGOLDConfig, OfflineGOLDTrainer
from trl_induced_reward.models.copies import checksum, frozen_copy, is_copy

SAVING = {"save_strategy": "steps", "save_steps": 1}


def with_one_value_changed(model, name="lm_head.weight"):
    changed = copy.deepcopy(model)
    changed.get_parameter(name).data.view(-1)[1] += 0.5
    return changed


def test_the_checksum_changes_with_any_weight_and_not_with_the_type():
    model = tiny_model().bfloat16()
    changed = [with_one_value_changed(model, name) for name, _ in model.named_parameters()]
    assert len({checksum(each) for each in (model, *changed)}) == len(changed) + 1
    assert checksum(model) == checksum(copy.deepcopy(model).float())


@pytest.mark.parametrize("wrapped", [lambda reward: reward, lambda reward: AverageReward([reward])])
def test_a_run_does_not_resume_under_a_changed_teacher(wrapped, tmp_path):
    def trainer(teacher, steps):
        return synced(
            tmp_path, reward=wrapped(InducedRewardModel(teacher, word_tokenizer())), max_steps=steps, **SAVING
        )

    teacher = tiny_model(seed=1)
    trainer(teacher, 1).train()
    with pytest.raises(ValueError, match=r"Cannot resume.*its reward was"):
        trainer(with_one_value_changed(teacher), 2).train(True)
    assert trainer(teacher, 2).train(True).global_step == 2


def test_gold_does_not_resume_from_a_changed_starting_model(tmp_path):
    def trainer(model):
        config = OfflineGOLDConfig(**settings(tmp_path, **SAVING))
        return OfflineGOLDTrainer(model, config, PAIRS, processing_class=word_tokenizer())

    trainer(tiny_model()).train()
    with pytest.raises(ValueError, match=r"Cannot resume.*its starting model was"):
        trainer(with_one_value_changed(tiny_model())).train(tmp_path / "checkpoint-1")


def test_a_model_that_differs_from_the_policy_in_one_value_is_a_teacher(tmp_path):
    for model, count in ((tiny_model(), 0), (with_one_value_changed(tiny_model()), 1)):
        trainer = synced(tmp_path, reward=InducedRewardModel(model, word_tokenizer()))
        assert len(trainer.rewards.teachers()) == count


def test_a_copy_is_recognised_in_any_precision_and_without_the_adapter():
    base = tiny_model()
    policy = get_peft_model(copy.deepcopy(base), LoraConfig(init_lora_weights=False))
    for dtype in (None, torch.bfloat16, torch.float16):
        assert is_copy(frozen_copy(policy, dtype=dtype), policy) and is_copy(frozen_copy(base, dtype=dtype), policy)
    assert not is_copy(policy, base) and not is_copy(tiny_model(num_hidden_layers=1), base)
