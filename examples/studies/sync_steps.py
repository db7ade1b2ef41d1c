"""Thesis, figure 4.2: syncing at every step degenerates, a middle period is best, and never syncing stalls."""

import study

experiment = study.begin()
steps, metric = experiment.options["max_steps"], f"eval_{experiment.task.metrics[0]}"
curves = {"eval_strategy": "steps", "eval_steps": max(steps // 5, 1), "eval_on_start": True}
figure, axes = study.panels(4)
numbers = {}
for method, (score_axes, entropy_axes) in zip(("synced", "thesis"), axes.reshape(2, 2), strict=True):
    for period in dict.fromkeys((1, max(steps // 15, 2), max(steps // 3, 2), 0)):
        run = experiment.train(f"{method}-sync{period}", method=method, sync_steps=period, **curves)
        evaluating = sum(entry.get("eval_runtime", 0) for entry in run.history)
        numbers[run.folder.name] = study.gain(experiment, run, experiment.start())
        numbers[run.folder.name] |= {"seconds a step": (run.seconds - evaluating) / steps, "warnings": run.warnings}
        for panel, key in ((score_axes, metric), (entropy_axes, "entropy")):
            entries = [entry for entry in run.history if key in entry]
            panel.plot([e["step"] for e in entries], [e[key] for e in entries], label=f"k = {period or 'never'}")
            panel.set(title=method, xlabel="step", ylabel=key)
axes[0].legend()
study.end(experiment, "sync_steps", numbers, figure)
