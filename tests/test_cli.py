import os
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from command import TRAINING, optimizer_steps, read, refusal, run, write
from datasets import Dataset, DatasetDict
from test_distributed import DDP, free_port
from tiny import CHAT, PAIRS, STOP, WORDS, assert_close, flat, plain_logits, saved, settings, tiny_model, word_tokenizer
from tiny_judge import saved_judge
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from trl_induced_reward import (
    InducedRewardModel,
    RatioReward,
    RoutedReward,
    SyncedReinforceConfig,
    SyncedReinforceTrainer,
    load_reward,
)
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.pipeline import configs, experiment, first_stage, generate_texts, split_dataset
from trl_induced_reward.pipeline.folders import Run
from trl_induced_reward.pipeline.options import parse_options
from trl_induced_reward.pipeline.settings import METHODS
from trl_induced_reward.pipeline.splits import joined

pytestmark = pytest.mark.usefixtures("workplace")


def logged():
    return {name for entry in read("out/run.json")["finished"]["history"] for name in entry}


def test_help_imports_nothing_heavy():
    lines = ["import sys, trl_induced_reward.cli as cli", "try: cli.main(['train', '--help'])"]
    code = "\n".join([*lines, "finally: print('torch' in sys.modules)"])
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--max_pairs" in output and output.endswith("False\n")
    assert all(flag in "".join(output.splitlines()[:17]) for flag in ("--max_steps", "--learning_rate", "--use_peft"))


@pytest.mark.slow
def test_a_run_on_prompts_alone_reports_its_reward(capsys):
    write("prompts.jsonl", [{"prompt": row["prompt"]} for row in read("many.jsonl")])
    run(f"train {TRAINING} --dataset_name prompts.jsonl --model t5 --reward_model llama --reward_reduction sum")
    said, means = capsys.readouterr(), read("out/results.json")["rewards"]["synced"]
    assert f"from {means['before']:.3f} before training" in said.out
    flags = "--model llama --output_dir own --learning_rate 0.1 --reward_reduction sum --whole_output false"
    run(f"train {TRAINING} --dataset_name prompts.jsonl {flags}")
    own = read("own/results.json")["rewards"]["synced"]
    assert own["before"] == pytest.approx(0, abs=1e-4) and own["after"] < -0.1  # its own greedy outputs score 0


