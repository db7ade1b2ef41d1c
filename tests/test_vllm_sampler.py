"""vLLM as the sampler, against a stand-in server and imitations of what needs a GPU."""

import os
import sys
import threading
from types import SimpleNamespace

import peft
import published
import pytest
import torch
from peft import LoraConfig, get_peft_model
from stand_in import StandIn, on_vllm
from tiny import assert_close, flat, logs, plain_log_probs, saved, synced, tiny_model, wrap
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from trl_induced_reward import ServedRewardModel
from trl_induced_reward.models import server as http
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.protocols import Decoding
from trl_induced_reward.rollouts.vllm_engines import ColocatedEngine, ServerEngine
from trl_induced_reward.rollouts.vllm_weights import checkpoint_blocks

SAVING = {"max_steps": 6, "sync_steps": 3, "save_strategy": "steps", "save_steps": 4, "optim": "sgd"}
TRAINED_LORA = {"init_lora_weights": False, "target_modules": ["q_proj", "v_proj"]}
CPU = SimpleNamespace(device=torch.device("cpu"), is_main_process=True, num_processes=1)
CPU.process_index = CPU.local_process_index = 0


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(http, "RETRY", http.RETRY.new(backoff_factor=0))


@pytest.fixture
def policy(tmp_path):
    return saved(tiny_model(), tmp_path / "policy")


def engine_settings(folder, url=None, **overrides):
    server = {"vllm_url": url, "vllm_server_timeout": 30, "vllm_group_port": 0, "output_dir": folder}
    colocated = {"vllm_tensor_parallel_size": 1, "vllm_gpu_memory_utilization": 0.3, "vllm_model_impl": "vllm"}
    lengths = {"vllm_max_model_length": None, "max_length": None, "vllm_enable_sleep_mode": False}
    return SimpleNamespace(**server | colocated | lengths | overrides)


@torch.no_grad()
def perturbed(model):
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return model


def assert_holds(engine, model, tolerance=1e-4):
    engine.receive()
    [sample] = engine.sample([(3, 4, 5)], Decoding(4, 1.0), [0])
    assert_close(sample.log_probs, plain_log_probs(model.eval(), (3, 4, 5), sample.ids), tolerance)


@pytest.mark.parametrize("adapter", [False, True], ids=["whole", "adapter"])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "mixtral"])
def test_weights_go_under_their_checkpoints_names(family, adapter, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder := getattr(published, family)(tmp_path / "policy"))
    model = get_peft_model(model, LoraConfig(**TRAINED_LORA)) if adapter else perturbed(model)
    with StandIn(folder, adapters=True) as server:
        assert_holds(ServerEngine(wrap(model), engine_settings(tmp_path, server.url), CPU), model)
        assert len(server.models) == 1 + adapter


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(**TRAINED_LORA, r=32),
        LoraConfig(**TRAINED_LORA, use_dora=True, bias="all"),
        LoraConfig(init_lora_weights=False, target_modules=["embed_tokens"], modules_to_save=["lm_head", "norm"]),
        LoraConfig(**TRAINED_LORA, r=32, trainable_token_indices=[3, 4]),
        peft.IA3Config(init_ia3_weights=False),
    ],
    ids=["rank 32", "DoRA", "modules_to_save", "trainable tokens", "IA3"],
)
def test_an_adapter_that_is_refused_is_merged_and_left_as_it_was(config, policy, tmp_path, caplog):
    model = perturbed(get_peft_model(load_model(policy), config))
    before = flat(model)
    with StandIn(policy, adapters=isinstance(config, LoraConfig)) as server:
        assert_holds(ServerEngine(wrap(model), engine_settings(tmp_path, server.url), CPU), model)
    assert torch.equal(flat(model), before) and "Whole weights are sent" in caplog.text


