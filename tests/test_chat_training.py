"""Chat settings, replies and stop tokens on their way through every trainer, saved rewards and the command."""

import copy
import json

import pytest
import torch
from datasets import Dataset
from test_chat_templates import ASKED, CALLING, FOUR, RESULT, TOOL, chat_model, log_probs, says
from tiny import ONE_SGD_STEP, assert_close, flat_gradient, logs, plain_log_probs, settings, step_taken, synced
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import add_response_schema, parse_response

from trl_induced_reward import (
    AverageReward,
    DenseGRPOTrainer,
    InducedRewardConfig,
    InducedRewardTrainer,
    PatternReward,
    SparseReward,
    TeacherForcingConfig,
    TeacherForcingTrainer,
    load_reward,
)
from trl_induced_reward.cli import main

OFF = {"enable_thinking": False}


def opening(tokenizer, prompt=(ASKED,), **more):
    return tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, return_dict=False, **more)


def test_teacher_forcing_trains_on_the_assistants_tokens_alone_and_saves_its_stop(tmp_path):
    model, tokenizer = chat_model("qwen2_5", seed=0)
    turns = [
        ([ASKED], '<tool_call>\n{"name": "double", "arguments": {"amount": 2}}\n</tool_call><|im_end|>'),
        ([ASKED, CALLING, RESULT], "Four.<|im_end|>"),
    ]
    terms = [plain_log_probs(model, opening(tokenizer, p, tools=[TOOL]), tokenizer(t).input_ids) for p, t in turns]
    expected = flat_gradient(torch.cat(terms).mean(), model)
    rows = Dataset.from_list([{"prompt": [ASKED], "completion": [CALLING, RESULT, FOUR], "tools": json.dumps([TOOL])}])
    config = TeacherForcingConfig(**settings(tmp_path, **ONE_SGD_STEP, label_smoothing_factor=0.0))
    trainer = TeacherForcingTrainer(model, config, rows, None, tokenizer)
    assert_close(step_taken(trainer), expected)
    trainer.save_model()
    stops = AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["</s>", "<|im_end|>"]


def test_a_rows_settings_come_before_the_rewards_and_are_saved_with_it(tmp_path):
    model, tokenizer = chat_model("qwen3")
    log_probs(model, tokenizer, chat_template_kwargs=OFF, tools=[TOOL]).save_pretrained(tmp_path)
    rows = {"chat_template_kwargs": [None, {"enable_thinking": True}, {"enable_thinking": None}]}
    scored = load_reward(tmp_path).score([[ASKED]] * 3, ["Four."] * 3, **rows)
    for row, thinks in zip(scored, (False, True, False), strict=True):
        prompt = opening(tokenizer, tools=[TOOL], enable_thinking=thinks)
        assert ("<think>" in row.tokens) == thinks
        assert_close(row.advantages, plain_log_probs(model, prompt, row.token_ids), 1e-3)


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_synced_trainers_rewards_read_with_its_settings(wrapped, tmp_path):
    (policy, tokenizer), (teacher, _), seen = chat_model("qwen3", 0), chat_model("qwen3", 1), []

    def witness(completion_ids, **_):
        seen.extend(plain_log_probs(teacher, opening(tokenizer, **OFF), ids).sum().item() for ids in completion_ids)
        return [0.0] * len(completion_ids)

    reward, extra = log_probs(teacher, tokenizer), {"processing_class": tokenizer}
    rewards = [SparseReward(reward) if wrapped else reward, witness]
    options = {"max_steps": 1, "chat_template_kwargs": OFF, "top_k": 2, "max_completion_length": 3}
    trainer = synced(tmp_path, policy, rewards, [{"prompt": [ASKED]}], extra=extra, **options)
    trainer.train()
    assert logs(trainer)[0]["reward"] == pytest.approx(sum(seen) / len(seen), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "prompt", "config", "row"),
    [
        (GRPOTrainer, [ASKED], OFF, None),
        (GRPOTrainer, [ASKED, says("assistant", "Well,")], None, None),
        (DenseGRPOTrainer, [ASKED, says("assistant", "Well,")], OFF, None),
        (DenseGRPOTrainer, [ASKED], None, OFF),
    ],
)
def test_under_grpo_the_reward_reads_the_prompt_that_the_policy_read(kind, prompt, config, row, tmp_path):
    (policy, tokenizer), (teacher, _), drawn = chat_model("qwen3", 0), chat_model("qwen3", 1), []

    class Watched(kind):
        def _generate_single_turn(self, prompt_ids, *arguments, **keywords):
            assert list(prompt_ids[0]) == opening(tokenizer, prompt, **config or row or {})
            drawn.extend(tokenizer(text).input_ids for text in ("the cat<|im_end|>", "a dog</s>"))
            return drawn, None, None

    data = Dataset.from_list([{"prompt": prompt} | ({"chat_template_kwargs": row} if row else {})])
    options = settings(tmp_path, max_steps=1, per_device_train_batch_size=2, num_generations=2)
    arguments = GRPOConfig(**options, chat_template_kwargs=config), data
    trainer = Watched(policy, log_probs(teacher, tokenizer), *arguments, processing_class=tokenizer)
    trainer.train()
    read = opening(tokenizer, prompt, **config or row or {})
    expected = sum(plain_log_probs(teacher, read, ids).sum().item() for ids in drawn) / 2
    assert logs(trainer)[0]["reward"] == pytest.approx(expected, abs=1e-3)


