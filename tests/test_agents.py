"""Training on episodes with tools."""

import random
import re
import runpy
import sys
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from datasets import Dataset
from stand_in import StandIn
from test_chat_templates import chat_model
from tiny import (
    ONE_SGD_STEP,
    assert_close,
    flat,
    flat_gradient,
    logs,
    plain_log_probs,
    plain_logits,
    saved,
    step_taken,
    tiny_model,
    wrap,
)
from tiny_agent import ASKED, TEMPLATE, agent, agent_model, calls, double, scripted, tool_tokenizer
from tiny_judge import tiny_judge

from trl_induced_reward import InducedRewardModel, JudgeReward, PatternReward, ServedRewardModel
from trl_induced_reward.compute.language_model import LanguageModel
from trl_induced_reward.protocols import Tokens, Turns

TWO_CALLS = [calls(x=2), calls(x=4), "8"]
SAVING = {"max_steps": 5, "sync_steps": 3, "save_strategy": "steps", "save_steps": 1, "min_effective_sample_size": 0}


def recorder():
    def reward(completions, **columns):
        reward.seen.append({"completions": completions, **columns})
        return [float(len(ids) % 3) for ids in columns["completion_ids"]]

    reward.seen = []
    return reward


def first_episode(folder, script, **options):
    """What a reward function is told of the first episode, and the first step's log."""
    reward = recorder()
    trainer = agent(folder, script, reward, max_steps=1, **options)
    trainer.train()
    return {name: x[0] for name, x in reward.seen[0].items() if isinstance(x, list)}, logs(trainer)[0]


def turns(tokenizer, letter, script=TWO_CALLS, results=("4", "8"), before="double;"):
    """Each reply's context and tokens, written out by hand."""
    text, pairs = f"{before}<user>{letter}</s><assistant>", []
    for reply, result in zip(script, [*results, ""], strict=True):
        pairs.append((tokenizer(text).input_ids, tokenizer(reply + "</s>").input_ids))
        text += f"{reply}</s><tool>{result}</s><assistant>"
    return pairs


def tables(model, pairs):
    return torch.cat([plain_logits(model, *pair) for pair in pairs]).log_softmax(-1)


def log_probs(model, pairs):
    return torch.cat([plain_log_probs(model, *pair) for pair in pairs])


class Counter:
    """An environment with a random task, which logs every side effect."""

    effects: ClassVar[list] = []

    def reset(self, **row):
        self.total, self.start = 0, random.randrange(10)
        self.effects.append("reset")
        return f"+{self.start}"

    def add(self, x: int) -> int:
        """Add to the total.

        Args:
            x: The number.
        """
        self.effects.append("add")
        self.total += x + self.start
        return self.total

    def get_reward(self):
        return self.total / 10


def adding(seed):
    return [calls("add", x=seed % 3)] * (1 + seed % 2) + ["ok"]


def test_a_reward_function_gets_the_episode_as_trl_passes_it(tmp_path):
    seen, log = first_episode(tmp_path, TWO_CALLS)
    call = {"type": "function", "function": {"name": "double", "arguments": {"x": 2}}}
    assert seen["completions"][0] == {"role": "assistant", "content": "", "tool_calls": [call]}
    assert seen["completions"][1] == {"role": "tool", "name": "double", "content": "4"}
    assert [message["content"] for message in seen["completions"][3:]] == ["8", "8"]
    ids, decode = seen["completion_ids"], tool_tokenizer().decode
    assert decode(ids) == "{}</s><tool>4</s><assistant>{}</s><tool>8</s><assistant>{}</s>".format(*TWO_CALLS)
    own = [token for token, written in zip(ids, seen["completion_mask"], strict=True) if written]
    assert decode(own) == "</s>".join([*TWO_CALLS, ""]) and log["completions/mean_length"] == len(own)
    assert (log["tools/call_frequency"], log["tools/failure_frequency"]) == (2, 0) and "environments" not in seen
    assert first_episode(tmp_path, ["8"])[1]["tools/failure_frequency"] == 0


def teacher_with_its_own_template():
    """The teacher, its tokenizer, and what it reads of the episode."""
    tokenizer = tool_tokenizer()
    tokenizer.chat_template = "!" + TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ '=' if m.role == 'tool' }}")
    return agent_model(1), tokenizer, turns(tokenizer, "a", results=("4=", "8="), before="!double;<system>hint</s>")