@pytest.mark.parametrize(("bits", "use_dora"), [(4, False), (4, True), (8, False)])
def test_a_quantised_policy_goes_unpacked(bits, use_dora, policy, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = load_model(policy, quantization_config=BitsAndBytesConfig(bits == 8, bits == 4, bnb_4bit_quant_type="nf4"))
    model = get_peft_model(model, LoraConfig(**TRAINED_LORA, use_dora=use_dora))
    with StandIn(policy) as server:  # in 8 bits, bitsandbytes rounds the activations too
        assert_holds(
            ServerEngine(wrap(model), engine_settings(tmp_path, server.url), CPU), model, 0.03 if bits == 8 else 1e-3
        )


def test_weights_that_vllm_cannot_hold_are_refused():
    apart = get_peft_model(tiny_model(tie_word_embeddings=True), LoraConfig(modules_to_save=["lm_head"]))
    packed = tiny_model()
    packed.quantization_method = "gptq"
    for model, message in ((apart, "ensure_weight_tying"), (packed, "only as an adapter")):
        with pytest.raises(ValueError, match=message):
            next(checkpoint_blocks(model))


def test_an_adapter_that_does_not_give_the_policy_gives_way_to_whole_weights(policy, tmp_path, caplog):
    with StandIn(policy, adapters=True) as server:
        server.checkpoint.with_weights(tiny_model(seed=5).state_dict().items())  # as an earlier run leaves it
        trainer = synced(tmp_path, policy, extra={"peft_config": LoraConfig()}, **on_vllm(server), sync_steps=1)
        trainer.train()
        assert len(server.models) == 1 and "are not the policy's" in caplog.text
    assert_close([entry["ratio/max"] for entry in logs(trainer)], [1, 1], 1e-3)


def test_weights_go_over_nccl_to_a_server_with_a_key(tmp_path, monkeypatch):
    from trl.generation import vllm_client

    if not hasattr(vllm_client.VLLMClient, "update_named_params"):
        pytest.skip("this TRL's client does not know vllm serve")

    class Gpu(str):
        type = "cuda"

    class WithNccl(StandIn):
        def reply(self, path, body):
            if path.startswith("/server_info"):
                return {"vllm_config": {"weight_transfer_config": {"backend": "nccl"}}}
            if path == "/update_weights":
                self.announced = body["update_info"]["names"]
            elif path == "/finish_weight_update":
                assert self.announced == [name for name, _ in broadcast]
                self.models[self.name] = self.checkpoint.with_weights(broadcast)
            elif path != "/start_weight_update":
                return super().reply(path, body)
            return {}

    broadcast = []
    for name, imitation in {
        "is_vllm_available": lambda: True,
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "packed_nccl_broadcast_producer": lambda iterator, **_: broadcast.extend(iterator),
    }.items():
        monkeypatch.setattr(vllm_client, name, imitation, raising=False)
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", lambda *_, **__: None)
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    model = perturbed(load_model(folder := published.gemma3(tmp_path / "policy")))
    with WithNccl(folder, api_key="sesame") as server:
        accelerator = SimpleNamespace(**vars(CPU) | {"device": Gpu("cpu")})
        assert_holds(engine := ServerEngine(wrap(model), engine_settings(tmp_path, server.url), accelerator), model)
        assert broadcast
        server.statuses = [500]
        with pytest.raises(ConnectionError, match=f"{server.url} takes no weights over NCCL"):
            engine.receive()


class SmallGpuLLM:
    """`vllm.LLM`, with its refusals on a GPU that holds 64 tokens and 100 recurrent states."""

    def __init__(self, name, max_model_len=None, max_num_seqs=1024, trust_remote_code=False, **options):
        with StandIn(name) as self.server:
            config = self.server.models[name].config.get_text_config()
        if hasattr(config, "auto_map") and not trust_remote_code:
            raise ValueError("Please pass trust_remote_code=True")
        if (max_model_len or config.max_position_embeddings) > 64:
            raise ValueError("To serve at least one request with the model's max seq len, more KV cache is needed")
        is_hybrid = "linear_attention" in getattr(config, "layer_types", ())
        if is_hybrid and max_num_seqs > 100 and options.get("compilation_config") != {"cudagraph_mode": "PIECEWISE"}:
            raise ValueError("max_num_seqs exceeds available Mamba cache blocks")
        fitted = SimpleNamespace(max_model_len=64 if max_model_len == -1 else max_model_len)
        self.llm_engine, self.awake = SimpleNamespace(model_config=fitted), True

    def collective_rpc(self, method, kwargs):
        assert self.awake and method == "reload_weights"
        self.loaded = self.server.checkpoint.with_weights(kwargs["weights_iterator"])

    def reset_prefix_cache(self):
        self.model = self.loaded

    def sleep(self, level):
        assert self.awake and level == 1
        self.awake = False

    def wake_up(self):
        self.awake = True

    @torch.no_grad()
    def generate(self, prompts, settings, use_tqdm):
        assert self.awake
        outputs = []
        for prompt, own in zip(prompts, settings, strict=True):
            drawn = self.server.sample(self.model, prompt["prompt_token_ids"], own)
            pairs = zip(drawn["token_ids"], drawn["logprobs"]["token_logprobs"], strict=True)
            tables = [{token: SimpleNamespace(logprob=value)} for token, value in pairs]
            outputs.append(SimpleNamespace(outputs=[SimpleNamespace(token_ids=drawn["token_ids"], logprobs=tables)]))
        return outputs


@pytest.fixture
def small_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.32", LLM=SmallGpuLLM, SamplingParams=dict))
    monkeypatch.setattr("os.environ", dict(os.environ))  # the engine sets RANK and the like


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "remote_code"])
def test_a_colocated_engine_starts_on_a_small_gpu_and_sleeps_between_periods(family, small_gpu, tmp_path):
    folder = getattr(published, family)(tmp_path / "policy")
    model = perturbed(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True))
    engine = ColocatedEngine(wrap(model), engine_settings(tmp_path, vllm_enable_sleep_mode=True), CPU)
    assert_holds(engine, model)
    assert engine.max_length == 64 and not engine._llm.awake