def test_evaluate_a_model_or_predictions(tmp_path):
    run("evaluate many.jsonl --model t5 --task summarization --decoding greedy --max_completion_length 5 -o model.json")
    (tmp_path / "same.txt").write_text("\n".join(read("model.json")["predictions"]) + "\n")
    run("evaluate many.jsonl --predictions same.txt --task summarization -o same.json")
    assert read("same.json")["scores"] == read("model.json")["scores"]
    run("evaluate many.jsonl --predictions many.jsonl --task translation -o perfect.json")
    assert read("perfect.json")["scores"]["sacrebleu"] == pytest.approx(100)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "llama --chat --use_peft --lora_target_modules q_proj",
        "t5 --repetition_weight 1 --contrast_weight 0.2 --mix_pairs",
    ],
)
def test_train_from_yaml_and_flags(flags, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(
        "learning_rate: 1e-2\nsync_steps: 7\nmax_steps: 9\ncopy_penalty: 1\nsave_strategy: no\ndecodings: top_k=2\n"
    )
    run(f"train --config run.yaml {TRAINING} --model_name_or_path {flags}")
    results = read("out/results.json")
    assert [row["name"] for row in results["rows"]] == ["copy the input", "start", "synced"]
    assert [results["settings"][name] for name in ("learning_rate", "sync_steps", "max_steps")] == [0.01, 7, 2]
    assert results["evaluated_rows"] == 6 and not flat(load_model("out")).equal(flat(load_model("out/start")))

    with pytest.raises(SystemExit):
        run(f"train --config run.yaml {TRAINING} --model_name_or_path {flags} --sync_steps 3")
    assert "sync_steps was 7 and is now 3" in capsys.readouterr().err and read("out/results.json") == results
    run(f"train --config run.yaml {TRAINING} --model_name_or_path {flags} --sync_steps 3 --overwrite")
    assert read("out/results.json")["settings"]["sync_steps"] == 3


@pytest.mark.parametrize(("word", "meaning"), [("false", False), ("off", False), ("'No'", False), ("true", True)])
def test_a_yaml_file_switches_settings_that_are_on_by_default(word, meaning, tmp_path):
    (tmp_path / "run.yaml").write_text(f"exact_term: {word}\narms:\n  other: {{disable_dropout: {word}}}\n")
    assert parse_options(["--config=run.yaml"]) == {
        "exact_term": meaning,
        "arms": {"other": {"disable_dropout": meaning}},
    }


@pytest.mark.slow
def test_compare_runs_every_method_and_skips_finished_runs_after_an_interruption(tmp_path):
    command = f"compare {TRAINING} --model t5 --methods all --regression_steps 2 --num_samples 8 --seeds 1"
    command += " --per_device_train_batch_size 16"
    with optimizer_steps(interrupt_at=7), pytest.raises(SystemExit):
        run(command)
    weights = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/*/model.safetensors")}
    run(command)
    assert len(weights) == 3 and all(path.stat().st_mtime_ns == time for path, time in weights.items())
    assert not list(tmp_path.glob("out/*/checkpoint-*"))
    results = read("out/results.json")
    assert {row["name"] for row in results["rows"]} == {"copy the input", "start", *METHODS}
    assert [step for step, _ in results["curves"]["synced"]] == [0, 1, 2] and "gain" in results["rows"][-1]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;" in page and "<svg" in page and "http" not in page


def test_compare_reports_on_other_rows_than_those_that_chose_its_checkpoints(monkeypatch, capsys):
    chose, trainer = set(), configs.TRAINERS["teacher_forcing"]

    class Watched(trainer):
        def __init__(self, *arguments, eval_dataset=None, **named):
            chose.update(row["prompt"] for row in eval_dataset)
            super().__init__(*arguments, eval_dataset=eval_dataset, **named)

    monkeypatch.setitem(configs.TRAINERS, "teacher_forcing", Watched)
    run(command := f"compare {TRAINING} --model llama --teacher_forcing_steps 0 --methods teacher_forcing")
    reported = set(read("out/results.json")["prompts"])
    assert len(chose) == len(reported) == 3 and not chose & reported and "too high" not in capsys.readouterr().out
    run(f"{command} --eval_split validation")
    assert set(read("out/results.json")["prompts"]) == chose and "too high" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_that_failed_before_saving_does_not_block_the_corrected_command():
    with pytest.raises(SystemExit):
        run(f"train {TRAINING} --model_name_or_path ./t6")
    run(f"train {TRAINING} --model_name_or_path t5 --method self_training")
    assert read("out/results.json")["rows"][-1]["name"] == "self_training"


@pytest.mark.slow
def test_train_warns_of_evaluation_prompts_in_the_training_data(tmp_path, caplog):
    (tmp_path / "splits").mkdir()
    write("splits/train.jsonl", PAIRS)
    write("splits/test.jsonl", [{"prompt": "A b C", "completion": "d"}, {"prompt": "i i i", "completion": "d"}])
    run(f"train {TRAINING} --dataset_name splits --model_name_or_path t5 --method gold_p --validation_fraction 0")
    assert "1 of 2 test prompts occur in the training data" in caplog.text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit --model_name_or_path t5 --dataset_name many.jsonl --output_dir out --sync_steps 2", "fit does not use"),
        (f"train {TRAINING} --model_name_or_path t5 --reward_base_model start", "Name reward_model"),
        ("evaluate pairs.jsonl --predictions many.jsonl", "30 predictions for 8"),
        (f"train {TRAINING} --config", "--config needs a YAML file"),
        (f"train {TRAINING}", "model_name_or_path is missing"),
        (f"train {TRAINING} --model_name_or_path t5 --sync_stepz 3", "Did you mean 'sync_steps'"),
        (f"train {TRAINING} --model_name_or_path t5 --discount 3", "discount must be"),
        (f"train {TRAINING} --model_name_or_path t5 --weight_floor 0.2", "a setting of gold"),
        (f"train {TRAINING} --model_name_or_path t5 --reward_model ./nowhere", "no model folder"),
        (f"train {TRAINING} --model_name_or_path t5 --reward_template {{rubric}}", "'rubric'"),
        (f"train {TRAINING} --model t5 --repetition_penalty 1", "'repetition_weight'"),
        (f"train {TRAINING} --model t5 --merge_adapter", "needs use_peft"),
        (f"train {TRAINING} --model t5 --question Polite?", "one reward_model"),
        (f"train {TRAINING} --model t5 --reward_model llama --question {{topic}}?", "reads 'topic'"),
        (f"compare {TRAINING} --model_name_or_path t5 --methods synced ppo", "method must be one of"),
    ],
)
def test_a_mistake_gives_one_line_before_any_training(command, message, capsys, tmp_path):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        run(command)
    [line] = capsys.readouterr().err.splitlines()
    assert stopped.value.code and message in line and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_one_item_may_stand_for_a_list_in_python(tmp_path):
    options = {**parse_options(TRAINING.split()), "model_name_or_path": "t5", "teacher_forcing_steps": 0}
    runs = experiment.Experiment(**options, decodings="greedy", seeds=1)
    assert (runs.decodings, runs.settings.seeds) == (["greedy"], [1])
    given = {"list": ["llama"], "name": "llama", "path": tmp_path / "llama"}
    listed, *bare = (flat(load_model(runs.train(name, reward_model=value).model)) for name, value in given.items())
    assert all(listed.equal(weights) for weights in bare)
    assert not listed.equal(flat(load_model(runs.train("own").model)))


