"""Writes `settings.md` from the dataclasses' own descriptions: `python docs/settings_page.py`."""

import dataclasses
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

INTRODUCTION = """\
<!-- Written by settings_page.py. -->
# Settings

Each config also has every field of transformers' `TrainingArguments`. bf16 is on only where a GPU supports it, and
activation checkpointing is off. `induced-reward train`, `compare` and the task examples take all of these, and TRL's
`ModelConfig`, as flags or as keys of a YAML file. Some of the synced trainer's defaults
[follow from the run](teachers.md#the-defaults), and probes are
[smaller and rarer](logs.md#the-guard) where they would cost much.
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
    "The command and the examples": RunSettings,
}


def page() -> str:
    lines = [INTRODUCTION]
    for title, kind in SECTIONS.items():
        fields = {field.name: field for field in dataclasses.fields(kind)}
        lines += [f"## {title}\n", "| Setting | Default | Meaning |", "| --- | --- | --- |"]
        lines += [f"| `{n}` | `{fields[n].default!r}` | {fields[n].metadata['help']} |" for n in kind.__annotations__]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
