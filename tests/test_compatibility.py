"""The two promises: programs keep working, and stored files keep opening."""

import dataclasses
import inspect
import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from safetensors.torch import load_file
from stored.write import CALL, trainer_from
from tiny import assert_close, flat
from transformers import Trainer, TrainingArguments

import trl_induced_reward
from trl_induced_reward import TeacherForcingConfig, evaluation, load_reward, pipeline
from trl_induced_reward.cli.arguments import build_parser
from trl_induced_reward.evaluation.report import html_report, markdown_table
from trl_induced_reward.pipeline.settings import RunSettings
from trl_induced_reward.storage.formats import read_record
from trl_induced_reward.trl_internals import SUPPORTED_TRL

ROOT = Path(__file__).parents[1]
STORED = sorted((ROOT / "tests" / "stored").glob("format_*"))
INTERNAL = (
    "as_scorer",
    "variant",
    "collect",
    "loss",
    "select",
    "spread",
    "scaled",
    "check",
    "fill",
    "readable_model",
)  # how the package's own parts meet


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("trl_induced_reward")


def interface():
    for module in (trl_induced_reward, evaluation, pipeline):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) and issubclass(value, TrainingArguments):
                inherited = {field.name for field in dataclasses.fields(TrainingArguments)}
                if value is not TeacherForcingConfig:  # whose settings every config has
                    inherited |= {field.name for field in dataclasses.fields(TeacherForcingConfig)}
                yield from (f"{name}.{f.name}" for f in dataclasses.fields(value) if f.name not in inherited)
            elif name not in ("DenseReward", "Sampler", "View"):
                yield f"{name}{signature(value)}"
            for method, member in inspect.getmembers(value, callable) if inspect.isclass(value) else ():
                own = (
                    is_ours(member)
                    and not inspect.isclass(member)
                    and not hasattr(Trainer, method)
                    and method not in INTERNAL
                )
                if not method.startswith("_") and (own or name == "Experiment"):
                    yield f"{name}.{method}{signature(member)}"
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        yield from (f"induced-reward {command} {flag}" for flag in parser._option_string_actions)
    yield from (f"induced-reward train --{field.name}" for field in dataclasses.fields(RunSettings))


def is_shown(line, manual):
    """The reference renders whole signatures. A method, a setting or a flag must be named on some page."""
    name = re.split(r"[.\s]", line.partition("(")[0])[-1].lstrip("-")
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", manual) is not None


def shown_interface():
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
    manual = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    return sorted(line for line in interface() if is_shown(line, manual))


def test_the_public_names_and_signatures_are_those_listed():
    """Add new lines to the list. A line may change only so that every existing call keeps working."""
    listed = set((ROOT / "tests" / "public_interface.txt").read_text().splitlines())
    assert not listed - set(interface()), "These are promised, even if no page shows them now."
    assert not set(shown_interface()) - listed


@pytest.mark.parametrize("folder", STORED, ids=lambda path: path.name)
def test_what_a_release_stored_still_opens(folder, tmp_path, caplog):
    expected = load_file(folder / "expected.safetensors")
    assert_close(load_reward(folder / "reward")(**CALL), expected["scores"])
    trainer = trainer_from(folder / "reward" / "part-0", tmp_path)
    trainer.train(folder / "checkpoint-4")
    if folder.name == "format_1":  # its run had the copy limit, so its later weights cannot be reached
        assert trainer.state.global_step == 6 and caplog.text.count("copy limit") == 1
        assert (flat(trainer.model) - expected["weights"]).abs().max() < 0.01
    else:
        assert_close(flat(trainer.model), expected["weights"])
    results = read_record(folder / "results.json")
    assert "synced" in markdown_table(results) and "synced" in html_report(results)


@pytest.mark.parametrize(
    ("reward", "weight", "target", "beta", "cap"),
    [
        ("RatioReward", 1.0, 6.0, 0.5, 1.0),
        ("RatioReward", 2.0, 6.0, 0.2, 2.0),
        ("RatioReward", 1.0, 9.0, 0.5, None),
        ("JudgeReward", 1.0, 9.0, 0.075, 0.15),
        ("JudgeReward", 1.0, 9.0, 0.3, 0.3),
        ("RoutedReward", 1.0, 3.0, 0.15, 1.0),
        ("a_function", 1.0, 6.0, 0.05, None),
    ],
)
def test_a_checkpoint_of_format_3_keeps_its_cap_on_beta(reward, weight, target, beta, cap, tmp_path):
    record = {
        "format_version": 3,
        "identity": {"reward": [[f"{reward} 08f1eaab", weight]], "num_generations": 2},
        "settings": {"beta": beta, "target_kl": target},
        "state": {"KLTarget": {"kl": 0.0, "integral": 0.0, "beta": beta}},
    }
    (tmp_path / "state.json").write_text(json.dumps(record))
    migrated = read_record(tmp_path / "state.json")
    assert migrated["state"]["KLTarget"].get("max_beta") == cap
    assert migrated["settings"].items() >= (record["settings"] | {"score_objective": "mean"}).items()


def test_a_newer_format_is_refused(tmp_path):
    shutil.copytree(STORED[-1] / "reward", tmp_path / "reward")
    path = tmp_path / "reward" / "reward.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        load_reward(tmp_path / "reward")


def test_an_unsupported_trl_is_told_which_versions_work():
    assert f"trl{SUPPORTED_TRL}" in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    code = "import importlib.metadata as m; m.version = lambda _: '0.9.0'"
    code += "; import trl_induced_reward.trl_internals"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"works with trl{SUPPORTED_TRL}, and 0.9.0 is installed" in error


def test_one_file_imports_from_trls_private_modules():
    sources = (ROOT / "trl_induced_reward").rglob("*.py")
    assert [path.name for path in sources if re.search(r"from trl\.\S* import", path.read_text())] == [
        "trl_internals.py"
    ]