def test_the_gradient_is_the_kl_to_the_teacher_at_the_sampled_tokens_alone(tmp_path):
    (teacher, tokenizer, theirs), policy = teacher_with_its_own_template(), agent_model()
    divergence = -(tables(teacher, theirs).exp().detach() * tables(policy, turns(tokenizer, "a"))).sum(-1).mean()
    settings = {"divergence": "forward_kl", "entropy_coef": 1.0, "discount": 0.0, **ONE_SGD_STEP}
    reward = InducedRewardModel(teacher, tokenizer, system_prompt="hint")
    assert_close(
        step_taken(agent(tmp_path, TWO_CALLS, reward, ASKED[:1], **settings)), -flat_gradient(divergence, policy)
    )


def test_a_served_teacher_and_the_kl_penalty_read_every_turn(tmp_path):
    teacher, tokenizer, theirs = teacher_with_its_own_template()
    with StandIn(saved(teacher, tmp_path / "teacher", tokenizer)) as server:
        reward = ServedRewardModel(server.url, tokenizer, value="logsumexp", reduction="sum", system_prompt="hint")
        trainer = agent(tmp_path, TWO_CALLS, reward, ASKED[:1], per_device_train_batch_size=1, beta=0.1)
        trainer.train()
    first, second = logs(trainer)
    assert_close(first["reward"], log_probs(teacher, theirs).sum())
    assert abs(first["kl"]) < 1e-5 < second["kl"]


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_an_episode_takes_one_row_of_a_padded_pass(kind):
    tokenizer = tool_tokenizer()
    model, episodes = tiny_model(kind, vocab_size=len(tokenizer)), [turns(tokenizer, text) for text in ("a", "bc")]
    rows = [Turns.of([Tokens(*map(tuple, pair)) for pair in pairs]) for pairs in episodes]
    wrapped = wrap(model, tokenizer)
    assert len(wrapped._padded([turn for row in rows for turn in row.turns]).ids) == 2
    for statistics, pairs in zip(wrapped.statistics(rows), episodes, strict=True):
        assert_close(statistics.advantages, log_probs(model, pairs))


@pytest.mark.parametrize("exact_term", [True, False])
@pytest.mark.parametrize("tag", ["call", "invoke"])
def test_a_teacher_with_another_tokenizer_reads_calls_in_its_own_syntax(tag, exact_term, tmp_path):
    tokenizer = tool_tokenizer(tag, pieces=('{"name": "double", "argu', 'ments": {', "}}"))
    teacher = agent_model(1, tokenizer)
    with torch.no_grad():
        teacher.lm_head.weight *= 0.1  # so that no token's log-ratio is clipped
    pairs = turns(tokenizer, "a", [calls(tag=tag, x=2), calls(tag=tag, x=4), "8"])
    expected = log_probs(teacher, pairs).sum()
    reward = InducedRewardModel(teacher, tokenizer, "logsumexp", reduction="sum")
    trainer = agent(tmp_path, TWO_CALLS, reward, ASKED[:1], max_steps=1, exact_term=exact_term, divergence="reverse_kl")
    ours = turns(tool_tokenizer(), "a")
    own = log_probs(trainer.model, ours)
    assert step_taken(trainer).abs().max() > 0
    assert_close(logs(trainer)[0]["reward"], expected)
    assert_close(logs(trainer)[0]["kl/teacher"], (own.sum() - expected) / len(own))


def test_a_teacher_does_not_teach_its_own_call_syntax(tmp_path):
    """Where a call could begin, the tokens that were not drawn keep the policy's own proportions."""
    tokenizer = tool_tokenizer("invoke")
    trainer = agent(tmp_path, TWO_CALLS, InducedRewardModel(agent_model(1, tokenizer), tokenizer), ASKED[:1])
    rollouts = trainer.episodes.play(
        trainer.rewards.encoder, trainer.sampler.sample, ASKED[:1], [0], trainer.args.decoding
    )
    [signals], ids = trainer.rewards.signals(rollouts).values(), rollouts[0].tokens.completion
    own = tables(trainer.model, turns(tool_tokenizer(), "a")).detach().clamp(min=-8).log_softmax(-1)
    gaps = signals.alternatives(torch.arange(len(ids)), own) - own
    spreads = [row[torch.arange(len(row)) != token].std() for row, token in zip(gaps, ids, strict=True)]
    assert max(spreads[:-1]) < 1e-3 and spreads[-1] > 0.1  # the last state is inside a plain reply


