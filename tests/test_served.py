"""A served reward and vLLM as the sampler, against a stand-in server."""

import json
import pickle
import threading

import pytest
import torch
from peft import LoraConfig
from stand_in import StandIn
from tiny import (
    ONE_SGD_STEP,
    PAIRS,
    WORDS,
    assert_close,
    flat,
    ids_of,
    logs,
    plain_logits,
    saved,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
)
from transformers import TrainerCallback

from trl_induced_reward import ContrastReward, InducedRewardModel, RatioReward, ServedRewardModel, load_reward
from trl_induced_reward.cli import main
from trl_induced_reward.models import server as http
from trl_induced_reward.protocols import Rollout, Tokens

ROWS = [[row[name] for row in PAIRS] * 5 for name in ("prompt", "completion")]
SAVING = {"max_steps": 6, "sync_steps": 3, "save_strategy": "steps", "save_steps": 4, "optim": "sgd"}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(http, "RETRY", http.RETRY.new(backoff_factor=0))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def teacher(tmp_path):
    with StandIn(saved(tiny_model(seed=1), tmp_path / "teacher")) as server:
        yield server


@pytest.fixture
def policy(tmp_path):
    return saved(tiny_model(), tmp_path / "policy")


def on_vllm(server):
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}


@pytest.mark.parametrize("settings", [{}, {"value": "logsumexp", "reduction": "mean", "template": "g {prompt}"}])
def test_served_scores_are_the_local_ones_in_batched_requests(settings, teacher):
    served, local = ServedRewardModel(teacher.url + "/v1", **settings), InducedRewardModel(teacher.name, **settings)
    for ours, expected in zip(served.score(*ROWS), local.score(*ROWS), strict=True):
        assert_close([ours.score, *ours.advantages], [expected.score, *expected.advantages])
        assert (ours.first_choices, ours.spans) == (expected.first_choices, expected.spans)
    assert max(len(body.get("prompt", ())) for _, body in teacher.requests) == 16
    assert_close(ContrastReward(served)(*ROWS), ContrastReward(local)(*ROWS))


def test_a_long_prompt_is_cut_to_the_servers_limit(teacher):
    reward = ServedRewardModel(teacher.url)
    local = InducedRewardModel(teacher.name, max_length=127)
    assert_close(reward(["a b " * 100], ["c"]), local(["a b " * 100], ["c"]))


def test_a_served_ratio_is_saved_without_its_key_and_serves_the_command(teacher, policy, tmp_path, monkeypatch):
    teacher.api_key = "sesame"
    with pytest.raises(ConnectionError, match="wants an API key"):
        ServedRewardModel(teacher.url)
    ratio, expected = (
        RatioReward(ServedRewardModel(teacher.url, api_key="sesame"), policy),
        RatioReward(teacher.name, policy)(*ROWS),
    )
    assert_close(ratio(*ROWS), expected)
    ratio.save_pretrained(tmp_path / "saved")
    stored = [path.read_bytes() for path in (tmp_path / "saved").rglob("*.*")]
    assert not any(b"sesame" in data for data in [*stored, pickle.dumps(ratio)])
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    for copied in (load_reward(tmp_path / "saved", url=teacher.url), pickle.loads(pickle.dumps(ratio))):
        assert_close(copied(*ROWS), expected)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    main(f"score in.jsonl --model {teacher.url} --base_model {policy} -o out.jsonl".split())
    assert_close([json.loads(line)["score"] for line in (tmp_path / "out.jsonl").open()], expected[:8])
    flags = "--max_steps 2 --teacher_forcing_steps 0 --max_completion_length 4 --logging_steps 1 --dtype float32"
    main(
        f"train --model {policy} --dataset_name in.jsonl --output_dir run --reward_model {teacher.url} {flags}".split()
    )
    assert "rewards/teacher/mean" in (tmp_path / "run" / "run.json").read_text()
    assert not any(b"sesame" in path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))


