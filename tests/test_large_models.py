"""Half precision, quantisation, device maps and patched kernels, with a CPU standing in for a GPU."""

import json
import threading
import weakref
from types import MethodType

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig
from tiny import (
    ARCHITECTURES,
    ONE_SGD_STEP,
    PAIRS,
    assert_close,
    flat,
    ids_of,
    logs,
    plain_log_probs,
    saved,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
    wrap,
)

from trl_induced_reward import InducedRewardModel, TeacherForcingConfig
from trl_induced_reward.cli import main
from trl_induced_reward.compute import sampling
from trl_induced_reward.compute.decoding import uses_cache
from trl_induced_reward.compute.statistics import token_statistics
from trl_induced_reward.models import offloading
from trl_induced_reward.models.copies import checksum, frozen_copy
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.pipeline.rewards import loading_arguments
from trl_induced_reward.protocols import Decoding, Tokens
from trl_induced_reward.rollouts.buffer import _Window
from trl_induced_reward.trainers import policy as policy_module
from trl_induced_reward.trainers.policy import Policy, prepare_policy

ROWS = [[row[name] for row in PAIRS] for name in ("prompt", "completion")]
ROW = Tokens(ids_of("a b c"), ids_of("d e f"))
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}  # bitsandbytes works in blocks of 64


def test_half_precision_does_not_round_large_logits():
    model = tiny_model("phi").bfloat16()
    model.lm_head.bias.data.zero_()
    model.model.final_layernorm.bias.data += 1
    model.lm_head.weight.data += 1  # logits near 32, which bfloat16 rounds to a quarter
    policy = wrap(model)
    with policy.inference():
        exact = (policy.states([ROW]).float() @ model.lm_head.weight.float().T).log_softmax(-1)[
            range(3), ROW.completion
        ]
        assert (plain_log_probs(model, *ROW) - exact).abs().max() > 0.02
    assert_close(token_statistics(policy, [ROW])[0].advantages, exact, 2e-3)
    assert uses_cache(policy) and policy.packs


def test_a_fast_path_that_is_off_by_a_logit_fails_however_large_the_offset(caplog):
    policy, plain = wrap(tiny_model().bfloat16()), torch.randn(8, 16) * 3 - 60
    assert policy.agree("rounded", lambda: (plain.bfloat16(), plain))
    assert not policy.agree("wrong", lambda: (plain + 1.5 * torch.randn(8, 16), plain), "goes the plain way")
    assert "goes the plain way, which is slow" in caplog.text


def test_a_kernel_that_fails_before_the_model_is_placed_is_tried_again_there(caplog):
    policy = wrap(tiny_model())

    def only_on_a_gpu():
        raise RuntimeError("expected a CUDA tensor")

    assert not policy.agree("kernel", only_on_a_gpu, "samples without a cache")
    assert "expected a CUDA tensor" in caplog.text
    policy.working_device, policy._fault_of = torch.device("xpu"), lambda both: None
    assert policy.agree("kernel", only_on_a_gpu)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "bart"])
def test_float32_states_meet_a_float16_head(name):
    model = tiny_model(name)
    head, states = wrap(frozen_copy(model, dtype=torch.float16)).head, torch.randn(3, 32)
    with torch.no_grad():
        assert_close(head(states), wrap(model).head(states), 2e-2)


def test_a_float16_copy_keeps_what_the_model_wants_in_float32():
    copied = frozen_copy(tiny_model("t5"), dtype=torch.float16)
    assert {(".wo." in name, weight.dtype) for name, weight in copied.named_parameters()} == {
        (True, torch.float32),
        (False, torch.float16),
    }


def test_under_autocast_the_copies_matrices_are_cast_once_and_the_run_is_still_the_same_one(tmp_path):
    mixed = synced(tmp_path, bf16=True, max_steps=1)
    types = {name.split(".")[-2]: weight.dtype for name, weight in mixed.sampler.model.module.named_parameters()}
    assert (types["q_proj"], types["embed_tokens"], types["norm"]) == (torch.bfloat16, torch.float32, torch.float32)
    assert mixed.sampler.model.checksum == checksum(mixed.model) and mixed.args.divergence == "reverse_kl"
    mixed.train()
    assert logs(mixed)[0]["ratio/mean"] == pytest.approx(1, abs=0.02)


