"""A recipe beside the baselines and ablations under its `arms`, each trained to its last step.

    python examples/benchmarks/arms.py --config examples/recipes/multi30k.yaml --dataset_name DATA/multi30k \
        --methods recipe sequence_credit --seeds 1 2 3

`induced-reward compare` would keep each arm's best checkpoint, and so hide a collapse.
"""

from trl_induced_reward.pipeline import Experiment

experiment = Experiment.from_command_line()
settings, arms = experiment.settings, {"recipe": {}, **experiment.arms}
if unknown := set(settings.methods or ()) - arms.keys():
    raise SystemExit(f"There is no arm {unknown.pop()!r}. The arms are: {', '.join(arms)}.")

seeds = settings.seeds or [experiment.options.get("seed", 42)]
plan = {
    name: [{"name": f"{name}-seed{seed}", **arms[name], "seed": seed} for seed in seeds]
    for name in settings.methods or arms
}
for runs in plan.values():
    experiment.check(**runs[0])
experiment.report({name: [experiment.train(**run) for run in runs] for name, runs in plan.items()})
