"""The task examples and the recipes, run with tiny models in place of the real ones."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
from command import read, run
from stand_in import StandIn
from tiny import CHAT, assert_close, byte_tokenizer, flat, saved, saved_classifier, tiny_model

from trl_induced_reward.models.loading import load_model
from trl_induced_reward.pipeline import Experiment

EXAMPLES = Path(__file__).parents[1] / "examples"
RECIPES = EXAMPLES / "recipes"
ENCODER_DECODERS = ["google-t5/t5-small", "google-t5/t5-base", "google/flan-t5-small", "google/flan-t5-base"]
CHAT_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
CHAT_MODELS += [f"Qwen/Qwen3-{size}" for size in ("1.7B", "8B", "32B")]
SHORT = "--max_steps 2 --max_completion_length 4 --per_device_train_batch_size 4 --output_dir out --disable_tqdm true"


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("models"), byte_tokenizer()
    for seed, name in enumerate([*ENCODER_DECODERS, "runs/quora_reward"]):
        saved(tiny_model("t5", seed, len(tokenizer), num_layers=1, num_decoder_layers=1), folder / name, tokenizer)
    tokenizer.chat_template = CHAT
    for seed, name in enumerate(CHAT_MODELS):
        saved(tiny_model("qwen3", seed, len(tokenizer)), folder / name, tokenizer)
    (folder / "sample").mkdir()
    for path in (EXAMPLES / "data" / "paraphrase").iterdir():
        (folder / "sample" / path.name).write_text("".join(path.read_text().splitlines(True)[:8]))
    return folder


@pytest.fixture(autouse=True)
def stand_ins(tiny_models, tmp_path, monkeypatch):
    """A folder named like a Hub model is loaded in its place."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_models, ".", dirs_exist_ok=True)


def run_script(name, flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *flags.split()])
    return runpy.run_path(str(EXAMPLES / name))


@pytest.mark.slow
def test_the_paraphrase_example_runs_without_a_teacher_and_compares_with_copying(monkeypatch, capsys):
    Path("prompts.txt").write_text("The cat sleeps.\nA dog runs.\nThe sun rose.\n")
    flags = f"{SHORT} --dataset_name sample --teacher none --unlabeled_dataset_name prompts.txt"
    found = run_script("paraphrase.py", flags, monkeypatch)
    printed = capsys.readouterr().out
    assert "and 3 prompts without" in printed and not Path("out/teacher").exists()
    assert found["not_copied"](["The cat sleeps."] * 2, ["the cat sleeps", "A cat is asleep."]) == [0, 1]
    assert "own" in found["trainer"].rewards.kinds
    assert ("no better than copying" in printed) == (found["end"]["ibleu4"] <= found["copying"]["ibleu4"])
    assert f"Copying the input   {found['copying']['ibleu4']:6.1f}    100%" in printed


@pytest.mark.slow
def test_the_classifier_example_scores_held_out_prompts(monkeypatch, capsys):
    flags = f"{SHORT} --model_name_or_path {CHAT_MODELS[0]} --classifier {saved_classifier('sst', byte_tokenizer())}"
    found = run_script("classifier.py", flags, monkeypatch)
    assert f"After training, the classifier passes {found['passed']} of 64" in capsys.readouterr().out
    assert not {row["prompt"] for row in found["rows"]} & set(found["prompts"])


@pytest.mark.slow
def test_the_paraphrase_example_fine_tunes_as_the_command_does(monkeypatch, capsys):
    run_script("paraphrase.py", f"{SHORT} --dataset_name sample --max_pairs 4", monkeypatch)
    assert "4 pairs are for fine-tuning, and 8 prompts" in capsys.readouterr().out
    flags = f"{SHORT} --dataset_name sample --max_pairs 4 --learning_rate 5e-4 --output_dir command"
    flags += " --teacher_forcing_batch_size 8 --teacher_forcing_learning_rate 3e-4 --reward_model out/teacher"
    run(f"train --model google-t5/t5-small {flags} --template", "paraphrase: {prompt}")
    assert_close(flat(load_model("out/start")), flat(load_model("command/start")), 1e-6)
    assert not flat(load_model("out")).equal(flat(load_model("out/start")))
    assert not flat(load_model("out/teacher")).equal(flat(load_model("google/flan-t5-base")))
    with pytest.raises(SystemExit, match="holds an earlier run"):
        run_script("paraphrase.py", SHORT, monkeypatch)


@pytest.mark.slow
def test_the_summarization_example_trains_both_stages_and_leaves_its_scores(monkeypatch):
    run_script("summarization.py", f"{SHORT} --teacher_forcing_steps 1 --max_length 64", monkeypatch)
    assert "rouge2" in read("out/results.json")["rows"][-1]["scores"]
    base, sft, trained = (flat(load_model(folder)) for folder in ("google-t5/t5-small", "out/start", "out"))
    assert not base.equal(sft) and not sft.equal(trained)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "result"), [("1.7b", "out"), ("8b", "out/merged")])
def test_the_recipes_for_real_sizes_train_on_prompts_alone(size, result):
    command = f"train --config {RECIPES}/qwen3_{size}.yaml --dataset_name sample/unlabeled.jsonl {SHORT}"
    with StandIn("Qwen/Qwen3-32B") as teacher:
        run(f"{command} --reward_model {teacher.url}" if size == "8b" else command)
    assert not flat(load_model(result)).equal(flat(load_model(f"Qwen/Qwen3-{size.upper()}")))
    assert read("out/results.json")["rewards"]["synced"].keys() == {"before", "after"}


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.name)
def test_each_recipe_and_each_of_its_arms_is_accepted(recipe):
    experiment = Experiment.from_command_line(f"--config {recipe} --dataset_name sample --output_dir out".split())
    assert experiment.check()[2] == Path("out")
    for name, arm in experiment.arms.items():
        assert experiment.check(name, **arm)[2] == Path("out", name)


@pytest.mark.slow
def test_a_benchmark_reports_a_recipe_beside_its_rival(monkeypatch):
    flags = f"--config {RECIPES}/multi30k.yaml --methods recipe sequence_credit --seeds 1 2 --dataset_name sample"
    run_script("benchmarks/arms.py", f"{flags} {SHORT} --max_steps 1", monkeypatch)
    rows = [row for row in read("out/results.json")["rows"] if "gain" in row]
    assert {row["name"]: len(row["scores_by_seed"]) for row in rows} == {"recipe": 2, "sequence_credit": 2}