def test_the_policys_own_reward_in_half_precision_is_no_teacher(tmp_path):
    assert synced(tmp_path, frozen_dtype="bfloat16").args.divergence == "reverse_kl"


def test_under_autocast_a_copys_experts_are_cast_too():
    policy = wrap(tiny_model("mixtral"))
    policy.autocast = torch.bfloat16
    copied = policy.frozen(autocast=torch.bfloat16)
    assert {weight.dtype for name, weight in copied.module.named_parameters() if "experts" in name} == {torch.bfloat16}
    assert_close(*(token_statistics(each, [ROW])[0].advantages for each in (copied, policy)), 0.1)


@pytest.mark.parametrize("adapter", [None, LoraConfig()], ids=["whole", "lora"])
def test_a_sharded_policy_that_is_larger_than_the_device_is_read_a_layer_at_a_time(adapter, tmp_path, monkeypatch):
    model, moved, held, move = tiny_model(num_hidden_layers=8), weakref.WeakValueDictionary(), [0], torch.Tensor.to
    size = flat(model).nbytes

    def to_a_device(tensor, *args, **kwargs):
        """A weight that is sent to a device becomes a copy, which counts for as long as it lives."""
        if len(args) != 1 or kwargs or not isinstance(args[0], torch.device) or not tensor.is_floating_point():
            return move(tensor, *args, **kwargs)
        copied = tensor.clone()
        moved[copied.data_ptr()] = copied.untyped_storage()
        held.append(sum(storage.nbytes() for storage in moved.values()))
        return copied

    args = TeacherForcingConfig(tmp_path, use_cpu=True, bf16=True)
    module, tokenizer = prepare_policy(model, word_tokenizer(), adapter, args)
    monkeypatch.setattr(policy_module, "_shards", lambda *_: True)
    monkeypatch.setattr(offloading, "free_bytes", lambda _: size / 2)
    monkeypatch.setattr(torch.Tensor, "to", to_a_device)
    policy = Policy(module, tokenizer, args, Accelerator(cpu=True, mixed_precision="bf16"))
    for weight in module.parameters():
        weight.data += 0.01 * weight.requires_grad
    [scored] = token_statistics(policy.readable(), [ROW])
    assert size / 20 < max(held) < size / 5
    assert_close(scored.advantages, token_statistics(policy.model, [ROW])[0].advantages, 1e-2)

    monkeypatch.setattr(offloading, "free_bytes", lambda _: 10 * size)
    token_statistics(policy.readable(), [ROW])
    assert size / 2 < max(held) < 0.6 * size  # whole where there is room, and then in bfloat16
    with_room = Policy(module, tokenizer, args, Accelerator(cpu=True, mixed_precision="bf16"))
    assert sum(weight.nbytes for weight in with_room.readable().module.parameters()) < 0.6 * size
    assert torch.equal(flat(with_room.frozen(rounded=False).module), flat(module))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bart"])