@pytest.mark.slow
@pytest.mark.parametrize("first_steps", [0, 2])
def test_a_run_is_trained_and_scored_with_its_own_overrides(first_steps, tmp_path):
    options = {**parse_options(TRAINING.split()), "model_name_or_path": "llama", "teacher_forcing_steps": first_steps}
    own = {"template": "g h {prompt}", "use_peft": True, "max_completion_length": 3}
    shared, alone = experiment.Experiment(**options), experiment.Experiment(**options | own | {"output_dir": "alone"})
    usual, overridden, expected = shared.train("usual"), shared.train("x", **own), alone.train()
    assert (tmp_path / "out" / "x" / "adapter_config.json").is_file() and not (
        usual.folder / "adapter_config.json"
    ).exists()
    assert flat(load_model(overridden.model)).equal(flat(load_model(expected.model)))
    assert shared.predictions(overridden) == alone.predictions(expected) != shared.predictions(usual)
    assert experiment.Experiment(**options).losses(shared.train("x", **own)) == alone.losses(expected)
    with pytest.raises(ValueError, match="share dataset_name"):
        shared.train("y", dataset_name="pairs.jsonl")


@pytest.mark.slow
def test_the_command_scores_and_trains_on_a_ratio():
    tiny_model(seed=1).save_pretrained("tuned")
    word_tokenizer().save_pretrained("tuned")
    run("score pairs.jsonl --model tuned --base_model llama -o out.jsonl")
    expected = RatioReward("tuned", "llama")(*([row[name] for row in PAIRS] for name in ("prompt", "completion")))
    assert [row["score"] for row in read("out.jsonl")] == pytest.approx(expected, abs=1e-3)
    run(f"train {TRAINING} --model_name_or_path llama --reward_model tuned --reward_base_model start --logging_steps 1")
    assert {"rewards/ratio/mean", "kl/completion"} < logged()