def test_a_colocated_engine_keeps_the_frequencies_that_longrope_gives_short_rows(small_gpu, tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 32}
    folder = saved(tiny_model(rope_parameters={"rope_type": "longrope", "factor": 4.0, **factors}), tmp_path / "policy")
    assert ColocatedEngine(wrap(load_model(folder)), engine_settings(tmp_path), CPU).max_length == 32


def test_a_colocated_engine_takes_the_runs_max_length_and_follows_its_policy(small_gpu, policy, tmp_path):
    trainer = synced(tmp_path, policy, use_vllm=True, max_length=32, sync_steps=1)
    trainer.train()
    assert trainer.sampler._engine.max_length == 32
    assert_close([entry["ratio/max"] for entry in logs(trainer)], [1, 1], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["whole", "merged adapter", "adapter"])
def test_sampling_on_a_server_takes_the_local_steps_and_resumes_with_the_lagged_weights(way, policy, tmp_path):
    def trainer(folder, **options):
        extra = {"peft_config": None if way == "whole" else LoraConfig()}
        return synced(
            tmp_path / folder, policy, extra=extra, **SAVING, temperature=0.7, top_k=5, learning_rate=1.0, **options
        )

    local = trainer("local")
    local.train()
    for checkpoint in (None, tmp_path / "served" / "checkpoint-4"):
        with StandIn(policy, adapters=way == "adapter") as server:
            served = trainer("served", **on_vllm(server))
            served.train(checkpoint)
            assert_close(flat(served.model), flat(local.model), 1e-3)
            assert_close(logs(served)[-1]["ratio/mean"], logs(local)[-1]["ratio/mean"], 1e-3)
            assert len(server.models) == 1 + (way == "adapter")


def test_the_next_rollouts_are_drawn_while_the_update_runs(policy, tmp_path):
    def watched(*request):
        in_main_thread.append(threading.current_thread() is threading.main_thread())
        return sample(*request)

    with StandIn(policy) as server:
        trainer = synced(tmp_path, policy, **on_vllm(server), max_steps=4, sync_steps=4, max_completion_length=2)
        in_main_thread, sample, trainer.sampler.sample = [], trainer.sampler.sample, watched
        trainer.train()
    assert in_main_thread == [True, False, False, False]


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ({"deaf": True}, {"learning_rate": 0.1}, "does not hold the policy's weights"),
        ({"processed": False}, {"temperature": 0.7}, "processed_logprobs"),
    ],
)
def test_a_server_that_would_spoil_the_ratios_is_refused(fault, options, message, policy, tmp_path):
    with StandIn(policy, **fault) as server, pytest.raises((ValueError, ConnectionError), match=message):
        synced(tmp_path, policy, **on_vllm(server), sync_steps=1, **options).train()


def test_one_server_cannot_both_sample_and_reward(policy, tmp_path):
    with StandIn(policy) as server, pytest.raises(ValueError, match="Start another"):
        synced(tmp_path, reward=ServedRewardModel(server.url), **on_vllm(server))


def test_a_sync_waits_until_the_server_has_emptied_its_prefix_cache(tmp_path, monkeypatch):
    name = saved(tiny_model(), tmp_path / "policy")
    with StandIn(name) as server:
        server.busy_resets = 2
        synced(tmp_path / "run", name, **on_vllm(server), max_steps=1).train()
        assert server.busy_resets == -1
        server.busy_resets = 1000
        monkeypatch.setattr("trl_induced_reward.rollouts.vllm_engines._CACHE_RESET_SECONDS", 0.1)
        with pytest.raises(ConnectionError, match="still holds the old weights' prefix cache"):
            synced(tmp_path / "run", name, **on_vllm(server), max_steps=1).train()