def test_an_offloaded_reward_scores_and_teaches_as_a_whole_one(name, tmp_path):
    folder = saved(tiny_model(name, seed=1), tmp_path / "teacher")
    loading = {"device_map": "auto", "max_memory": {"cpu": 30_000}, "offload_folder": tmp_path / "disk"}
    whole, offloaded = InducedRewardModel(folder), InducedRewardModel.from_pretrained(folder, **loading)
    assert any(weight.is_meta for weight in offloaded.language_model.module.parameters())
    assert offloaded.language_model.checksum == whole.language_model.checksum and uses_cache(offloaded.language_model)
    for reward in (offloaded, InducedRewardModel(load_model(folder, **loading))):
        assert_close(reward(*ROWS), whole(*ROWS))
    assert_close(
        *(step_taken(synced(tmp_path, tiny_model(name), reward, **ONE_SGD_STEP)) for reward in (whole, offloaded))
    )


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_reward_gives_its_models_own_log_probabilities_and_teaches(bits, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    folder, loading = (
        saved(tiny_model(seed=1, **WIDE, initializer_range=0.05), tmp_path / "teacher"),
        loading_arguments(bits == 4, bits == 8),
    )
    reward = InducedRewardModel.from_pretrained(folder, value="logsumexp", **loading)
    model = load_model(folder, **loading)
    assert model.model.layers[0].mlp.up_proj.weight.dtype in (torch.uint8, torch.int8)
    assert_close(reward.score(["a b c"], ["d e f"])[0].advantages[:3], plain_log_probs(model, *ROW), 2e-2)
    steps = [step_taken(synced(tmp_path, reward=each, **ONE_SGD_STEP)) for each in (reward, InducedRewardModel(folder))]
    assert torch.cosine_similarity(*steps, 0) > 0.98 and not torch.equal(*steps) and uses_cache(reward.language_model)
    reward.save_pretrained(tmp_path / "saved")
    assert_close(InducedRewardModel.from_pretrained(tmp_path / "saved")(*ROWS), reward(*ROWS))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    main(f"score in.jsonl --model teacher --value logsumexp --load_in_{bits}bit -o out.jsonl".split())
    assert_close([json.loads(line)["score"] for line in (tmp_path / "out.jsonl").open()], reward(*ROWS))


@pytest.mark.slow
def test_qlora_shares_its_quantised_weights_and_trains_from_the_command(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    folder = saved(tiny_model(**WIDE), tmp_path / "policy")
    adapter = {"peft_config": LoraConfig(target_modules="all-linear")}
    trainer = synced(
        tmp_path, folder, model_init_kwargs=loading_arguments(True), extra=adapter, max_steps=3, sync_steps=2
    )
    assert step_taken(trainer).any() and [round(entry["ratio/max"], 2) == 1 for entry in logs(trainer)] == [
        True,
        False,
        True,
    ]
    live, lagged = (
        model.get_base_model().model.layers[0].mlp.up_proj for model in (trainer.model, trainer.sampler.model.module)
    )
    assert live.base_layer.weight is lagged.base_layer.weight

    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    flags = "--max_steps 2 --teacher_forcing_steps 2 --max_completion_length 4 --reward_load_in_8bit --load_in_4bit"
    flags += " --reward_model policy --use_peft"
    main(f"train --model policy --dataset_name in.jsonl --output_dir run {flags}".split())
    assert not flat(load_model("run")).equal(flat(load_model("run/start")))


def test_a_copy_keeps_a_layers_kernel_and_computes_with_its_own_weights():
    model = tiny_model()
    model.model.norm.forward = MethodType(lambda self, x: 2 * type(self).forward(self, x), model.model.norm)
    copied, expected = frozen_copy(model), plain_log_probs(model, *ROW)
    model.model.norm.weight.data += 1
    assert_close(plain_log_probs(copied, *ROW), expected)


def test_neftune_is_turned_off_so_that_ratios_are_1_after_a_sync(tmp_path, caplog):
    trainer = synced(tmp_path, neftune_noise_alpha=15.0)
    trainer.train()
    assert logs(trainer)[0]["ratio/max"] == pytest.approx(1, abs=1e-4) and "turned off" in caplog.text


def test_the_thread_that_samples_ahead_takes_its_processes_device(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda i: chosen.append((i, threading.get_ident())))
    ahead = _Window(1, torch.device("cuda", 3))
    threads = [ahead.get(step, range(2), lambda steps: lambda: [threading.get_ident()]) for step in range(2)]
    assert chosen == [(3, threads[1])] and threads[0] != threads[1]


def test_a_hybrid_model_that_scales_its_logits_samples_with_its_cache(monkeypatch):
    shape = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
    monkeypatch.setitem(ARCHITECTURES, "falcon_h1", ARCHITECTURES["llama"] | shape)
    policy = wrap(tiny_model("falcon_h1", lm_head_multiplier=0.1))
    prompts = [ids_of("a b c d"), ids_of("e"), ids_of("a b c d")]
    for prompt, drawn in zip(prompts, sampling.sample(policy, prompts, Decoding(5, 1.0)), strict=True):
        assert_close(drawn.log_probs, plain_log_probs(policy.module, prompt, drawn.ids), 1e-3)
    assert uses_cache(policy)
