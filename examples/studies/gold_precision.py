"""Talk: GOLD trades recall for precision. Perplexity and the spread of token losses rise, and diversity falls."""

import numpy as np
import study

from trl_induced_reward.evaluation import generation_metrics

experiment = study.begin()
figure, [axes] = study.panels()
numbers = {}
for method in ("teacher_forcing", "gold_s"):
    run = experiment.train(method, method=method, label_smoothing_factor=0.0)
    losses, samples = np.concatenate(experiment.losses(run)), experiment.predictions(run, "temperature=1")
    numbers[method] = {
        "perplexity": np.exp(losses.mean()),
        "losses under 0.1": (losses < 0.1).mean(),
        "losses over 10": (losses > 10).mean(),
        "samples": generation_metrics(samples, samples, experiment.sources(), ["distinct1", "distinct2"]),
        "greedy": experiment.scores(run),
    }
    axes.hist(losses.clip(max=20), np.linspace(0, 20, 41), histtype="step", log=True, label=method)
axes.set(xlabel="loss of a reference token", ylabel="tokens")
axes.legend()
study.end(experiment, "gold_precision", numbers, figure)
