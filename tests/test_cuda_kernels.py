"""On a GPU, transformers downloads compiled kernels by default. Runs must work offline, and with those kernels."""

import json
import pickle
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import constants
from on_gpu import synced_on_gpu
from peft import LoraConfig
from tiny import assert_close, logs, saved, step_taken, tiny_model, word_tokenizer
from transformers import AutoModelForCausalLM

from trl_induced_reward import InducedRewardModel, load_reward
from trl_induced_reward.cli import main
from trl_induced_reward.compute.language_model import LanguageModel
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.models.saving import save_merged

pytestmark = pytest.mark.gpu
CALL = ["a b"], ["c d"]


@pytest.fixture
def names(tmp_path):
    return [saved(tiny_model("qwen3", seed).bfloat16(), tmp_path / str(seed)) for seed in range(2)]


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def kernel_calls(offline, monkeypatch):
    """Imitates the Hub's kernels, and counts their calls. Like the real ones, they need CUDA and cannot be pickled."""
    kernels, calls = pytest.importorskip("kernels"), Counter()

    def count(name, tensor):
        if not tensor.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        calls[name] += 1

    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            count("norm", hidden_states)
            normed = F.rms_norm(hidden_states, hidden_states.shape[-1:], None, self.variance_epsilon)
            return (self.weight * normed).to(hidden_states.dtype)

    class Activation(torch.nn.Module):
        def forward(self, x):
            count("activation", x)
            return F.silu(x)

    class Rotary(torch.nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            count("rotary", q)
            cos, sin, half = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim), q.shape[-1] // 2
            return [(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).to(x.dtype) for x in (q, k)]

    layers = {"LigerRMSNorm": Norm, "Silu": Activation, "apply_rotary_transformers": Rotary}
    monkeypatch.setattr(kernels.LayerRepository, "load", lambda self: layers[self.layer_name])
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})
    return calls


@pytest.mark.parametrize("given", [str, AutoModelForCausalLM.from_pretrained], ids=["names", "objects"])
def test_local_models_train_and_save_offline(given, offline, names, tmp_path):
    reward, adapter = InducedRewardModel(given(names[1])), LoraConfig(target_modules="all-linear")
    trainer = synced_on_gpu(tmp_path / "run", given(names[0]), reward, extra={"peft_config": adapter})
    assert step_taken(trainer).any()
    save_merged(trainer.model, tmp_path / "merged")
    reward.save_pretrained(tmp_path / "reward")
    assert load_reward(tmp_path / "reward")(*CALL) == reward(*CALL)


@pytest.mark.parametrize("asked", [False, True])
def test_the_self_checks_the_sampler_and_the_update_use_the_same_kernels(
    asked, kernel_calls, names, tmp_path, monkeypatch
):
    kernels_used, forward = set(), LanguageModel.forward

    def watched(self, **inputs):
        before = kernel_calls.copy()
        output = forward(self, **inputs)
        kernels_used.add(frozenset(kernel_calls - before))
        return output

    monkeypatch.setattr(LanguageModel, "forward", watched)
    synced_on_gpu(
        tmp_path / "run", names[0], beta=0.1, model_init_kwargs={"use_kernels": True} if asked else {}
    ).train()
    assert kernels_used == {frozenset(["norm", "activation", "rotary"] if asked else [])}


def test_a_policy_that_came_with_kernels_is_told_that_it_trains_without(kernel_calls, names, tmp_path, caplog):
    policy = AutoModelForCausalLM.from_pretrained(names[0], device_map="cuda")
    assert step_taken(synced_on_gpu(tmp_path / "run", policy)).any()
    assert not kernel_calls and "without its Hub kernels" in caplog.text


@pytest.mark.parametrize("place", [{"rollout_device": "cpu"}, {"offload_frozen": True}], ids=["host", "offloaded"])
def test_models_with_kernels_can_go_to_the_host(place, kernel_calls, names, tmp_path):
    reward = InducedRewardModel.from_pretrained(names[1], use_kernels=True)
    trainer = synced_on_gpu(tmp_path / "run", names[0], reward, model_init_kwargs={"use_kernels": True}, **place)
    trainer.train()
    assert kernel_calls and logs(trainer)[0]["ratio/mean"] == pytest.approx(1, abs=0.05)
    assert InducedRewardModel(trainer.model, word_tokenizer(), device="cpu")(*CALL)
    assert pickle.loads(pickle.dumps(reward))(*CALL)


def test_a_reward_with_kernels_pickles_without_them(kernel_calls, names):
    reward = InducedRewardModel(AutoModelForCausalLM.from_pretrained(names[1], device_map="cuda", dtype="float32"))
    scores, calls = reward(*CALL), kernel_calls.total()
    assert_close(pickle.loads(pickle.dumps(reward))(*CALL), scores)
    assert kernel_calls.total() == calls > 0


def test_the_command_fits_and_saves_an_adapter(kernel_calls, names, tmp_path):
    rows = [{"prompt": f"{a} {b}", "completion": f"{b} {a} c"} for a in "abcdef" for b in "abcdef"]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = f"--model_name_or_path {names[0]} --dataset_name {tmp_path}/pairs.jsonl --output_dir {tmp_path}/fit"
    main(f"fit {flags} --max_steps 2 --num_samples 8 --max_completion_length 4 --use_peft".split())
    assert load_reward(tmp_path / "fit")(*CALL) and load_model(tmp_path / "fit") is not None and not kernel_calls
