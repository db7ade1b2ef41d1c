"""`train` and `compare`."""

from collections.abc import Sequence
from typing import Any

from .configs import TRAINERS, has_adapter
from .experiment import Experiment
from .folders import Run, holding
from .merging import merge_adapter
from .options import Options, field_names
from .settings import METHODS, RunSettings
from .training import EVALUATIONS

DEFAULT_METHODS = ("self_training", "gold_s", "synced")
DEFAULT_STEPS = 200


def train(experiment: Experiment) -> dict[str, Any]:
    """One method, whose model is left in `output_dir`."""
    settings, options = experiment.settings, experiment.options
    kind, preset = METHODS[settings.method]
    after = preset.get("after", settings.after)
    _refuse_unused(experiment, [(kind, preset | options), *([METHODS[after]] if after else [])])
    if settings.merge_adapter and not (options.get("use_peft") or has_adapter(options["model_name_or_path"])):
        raise ValueError("merge_adapter needs use_peft. Without it, output_dir holds a whole model already.")
    with holding(experiment.output_dir):
        run = experiment.train()
        results = _report(experiment, {settings.method: [run]})
        if settings.merge_adapter:
            merge_adapter(run, settings.overwrite)
    return results


def compare(experiment: Experiment) -> dict[str, Any]:
    """Several methods and seeds, for equal steps. Each keeps its best checkpoint on the validation split."""
    settings, options = experiment.settings, experiment.options
    if not experiment.data.validation or not experiment.references("validation"):
        raise ValueError("compare needs validation pairs, with references, to choose checkpoints on.")
    if settings.merge_adapter:
        raise ValueError("merge_adapter is a setting of train, which compare does not use.")
    names = settings.methods or list(experiment.arms) or list(DEFAULT_METHODS)
    names = [*METHODS, *experiment.arms] if names == ["all"] else names
    steps = options.get("max_steps", DEFAULT_STEPS)
    every = options.get("eval_steps", max(steps // EVALUATIONS, 1))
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
        for name in (["teacher_forcing", *names] if experiment.data.pairs else names)
    }
    with holding(experiment.output_dir):
        _refuse_unused(experiment, [experiment.check(**run)[:2] for runs in plan.values() for run in runs])
        return _report(experiment, {name: [experiment.train(**run) for run in runs] for name, runs in plan.items()})


def _report(experiment: Experiment, runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
    """A run that failed is scored too, and then fails the command."""
    results = experiment.report(runs)
    if failed := [run for seeds in runs.values() for run in seeds if run.failure]:
        raise RuntimeError(" ".join(f"The run in {run.folder} failed. {run.failure}" for run in failed))
    return results


def _refuse_unused(experiment: Experiment, runs: Sequence[tuple[str, Options]]) -> None:
    """A setting of a trainer that will not run is a mistake, not something to ignore."""
    owners = {kind: field_names(trainer.config_class) for kind, trainer in TRAINERS.items()}
    used = field_names(RunSettings).union(*(owners[kind] for kind, _ in runs))
    if any(options.get("reward") == "fitted" for _, options in runs):
        used.add("num_samples")
    for name in sorted(experiment.options.keys() - used):
        if belongs := [kind for kind, names in owners.items() if name in names]:
            raise ValueError(f"{name} is a setting of {belongs[0]}, which this run does not use.")