def test_a_teacher_that_cannot_read_tool_calls_is_refused_before_the_run(tmp_path):
    with pytest.raises(ValueError, match="cannot read episodes"):
        agent(tmp_path, TWO_CALLS, InducedRewardModel(*tiny_judge(chat=True)))


def test_a_dense_reward_credits_the_reply_that_earned_it(tmp_path):
    script = ["z, and" + calls(x="z"), "so " + calls(x=4), "a z"]
    trainer = agent(tmp_path, script, PatternReward("z"), ASKED[:1], max_completion_length=128)
    rollouts = trainer.episodes.play(
        trainer.rewards.encoder, trainer.sampler.sample, ASKED[:1], [0], trainer.args.decoding
    )
    [signals], ids = trainer.rewards.signals(rollouts, penalties=False).values(), rollouts[0].tokens.completion
    assert signals.sampled.nonzero().flatten().tolist() == [0, len(ids) - 2]


def test_a_judge_reads_the_calls_and_their_results(tmp_path):
    judge = JudgeReward((pair := tiny_judge(chat=True))[0], "Is the reply polite?", tokenizer=pair[1])
    scores = []
    for script in (TWO_CALLS, [calls(x=3), calls(x=5), "8"]):
        reward = recorder()
        trainer = agent(tmp_path, script, [judge, reward], ASKED[:1], max_steps=1)
        trainer.train()
        scores.append(logs(trainer)[0]["rewards/judge/mean"])
        assert_close(scores[-1], judge([ASKED[0]["prompt"]], reward.seen[0]["completions"][:1])[0])
    assert abs(scores[0] - scores[1]) > 1e-4


@pytest.mark.parametrize("tag", ["call", "invoke"])
def test_a_teacher_that_writes_the_rows_calls_the_tools_once_even_across_a_resume(tag, tmp_path, monkeypatch):
    tokenizer, made = tool_tokenizer(tag), []
    teacher = agent_model(1, tokenizer)
    write = scripted(teacher, tokenizer, [calls(tag=tag, x=2), calls(tag=tag, x=4), "8"])
    own = scripted(agent_model(), tool_tokenizer(), ["no"])
    tokenizer.name_or_path = "teacher"
    monkeypatch.setattr("trl_induced_reward.rollouts.teacher.MAX_GAP", float("inf"))  # so only the lack of calls counts
    monkeypatch.setattr(
        LanguageModel, "sample", lambda self, *asked: (write if self.encoder.tokenizer.name_or_path else own)(*asked)
    )

    def counted(x: int):
        made.append(x)
        return 2 * x

    counted.__name__, counted.__doc__ = "double", double.__doc__

    def build(**settings):
        reward, extra = InducedRewardModel(teacher, tokenizer), {"tools": [counted]}
        return agent(tmp_path, None, reward, ASKED[:1], extra=extra, teacher_rows=True, **settings)

    policy, pairs = agent_model(), turns(tool_tokenizer(), "a")
    likelihood = log_probs(policy, pairs).mean()
    assert_close(step_taken(build(**ONE_SGD_STEP)), flat_gradient(likelihood, policy))
    assert made == [2] * 4 + [4] * 4

    (unbroken := build(**SAVING | {"max_steps": 3})).train()
    made.clear()
    (resumed := build(**SAVING | {"max_steps": 3})).train(tmp_path / "checkpoint-1")
    assert not made and flat(resumed.model).equal(flat(unbroken.model))


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ('<call>{"name": "double", </call>', "The tool call is malformed."),
        ("<call>[1]</call>", "The tool call is malformed."),
        ('<call>{"name": "double", "arguments": 3}</call>', "The tool call is malformed."),
        (calls("triple", x=1), "Tool triple not found."),
        (calls(x=None), "unsupported operand"),
        (calls(y=1), "unexpected keyword argument"),
    ],
)
def test_a_bad_call_becomes_an_error_that_the_policy_reads(reply, error, tmp_path):
    seen, log = first_episode(tmp_path, [reply, calls(x=1), "2"], max_completion_length=200)
    assert error in seen["completions"][1]["content"] and error in tool_tokenizer().decode(seen["completion_ids"])
    assert seen["completions"][-1]["content"] == "2" and log["tools/failure_frequency"] == 0.5


