"""Our records on disk, and the migration of each earlier format."""

import json
import re
from pathlib import Path
from typing import Any

from .files import PathLike, write_text

FORMAT_VERSION = 4

# The defaults of format 1, which a resumed run keeps.
_FORMAT_1_DEFAULTS = {"discount": 0.3, "target_length": "start", "limit_copying": True, "divergence": "reverse_kl"}
# Each reward's default target_kl, the cap on β for each unit of weight, and β's share of the cap.
_FORMAT_3_KL = {"DemonstrationReward": (3, 1.0, 0.15), "RatioReward": (6, 1.0, 0.5), "JudgeReward": (9, 0.15, 0.5)}
_FORMAT_3_WRAPPERS = {"RoutedReward", "AverageReward", "ContrastReward"}
_COMPLETION_FIELD = re.compile(r"(?<!\{)((?:\{\{)*)\{completion(?=[}!:])")  # doubled braces are literal


def write_record(path: PathLike, record: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1, ensure_ascii=False) + "\n")


def read_record(path: PathLike) -> dict[str, Any]:
    try:
        record = json.loads(Path(path).read_bytes())
    except ValueError:
        raise ValueError(f"{path} is cut short or damaged. Copy or download it again.") from None
    version = record.pop("format_version", None) if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} has no format_version, so trl-induced-reward did not write it.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade trl-induced-reward."
        )
    for migrate in (_from_format_1, _from_format_2, _from_format_3)[version - 1 :]:
        record = migrate(record)
    return record


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    if record.get("kind") == "ContrastReward" and record["parts"] == 1:
        record["settings"]["keeps_turns"] = True
    if "num_generations" in record.get("identity", {}):
        probe = record["state"]["probe"]
        began = {name: record["identity"][name] for name in ("sync_steps", "num_generations")}
        record["settings"] = _FORMAT_1_DEFAULTS | began
        steering = probe["steering"] or {"target": None, "integral": 0.0, "bonus": 0.0}
        record["state"] = {
            "LengthTarget": {"started": probe["start"] is not None, "held": steering.pop("target"), **steering},
            "CollapseGuard": {"start": probe["start"]},
        }
    return record


def _reward_from_format_2(record: dict[str, Any]) -> dict[str, Any]:
    """In a template, `{completion}` meant the data set's completion. Models were always loaded in float32."""
    settings = record["settings"]
    for holder in (settings, settings.get("view") or {}):
        for name in ("template", "system_prompt"):
            if isinstance(holder.get(name), str):
                holder[name] = _COMPLETION_FIELD.sub(r"\1{reference_completion", holder[name])
    if record["kind"] in ("InducedRewardModel", "RegressionRewardModel"):
        settings["dtype"] = "float32"
    return record


def _from_format_2(record: dict[str, Any]) -> dict[str, Any]:
    if "kind" in record and "parts" in record:
        return _reward_from_format_2(record)
    if "identity" not in record or "state" not in record:
        return record
    identity, settings = record["identity"], record.setdefault("settings", {})
    record["notes"] = []
    identity.pop("reward's settings", None)
    if identity.pop("reward", None):
        record["notes"].append("it is from an earlier release, so its rewards cannot be compared with this run's.")
    if settings.pop("limit_copying", False):
        record["notes"].append("its run had the copy limit, which is gone. It goes on without it.")
    # The defaults of format 2, which a resumed run keeps.
    defaults: dict[str, Any] = {
        "learning_rate": 3e-4 if identity["trainer"] == "Teacher forcing" else 1e-4,
        "max_completion_length": 64,
    }
    defaults |= {"collapse_guard": "warn", "min_effective_sample_size": 0.0, "teacher_rows": False}
    defaults |= {"target_kl": 6.0} if "KLTarget" in record["state"] else {"beta": 0.0, "target_kl": 0.0}
    record["settings"] = defaults | settings
    record["settings"] |= {
        "sync_steps": settings.get("sync_steps") or 0,
        "target_length": str(settings.get("target_length")).lower(),
    }
    record["guessed_verifiers"] = settings.get("verifier_likelihood", False)
    return record