@pytest.mark.slow
def test_fit_reads_demonstrations_beside_pairs_and_its_reward_serves_the_other_commands(capsys, tmp_path):
    rows = [f"{a} {b},d e f,," for a in WORDS[:6] for b in WORDS[:5]] + ["g,,d e,a a", "h,,d f,b"]
    (tmp_path / "mixed.csv").write_text("\n".join(["Prompt,Completion,Chosen,Rejected", *rows]))
    command = "fit --model_name_or_path llama --dataset_name mixed.csv --output_dir fitted --validation_fraction 0.3"
    command += " --num_samples 32 --learning_rate 1e-2 --disable_tqdm true"
    run(command)
    first, report = capsys.readouterr().out, read("fitted/fit.json")
    assert "The reward has learned something" in first and report["held_out_rows"] == 10
    run(command)
    assert capsys.readouterr().out.strip() in first
    with pytest.raises(SystemExit):
        run(f"{command} --num_samples 16")
    run("score pairs.jsonl --model fitted -o out.jsonl")
    assert read("out.jsonl")[0]["score"] == pytest.approx(load_reward("fitted")(["a b c"], ["d e"])[0], abs=1e-3)
    run("show pairs.jsonl --model fitted -o page.html")
    run(
        f"train {TRAINING} --model_name_or_path llama --teacher_forcing_steps 0 --reward_model fitted --logging_steps 1"
    )
    assert "rewards/fitted/mean" in logged()


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["", "--use_peft"])
def test_train_goes_from_demonstrations_to_a_policy_and_says_when_rl_added_nothing(adapter, capsys, tmp_path):
    flags = TRAINING.replace("--teacher_forcing_steps 2", "--num_samples 8 --learning_rate 0")
    run(f"train {flags} --model t5 --method fitted --template", "g {prompt}", *adapter.split())
    assert "By its reward, fitted added nothing measurable to fine-tuning alone" in capsys.readouterr().out
    assert "rewards/fitted/mean" in logged() and not list(tmp_path.glob("out/reward/checkpoint-*"))
    tuned, results = flat(load_model("out/reward")), read("out/results.json")
    assert flat(load_model("out")).equal(tuned) and not tuned.equal(flat(load_model("t5")))
    rows = [{"prompt": text} for text in results["prompts"]]
    assert results["rows"][1]["outputs"] == generate_texts("out/reward", rows, "greedy", 6, template="g {prompt}")

    # A saved reward brings its fine-tuned model and its template.
    flags = flags.replace("--num_samples 8 --learning_rate 0", "--learning_rate 0.01 --output_dir more")
    run(f"train {flags} --reward_model out/reward")
    more = read("more/results.json")
    assert more["rows"][1]["outputs"] == results["rows"][1]["outputs"] and more["start_is_fine_tuned"]
    before, after = more["samples"]["synced"]["reward"]
    assert before == pytest.approx(results["samples"]["fitted"]["reward"][0]) and after != before
    assert more["samples"]["synced"]["gain"]["value"] == pytest.approx(after - before)


def test_train_loads_each_model_once_and_draws_its_curves(monkeypatch, tmp_path):
    loaded, load = [], PreTrainedModel.from_pretrained.__func__
    counted = classmethod(
        lambda kind, name, *more, **named: loaded.append(str(name)) or load(kind, name, *more, **named)
    )
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", counted)
    run(f"train {TRAINING} --model t5 --reward_model llama --beta 0.1 --decodings greedy top_k=2")
    assert loaded == ["llama", "t5", "out/start"]  # the teacher comes first, so that a mistake in it costs nothing

    results, page = read("out/results.json"), (tmp_path / "out" / "report.html").read_text()
    for row, folder in zip(results["rows"][1:3], ("out/start", "out"), strict=True):
        assert row["outputs"] == generate_texts(folder, [{"prompt": text} for text in results["prompts"]], "greedy", 6)
    steps = [entry for entry in read("out/run.json")["finished"]["history"] if "loss" in entry]
    for key in ("reward", "kl", "completions/mean_length"):
        assert results["logs"]["synced"][key] == [[entry["step"], entry[key]] for entry in steps] != []
    assert all(title in page for title in ("Validation BLEU4", "Reward of the", "KL from", "Tokens in a sample"))


@pytest.mark.parametrize(
    ("flags", "steps"), [("llama", 0), ("llama --teacher_forcing_learning_rate 0.1", 50), ("t5", 50)]
)
def test_a_chat_model_is_fine_tuned_first_only_when_asked(flags, steps, monkeypatch):
    trained = []
    monkeypatch.setattr(
        first_stage, "train_and_save", lambda trainer, _: trained.append(trainer.args) or Run("", Path())
    )
    runs = experiment.Experiment.from_command_line(
        f"--dataset_name many.jsonl --output_dir out --model {flags}".split()
    )
    runs.start()
    assert sum(config.max_steps for config in trained) == steps
    assert len(runs.data.unlabeled) == (13 if steps else 27)  # without a first stage, no prompt is kept for it


