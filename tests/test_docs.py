"""The manual's snippets, the examples and the recipes, run with tiny models in place of the real ones."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from tiny import CHAT, assert_close, byte_tokenizer, flat, tiny_model
from transformers import Trainer

from trl_induced_reward.models.loading import load_model
from trl_induced_reward.pipeline import Experiment
from trl_induced_reward.storage import read_record

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
MODELS = ["google-t5/t5-small", "google/flan-t5-small", "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
MODELS += ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M", "runs/quora_reward"]
RECIPES = ROOT / "examples" / "recipes"
SHORT = "--max_steps 2 --teacher_forcing_steps 1 --max_completion_length 4 --output_dir out"


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(MODELS):
        kind, tokenizer = "llama" if "Smol" in name else "t5", byte_tokenizer()
        tokenizer.chat_template = None if kind == "t5" else CHAT
        options = {} if kind == "t5" else {"max_position_embeddings": 1024}
        tiny_model(kind, seed, len(tokenizer), **options).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture(autouse=True)
def stand_ins(tiny_models, tmp_path, monkeypatch):
    """A folder named like a Hub model is loaded in its place."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples" / "data", "examples/data")
    shutil.copytree(tiny_models, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_snippets_run(page, monkeypatch):
    steps, train = [], Trainer.train

    def briefly(trainer, *arguments, **keywords):
        trainer.args.max_steps = 1
        steps.append((output := train(trainer, *arguments, **keywords)).global_step)
        return output

    monkeypatch.setattr(Trainer, "train", briefly)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(code, {"__name__": "snippet"})
    assert len(steps) >= code.count(".train(") and set(steps) <= {1}


@pytest.mark.parametrize("name", ["paraphrase", "summarization"])
def test_each_task_example_trains_both_stages_and_leaves_its_scores(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *SHORT.split()])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    results = read_record("out/results.json")
    assert results["task"] == name and results["metric"] in results["rows"][-1]["scores"]
    base, sft, trained = (flat(load_model(folder)) for folder in ("google-t5/t5-small", "out/start", "out"))
    assert not base.equal(sft) and not sft.equal(trained)


@pytest.mark.parametrize(
    "flags", ["", "--use_peft --max_pairs 9 --eval_strategy steps", "--copy_penalty 9 --copy_ngram 1"]
)
def test_the_paraphrase_example_trains_what_the_command_does(flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["paraphrase", *SHORT.split(), *flags.split(), "--decodings", "greedy"])
    options = runpy.run_path(str(ROOT / "examples" / "paraphrase.py"))["experiment"].options
    run = Experiment(**options | {"output_dir": "command"}).train()
    assert_close(flat(load_model("out")), flat(load_model(run.model)), 1e-6)


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.name)
def test_each_recipe_and_each_of_its_arms_is_accepted(recipe):
    flags = ["--config", str(recipe), "--dataset_name", "examples/data/paraphrase", "--output_dir", "out"]
    experiment = Experiment.from_command_line(flags)
    assert experiment.check()[2] == Path("out") and experiment.settings.task != "generic"
    for name, arm in experiment.arms.items():
        assert experiment.check(name, **arm)[2] == Path("out", name)


@pytest.mark.parametrize(
    ("script", "recipe", "flags", "rivals"),
    [
        ("arms", "multi30k", "--methods recipe sequence_credit --seeds 1 2", {"sequence_credit": 2}),
        ("rloo", "chat", "", {"rloo": 1}),
    ],
)
def test_a_benchmark_reports_a_recipe_beside_its_rival(script, recipe, flags, rivals, monkeypatch):
    flags += " --dataset_name examples/data/paraphrase --output_dir out --max_steps 1 --max_completion_length 3"
    flags += " --per_device_train_batch_size 4 --probe_size 1 --max_eval_rows 2"
    monkeypatch.setattr(sys, "argv", [script, "--config", str(RECIPES / f"{recipe}.yaml"), *flags.split()])
    runpy.run_path(str(ROOT / "examples" / "benchmarks" / f"{script}.py"))
    seeds = {
        row["name"]: len(row["scores_by_seed"]) for row in read_record("out/results.json")["rows"] if "gain" in row
    }
    assert seeds == {"recipe": max(rivals.values()), **rivals}


def test_the_page_of_settings_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "settings_page.py"))["page"]()
    assert page == (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