def _guard_from_format_3(record: dict[str, Any]) -> None:
    """Format 3 stored the initial outputs without saying which were truncated, so all count as truncated."""
    guard, starts = record["state"]["CollapseGuard"], []
    if texts := guard.get("start"):
        limit = 0 if guard.get("sampled") else record["settings"].get("max_completion_length", 64)
        start = {"prompts": guard.get("prompts", ()), "texts": texts, "truncated": [True] * len(texts)}
        starts.append(start | {"greedy_limit": limit})
    record["state"]["CollapseGuard"] = {"starts": starts}
    if (step := record.pop("behavior_checked_at", None)) is not None:
        record["healthy"] = {"step": step, "file": "behavior.safetensors"}


def _from_format_3(record: dict[str, Any]) -> dict[str, Any]:
    if "identity" in record and "CollapseGuard" in record.get("state", {}):
        _guard_from_format_3(record)
    if "num_generations" in record.get("identity", {}) and "settings" in record:
        _synced_checkpoint_from_format_3(record)
    if "settings" in record and record.keys() <= {"settings", "finished"}:
        _run_from_format_3(record)
    if record.get("kind") == "JudgeReward":
        _judge_from_format_3(record["settings"])
    return record


def _judge_from_format_3(settings: dict[str, Any]) -> None:
    if settings["show_prompt"]:
        settings["separate_prompt"] = True
    settings["note_without_chat"] = (
        "when this judge was saved, it read the prompt only if its question had certain English words. It now always "
        "reads the prompt, which changes its scores. Pass show_prompt=False if its questions do not need the prompt."
    )


def _run_from_format_3(record: dict[str, Any]) -> None:
    """Migrate `run.json`. Its digests of rows and weights stay, and `runs.Digest` can check them."""
    settings = record["settings"]
    settings.pop("limit_copying", None)
    if "repetition_penalty" in settings:
        settings["repetition_weight"] = settings.pop("repetition_penalty")
    record["defaults"] = {"protects_test_rows": False}  # checkpoints were chosen on all the held-out rows
    # Format 2 fine-tuned chat models too, at this rate unless the user gave another, and always recorded the rate.
    if "pairs" in settings and settings.get("learning_rate") == 3e-4:
        record["defaults"]["teacher_forcing_learning_rate"] = 3e-4


def _max_beta_of_format_3(rewards: Any, target: float, beta: float) -> float | None:
    """Only a reward's default target capped β. The record lacks the cap and `reward_scale`, which is taken as 1."""
    kinds = [(fingerprint.partition(" ")[0], weight) for fingerprint, weight in rewards]
    for kind, (default, _, share) in _FORMAT_3_KL.items():
        if target == default and kind in dict(kinds):
            return max(sum(weight * _FORMAT_3_KL[name][1] for name, weight in kinds if name in _FORMAT_3_KL), beta)
        if target == default and _FORMAT_3_WRAPPERS & dict(kinds).keys():  # the record does not name their parts
            return beta / share or None
    return None


def _synced_checkpoint_from_format_3(record: dict[str, Any]) -> None:
    settings = record["settings"]
    # Formats 1 and 2 did not record entropy_coef, whose default follows from this temperature.
    settings |= {"score_objective": "mean", "whole_output": False, "teacher_temperature": 0.5}
    if record.pop("guessed_verifiers", False):
        settings.pop("verifier_likelihood", None)  # it comes on again if a reward says that it is a verifier
        note = "its run took a function that gave only 0 and 1 for a verifier. Set function.kind = 'verifier' for that."
        record.setdefault("notes", []).append(note)
    if (target := settings.get("target_kl")) and "beta" in settings:
        if "KLTarget" in record["state"]:
            rewards = record["identity"].get("reward", ())
            record["state"]["KLTarget"]["max_beta"] = _max_beta_of_format_3(rewards, target, settings["beta"])
        settings["beta"] = settings["beta"] or 0.1