@pytest.mark.slow
def test_a_merged_model_computes_as_its_adapter_and_follows_an_extension():
    command = f"train {TRAINING} --model llama --chat --use_peft --learning_rate 0.1"
    run(command)
    for more in ("--merge_adapter", "--merge_adapter --max_steps 4"):
        run(f"{command} {more}")
        merged, adapter = AutoModelForCausalLM.from_pretrained("out/merged"), load_model("out").eval()
        logits = [plain_logits(model, (3, 4), (5, 6)) for model in (merged, adapter, load_model("llama"))]
        assert_close(logits[0], logits[1])
        assert (logits[0] - logits[2]).abs().max() > 0.1 and not Path("out/merged/adapter_config.json").exists()
    assert AutoTokenizer.from_pretrained("out/merged").chat_template == CHAT
    run(f"{command} --max_steps 6")
    assert not Path("out/merged").exists()  # it would have been the earlier model's


def counting_model(words, positions, last=None):
    """After each of its words it says the next, and after the last one it stops, or else says `last`."""
    size = 3 + len(words)
    shape = {"hidden_size": size, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny_model(vocab_size=size, max_position_embeddings=positions, tie_word_embeddings=False, **shape)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data[:] = layer.mlp.down_proj.weight.data[:] = 0
    following = [*range(1, size), STOP if last is None else 3 + words.index(last)]
    model.model.embed_tokens.weight.data, model.lm_head.weight.data = torch.eye(size), torch.eye(size)[following].T
    saved(model, "counting", word_tokenizer(words))


@pytest.mark.parametrize(
    ("positions", "last", "flags", "lengths", "cut"),
    [
        (512, None, "", [299, 9, 199], []),
        (512, None, "--max_completion_length 20", [20, 9, 20], [1, 3]),
        (256, None, "", [255, 9, 156], [1, 3]),  # the model's limit, less the prompt
        (512, "w295", "", [511, 64, 412], [1, 2, 3]),  # the second is plainly a loop, and is given up
    ],
)
def test_outputs_run_to_their_end_or_are_marked(positions, last, flags, lengths, cut, capsys):
    counting_model(words := [f"w{i}" for i in range(300)], positions, last)
    write("in.jsonl", [{"prompt": text, "completion": "w1"} for text in ("w0", "w290", " ".join(words[1:101]))])
    run(f"evaluate in.jsonl --model counting -o out.json {flags}")
    found = read("out.json")
    assert [len(text.split()) for text in found["predictions"]] == lengths and found["cut_rows"] == cut
    assert ("cut " in capsys.readouterr().out) == bool(cut)


def test_evaluate_marks_a_row_whose_prompt_was_cut_and_scores_rows_with_a_false_label():
    counting_model(words := [f"w{i}" for i in range(61)], positions=32)
    rows = [("w58", "w59 w60", True), (" ".join(words[:59]), "w59 w60", True), ("w58", "w1", False)]
    write("in.jsonl", [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in rows])
    run("evaluate in.jsonl --model counting -o out.json")
    assert read("out.json")["cut_rows"] == [2] and read("out.json")["scores"]["rougeL"] == pytest.approx(200 / 3)


def test_a_table_says_which_rows_it_covers(capsys, tmp_path):
    (tmp_path / "splits").mkdir()
    write("splits/train.jsonl", PAIRS)
    write("splits/test.jsonl", [{"prompt": f"i {word}", "completion": "d", "label": word == "a"} for word in "abcd"])
    flags = "--method teacher_forcing --teacher_forcing_steps 0 --max_completion_length 1 --max_eval_rows 3"
    run(f"train {TRAINING} --dataset_name splits --model t5 {flags}")
    printed, start = capsys.readouterr().out, read("out/results.json")["rows"][1]
    assert "the first 3 of the 4 rows" in printed and "Cut %" in printed
    assert start["cut_rows"] == [number for number, text in enumerate(start["outputs"], 1) if text] != []
    assert "teacher_forcing added nothing measurable to the initial model" in printed


@pytest.fixture
def given_rewards(monkeypatch):
    """The rewards and the first row of each synced trainer that the command builds."""
    seen = []

    class Watched(SyncedReinforceTrainer):
        def __init__(self, model, **arguments):
            seen.append((arguments["reward_funcs"][0], arguments["train_dataset"][0]))
            super().__init__(model, **arguments)

    monkeypatch.setitem(configs.TRAINERS, "synced", Watched)
    return seen


@pytest.mark.slow
def test_train_asks_a_judge_and_notices_a_changed_rubric(given_rewards, capsys, tmp_path):
    judge = saved_judge("judge")[0]
    (tmp_path / "rubric.yaml").write_text("'Does it agree with {reference}?': 2\nIs it long?: -1\n")
    run(command := f"train {TRAINING} --model t5 --reward_model {judge} --question Polite? --rubric rubric.yaml")
    [(reward, row)] = given_rewards
    assert reward.questions == {"Polite?": 1, "Does it agree with {reference}?": 2, "Is it long?": -1}
    assert "completion" in row and not flat(load_model("out")).equal(flat(load_model("out/start")))
    (tmp_path / "rubric.yaml").write_text("Is it long?: 1\n")
    assert "its questions was" in refusal(command, capsys)


@pytest.mark.slow
def test_routes_train_as_the_routed_reward_does(capsys, tmp_path):
    saved(tiny_model(seed=1), "one")
    saved(tiny_model(seed=2), "two")
    write(
        "routed.jsonl", [{"prompt": row["prompt"], "domain": "xy"[i % 2]} for i, row in enumerate(read("many.jsonl"))]
    )
    file = "route_column: domain\nroutes:\n  x: one\n  y: [one, {reward_model: two, reward_template: 'g {prompt}'}]\n"
    flags = f"{TRAINING} --model llama --dataset_name routed.jsonl --learning_rate 0.01 --config run.yaml"
    (tmp_path / "run.yaml").write_text(file.replace("y:", "z:"))
    assert "domain 'y', for which there is no route" in refusal(f"train {flags}", capsys)
    (tmp_path / "run.yaml").write_text(file)
    run(f"train {flags}")

    routes = {
        "x": InducedRewardModel("one"),
        "y": [InducedRewardModel("one"), InducedRewardModel("two", template="g {prompt}")],
    }
    rows = split_dataset("routed.jsonl", validation_fraction=0.2).unlabeled
    trainer = SyncedReinforceTrainer(
        "llama", RoutedReward(routes, column="domain"), SyncedReinforceConfig(**settings("plain")), rows
    )
    trainer.train()
    assert_close(flat(load_model("out")), flat(trainer.model))


@pytest.mark.slow
def test_arrow_data_is_split_without_being_copied():
    rows = [{"question": f"q {i}", "answer": f"{i} " + "x" * 8000} for i in range(2000)]
    DatasetDict(train=Dataset.from_list(rows)).save_to_disk("saved")
    split_dataset("saved")  # converts it into the cache
    tracemalloc.start()
    splits = split_dataset("saved", validation_fraction=0.001, chat=True)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2000 * 8000 / 10 and len(splits.pairs) + len(splits.unlabeled) + len(splits.validation) == 2000
    some = joined(splits.pairs.take(2), splits.validation)
    assert some[3]["prompt"][0]["role"] == "user" and list(splits.unlabeled[0]) == ["prompt"]


@pytest.mark.slow
def test_two_processes_train_and_report_what_one_does():
    command = f"train {TRAINING} --model llama --reward_model t5 --teacher_forcing_steps 0 --use_peft --merge_adapter"
    command += " --learning_rate 0.01 --lora_dropout 0"
    launch = (
        f"-m accelerate.commands.launch --config_file {DDP} --main_process_port {free_port()} -m trl_induced_reward"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    words = f"{launch} {command} --per_device_train_batch_size 2 --output_dir two".split()
    done = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and done.stdout.count("Wrote results.json") == 1, done.stderr
    run(command)
    assert_close(flat(load_model("two/merged")), flat(load_model("out/merged")), 1e-3)
    assert read("two/results.json")["rows"][-1]["scores"] == read("out/results.json")["rows"][-1]["scores"]
    assert not list(Path("two").rglob("*.lock"))


@pytest.mark.slow
def test_a_length_target_comes_from_the_training_pairs():
    run(f"train {TRAINING} --model t5 --target_length references --probe_steps 1 --logging_steps 1 --save_steps 2")
    states = [read(str(path)) for path in Path("out").rglob("trainer_state.json")]
    assert {entry.get("length/target") for state in states for entry in state["log_history"]} == {None, 6}
