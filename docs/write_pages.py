"""Writes `settings.md`, `reference.md` and the table in `defaults.md` from the code: `python docs/write_pages.py`."""

import dataclasses
import inspect
import re
from pathlib import Path

import trl_induced_reward as package
from trl_induced_reward import evaluation, pipeline
from trl_induced_reward.pipeline.settings import RunSettings
from trl_induced_reward.trainers.base import TokenTrainer
from trl_induced_reward.trainers.config import GuardedConfig, TokenTrainerConfig
from trl_induced_reward.trainers.settings import PRESETS

DOCS = Path(__file__).parent
SETTINGS = """\
<!-- Written by write_pages.py. -->
# Settings

Each config also has every field of transformers' `TrainingArguments`. bf16 is on only where a GPU supports it, and
activation checkpointing only where one row needs it. A default of `None` [depends on the run](defaults.md).
`induced-reward train` and `compare` take all of these, and TRL's `ModelConfig`, as flags or in a YAML file.
"""
CONFIGS = "SyncedReinforceConfig InducedRewardConfig TeacherForcingConfig OfflineGOLDConfig SelfTrainingConfig"
REFERENCE = """\
<!-- Written by write_pages.py. -->
# Reference

Import these from `trl_induced_reward`, unless a heading names another module. `help(name)` describes every argument,
and [Settings](settings.md) lists the fields of the configs. Each reward here is also a TRL reward function, and has
`save_pretrained(folder)`.
"""
SECTIONS = {
    "Rewards": (
        package,
        "InducedRewardModel ServedRewardModel JudgeReward ClassifierReward RatioReward RoutedReward AverageReward "
        "ContrastReward ReverseReward SparseReward PatternReward CopyReward RepetitionReward LengthReward "
        "ReferenceReward RegressionRewardModel load_reward",
    ),
    "Scores for each token": (package, "ScoredCompletion JudgedCompletion TokenCredit DenseReward"),
    "Trainers": (
        package,
        "SyncedReinforceTrainer InducedRewardTrainer TeacherForcingTrainer OfflineGOLDTrainer SelfTrainingTrainer "
        "DenseGRPOTrainer",
    ),
    "Parts of the synced trainer": (package, "View Sampler Sample Scorer Rollout Signals Controller Chunk Report"),
    "Data": (package, "load_text_dataset"),
    "In `trl_induced_reward.evaluation`": (evaluation, "IBLEU generation_metrics paired_bootstrap"),
    "In `trl_induced_reward.pipeline`": (pipeline, "Experiment split_dataset generate_texts"),
}
WITH_ARGUMENTS = ("InducedRewardModel", "SyncedReinforceTrainer")
WITHOUT_SIGNATURE = ("DenseReward", "View", "Sampler", "IBLEU", "ScoredCompletion", "JudgedCompletion")


def settings_page() -> str:
    sections = {"Every trainer": TokenTrainerConfig, "The synced, GOLD and self-training trainers": GuardedConfig}
    sections |= {name: getattr(package, name) for name in CONFIGS.split()} | {"The command": RunSettings}
    lines = [SETTINGS]
    for title, kind in sections.items():
        fields = {field.name: field for field in dataclasses.fields(kind)}
        own = [fields[name] for name in kind.__annotations__ if name in fields]
        lines += [f"## {title}\n", "| Setting | Default | Meaning |", "| --- | --- | --- |"]
        lines += [*(f"| `{field.name}` | `{field.default!r}` | {field.metadata['help']} |" for field in own), ""]
    return "\n".join(lines)


def arguments(value) -> str:
    """The "Args" section of a docstring, as a list."""
    section = re.search(r"^Args:\n(.*?)(\n\n|\Z)", inspect.getdoc(value), re.DOTALL | re.MULTILINE)[1]
    described = (item.split(":", 1) for item in re.split(r"^    (?=\S)", section, flags=re.MULTILINE)[1:])
    return "".join(f"- `{name}`: {' '.join(text.split())}\n" for name, text in described)


def entry(name: str, value) -> str:
    parameters = [] if name in WITHOUT_SIGNATURE else inspect.signature(value).parameters.values()
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    summary = " ".join(inspect.getdoc(value).split("\n\n")[0].split())
    text = f"**`{name}`**" + (f"`{signature}`" if parameters else "") + f"  \n{summary}\n"
    return f"{text}\n{arguments(value)}" if name in WITH_ARGUMENTS else text


def reference_page() -> str:
    lines = [REFERENCE]
    for title, (module, names) in SECTIONS.items():
        lines.append(f"## {title}\n")
        if title == "Trainers":
            lines.append(f"All trainers except `DenseGRPOTrainer` share these arguments.\n\n{arguments(TokenTrainer)}")
        lines += [entry(name, getattr(module, name)) for name in names.split()]
    return "\n".join(lines)


def defaults_page() -> str:
    rows = {
        "`divergence`": "divergence",
        "`discount`": "discount",
        "`num_generations`": "num_generations",
        "The largest `sync_steps`": "longest_period",
        "`entropy_coef`, times the language models' weight": "teacher_temperature",
        "`whole_output`": "whole_output",
        "`target_length`": "target_length",
    }
    table = [["Setting", *(preset.rewards.capitalize() for preset in PRESETS)], ["---"] * (len(PRESETS) + 1)]
    table += [[title, *(f"`{getattr(preset, name)!r}`" for preset in PRESETS)] for title, name in rows.items()]
    text = "\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in table) + "\n"
    page = (DOCS / "defaults.md").read_text(encoding="utf-8")
    return re.sub(r"(?<=write_pages.py. -->).*?(?=<!-- End)", text, page, flags=re.DOTALL)


PAGES = {"settings.md": settings_page, "reference.md": reference_page, "defaults.md": defaults_page}

if __name__ == "__main__":
    for file, write in PAGES.items():
        (DOCS / file).write_text(write(), encoding="utf-8")
