"""Writes `settings.md`, and the table of defaults in `teachers.md`, from the code: `python docs/settings_page.py`."""

import dataclasses
import re
from pathlib import Path

from trl_induced_reward import (
    InducedRewardConfig,
    OfflineGOLDConfig,
    SelfTrainingConfig,
    SyncedReinforceConfig,
    TeacherForcingConfig,
)
from trl_induced_reward.pipeline.settings import RunSettings
from trl_induced_reward.trainers.config import GuardedConfig, TokenTrainerConfig
from trl_induced_reward.trainers.settings import PRESETS

INTRODUCTION = """\
<!-- Written by settings_page.py. -->
# Settings

Each config also has every field of transformers' `TrainingArguments`. bf16 is on only where a GPU supports it, and
activation checkpointing only where one row needs it. A default of `None`
[follows from the run](teachers.md#the-defaults).
`induced-reward train` and `compare` take all of these, and TRL's `ModelConfig`, as flags or in a YAML file.
"""
SECTIONS = {
    "Every trainer": TokenTrainerConfig,
    "The synced, GOLD and self-training trainers": GuardedConfig,
    **{
        kind.__name__: kind
        for kind in (
            SyncedReinforceConfig,
            InducedRewardConfig,
            TeacherForcingConfig,
            OfflineGOLDConfig,
            SelfTrainingConfig,
        )
    },
    "The command": RunSettings,
}


def page() -> str:
    lines = [INTRODUCTION]
    for title, kind in SECTIONS.items():
        fields = {field.name: field for field in dataclasses.fields(kind)}
        lines += [f"## {title}\n", "| Setting | Default | Meaning |", "| --- | --- | --- |"]
        lines += [
            f"| `{n}` | `{fields[n].default!r}` | {fields[n].metadata['help']} |"
            for n in kind.__annotations__
            if n in fields
        ]
        lines.append("")
    return "\n".join(lines)


def with_defaults(teachers_page: str) -> str:
    lines = [
        "| Rewards | `divergence` | `discount` | `num_generations` | Longest period |",
        "| --- " * 5 + "|",
    ]
    for row in PRESETS:
        cells = (
            row.rewards.capitalize(),
            f'`"{row.divergence}"`',
            row.discount,
            row.num_generations,
            row.longest_period,
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    table = "\n\n" + "\n".join(lines) + "\n\n"
    return re.sub(r"(?<=settings_page.py. -->).*?(?=<!-- End)", table, teachers_page, flags=re.DOTALL)


if __name__ == "__main__":
    teachers = Path(__file__).with_name("teachers.md")
    teachers.write_text(with_defaults(teachers.read_text(encoding="utf-8")), encoding="utf-8")
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
