"""An update computes the probabilities that the sampler drew with, whatever a family does only in training mode."""

import copy

import pytest
import torch
from families import tiny_family
from peft import LoKrConfig
from tiny import ONE_SGD_STEP, assert_close, flat, logs, plain_log_probs, step_taken, synced, tiny_model, wrap

from trl_induced_reward.models.loading import load_model


def with_config(family, **changes):
    built = tiny_family(family)
    built.config.update(changes)
    return type(built)(built.config)


def ratios(trainer):
    return [entry[f"ratio/{end}"] for entry in logs(trainer) for end in ("min", "max")]


NOISY = {
    "a router that samples its experts": lambda: (with_config("phimoe", router_jitter_noise=0.3), None),
    "weights that are clipped in training": lambda: (with_config("gemma3n_text", altup_coef_clip=0.05), None),
    "an adapter that drops ranks": lambda: (
        tiny_model(),
        LoKrConfig(target_modules=["v_proj"], rank_dropout=0.5, init_weights=False),
    ),
    "weights that are rescaled for inference": lambda: (with_config("rwkv", rescale_every=1), None),
}


@pytest.mark.parametrize("name", NOISY)
def test_ratios_are_1_after_each_sync(name, tmp_path):
    model, adapter = NOISY[name]()
    trainer = synced(tmp_path, model, extra={"peft_config": adapter}, sync_steps=1, collapse_guard="off")
    assert step_taken(trainer).any()
    assert_close(ratios(trainer), [1] * 4, 1e-3)


def test_activation_checkpointing_still_acts_and_recomputes_without_noise(tmp_path):
    model, steps, calls = with_config("phimoe", router_jitter_noise=0.3), [], []
    for checkpointing in (False, True):
        trainer = synced(tmp_path, copy.deepcopy(model), **ONE_SGD_STEP, activation_checkpointing=checkpointing)
        calls.append([])
        trainer.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls[-1].append(1))
        steps.append(step_taken(trainer))
    assert_close(*steps)
    assert len(calls[1]) == len(calls[0]) + 1


def test_a_model_that_still_differs_is_refused_by_name(tmp_path):
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda norm, _, states: states + norm.training * torch.randn_like(states))
    with pytest.raises(ValueError, match="LlamaForCausalLM computes other probabilities in training mode"):
        synced(tmp_path, model)
    assert step_taken(synced(tmp_path, model, disable_dropout=False)).any()


def test_rwkv_is_saved_with_the_weights_that_it_computes_with(tmp_path):
    model = with_config("rwkv", rescale_every=1).eval()
    weights, expected = flat(model), plain_log_probs(model, (3, 4), (5, 6))  # this pass divides some weights
    wrap(model).module.save_pretrained(tmp_path)
    assert_close(flat(load_model(tmp_path)), weights)
    assert_close(plain_log_probs(model, (3, 4), (5, 6)), expected, 1e-3)
