import subprocess
import sys

import pytest
from command import TRAINING, read, run, write
from tiny import PAIRS, WORDS, flat, tiny_model, word_tokenizer

from trl_induced_reward import RatioReward, load_reward
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.pipeline import experiment
from trl_induced_reward.pipeline.options import parse_options
from trl_induced_reward.pipeline.settings import METHODS

pytestmark = pytest.mark.usefixtures("workplace")


def test_help_imports_nothing_heavy():
    lines = ["import sys, trl_induced_reward.cli as cli", "try: cli.main(['train', '--help'])"]
    code = "\n".join([*lines, "finally: print('torch' in sys.modules)"])
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--max_pairs" in output and output.endswith("False\n")
    assert all(flag in "".join(output.splitlines()[:16]) for flag in ("--max_steps", "--learning_rate", "--use_peft"))


def test_a_run_on_prompts_alone_names_its_stage_and_reports_its_reward(capsys):
    write("prompts.jsonl", [{"prompt": row["prompt"]} for row in read("many.jsonl")])
    run(f"train {TRAINING} --dataset_name prompts.jsonl --model t5 --reward_model llama --reward_reduction sum")
    said, means = capsys.readouterr(), read("out/results.json")["rewards"]["synced"]
    assert "Synced REINFORCE: 2 steps" in said.err and f"from {means['before']:.3f} before training" in said.out
    flags = "--model llama --output_dir own --learning_rate 0.1 --reward_reduction sum"
    run(f"train {TRAINING} --dataset_name prompts.jsonl {flags}")
    own = read("own/results.json")["rewards"]["synced"]
    assert own["before"] == pytest.approx(0, abs=1e-4) and own["after"] < -0.1  # its own greedy outputs score 0


def test_evaluate_a_model_or_predictions(tmp_path):
    run("evaluate many.jsonl --model t5 --task summarization --decoding greedy --max_completion_length 5 -o model.json")
    (tmp_path / "same.txt").write_text("\n".join(read("model.json")["predictions"]) + "\n")
    run("evaluate many.jsonl --predictions same.txt --task summarization -o same.json")
    assert read("same.json") == read("model.json")
    run("evaluate many.jsonl --predictions many.jsonl --task translation -o perfect.json")
    assert read("perfect.json")["scores"]["sacrebleu"] == pytest.approx(100)


@pytest.mark.parametrize(
    "flags",
    [
        "llama --chat --use_peft --lora_target_modules q_proj",
        "t5 --repetition_penalty 1 --contrast_weight 0.2 --mix_pairs",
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
    (tmp_path / "run.yaml").write_text(f"exact_term: {word}\narms:\n  other: {{limit_copying: {word}}}\n")
    assert parse_options(["--config", "run.yaml"]) == {
        "exact_term": meaning,
        "arms": {"other": {"limit_copying": meaning}},
    }


def test_compare_runs_every_method_and_skips_finished_runs_after_an_interruption(tmp_path, monkeypatch):
    trained, run_stage = [], experiment.Experiment._run

    def interrupted_once(self, stage, **arguments):
        trained.append(stage.folder.name)
        if len(trained) == 4:
            raise KeyboardInterrupt
        return run_stage(self, stage, **arguments)

    monkeypatch.setattr(experiment.Experiment, "_run", interrupted_once)
    command = f"compare {TRAINING} --model_name_or_path t5 --methods all --regression_steps 2 --num_samples 8 --seeds 1"
    with pytest.raises(SystemExit):
        run(command)
    run(command)
    assert [name for name in trained if trained.count(name) > 1] == [trained[3]] * 2
    results = read("out/results.json")
    assert {row["name"] for row in results["rows"]} == {"copy the input", "start", *METHODS}
    assert [step for step, _ in results["curves"]["synced"]] == [0, 1, 2] and "gain" in results["rows"][-1]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;" in page and "<svg" in page and "http" not in page


def test_a_run_that_failed_before_saving_does_not_block_the_corrected_command():
    with pytest.raises(SystemExit):
        run(f"train {TRAINING} --model_name_or_path ./t6")
    run(f"train {TRAINING} --model_name_or_path t5 --method self_training")
    assert read("out/results.json")["rows"][-1]["name"] == "self_training"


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
        (f"train {TRAINING}", "model_name_or_path is missing"),
        (f"train {TRAINING} --model_name_or_path t5 --sync_stepz 3", "Did you mean 'sync_steps'"),
        (f"train {TRAINING} --model_name_or_path t5 --discount 3", "discount must be"),
        (f"train {TRAINING} --model_name_or_path t5 --weight_floor 0.2", "a setting of gold"),
        (f"train {TRAINING} --model_name_or_path t5 --reward_model ./nowhere", "no model folder"),
        (f"train {TRAINING} --model_name_or_path t5 --reward_template {{rubric}}", "'rubric'"),
        (f"compare {TRAINING} --model_name_or_path t5 --methods synced ppo", "method must be one of"),
    ],
)
def test_a_mistake_gives_one_line_before_any_training(command, message, capsys, tmp_path):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        run(command)
    [line] = capsys.readouterr().err.splitlines()
    assert stopped.value.code and message in line and not (tmp_path / "out").exists()


def test_one_item_may_stand_for_a_list_in_python(tmp_path):
    options = {**parse_options(TRAINING.split()), "model_name_or_path": "t5", "teacher_forcing_steps": 0}
    runs = experiment.Experiment(**options, decodings="greedy", seeds=1)
    assert (runs.decodings, runs.settings.seeds) == (["greedy"], [1])
    given = {"list": ["llama"], "name": "llama", "path": tmp_path / "llama"}
    listed, *bare = (flat(load_model(runs.train(name, reward_model=value).model)) for name, value in given.items())
    assert all(listed.equal(weights) for weights in bare)
    assert not listed.equal(flat(load_model(runs.train("own").model)))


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


def test_the_command_scores_and_trains_on_a_ratio():
    tiny_model(seed=1).save_pretrained("tuned")
    word_tokenizer().save_pretrained("tuned")
    run("score pairs.jsonl --model tuned --base_model llama -o out.jsonl")
    expected = RatioReward("tuned", "llama")(*([row[name] for row in PAIRS] for name in ("prompt", "completion")))
    assert [row["score"] for row in read("out.jsonl")] == pytest.approx(expected, abs=1e-3)
    run(f"train {TRAINING} --model_name_or_path llama --reward_model tuned --reward_base_model start --logging_steps 1")
    assert {"rewards/ratio/mean", "kl/beta"} < read("out/run.json")["finished"]["history"][0].keys()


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
    assert "rewards/fitted/mean" in read("out/run.json")["finished"]["history"][0]


def test_train_goes_from_demonstrations_to_a_policy(tmp_path):
    flags = TRAINING.replace("--teacher_forcing_steps 2", "--num_samples 8 --logging_steps 1")
    run(f"train {flags} --model_name_or_path t5 --method fitted")
    assert read("out/start/run.json")["finished"]["model"] == "t5" and read("out/reward/fit.json")["held_out_rows"] == 6
    assert {"rewards/fitted/mean", "kl/beta"} < read("out/run.json")["finished"]["history"][0].keys()
    assert not flat(load_model("out")).equal(flat(load_model("t5")))


def test_the_released_flag_that_turns_the_copy_limit_off_still_does():
    assert [parse_options([flag]) for flag in ("--no_limit_copying", "--limit_copying")] == [
        {"limit_copying": False},
        {"limit_copying": True},
    ]
