"""The `train` and `compare` commands."""

from collections.abc import Sequence
from typing import Any

from accelerate import PartialState

from ..models.loading import load_model, load_tokenizer
from ..models.saving import save_merged
from ..storage.ownership import adding
from ..text.encoding import Encoder
from ..trainers.policy import declare_stops
from .configs import TRAINERS, has_adapter
from .experiment import Experiment
from .folders import MERGED, Folders, Run, holding, weights_digest
from .settings import METHODS, Options, RunSettings, field_names, policy_loading
from .training import EVALUATIONS

DEFAULT_METHODS = ("self_training", "gold_s", "synced")
DEFAULT_STEPS = 200


def train(experiment: Experiment) -> dict[str, Any]:
    """Train with one method, and save the model in `output_dir`."""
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
            _merge_adapter(run, settings.overwrite)
    return results


def compare(experiment: Experiment) -> dict[str, Any]:
    """Train with several methods and seeds for the same number of steps, and report them side by side."""
    settings, options = experiment.settings, experiment.options
    if not experiment.data.validation or not experiment.references("validation"):
        raise ValueError("compare chooses checkpoints on validation rows, so those rows need completions.")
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


def _merge_adapter(run: Run, overwrite: bool) -> None:
    """Merge on the CPU and save in float32, because a narrower dtype would round small updates away."""
    path, identity = run.folder / MERGED, {"adapter's weights": weights_digest(run.model)}
    with Folders(path, overwrite, "config.json").claim(path, identity) as folder:
        if not folder.finished():
            if PartialState().is_main_process:
                loading: Options = policy_loading(run.options) | {"dtype": "float32"}
                model, tokenizer = load_model(run.model, **loading), load_tokenizer(run.model, **loading)
                declare_stops(model, Encoder(model, tokenizer))
                with adding(path) as scratch:
                    save_merged(model, scratch, tokenizer)
            folder.finish(Run(str(path), path))
    if PartialState().is_main_process:
        print(f"The merged model is in {path}")


def _report(experiment: Experiment, runs: dict[str, Sequence[Run]]) -> dict[str, Any]:
    """Report the runs. If one failed, it is still scored, and the command then fails."""
    results = experiment.report(runs)
    if failed := [run for seeds in runs.values() for run in seeds if run.failure]:
        raise RuntimeError(" ".join(f"The run in {run.folder} failed. {run.failure}" for run in failed))
    return results


def _refuse_unused(experiment: Experiment, runs: Sequence[tuple[str, Options]]) -> None:
    """Refuse a setting that belongs only to a trainer that will not run."""
    owners = {kind: field_names(trainer.config_class) for kind, trainer in TRAINERS.items()}
    used = field_names(RunSettings).union(*(owners[kind] for kind, _ in runs))
    if any(options.get("reward") == "fitted" for _, options in runs):
        used.add("num_samples")
    for name in sorted(experiment.options.keys() - used):
        if belongs := [kind for kind, names in owners.items() if name in names]:
            raise ValueError(f"{name} is a setting of {belongs[0]}, which this run does not use.")