def test_a_column_named_tools_counts_only_if_it_holds_schemas():
    columns = [None, "a hammer", ["a hammer"], [TOOL], json.dumps([TOOL]), [json.dumps(TOOL)]]
    scores = log_probs(*chat_model("qwen3"))([[ASKED]] * 6, ["Four."] * 6, tools=columns)
    assert scores == pytest.approx([scores[0]] * 3 + [scores[3]] * 3, abs=1e-3) and abs(scores[0] - scores[3]) > 0.01


def test_a_trainer_that_hides_its_settings_is_named(caplog):
    log_probs(*chat_model("qwen3"))([[ASKED]], ["Four."], trainer_state=None)
    assert "does not tell its rewards" in caplog.text


@pytest.mark.parametrize(
    "sample",
    [
        "<think>\nthe cat\n</think>\n Four. <|im_end|>",
        "<think>\nthe cat sat",
        "<think></think><|im_end|>",
        '<tool_call>\n{"name":"double","arguments":{"amount":2}}\n</tool_call><|im_end|>',
    ],
)
def test_a_sample_that_trl_parsed_is_scored_in_the_ids_drawn(sample):
    model, tokenizer = chat_model("qwen3")
    add_response_schema(tokenizer)
    ids = tokenizer(sample).input_ids
    message = parse_response(tokenizer, ids, prefix=opening(tokenizer))
    [scored] = log_probs(model, tokenizer).score([[ASKED]], [[message]], completion_ids=[ids])
    assert scored.token_ids == ids
    assert_close(scored.advantages, plain_log_probs(model, opening(tokenizer), ids), 1e-3)


def test_dense_grpo_pays_reasoning_and_calls_token_by_token_and_a_tools_result_nothing(tmp_path):
    (policy, tokenizer), (teacher, _) = chat_model("qwen3", 0), chat_model("qwen3", 1)
    call = '<think>the mat</think><tool_call>\n{"name": "double", "arguments": {"amount": 2}}\n</tool_call><|im_end|>'
    parts = [tokenizer(text).input_ids for text in (call, "\n<|im_start|>user\nRESULT 4<|im_end|>", "Four.<|im_end|>")]
    ids, mask = [token for part in parts for token in part], [int(i != 1) for i, part in enumerate(parts) for _ in part]
    rewards = [AverageReward([log_probs(teacher, tokenizer)] * 2), PatternReward("RESULT|Four", 1.0, regex=True)]
    config, data = GRPOConfig(**settings(tmp_path, num_generations=2)), Dataset.from_list([{"prompt": [ASKED]}])
    trainer = DenseGRPOTrainer(policy, rewards, config, data, processing_class=tokenizer)
    trainer._own_tokens = [mask]
    trainer._calculate_rewards([{"prompt": [ASKED]}], [[ASKED]], [[CALLING, RESULT, FOUR]], [ids])
    expected = plain_log_probs(teacher, opening(tokenizer), ids) * torch.tensor(mask)
    expected[-6:-2] += 0.25
    assert_close(trainer._token_rewards[0].sum(1), expected, 1e-3)


def test_a_fitted_reward_keeps_its_settings_and_reads_several_turns(tmp_path):
    model, tokenizer = chat_model("qwen3", 0)
    rows = [{"prompt": [ASKED], "completion": completion} for completion in ([FOUR], [CALLING, RESULT, FOUR])]
    config = InducedRewardConfig(**settings(tmp_path, max_steps=1, num_samples=4, chat_template_kwargs=OFF))
    trainer = InducedRewardTrainer(copy.deepcopy(model), config, rows, None, tokenizer)
    trainer.train()
    trainer.save_model()
    call = [[ASKED]] * 2, [row["completion"] for row in rows]
    assert_close(load_reward(tmp_path)(*call), trainer.reward(*call), 1e-3)
    assert len(load_reward(tmp_path).score(*call)[0].credits) == len(tokenizer("Four.").input_ids) + 1


def test_the_commands_take_chat_settings_and_warn_of_plain_text(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = chat_model("qwen3")
    model.save_pretrained("model"), tokenizer.save_pretrained("model")
    (tmp_path / "in.json").write_text(json.dumps([{"prompt": f"Twice {n}?", "completion": "Four."} for n in range(4)]))
    flags = ["--chat", "--chat_template_kwargs", json.dumps(OFF), "--tools", json.dumps([TOOL])]
    main(["score", "in.json", "--model", "model", "-o", "out.jsonl", "--value", "logsumexp", *flags])
    short = (
        "--max_steps 1 --teacher_forcing_steps 0 --max_completion_length 2 --per_device_train_batch_size 2 --use_cpu"
    )
    main(
        [
            "train",
            "--model_name_or_path",
            "model",
            "--dataset_name",
            "in.json",
            "--output_dir",
            "run",
            *short.split(),
            *flags,
        ]
    )
    scored = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    prompt = opening(tokenizer, [says("user", "Twice 0?")], tools=[TOOL], **OFF)
    assert_close(scored["advantages"], plain_log_probs(model, prompt, tokenizer("Four.<|im_end|>").input_ids), 1e-3)
    assert "pass --chat" not in caplog.text
    trained_with = torch.load("run/training_args.bin", weights_only=False)
    assert (trained_with.chat_template_kwargs, trained_with.tools) == (OFF, [TOOL])
    main(["score", "in.json", "--model", "model", "-o", "plain.jsonl"])
    assert caplog.text.count("pass --chat") == 1
