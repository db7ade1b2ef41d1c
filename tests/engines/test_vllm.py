"""A real vLLM on the CPU: as a server that samples, as a served reward, and in this process."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import pytest
import torch
from peft import LoraConfig
from stand_in import StandIn
from test_distributed import free_port
from tiny import PAIRS, assert_close, flat, logs, plain_log_probs, saved, synced, tiny_model

from trl_induced_reward import InducedRewardModel, ServedRewardModel, load_text_dataset
from trl_induced_reward.models.loading import load_model, load_tokenizer
from trl_induced_reward.models.server import Server, ServerError
from trl_induced_reward.protocols import Decoding

pytestmark = pytest.mark.engines

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "intermediate_size": 64, "initializer_range": 0.1}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}
RUN = {"max_steps": 6, "sync_steps": 3, "save_strategy": "steps", "save_steps": 4, "temperature": 0.7}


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
        Server(url).wait(600)
        yield url
    finally:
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


def assert_ratios_are_1_only_after_a_sync(trainer, tolerance=1e-3):
    assert [abs(entry["ratio/max"] - 1) < tolerance for entry in logs(trainer)] == [True, False, False] * 2


def test_the_stand_in_answers_as_the_server_does(policy, url):
    with StandIn(policy) as stand_in:
        real, imitation = Server(url), Server(stand_in.url)
        assert real.card() == imitation.card()
        for ours, theirs in zip(
            *(s.log_probs(policy, [(3, 4, 5, 1), (6, 7)], 3) for s in (real, imitation)), strict=True
        ):
            assert ours == [pytest.approx(place, abs=1e-4) for place in theirs]
        greedy = [s.sample(policy, [(3, 4)], Decoding(4), [0], (1,))[0].ids for s in (real, imitation)]
        assert greedy[0] == greedy[1]
        for server in (real, imitation):
            stops = tuple(range(8))
            for drawn in server.sample(policy, [(3, 4)] * 8, Decoding(20, 1.0), range(8), stops):
                assert [token in stops for token in drawn.ids] == [False] * (len(drawn.ids) - 1) + [True]
                assert_close(drawn.log_probs, plain_log_probs(load_model(policy), (3, 4), drawn.ids))
            for sequence, top_k in (((3,) * 128, 1), ((3, 4), 21)):
                with pytest.raises(ServerError) as refused:
                    server.log_probs(policy, [sequence], top_k)
                assert refused.value.status == 400


@pytest.mark.parametrize("adapter", [False, True])
def test_a_server_follows_the_policy_and_resumes_with_the_lagged_weights(adapter, policy, url, tmp_path):
    def trainer():
        return synced(
            tmp_path, policy, extra={"peft_config": LoraConfig() if adapter else None}, **RUN, **on_server(url)
        )

    unbroken, resumed = trainer(), trainer()
    unbroken.train()
    assert_ratios_are_1_only_after_a_sync(unbroken)
    resumed.train(tmp_path / "checkpoint-4")
    assert_close(flat(resumed.model), flat(unbroken.model), 1e-3)


def test_a_server_with_lora_gets_only_the_adapter(policy, tmp_path):
    with serving(policy, "--enable-lora", dtype="bfloat16") as url:
        trainer = synced(
            tmp_path, policy, extra={"peft_config": LoraConfig()}, **RUN, **on_server(url), learning_rate=0.05
        )
        trainer.train()
        assert_ratios_are_1_only_after_a_sync(trainer, 0.1)
        assert len(Server(url).request("/v1/models")["data"]) == 2


def test_a_colocated_engine_follows_the_policy(tmp_path, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    trainer = synced(tmp_path, saved(tiny_model(**SHAPE), tmp_path / "policy"), **RUN, use_vllm=True)
    trainer.train()
    assert_ratios_are_1_only_after_a_sync(trainer, 0.1)  # vLLM chooses bfloat16


def test_a_real_model_scores_and_teaches_as_it_does_in_this_process(tmp_path):
    answers = load_text_dataset(Path(__file__).parents[2] / "examples" / "data" / "answers.tsv")["train"].to_list()[:8]
    rows = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in answers]
    tokenizer, gains = load_tokenizer(SMOL), []
    with serving(SMOL) as url:
        rewards = ServedRewardModel(url), InducedRewardModel(SMOL)
        scored = [reward.score(*([row[name] for row in rows] for name in PAIRS[0])) for reward in rewards]
        for served, local in zip(*scored, strict=True):
            assert [served.score, *served.advantages] == pytest.approx([local.score, *local.advantages], abs=1e-3)
        for reward in rewards:
            student = tiny_model(vocab_size=len(tokenizer), initializer_range=0.02, eos_token_id=2, bos_token_id=1)
            options = {"max_steps": 24, "max_completion_length": 4, "collapse_guard": "off", "learning_rate": 3e-2}
            trainer = synced(tmp_path, student, reward, rows[:4], extra={"processing_class": tokenizer}, **options)
            trainer.train()
            curve = [entry["reward"] for entry in logs(trainer)]
            gains.append(fmean(curve[-6:]) - fmean(curve[:3]))
    print(f"Gains in reward: served {gains[0]:.1f}, local {gains[1]:.1f}")
    assert min(gains) > 10 and torch.isclose(*torch.tensor(gains), rtol=0.25)
