"""The manual's snippets, the examples and the recipes, run with tiny models in place of the real ones."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from stand_in import StandIn
from test_chat_templates import chat_model
from tiny import CHAT, byte_tokenizer, saved, saved_classifier, tiny_model
from tiny_judge import saved_judge
from transformers import Trainer

from trl_induced_reward.cli import main

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if "```python" in page.read_text()]
MODELS = ["google-t5/t5-small", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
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
    saved_judge(folder / "google/flan-t5-base", kind="t5")  # a teacher too
    for seed, name in enumerate(["Qwen/Qwen3-0.6B", "Qwen/Qwen3-1.7B"]):  # their chat template can call tools
        model, tokenizer = chat_model("qwen3", seed)
        saved(model, folder / name, tokenizer)
    saved_classifier(folder / "distilbert/distilbert-base-uncased-finetuned-sst-2-english", byte_tokenizer())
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
            if flags[0] == "train" and "google/flan-t5-base" in flags and "--method" not in flags:
                flags += ["--teacher_rows", "false"]  # its stand-in writes only loops, which are not trained on
            main([*flags, *more.get(flags[0], "").split()])
            assert all(Path(flags[i + 1]).exists() for i, flag in enumerate(flags) if flag in ("-o", "--output_dir"))


def test_the_generated_pages_are_current():
    for name, write in runpy.run_path(str(ROOT / "docs" / "write_pages.py"))["PAGES"].items():
        assert write() == (ROOT / "docs" / name).read_text(encoding="utf-8"), "Run python docs/write_pages.py"
