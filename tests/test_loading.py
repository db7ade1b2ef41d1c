"""Checkpoints and adapters load as what was saved, where and in the precision that a GPU needs."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from families import tiny_family
from peft import LoraConfig, get_peft_model
from tiny import assert_close, flat, ids_of, plain_log_probs, saved, step_taken, synced, tiny_model, word_tokenizer
from transformers import AutoModelForCausalLM, TrainingArguments

from trl_induced_reward import InducedRewardModel, TeacherForcingConfig
from trl_induced_reward.models import loading
from trl_induced_reward.models.loading import load_frozen, load_model, load_tokenizer
from trl_induced_reward.trainers.policy import prepare_policy

ROW = ids_of("a b c"), ids_of("d e f")
GPU = torch.device("cuda", 1)


def lora(**settings):
    return LoraConfig(task_type="CAUSAL_LM", target_modules=["up_proj"], init_lora_weights=False, **settings)


def length(completions, **_):
    return [float(len(text)) for text in completions]


@pytest.fixture
def asked_of_a_gpu(monkeypatch):
    """The process has a GPU. What transformers is asked for is recorded, and the model loads on the CPU."""
    asked, load = {}, AutoModelForCausalLM.from_pretrained

    def on_the_cpu(name, **kwargs):
        asked.clear()
        asked.update(kwargs)
        return load(Path(name).with_name("plain"), dtype=kwargs["dtype"])

    monkeypatch.setattr(loading, "process_device", lambda: GPU)
    monkeypatch.setattr(loading, "lacks_bfloat16", lambda device: False)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", on_the_cpu)
    return asked


def test_a_frozen_model_goes_straight_to_a_gpu_in_its_checkpoints_precision(tmp_path, asked_of_a_gpu):
    folder = saved(tiny_model().bfloat16(), tmp_path / "plain")
    assert load_frozen(folder).dtype == torch.bfloat16 and asked_of_a_gpu["device_map"] == {"": GPU}
    assert load_frozen(folder, wait=True).dtype == torch.bfloat16 and "device_map" not in asked_of_a_gpu
    assert load_frozen(folder, dtype="float32").dtype == load_frozen(folder, "cpu").dtype == torch.float32


@pytest.mark.parametrize("method", ["fp8", "gptq", "awq"])
def test_a_quantised_checkpoint_goes_to_the_gpu_unless_it_must_be_dequantised_to_train(
    method, tmp_path, asked_of_a_gpu
):
    config = json.loads(Path(saved(tiny_model(), tmp_path / "plain"), "config.json").read_text())
    (tmp_path / method).mkdir()
    (tmp_path / method / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": method}})
    )
    load_frozen(tmp_path / method)
    assert asked_of_a_gpu["device_map"] == {"": GPU} and "quantization_config" not in asked_of_a_gpu
    load_model(tmp_path / method)
    if method == "fp8":
        assert asked_of_a_gpu["quantization_config"].dequantize
    else:
        assert asked_of_a_gpu["device_map"] == {"": GPU}


def test_on_a_gpu_an_adapters_base_keeps_its_checkpoints_precision(tmp_path, monkeypatch):
    folder, args = saved(tiny_model().bfloat16(), tmp_path), TeacherForcingConfig(tmp_path, use_cpu=True)
    monkeypatch.setattr(TrainingArguments, "device", GPU)
    adapted, whole = (prepare_policy(folder, None, config, args)[0] for config in (lora(), None))
    types = {(weight.requires_grad, weight.dtype) for weight in adapted.parameters()}
    assert types == {(True, torch.float32), (False, torch.bfloat16)} and whole.dtype == torch.float32


@pytest.mark.parametrize("trained_on", ["the whole checkpoint", "its language model"])
def test_an_adapter_for_a_multimodal_checkpoint_loads_under_either_names(trained_on, tmp_path):
    folder = saved(tiny_family("qwen3_5"), tmp_path / "base")
    base = load_model(folder)
    assert "model.language_model.norm.weight" in base.state_dict()  # as TRL and vLLM have it
    if trained_on == "its language model":
        base = AutoModelForCausalLM.from_pretrained(folder)
    adapted = get_peft_model(base, lora()).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert_close(plain_log_probs(load_frozen(tmp_path / "adapter"), *ROW), plain_log_probs(adapted, *ROW))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [None, lora()], ids=["whole", "lora"])
def test_a_run_on_a_multimodal_checkpoints_language_model_resumes_by_the_checkpoints_name(adapter, tmp_path):
    folder = saved(tiny_family("qwen3_5"), tmp_path / "base")
    options = {"save_strategy": "steps", "save_steps": 1, "reward": length, "extra": {"peft_config": adapter}}
    options["beta"] = 0.0  # these adapters start at random values, so the two initial policies differ
    first = synced(tmp_path / "run", AutoModelForCausalLM.from_pretrained(folder), **options)
    first.train()
    shutil.rmtree(tmp_path / "run" / "checkpoint-2")
    resumed = synced(tmp_path / "run", folder, **options)
    resumed.train(True)
    assert_close(flat(resumed.model), flat(first.model), 1e-6)
    with pytest.raises(ValueError, match="it trained the language model alone"):
        synced(tmp_path / "elsewhere", folder, **options).train(tmp_path / "run" / "checkpoint-1")


@pytest.mark.parametrize("family", ["mixtral", "mistral3"])
def test_weights_that_are_saved_under_other_names_come_back_on_resuming_and_as_the_best(family, tmp_path):
    folder = saved(tiny_family(family), tmp_path / "base")
    options = {"save_strategy": "steps", "save_steps": 1, "reward": length}
    first = synced(tmp_path / "run", folder, **options)
    first.train()
    shutil.rmtree(tmp_path / "run" / "checkpoint-2")
    resumed = synced(tmp_path / "run", folder, **options)
    resumed.train(True)
    assert_close(flat(resumed.model), flat(first.model), 1e-6)
    resumed.state.best_model_checkpoint = best = str(tmp_path / "run" / "checkpoint-1")
    resumed._load_best_model()
    assert torch.equal(flat(resumed.model), flat(load_model(best)))


@pytest.mark.parametrize("layers", [1, 3])
def test_an_adapter_with_too_few_or_too_many_weights_is_refused(layers, tmp_path):
    get_peft_model(load_model(saved(tiny_model(), tmp_path / "base")), lora()).save_pretrained(tmp_path / "adapter")
    saved(tiny_model(num_hidden_layers=layers), tmp_path / "base")
    with pytest.raises(ValueError, match=r"adapter does not fit its base.*layers\.[12]"):
        InducedRewardModel(tmp_path / "adapter")


def test_an_adapter_with_added_tokens_loads(tmp_path):
    base = load_model(saved(tiny_model(), tmp_path / "base"))
    base.resize_token_embeddings(20, mean_resizing=False)
    adapted = get_peft_model(base, lora(modules_to_save=["embed_tokens", "lm_head"])).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert_close(plain_log_probs(load_frozen(tmp_path / "adapter"), *ROW), plain_log_probs(adapted, *ROW))


def test_an_adapter_reloads_on_the_revision_that_it_was_trained_on(tmp_path):
    repository, hub = tmp_path / "models--some--model", {"cache_dir": str(tmp_path), "local_files_only": True}
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "early"]):
        (repository / "refs" / revision).write_text(str(seed) * 40)
        saved(tiny_model(seed=seed), repository / "snapshots" / (str(seed) * 40), word_tokenizer(chat=bool(seed)))
    config = lora()
    given = copy.deepcopy(config)
    args = TeacherForcingConfig(tmp_path, use_cpu=True, model_init_kwargs={"revision": "early", **hub})
    policy, _ = prepare_policy("some/model", None, config, args)
    policy.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_close(plain_log_probs(load_frozen(tmp_path / "adapter", **hub), *ROW), plain_log_probs(policy, *ROW))
    assert load_tokenizer(tmp_path / "adapter", **hub).chat_template and config == given


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("adapter", [None, lora(modules_to_save=["lm_head"])], ids=["whole", "saved_head"])
def test_half_precision_weights_take_the_small_steps_that_float32_ones_do(dtype, adapter, tmp_path):
    options = {"learning_rate": 1e-6, "max_steps": 1, "extra": {"peft_config": adapter}}
    half, full = (synced(tmp_path, tiny_model().to(dtype).to(held), **options) for held in (dtype, torch.float32))
    assert flat(half.model).dtype == torch.float32
    assert step_taken(half).abs().sum() / step_taken(full).abs().sum() == pytest.approx(1, abs=0.02)
