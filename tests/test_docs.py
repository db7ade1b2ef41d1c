"""The manual's snippets, the examples and the recipes, run with tiny models in place of the real ones."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from stand_in import StandIn
from tiny import CHAT, assert_close, byte_tokenizer, flat, tiny_model
from transformers import Trainer

from trl_induced_reward.cli import main
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.pipeline import Experiment
from trl_induced_reward.storage.formats import read_record

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if "```python" in page.read_text()]
MODELS = ["google-t5/t5-small", "google/flan-t5-small", "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
MODELS += ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M", "runs/quora_reward"]
MODELS += ["distilbert/distilgpt2", "POLICY"]
RECIPES = ROOT / "examples" / "recipes"
SHORT = "--max_steps 2 --teacher_forcing_steps 1 --max_completion_length 4 --max_eval_rows 8 --output_dir out"


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(MODELS):
        kind, tokenizer = "llama" if "t5" not in name and "quora" not in name else "t5", byte_tokenizer()
        tokenizer.chat_template = None if kind == "t5" or "gpt2" in name else CHAT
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
    teachers = [str(folder) for folder in Path("out").glob("start-*")]
    assert len(teachers) == ("penalty" not in flags)
    run = Experiment(**options | {"output_dir": "command"}).train(reward_model=teachers or None)
    assert_close(flat(load_model("out")), flat(load_model(run.model)), 1e-6)


def commands(page):
    blocks = re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", [page for page in MANUAL if commands(page)], ids=lambda path: path.name)
def test_the_commands_run(page):
    """Ours run, briefly and in one process. One that needs public data or an installer must name files that exist."""
    for name in ("answers.tsv", "more_answers.tsv"):
        Path("examples/data", name).write_text("".join(Path("examples/data", name).read_text().splitlines(True)[:7]))
    with StandIn("HuggingFaceTB/SmolLM2-360M-Instruct") as teacher:
        for words in commands(page):
            assert all((ROOT / word).exists() for word in words if word.startswith(("examples/", "tests/")))
            ours = {"induced-reward", "trl_induced_reward"} & set(words)
            if not ours or any(word.startswith("DATA") for word in words):
                continue
            flags = [word.replace("http://localhost:8001", teacher.url) for word in words[words.index(*ours) + 1 :]]
            trains = "--max_steps 1 --max_completion_length 4 --max_eval_rows 2 --per_device_train_batch_size 2"
            stages = " --teacher_forcing_steps 1 --curve_rows 2 --collapse_guard off --max_length 100"
            more = {"fit": f"{trains} --num_samples 4", "train": trains + stages, "compare": trains + stages}
            main([*flags, *more.get(flags[0], "").split()])
            assert all(Path(flags[i + 1]).exists() for i, flag in enumerate(flags) if flag in ("-o", "--output_dir"))


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.name)
def test_each_recipe_and_each_of_its_arms_is_accepted(recipe):
    flags = ["--config", str(recipe), "--dataset_name", "examples/data/paraphrase", "--output_dir", "out"]
    experiment = Experiment.from_command_line(flags)
    assert experiment.check()[2] == Path("out") and experiment.settings.task != "generic"
    for name, arm in experiment.arms.items():
        assert experiment.check(name, **arm)[2] == Path("out", name)


def test_a_benchmark_reports_a_recipe_beside_its_rival(monkeypatch):
    flags = "--methods recipe sequence_credit --seeds 1 2 --dataset_name examples/data/paraphrase --output_dir out"
    flags += " --max_steps 1 --max_completion_length 3 --per_device_train_batch_size 4 --probe_size 1 --max_eval_rows 2"
    monkeypatch.setattr(sys, "argv", ["arms", "--config", str(RECIPES / "multi30k.yaml"), *flags.split()])
    runpy.run_path(str(ROOT / "examples" / "benchmarks" / "arms.py"))
    rows = [row for row in read_record("out/results.json")["rows"] if "gain" in row]
    assert {row["name"]: len(row["scores_by_seed"]) for row in rows} == {"recipe": 2, "sequence_credit": 2}


def test_the_page_of_settings_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "settings_page.py"))["page"]()
    assert page == (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
