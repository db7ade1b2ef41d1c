"""A real vLLM on the CPU: as a server that samples, as a served reward, and in this process."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import published
import pytest
import torch
from peft import LoraConfig
from published import SHAPE
from stand_in import StandIn
from test_distributed import free_port
from tiny import PAIRS, assert_close, flat, logs, plain_log_probs, saved, synced, tiny_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from trl_induced_reward import InducedRewardModel, ServedRewardModel, load_reward, load_text_dataset
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.models.served import ServedModel
from trl_induced_reward.models.server import Server, ServerError
from trl_induced_reward.protocols import Decoding, Tokens
from trl_induced_reward.trl_internals import nccl_client

pytestmark = pytest.mark.engines

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_API_KEY": "sesame",
}
RUN = {"max_steps": 6, "sync_steps": 3, "save_strategy": "steps", "save_steps": 4, "temperature": 0.7}
RUN |= {"collapse_guard": "off"}
ATTENTION = ["q_proj", "v_proj", "o_proj", "down_proj"]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@contextmanager
def serving(model, *flags, dtype="float32"):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = (
        f"-m vllm.entrypoints.openai.api_server --model {model} --dtype {dtype} --max-model-len 128 --enforce-eager"
    )
    command += f" --host 127.0.0.1 --port {port} --logprobs-mode processed_logprobs"
    process = subprocess.Popen(
        [sys.executable, *command.split(), *flags], env=os.environ | ENVIRONMENT, start_new_session=True
    )
    try:
        while not Server(url).wait(5):
            assert process.poll() is None, "vLLM did not start"
        yield url
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return saved(tiny_model(**SHAPE, tie_word_embeddings=True), tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="module")
def url(policy):
    with serving(policy) as url:
        yield url


def on_server(url):
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}


def assert_follows_the_policy(trainer, tolerance=1e-3):
    trainer.train()
    assert [abs(entry["ratio/max"] - 1) < tolerance for entry in logs(trainer)] == [True, False, False] * 2


def test_the_stand_in_answers_as_the_server_does(policy, url):
    with StandIn(policy) as stand_in:
        real, imitation = models = ServedModel(url, top_k=3), ServedModel(stand_in.url, top_k=3)
        assert real.checksum == imitation.checksum and real.has_weights_of(imitation.signature)
        rows = [Tokens((3,), (4, 5, 1)), Tokens((6, 8), (7,))]
        for ours, theirs in zip(*(model.statistics(rows, keep_states=True) for model in models), strict=True):
            assert_close(ours.states, theirs.states)
        ours, theirs = (model.next_token_log_probs([(3, 4), (3, 4, 9)]) for model in models)
        assert ours == [pytest.approx(table, abs=1e-4) for table in theirs]
        for decoding in (Decoding(4), Decoding(4, stop_bias=50.0)):
            assert len({model.sample([(3, 4)], decoding, [0])[0].ids for model in models}) == 1
        for server in (real.server, imitation.server):
            stops = tuple(range(8))
            for drawn in server.sample(policy, [(3, 4)] * 8, Decoding(20, 1.0), range(8), stops, 16):
                assert [token in stops for token in drawn.ids] == [False] * (len(drawn.ids) - 1) + [True]
                assert_close(drawn.log_probs, plain_log_probs(load_model(policy), (3, 4), drawn.ids))
            for row, top_k in ((Tokens((3,), (3,) * 127), 1), (Tokens((3,), (4,)), 21)):
                with pytest.raises(ServerError) as refused:
                    server.log_probs(policy, [row], top_k, 16)
                assert refused.value.status == 400


def test_trls_client_reaches_a_server_that_wants_a_key(policy, url, monkeypatch):
    assert nccl_client(url, Server(url).session(), 0).model == policy
    monkeypatch.delenv("VLLM_API_KEY")
    with pytest.raises(ServerError, match="wants an API key"):
        Server(url).card()


def test_a_server_samples_a_long_period_in_order(policy, url):
    prompts, model = [(3 + row % 11, 3 + row % 13) for row in range(1000)], load_model(policy)
    samples = ServedModel(url, top_k=3).sample(prompts, Decoding(2, 1.0), range(1000))
    for row in range(0, 1000, 47):
        assert_close(samples[row].log_probs, plain_log_probs(model, prompts[row], samples[row].ids))


@pytest.mark.parametrize("adapter", [False, True])
def test_a_server_follows_the_policy_and_resumes_with_the_lagged_weights(adapter, policy, url, tmp_path):
    def trainer():
        extra = {"peft_config": LoraConfig() if adapter else None}
        return synced(tmp_path, policy, extra=extra, **RUN, **on_server(url))

    ServedRewardModel(url, top_k=3).save_pretrained(tmp_path / "reward")
    load_reward(tmp_path / "reward", url=url)
    unbroken, resumed = trainer(), trainer()
    assert_follows_the_policy(unbroken)
    resumed.train(tmp_path / "checkpoint-4")
    assert_close(flat(resumed.model), flat(unbroken.model), 1e-3)
    with pytest.raises(ValueError, match="does not hold the weights"):
        load_reward(tmp_path / "reward", url=url)


def test_a_server_gets_a_quantised_policy_unpacked(policy, url, tmp_path):
    model = load_model(policy, quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    trainer = synced(tmp_path, model, extra={"peft_config": LoraConfig(use_dora=True)}, **RUN, **on_server(url))
    assert_follows_the_policy(trainer, 0.02)  # bitsandbytes computes in bfloat16 on a CPU


def test_a_server_with_lora_gets_only_the_adapter_unless_it_refuses_it(tmp_path, caplog):
    folder = published.qwen3_5(tmp_path / "policy")
    with serving(folder, "--enable-lora", "--language-model-only", "--skip-tokenizer-init", dtype="bfloat16") as url:
        for rank in (8, 32):
            model, adapter = AutoModelForCausalLM.from_pretrained(folder), LoraConfig(r=rank, target_modules=ATTENTION)
            options = RUN | on_server(url) | {"learning_rate": 0.05}
            assert_follows_the_policy(
                synced(tmp_path / str(rank), model, extra={"peft_config": adapter}, **options), 0.1
            )
            assert ("greater than max_lora_rank" in caplog.text) == ("Whole weights" in caplog.text) == (rank == 32)


# No model with experts: on a CPU, vLLM does not pack them again when it reloads weights, even its own.
@pytest.mark.parametrize("family", ["remote_code", "gemma3", "qwen3_5"])
def test_a_colocated_engine_follows_the_policy(family, tmp_path, monkeypatch):
    import vllm

    start = vllm.LLM  # compiling takes minutes on a CPU
    monkeypatch.setattr(vllm, "LLM", lambda *name, **options: start(*name, **options, enforce_eager=True))
    model = AutoModelForCausalLM.from_pretrained(
        getattr(published, family)(tmp_path / "policy"), trust_remote_code=True
    )
    assert_follows_the_policy(synced(tmp_path, model, **RUN, use_vllm=True), 0.1)  # vLLM chooses bfloat16


def test_a_real_model_in_bfloat16_is_told_from_its_base_and_scores_as_it_does_in_this_process():
    answers = load_text_dataset(Path(__file__).parents[2] / "examples" / "data" / "answers.tsv")["train"].to_list()[:8]
    rows = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in answers]
    with serving(SMOL, dtype="bfloat16") as url:
        rewards, served = (ServedRewardModel(url), InducedRewardModel(SMOL)), ServedModel(url)
        scored = [reward.score(*([row[name] for row in rows] for name in PAIRS[0])) for reward in rewards]
        ours, theirs = (torch.tensor([x for row in own for x in row.advantages]) for own in scored)
        assert (ours - theirs).abs().mean() < 0.1
        for name in (SMOL, SMOL.removesuffix("-Instruct")):
            ids = served.signature["ids"]
            in_float32 = plain_log_probs(load_model(name), ids[:1], ids[1:]).detach()
            print(name, (in_float32 - torch.tensor(served.signature["log_probs"])).abs().median())
            assert served.has_weights_of(served.signature | {"log_probs": in_float32.tolist()}) == (name == SMOL)