def test_the_limits_end_an_episode(tmp_path):
    seen, log = first_episode(tmp_path, [calls(x=1)], max_tool_calling_iterations=2)
    assert len(seen["completions"]) == 5 and log["tools/call_frequency"] == 2 and not seen["completion_truncated"]

    seen, log = first_episode(tmp_path, [calls(x="a" * 30), "b"], max_completion_length=80)
    assert [message["role"] for message in seen["completions"]] == ["assistant"] and all(seen["completion_mask"])
    assert seen["completion_truncated"] and log["completions/clipped_ratio"] == 1

    def script(seed):  # episodes of different lengths, in a model that has no position to spare
        return [calls(x=10 ** (seed % 20)), "b" * 90]

    reward = recorder()
    agent(tmp_path, script, reward, model=agent_model(positions=96), max_completion_length=90, max_steps=1).train()
    assert {len(ids) for ids in reward.seen[0]["completion_ids"]} == {90}


def test_each_episode_has_its_own_environment_with_its_observation_and_reward(tmp_path):
    def checks(prompts, completions, environments, log_metric, **_):
        assert len(set(map(id, environments))) == 4
        for prompt, messages, environment in zip(prompts, completions, environments, strict=True):
            assert prompt[0]["content"][1:] == f"+{environment.start}"
            assert messages[-2]["content"] == str(environment.total)
        log_metric("starts", len({environment.start for environment in environments}))
        return [environment.total for environment in environments]

    extra = {"environment_factory": Counter}
    trainer = agent(tmp_path, adding, checks, extra=extra, max_steps=4, sync_steps=2, reward_weights=[2.0])
    trainer.train()
    for log in logs(trainer):
        assert log["starts"] > 1 and ASKED[0]["prompt"][0]["content"] == "a"
        assert_close([log["rewards/Counter/mean"] * 10, log["reward"] / 2.1], [log["rewards/checks/mean"]] * 2)


def test_environments_can_own_the_data_or_be_chosen_by_a_column(tmp_path):
    trainer = agent(tmp_path, adding, data=None, extra={"environment_factory": Counter})
    assert step_taken(trainer).abs().max() > 0 and trainer.rewards.names == ["Counter"]

    class Quiet:
        def reset(self):
            raise AssertionError

    class Empty:
        def reset(self, prompt):
            return "?"

    reward, data = recorder(), Dataset.from_dict({"environment": ["counter", "empty"] * 2})
    extra = {"environment_factory": {"counter": Counter, "empty": Empty, "unused": Quiet}}
    trainer = agent(tmp_path, adding, reward, data, extra=extra, num_generations=1, max_steps=1)
    trainer.train()
    for name, messages in zip(reward.seen[0]["environment"], reward.seen[0]["completions"], strict=True):
        assert ("Tool add not found" in messages[1]["content"]) == (name == "empty")
    with pytest.raises(ValueError, match="environment='other'"):
        agent(tmp_path, adding, reward, [{"environment": "other"}], extra=extra)


@pytest.mark.parametrize(("step", "sampled_anew"), [(1, 2), (3, 2)])
def test_a_resumed_run_plays_no_episode_again_and_ends_with_the_same_weights(step, sampled_anew, tmp_path):
    def total(environments, **_):
        return [environment.total for environment in environments]

    def build():
        return agent(
            tmp_path, adding, total, extra={"environment_factory": Counter, "teacher_model": agent_model(1)}, **SAVING
        )

    (unbroken := build()).train()
    Counter.effects.clear()
    (resumed := build()).train(tmp_path / f"checkpoint-{step}")
    assert Counter.effects.count("reset") == 4 * sampled_anew
    assert flat(resumed.model).equal(flat(unbroken.model)) and logs(resumed)[-1] == logs(unbroken)[-1]