@pytest.mark.parametrize("words", [WORDS, WORDS[::-1]], ids=["same tokenizer", "another"])
def test_a_table_of_the_whole_vocabulary_takes_the_local_step(words, tmp_path):
    with StandIn(saved(tiny_model(seed=1), tmp_path / "teacher", word_tokenizer(words))) as server:
        rewards = ServedRewardModel(server.url), InducedRewardModel(server.name)
        assert_close(*(step_taken(synced(tmp_path, reward=reward, **ONE_SGD_STEP)) for reward in rewards), 1e-3)


def test_the_tokens_outside_the_top_share_the_rest_as_the_policy_does(teacher, tmp_path):
    scorer = synced(tmp_path, reward=ServedRewardModel(teacher.url, top_k=3, value="logsumexp"))._rewards.scorers[
        "teacher"
    ]
    tokens, own = Tokens(ids_of("a b"), ids_of("c d")), torch.randn(2, 16).log_softmax(-1)
    signals = scorer.signals([Rollout({"prompt": "a b"}, tokens, torch.zeros(2), "c d", True, None)])
    whole = plain_logits(tiny_model(seed=1), *tokens).softmax(-1)
    for state, table in enumerate(signals.alternatives(torch.arange(2), own).exp()):
        known = (
            torch.zeros(16)
            .index_fill(0, torch.tensor([*whole[state].topk(3).indices, tokens.completion[state]]), 1)
            .bool()
        )
        assert_close(table[known], whole[state][known])
        assert_close(table[~known], own[state][~known].softmax(-1) * whole[state][~known].sum())


def test_a_busy_server_is_asked_again_and_a_mistake_is_not(teacher):
    reward = ServedRewardModel(teacher.url, reduction="sum")
    expected, teacher.statuses = reward(["a"], ["b"]), [503, 429]
    assert reward(["a"], ["b"]) == expected
    teacher.requests.clear()
    with pytest.raises(ConnectionError, match="max allowed: 20"):
        ServedRewardModel(teacher.url, top_k=21)
    assert [path for path, _ in teacher.requests] == ["/v1/models", "/v1/completions"]
    for url, message in [
        (teacher.url + "#other", "no model 'other'"),
        (teacher.url.replace("//", "//me:pw@"), "secret"),
    ]:
        with pytest.raises(ValueError, match=message):
            ServedRewardModel(url)


@pytest.mark.parametrize("role", ["reward", "sampler"])
def test_a_server_that_goes_leaves_a_checkpoint_that_resumes(role, teacher, policy, tmp_path):
    def trainer(folder, server, callbacks=()):
        options = {"reward": ServedRewardModel(server.url)} if role == "reward" else on_vllm(server)
        extra = {"callbacks": list(callbacks)}
        return synced(
            tmp_path / folder, policy, **options, max_steps=6, sync_steps=4, steps_per_generation=1, extra=extra
        )

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                first.__exit__()

    served = teacher.name if role == "reward" else policy
    first = StandIn(served)
    with pytest.raises(ConnectionError, match=r"does not answer.*can resume from .*checkpoint-[12]"):
        trainer("broken", first, [Stop()]).train()
    with StandIn(served) as second:
        resumed, unbroken = trainer("broken", second), trainer("unbroken", second)
        resumed.train(True)
        unbroken.train()
    assert torch.equal(flat(resumed.model), flat(unbroken.model))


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
    threads = []

    def where(prompts, **_):
        threads.append(threading.current_thread() is threading.main_thread())
        return [0.0] * len(prompts)

    with StandIn(policy) as server:
        synced(tmp_path, policy, where, **on_vllm(server), max_steps=8, sync_steps=4).train()
    assert threads == [True, False, False, False] * 2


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


def test_one_server_cannot_both_sample_and_reward(teacher, tmp_path):
    with pytest.raises(ValueError, match="Start a second"):
        synced(tmp_path, reward=ServedRewardModel(teacher.url), **on_vllm(teacher))
