"""`train` and `compare`."""

from pathlib import Path
from typing import Any

from .experiment import Experiment
from .options import Options, field_names
from .settings import METHODS, RunSettings
from .stage import TRAINERS

DEFAULT_METHODS = ("self_training", "gold_s", "synced")
DEFAULT_STEPS = 200
_EVALUATIONS = 4


def train(experiment: Experiment) -> dict[str, Any]:
    """One method, whose model is left in `output_dir`."""
    _refuse_unused(
        experiment, [experiment.check()], {METHODS[experiment.settings.after or experiment.settings.method][0]}
    )
    return experiment.report({experiment.settings.method: [experiment.train()]})


def compare(experiment: Experiment) -> dict[str, Any]:
    """Several methods and seeds, for equal steps. Each keeps its best checkpoint on the validation split."""
    settings, options = experiment.settings, experiment.options
    if not experiment.data.validation or "completion" not in experiment.data.validation[0]:
        raise ValueError("compare needs validation pairs, with references, to choose checkpoints on.")
    names = settings.methods or list(experiment.arms) or list(DEFAULT_METHODS)
    names = [*METHODS, *experiment.arms] if names == ["all"] else names
    steps = options.get("max_steps", DEFAULT_STEPS)
    every = options.get("eval_steps", max(steps // _EVALUATIONS, 1))
    choosing = {
        "max_steps": steps,
        "eval_strategy": "steps",
        "eval_steps": every,
        "eval_on_start": True,
        "save_steps": every,
        "load_best_model_at_end": options.get("load_best_model_at_end", True),
        "metric_for_best_model": options.get("metric_for_best_model", experiment.task.metrics[0]),
    }
    plan = {
        name: [
            {"name": f"{name}-seed{seed}", **choosing, "seed": seed, **experiment.arms.get(name, {"method": name})}
            for seed in settings.seeds or [options.get("seed", 42)]
        ]
        for name in dict.fromkeys(["teacher_forcing"] * bool(experiment.data.pairs) + names)
    }
    _refuse_unused(experiment, [experiment.check(**run) for runs in plan.values() for run in runs], set())
    return experiment.report({name: [experiment.train(**run) for run in runs] for name, runs in plan.items()})


def _refuse_unused(experiment: Experiment, runs: list[tuple[str, Options, Path]], kinds: set[str]) -> None:
    """A setting of a trainer that will not run is a mistake, not something to ignore."""
    kinds = kinds | {kind for kind, _, _ in runs}
    owners = {kind: field_names(trainer.config_class) for kind, trainer in TRAINERS.items()}
    used = field_names(RunSettings).union(*(owners[kind] for kind in kinds))
    used |= {"num_samples"} if any(options.get("reward") == "fitted" for _, options, _ in runs) else set()
    for name in experiment.options.keys() - used:
        if belongs := [kind for kind, names in owners.items() if name in names]:
            raise ValueError(f"{name} is a setting of {belongs[0]}, which this run does not use.")