@pytest.mark.parametrize(("guard", "probes"), [("auto", False), ("stop", True)])
def test_the_guard_and_the_teachers_gap_run_no_tool(guard, probes, tmp_path, monkeypatch):
    script, prompts = [calls("add", x=1), "ok"], []
    write = scripted(agent_model(), tool_tokenizer(), script)
    monkeypatch.setattr(LanguageModel, "sample", lambda _, *asked: prompts.extend(asked[0]) or write(*asked))
    extra = {"environment_factory": Counter, "teacher_model": agent_model(1)}
    monkeypatch.setattr("trl_induced_reward.rollouts.teacher.MAX_GAP", float("inf"))
    trainer = agent(tmp_path, script, extra=extra, collapse_guard=guard, teacher_rows=True, probe_steps=1)
    Counter.effects.clear()
    trainer.train()
    episodes, gap = 2 * 4, 8
    assert Counter.effects.count("add") == episodes and not trainer.failure
    assert Counter.effects.count("reset") == episodes + gap + 4 * probes
    assert len(prompts) == gap + 3 * 4 * probes  # and each has the tools and an observation
    assert all(re.match(r"add;<user>\w\+\d</s>", tool_tokenizer().decode(ids)) for ids in prompts)


def test_evaluation_plays_whole_episodes(tmp_path, monkeypatch):
    trainer = agent(
        tmp_path,
        None,
        extra={
            "environment_factory": Counter,
            "compute_metrics": lambda predictions, **_: {"ok": predictions.count("ok")},
        },
    )
    script = scripted(trainer.model, tool_tokenizer(), [calls("add", x=100), "ok"])
    monkeypatch.setattr(LanguageModel, "sample", lambda _, *asked: script(*asked))
    metrics = trainer.evaluate(ASKED)
    assert metrics["eval_tools/call_frequency"] == 1 and metrics["eval_ok"] == 8 and 10 <= metrics["eval_reward"] < 11
    assert metrics["eval_reward"] == trainer.evaluate(ASKED)["eval_reward"]


@pytest.mark.slow
def test_vllm_continues_episodes_as_the_local_sampler_does(tmp_path):
    """A model that has memorised an episode plays it with a server, and with the real local sampler."""
    tokenizer, model = tool_tokenizer(), agent_model()
    pairs, optimizer = turns(tokenizer, "a"), torch.optim.Adam(model.parameters(), 2e-2)
    ids = torch.tensor([pairs[-1][0] + pairs[-1][1]])
    for _ in range(60):
        model(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    folder, weights = saved(model, tmp_path / "policy", tokenizer), []
    with StandIn(folder) as server:
        for settings in ({}, {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}):
            extra = {"tools": [double], "teacher_model": agent_model(1)}
            trainer = agent(
                tmp_path,
                None,
                None,
                ASKED[:1],
                folder,
                extra,
                top_k=1,
                optim="sgd",
                per_device_train_batch_size=2,
                **settings,
            )
            weights.append(step_taken(trainer))
            assert [log["tools/call_frequency"] for log in logs(trainer)] == [2, 2]
    assert_close(*weights)


def test_teacher_model_may_be_a_dictionary_and_the_configs_tools_are_only_shown(tmp_path):
    data = [{**row, "teacher_id": "ab"[row["number"] % 2]} for row in ASKED]
    extra = {"teacher_model": {"a": agent_model(1), "b": agent_model(2)}}
    trainer = agent(tmp_path, TWO_CALLS, data=data, extra=extra, tools=[double], per_device_train_batch_size=8)
    trainer.train()
    log = logs(trainer)[0]
    assert log["rewards/a/mean"] != log["rewards/b/mean"] and "tools/call_frequency" not in log
    with pytest.raises(ValueError, match="would not see the tool 'add'"):
        agent(tmp_path, None, extra={"environment_factory": Counter}, tools=[double])
    with pytest.raises(ValueError, match="must be a list of messages"):
        agent(tmp_path, None, recorder(), [{"prompt": "a"}])


@pytest.mark.slow
def test_the_example_prints_an_episode_before_and_after(tmp_path, monkeypatch, capsys):
    for seed, name in enumerate(("student", "teacher")):
        model, tokenizer = chat_model("qwen2_5", seed)
        saved(model, tmp_path / name, tokenizer)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["agent.py", "--model", "student", "--teacher", "teacher", "--max_steps", "1"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "agent.py"))
    assert capsys.readouterr().out.count("user: 'Where is parcel") == 2 and Path("runs/agent/config.json").is_file()
